package network

import (
	"slices"
	"time"

	"github.com/bartender/bartender/internal/sim/sched"
	"github.com/bartender/bartender/internal/sys"
)

// A Poller is the sys.Poller of one Context. Like epoll, it checks only the sockets that have
// changed state or were ready in the previous Wait.
type Poller struct {
	kernel    *Kernel
	loop      *sched.Loop
	watches   map[*socket]*watch
	readyList []*watch
}

type watch struct {
	socket      *socket
	interest    sys.Events
	inReadyList bool
}

// NewPoller returns a Poller for k's sockets.
func (k *Kernel) NewPoller() *Poller {
	p := &Poller{kernel: k, watches: map[*socket]*watch{}}
	p.loop = k.process.NewLoop(p.pruneReadyList)
	return p
}

// Set implements sys.Poller.
func (p *Poller) Set(fd int, _, interest sys.Events) error {
	return p.kernel.withSocket(fd, func(s *socket) error {
		w := p.watches[s]
		if w == nil {
			w = &watch{socket: s}
			p.watches[s] = w
			s.pollers = append(s.pollers, p)
		}
		w.interest = interest & sys.ReadWrite
		p.checkReadiness(s)
		return nil
	})
}

func (p *Poller) checkReadiness(s *socket) {
	w := p.watches[s]
	if w == nil || w.interest&s.readiness() == 0 {
		return
	}
	if !w.inReadyList {
		w.inReadyList = true
		p.readyList = append(p.readyList, w)
	}
	p.loop.Notify()
}

// pruneReadyList removes the watches that are not ready from p.readyList, and reports whether
// any remains.
func (p *Poller) pruneReadyList() bool {
	p.readyList = slices.DeleteFunc(p.readyList, func(w *watch) bool {
		w.inReadyList = p.watches[w.socket] == w && w.interest&w.socket.readiness() != 0
		return !w.inReadyList
	})
	return len(p.readyList) > 0
}

// Wait implements sys.Poller. The seed decides the order of the events.
func (p *Poller) Wait(timeout time.Duration, events []sys.Readiness) ([]sys.Readiness, error) {
	p.kernel.lock()
	defer p.kernel.unlock()
	if err := p.loop.Sleep(timeout); err != nil || !p.pruneReadyList() {
		return events, err
	}
	ready := p.readyList
	p.kernel.host.network.scheduler.Rand.Shuffle(len(ready), func(i, j int) { ready[i], ready[j] = ready[j], ready[i] })
	for _, w := range ready {
		events = append(events, sys.Readiness{FD: int32(w.socket.fd), Events: w.interest & w.socket.readiness()})
	}
	return events, nil
}

// Wake implements sys.Poller.
func (p *Poller) Wake() {
	p.kernel.lock()
	defer p.kernel.unlock()
	p.loop.Wake()
}

// Descriptor implements sys.Poller.
func (*Poller) Descriptor() int { return -1 }

// Uses implements sys.Poller.
func (*Poller) Uses(int) bool { return false }

// Close implements sys.Poller.
func (p *Poller) Close() {
	p.kernel.lock()
	defer p.kernel.unlock()
	clear(p.watches)
	p.loop.Close()
}

// Loop returns the scheduling state of the Poller's Context.
func (p *Poller) Loop() *sched.Loop { return p.loop }
