package sys

import "time"

// A Kqueue wraps kqueue(2) and kevent(2). The Poller that uses it builds on every system, so
// tests also run that Poller on Linux, against fakebsd.Kqueue.
type Kqueue interface {
	// Change calls kevent with one EV_ADD or EV_DELETE and an empty event list, so that a
	// failure is returned as an error rather than as an EV_ERROR event.
	Change(fd int, filter Events, add bool) error
	// Collect calls kevent with an empty change list, and returns the number of events stored.
	Collect(events []Kevent, timeout time.Duration) (int, error)
	// MissesEOF reports whether kqueue generates no event for fd when its other end is closed,
	// as for a FIFO on macOS. Ready does detect that EOF.
	MissesEOF(fd int) bool
	// Descriptor returns the kqueue's file descriptor. After an event, it may stay readable
	// until the next Collect.
	Descriptor() int
	Close()
}

// A Kevent contains the fields of struct kevent that the Poller uses.
type Kevent struct {
	FD     int
	Filter Events // Readable for EVFILT_READ, or Writable for EVFILT_WRITE
	EOF    bool   // EV_EOF
}
