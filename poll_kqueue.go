package bartender

import (
	"os"
	"sync"
	"time"

	"github.com/bartender/bartender/internal/sys"
	"golang.org/x/sys/unix"
)

// A kqueuePoller applies each change at once. Owned descriptors rarely change,
// and no change can then be left queued for a number that has been closed.
type kqueuePoller struct {
	queue sys.Kqueue
	pipe  sys.WakePipe
	batch [sys.MaxPollEvents]sys.Kevent

	// unreported has the descriptors whose end of file the kqueue does not report. While
	// there are any, a timer wakes the poller to check them. A shorter Wait timeout
	// would not wake a host that sleeps on Descriptor.
	unreported map[int]sys.Events
	mu         sync.Mutex  // keeps the timer from using a closed pipe
	recheck    *time.Timer // nil unless it is running
}

// recheckInterval is how late the end of a named pipe may be noticed on macOS.
const recheckInterval = 50 * time.Millisecond

func openKqueue(kernel sys.Kernel) (sys.Poller, error) {
	queue, err := kernel.Kqueue()
	if err != nil {
		return nil, err
	}
	return newKqueue(queue)
}

// newKqueue takes queue over, and closes it on failure.
func newKqueue(queue sys.Kqueue) (sys.Poller, error) {
	pipe, err := sys.OpenWakePipe()
	if err != nil {
		queue.Close()
		return nil, err
	}
	p := &kqueuePoller{queue: queue, pipe: pipe, unreported: map[int]sys.Events{}}
	if err := p.Set(pipe.ReadEnd, 0, sys.Readable); err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

func (p *kqueuePoller) Set(fd int, old, interest sys.Events) error {
	interest &^= sys.OneShot
	for _, filter := range [...]sys.Events{sys.Readable, sys.Writable} {
		switch {
		case interest&filter == 0 && old&filter != 0:
			// ENOENT and EBADF mean that closing fd removed the filter already.
			if err := p.queue.Change(fd, filter, false); err != nil && err != unix.ENOENT && err != unix.EBADF {
				return os.NewSyscallError("kevent", err)
			}
		case interest&filter != 0 && (old&filter == 0 || old == interest):
			if err := p.add(fd, filter); err != nil {
				return err
			}
		}
	}
	delete(p.unreported, fd)
	if interest != 0 && p.queue.MissesEOF(fd) {
		p.unreported[fd] = interest
		p.scheduleRecheck()
	}
	return nil
}

func (p *kqueuePoller) scheduleRecheck() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.recheck != nil {
		return
	}
	p.recheck = time.AfterFunc(recheckInterval, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.recheck != nil {
			p.recheck = nil
			p.pipe.Wake()
		}
	})
}

// findUnreported appends what is ready among p.unreported. It drops a descriptor
// that was closed externally, as the kqueue has.
func (p *kqueuePoller) findUnreported(events []sys.Readiness) []sys.Readiness {
	for fd, interest := range p.unreported {
		if !p.queue.MissesEOF(fd) {
			delete(p.unreported, fd)
			continue
		}
		for _, ev := range selectEvents {
			if interest&ev != 0 && sys.Ready(fd, ev) {
				events = append(events, sys.Readiness{FD: int32(fd), Events: ev})
			}
		}
	}
	return events
}

func (p *kqueuePoller) add(fd int, filter sys.Events) error {
	// kqueue accepts a regular file, but reports no event at its end.
	kind, _ := sys.FileType(fd)
	if kind == unix.S_IFREG || kind == unix.S_IFDIR {
		return sys.ErrUnpollable
	}
	err := p.queue.Change(fd, filter, true)
	switch err {
	case unix.EPIPE: // the pipe's other end is closed
		return sys.ErrUnpollable
	case unix.EBADF:
		if kind == unix.S_IFIFO { // it is open, so this is NetBSD's equivalent of EPIPE
			return sys.ErrUnpollable
		}
	case unix.EINVAL, unix.ENODEV, unix.ENXIO, unix.EOPNOTSUPP:
		// A device with no filter, such as /dev/null. A terminal that macOS
		// refuses is not always ready, so for that one the error stands.
		if !sys.IsTerminal(fd) {
			return sys.ErrUnpollable
		}
	}
	return os.NewSyscallError("kevent", err)
}

func (p *kqueuePoller) Wait(timeout time.Duration, events []sys.Readiness) ([]sys.Readiness, error) {
	n, err := p.queue.Collect(p.batch[:], timeout)
	if err != nil && err != unix.EINTR {
		return events, os.NewSyscallError("kevent", err)
	}
	for _, e := range p.batch[:n] {
		switch {
		case e.FD == p.pipe.ReadEnd:
			p.pipe.Drain()
		case p.unreported[e.FD] != 0:
			// findUnreported reports it.
		case e.EOF && e.Filter == sys.Readable && sys.Ready(e.FD, sys.Writable):
			// A hang-up may show on the read filter alone. A half-close shows
			// there too, and must not wake a writer whose send buffer is full.
			events = append(events, sys.Readiness{FD: int32(e.FD), Events: sys.ReadWrite})
		default:
			events = append(events, sys.Readiness{FD: int32(e.FD), Events: e.Filter})
		}
	}
	if len(p.unreported) > 0 {
		events = p.findUnreported(events)
		p.scheduleRecheck()
	}
	return events, nil
}

func (p *kqueuePoller) Wake() { p.pipe.Wake() }

func (p *kqueuePoller) Descriptor() int { return p.queue.Descriptor() }

func (p *kqueuePoller) Uses(fd int) bool { return fd == p.Descriptor() || p.pipe.Uses(fd) }

func (p *kqueuePoller) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.recheck != nil {
		p.recheck.Stop()
		p.recheck = nil
	}
	p.queue.Close()
	p.pipe.Close()
}
