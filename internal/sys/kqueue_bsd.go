//go:build !linux

package sys

import (
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// A systemKqueue implements Kqueue with system calls.
type systemKqueue struct {
	fd          int
	eventBuffer [MaxPollEvents]unix.Kevent_t
}

// Kqueue implements Kernel.
func (*System) Kqueue() (Kqueue, error) {
	fd, err := unix.Kqueue()
	if err != nil {
		return nil, os.NewSyscallError("kqueue", err)
	}
	unix.CloseOnExec(fd) // a child does not inherit a kqueue, so this cannot race with fork
	return &systemKqueue{fd: fd}, nil
}

func (q *systemKqueue) Change(fd int, filter Events, add bool) error {
	mode, flags := unix.EVFILT_READ, unix.EV_DELETE
	if filter == Writable {
		mode = unix.EVFILT_WRITE
	}
	if add {
		flags = unix.EV_ADD
	}
	var change [1]unix.Kevent_t
	unix.SetKevent(&change[0], fd, mode, flags)
	_, err := unix.Kevent(q.fd, change[:], nil, nil)
	if err == unix.EINTR {
		return nil // changes are applied before kevent can be interrupted
	}
	return err
}

func (q *systemKqueue) Collect(events []Kevent, timeout time.Duration) (int, error) {
	ts := unix.NsecToTimespec(int64(timeout))
	n, err := unix.Kevent(q.fd, nil, q.eventBuffer[:len(events)], &ts)
	if err != nil {
		return 0, err
	}
	for i, e := range q.eventBuffer[:n] {
		events[i] = Kevent{FD: int(e.Ident), Filter: Readable, EOF: e.Flags&unix.EV_EOF != 0}
		if e.Filter == unix.EVFILT_WRITE {
			events[i].Filter = Writable
		}
	}
	return n, nil
}

func (*systemKqueue) MissesEOF(fd int) bool { return runtime.GOOS == "darwin" && isNamedPipe(fd) }

func (q *systemKqueue) Descriptor() int { return q.fd }

func (q *systemKqueue) Close() { unix.Close(q.fd) }
