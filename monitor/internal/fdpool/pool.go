// Package fdpool limits the file descriptors that concurrent probes use.
package fdpool

import (
	"syscall"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/monitor/internal/wait"
)

// ProcessLimit returns the soft RLIMIT_NOFILE, which Go has raised to the hard limit, up to 1<<20.
func ProcessLimit() int {
	var limit syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit); err != nil {
		return 1024
	}
	return int(min(uint64(limit.Cur), 1<<20))
}

// Pool is a weighted semaphore with two priorities. Only its loop may use it.
type Pool struct {
	available         int
	waiterCount       int // of both priorities
	urgentWaiterCount int

	// The waiters of each priority queue for a lock, so that only the first of each waits on changed.
	urgentLock, normalLock *bartender.Semaphore
	changed                *bartender.Cond // broadcast when available rises or urgentWaiterCount falls
}

// New returns a Pool of size descriptors.
func New(c *bartender.Context, size int) *Pool {
	return &Pool{available: size, urgentLock: bartender.NewSemaphore(c, 1), normalLock: bartender.NewSemaphore(c, 1), changed: bartender.NewCond(c)}
}

// WaiterCount returns the number of fibers that are waiting in Acquire.
func (p *Pool) WaiterCount() int { return p.waiterCount }

// Acquire takes count descriptors. Urgent callers are served before the others,
// and callers of one priority in FIFO order. Can wait.
func (p *Pool) Acquire(count int, urgent bool) error {
	if p.waiterCount == 0 && count <= p.available {
		p.available -= count
		return nil
	}
	p.waiterCount++
	defer func() { p.waiterCount-- }()
	lock := p.normalLock
	if urgent {
		lock = p.urgentLock
		p.urgentWaiterCount++
		defer func() {
			p.urgentWaiterCount--
			p.changed.Broadcast()
		}()
	}
	return lock.Do(func() error {
		err := wait.Until(p.changed, func() bool { return count <= p.available && (urgent || p.urgentWaiterCount == 0) })
		if err == nil {
			p.available -= count
		}
		return err
	})
}

// Release returns count descriptors to p.
func (p *Pool) Release(count int) {
	p.available += count
	p.changed.Broadcast()
}
