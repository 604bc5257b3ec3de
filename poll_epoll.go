//go:build linux

package bartender

import (
	"os"
	"time"

	"github.com/bartender/bartender/internal/epoll"
	"github.com/bartender/bartender/internal/sys"
	"golang.org/x/sys/unix"
)

func init() { backends[Epoll] = openEpoll }

// An epollPoller maps the loop's registrations, which are per descriptor number, to
// epoll's, which are per open file.
//
// If a registered descriptor is closed while a duplicate stays open, its registration
// remains and cannot be deleted. Its events have a stale generation, and the only
// way to stop them is recreateEpoll.
type epollPoller struct {
	*epoll.Instance
	files []epollFile // by descriptor
}

type epollFile struct {
	generation int32 // stored in the registration, and returned with its events
	// interest is the last argument of Set. Once alone means that the one-shot event has
	// fired: the registration is disabled, and EPOLL_CTL_MOD enables it again.
	interest sys.Events
}

func openEpoll(sys.Kernel) (sys.Poller, error) {
	instance, err := epoll.Open()
	if err != nil {
		return nil, err
	}
	return &epollPoller{Instance: instance}, nil
}

func (p *epollPoller) Set(fd int, _, interest sys.Events) error {
	err := p.set(fd, interest)
	if err == unix.EPERM {
		return sys.ErrUnpollable
	}
	return os.NewSyscallError("epoll_ctl", err)
}

func (p *epollPoller) set(fd int, interest sys.Events) (err error) {
	for fd >= len(p.files) {
		p.files = append(p.files, epollFile{})
	}
	f := &p.files[fd]
	control := func(op int) error { return p.Control(op, fd, toEpollEvents(interest), f.generation) }
	if f.interest != 0 && interest != 0 {
		err = control(unix.EPOLL_CTL_MOD)
		if err == nil {
			f.interest = interest
			return nil
		}
		// The old file was closed, so its events are stale from now on.
	}
	f.generation++
	f.interest = 0
	if interest == 0 {
		return control(unix.EPOLL_CTL_DEL)
	}
	err = control(unix.EPOLL_CTL_ADD)
	if err == unix.EEXIST { // a file with a disabled registration has its old number again
		err = control(unix.EPOLL_CTL_MOD)
	}
	if err == nil {
		f.interest = interest
	}
	return err
}

func toEpollEvents(interest sys.Events) (events uint32) {
	if interest&sys.Readable != 0 {
		events |= unix.EPOLLIN
	}
	if interest&sys.Writable != 0 {
		events |= unix.EPOLLOUT
	}
	if interest&sys.OneShot != 0 {
		events |= unix.EPOLLONESHOT
	}
	return events
}

func (p *epollPoller) Wait(timeout time.Duration, events []sys.Readiness) ([]sys.Readiness, error) {
	batch, err := p.Instance.Wait(timeout)
	sawStaleEvent := false
	for _, e := range batch {
		f := &p.files[e.Fd]
		if e.Pad != f.generation {
			sawStaleEvent = true
			continue
		}
		ready := f.interest & sys.OneShot
		if ready != 0 {
			f.interest = sys.OneShot
		}
		if e.Events&(unix.EPOLLIN|unix.EPOLLHUP|unix.EPOLLERR) != 0 {
			ready |= sys.Readable
		}
		if e.Events&(unix.EPOLLOUT|unix.EPOLLHUP|unix.EPOLLERR) != 0 {
			ready |= sys.Writable
		}
		events = append(events, sys.Readiness{FD: e.Fd, Events: ready})
	}
	if sawStaleEvent {
		err = p.recreateEpoll()
	}
	return events, err
}

// recreateEpoll moves the live registrations to a new epoll.
func (p *epollPoller) recreateEpoll() error {
	if err := p.Reset(); err != nil {
		return err
	}
	for fd, f := range p.files {
		p.files[fd].interest = 0
		if f.interest&sys.ReadWrite != 0 {
			_ = p.set(fd, f.interest) // a descriptor that was closed externally gets no further events
		}
	}
	return nil
}
