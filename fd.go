package bartender

import (
	"errors"
	"fmt"

	"github.com/bartender/bartender/internal/sys"
)

// After spuriousWakeupThreshold consecutive events without progress, a descriptor
// is polled with a backoff that doubles up to 16 ms.
const (
	spuriousWakeupThreshold = 8
	maxSpuriousWakeupCount  = spuriousWakeupThreshold + 4
)

// An FD is a descriptor that the Context owns; see Context.Own. It is for
// protocol packages such as fibernet, and applications rarely need one.
//
// A borrowed descriptor has an FD too, which is valid only during a call that uses it.
type FD struct {
	c             *Context
	owner         Owner         // nil if borrowed
	waiters       [2]*coroutine // by Event.index
	watches       *[2]func()    // made by the first Watch
	fd            int32
	borrowCount   int32  // calls in progress
	claimSequence uint16 // fdTable.pollSequence at the latest claim

	claimed             Event // has a waiter, a watch or a pending Notify
	registered          Event // what the poller reports
	signaled            Event // was delivered, and has been neither tried nor claimed since
	spuriousWakeupCount uint8
	state               fdState
	hint                sys.FileHint
}

type fdState uint8

const (
	pollable    fdState = iota
	alwaysReady         // the poller rejects it, so it is in fdTable.unpollable
	removed             // its number may refer to another file
)

// An Owner is the object behind an FD. The loop calls its methods as callbacks.
type Owner interface {
	// Ready reports the event that FD.Notify requested.
	Ready(ev Event)
	// Release says that the Context is closing and its fibers have ended. The
	// owner should finish writing and close the FD. If the grace ends first,
	// Release is called again with now set, and the FD is closed after it.
	Release(now bool)
}

// Own makes the Context the owner of a non-blocking descriptor, which must
// then be closed only through the FD. In return it stays in the poller between
// waits, which makes them free of system calls. An FD keeps Run alive only
// during a Wait or a Notify. Earlier claims on the number end with ErrClosed.
func (c *Context) Own(fd int, owner Owner) (*FD, error) {
	lock, err := c.lock()
	if err != nil {
		return nil, err
	}
	defer lock.unlock()
	if owner == nil {
		return nil, errors.New("bartender: nil Owner")
	}
	if old := c.fds.lookup(fd); old != nil {
		c.fds.remove(old)
	}
	h, err := c.fds.borrow(c, fd)
	if err != nil {
		return nil, err
	}
	defer h.endBorrow()
	h.owner, h.spuriousWakeupCount = owner, 0
	c.fds.ownedCount++
	return h, nil
}

// Number returns the descriptor for a system call, or -1 once it is closed.
// Call it on the loop, and again after every wait.
func (h *FD) Number() int {
	if h.state == removed {
		return -1
	}
	return int(h.fd)
}

// Checkpoint is Context.Checkpoint for a caller that has made sure that it is
// OnLoop. A second check would be a tenth of the cost of a small read. Can wait.
func (h *FD) Checkpoint() error { return h.c.sched.running.checkpoint() }

// SkipCheckpoint counts one call, and reports whether FD.Checkpoint would have
// returned nil without yielding. If not, the caller must call FD.Checkpoint. Unlike
// that method it is inlined, which is measurable with small messages.
func (h *FD) SkipCheckpoint() bool {
	s := &h.c.sched
	return !s.countCall() && !s.running.canceled
}

// Wait is Context.WaitIO without the Checkpoint. Can wait.
func (h *FD) Wait(ev Event) error {
	co, err := h.beginWait(ev)
	if err != nil {
		return err
	}
	// The claim lasts until co runs again, so closing h in between is noticed,
	// and the number is not used.
	err = co.park(parked, makeFDWaitReason(h.fd, ev))
	if h.state == removed {
		return ErrClosed
	}
	h.c.fds.unclaim(h, ev)
	return err
}

func (h *FD) beginWait(ev Event) (*coroutine, error) {
	co, err := h.c.currentCoroutine()
	switch {
	case err != nil:
		return nil, err
	case !ev.isValid():
		return nil, ev.validate()
	case h.state == removed:
		return nil, ErrClosed
	case co.canceled:
		return nil, ErrCanceled
	}
	if err := h.c.fds.claim(h, ev, h.owner == nil); err != nil {
		return nil, err
	}
	h.waiters[ev.index()] = co
	return co, nil
}

// Notify has the loop call Owner.Ready once, when h is ready for ev. Asking
// again before that does nothing; it returns ErrBusy if a fiber waits for ev.
func (h *FD) Notify(ev Event) error {
	lock, err := h.c.lock()
	if err != nil {
		return err
	}
	defer lock.unlock()
	switch {
	case h.state == removed:
		return ErrClosed
	case !ev.isValid():
		return ev.validate()
	case h.hasPendingNotify(ev):
		return nil
	}
	return h.c.fds.claim(h, ev, false)
}

// Interrupt withdraws a Notify for ev, or makes a Wait for it return nil.
func (h *FD) Interrupt(ev Event) {
	ev.mustBeValid()
	defer h.c.mustLock().unlock()
	if h.hasPendingNotify(ev) {
		h.c.fds.unclaim(h, ev)
	} else {
		h.wakeWaiter(ev, nil)
	}
}

// Tried tells the loop whether a system call for ev made progress. Some
// conditions keep a descriptor ready although the call does not clear them. After
// several readiness events without progress, the loop polls it only every few
// milliseconds, until a call succeeds. Call it on the loop.
func (h *FD) Tried(ev Event, progress bool) {
	if progress {
		h.spuriousWakeupCount = 0
	} else if h.signaled&ev != 0 && h.spuriousWakeupCount < maxSpuriousWakeupCount {
		h.spuriousWakeupCount++
	}
	h.signaled &^= ev
}

// Close is Context.CloseFD, except that a second call returns ErrClosed and
// cannot touch a newer file with the same number.
func (h *FD) Close() error {
	fd, err := h.Disown()
	if err != nil {
		return err
	}
	return h.c.closeNumber(fd)
}

// Disown is Close, except that the descriptor stays open and is the caller's again.
func (h *FD) Disown() (fd int, err error) {
	lock, err := h.c.lock()
	if err != nil {
		return -1, err
	}
	defer lock.unlock()
	if h.state == removed {
		return -1, ErrClosed
	}
	h.c.fds.remove(h)
	return int(h.fd), nil
}

// wakeWaiter ends the wait of the fiber that waits for ev, if there is one.
func (h *FD) wakeWaiter(ev Event, cause error) {
	if co := h.waiters[ev.index()]; co != nil {
		co.wake(cause)
	}
}

func (h *FD) watchFunc(ev Event) func() {
	if h.watches == nil {
		return nil
	}
	return h.watches[ev.index()]
}

func (h *FD) hasPendingNotify(ev Event) bool {
	return h.claimed&ev != 0 && h.waiters[ev.index()] == nil && h.watchFunc(ev) == nil
}

func (h *FD) newBusyError(ev Event) error {
	return fmt.Errorf("%w: something else waits for fd %d to be %v", ErrBusy, h.fd, ev)
}
