package bartender

import (
	"fmt"
	"os"
	"runtime"
	"time"

	"github.com/bartender/bartender/internal/sys"
	"golang.org/x/sys/unix"
)

// selectEvents gives the order of a selectPoller's sets.
var selectEvents = [2]sys.Events{sys.Readable, sys.Writable}

// A selectPoller passes every descriptor to the kernel in every poll.
type selectPoller struct {
	sys.WakePipe
	interest, ready [2]sys.FDSet
	fdLimit         int // greater than every descriptor ever set
}

func openSelect(sys.Kernel) (sys.Poller, error) {
	pipe, err := sys.OpenWakePipe()
	if err != nil {
		return nil, err
	}
	p := &selectPoller{WakePipe: pipe}
	if err := p.Set(pipe.ReadEnd, 0, sys.Readable); err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

func (p *selectPoller) Set(fd int, old, interest sys.Events) error {
	interest &^= sys.OneShot
	if interest&^old != 0 || interest == old {
		if err := sys.Check(fd); err != nil {
			return os.NewSyscallError("select", err)
		}
		if runtime.GOOS == "darwin" && fd >= sys.FDSetSize {
			return fmt.Errorf("select on macOS takes only descriptors below %d; use the kqueue backend", sys.FDSetSize)
		}
	}
	p.fdLimit = max(p.fdLimit, fd+1)
	for i, ev := range selectEvents {
		p.interest[i].Put(fd, interest&ev != 0)
	}
	return nil
}

func (p *selectPoller) Wait(timeout time.Duration, events []sys.Readiness) ([]sys.Readiness, error) {
	for i := range selectEvents {
		p.ready[i] = append(p.ready[i][:0], p.interest[i]...)
	}
	err := sys.Select(p.fdLimit, p.ready[0], p.ready[1], timeout)
	switch err {
	case nil:
	case unix.EINTR:
		return events, nil
	case unix.EBADF:
		return p.evictClosed(events), nil
	default:
		return events, os.NewSyscallError("select", err)
	}
	for i, ev := range selectEvents {
		for fd := range p.ready[i].All {
			if fd == p.ReadEnd {
				p.Drain()
			} else {
				events = append(events, sys.Readiness{FD: int32(fd), Events: ev})
			}
		}
	}
	return events, nil
}

// evictClosed finds the descriptors that made select fail as a whole. Each is
// reported once, so that its next system call returns the error, and dropped.
func (p *selectPoller) evictClosed(events []sys.Readiness) []sys.Readiness {
	for i, ev := range selectEvents {
		for fd := range p.interest[i].All {
			if sys.Check(fd) != nil {
				p.interest[i].Put(fd, false)
				events = append(events, sys.Readiness{FD: int32(fd), Events: ev})
			}
		}
	}
	return events
}

func (p *selectPoller) Descriptor() int { return -1 }
