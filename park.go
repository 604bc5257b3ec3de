package bartender

import (
	"github.com/bartender/bartender/internal/clock"
	"github.com/bartender/bartender/internal/goid"
)

// A waitState specifies what can end a fiber's wait. Every wait calls park, and the
// first of any number of causes to call wake ends it.
//
//	runnable ── park ──► parked, parkedForWaker or parkedUninterruptible ── wake ──► runnable
//	runnable ── Waker.Wake ──► wokenEarly ── Park, or any other wait ──► runnable
type waitState uint8

const (
	runnable              waitState = iota // running or ready
	wokenEarly                             // runnable, and its next Park returns immediately
	parked                                 // until the awaited event or a cancellation
	parkedForWaker                         // in Park: until a Waker, or a cancellation
	parkedUninterruptible                  // until the awaited event, even if cancelled
)

// A waitRecord describes a coroutine's current or latest wait.
type waitRecord struct {
	state      waitState
	reason     waitReason
	generation uint64        // of the next Park; a Waker with another generation is stale
	since      clock.Instant // the start of the wait, on scheduler.queueClock
	cause      error         // the argument of wake
}

func (w *waitRecord) isParked() bool { return w.state >= parked }

// reset ends the wait, and makes existing Wakers stale.
func (w *waitRecord) reset() {
	w.state = runnable
	w.generation++
}

// park stops co until wake, and returns the cause. The caller has checked for
// cancellation.
//
// It must stay small enough to be inlined: after a switch, the processor
// mispredicts the return of every frame between there and the user's code.
func (co *coroutine) park(state waitState, reason waitReason) error {
	co.wait.state, co.wait.reason = state, reason
	co.Switch(nil) // to the result of scheduler.selectSwitchTarget
	return co.wait.cause
}

// wake ends co's wait with cause, and reports whether it was the first cause.
func (co *coroutine) wake(cause error) bool {
	if !co.wait.isParked() {
		return false
	}
	co.wait.reset()
	co.wait.cause = cause
	co.sched.enqueue(co.fiber)
	return true
}

// failWaitUnderThreadLock is called when the thread lock of co does not allow the
// switch that co has begun. If co is in a wait that can fail, it ends that wait
// and reports true. Otherwise it drops the lock.
func (co *coroutine) failWaitUnderThreadLock() bool {
	if !co.wait.isParked() || co.wait.state == parkedUninterruptible {
		co.sched.dropThreadLocks()
		return false
	}
	co.wait.reset()
	co.wait.cause = errThreadLocked
	return true
}

// checkThreadLock precedes a switch that failWaitUnderThreadLock cannot fail.
func (co *coroutine) checkThreadLock() error {
	if !co.sched.pool.set.CanSwitch() {
		return errThreadLocked
	}
	return nil
}

// dropThreadLocks makes a switch possible where the runtime would end the process.
func (s *scheduler) dropThreadLocks() {
	if !s.pool.set.CanSwitch() {
		s.c.Logger().Error("bartender: a fiber or callback did not call runtime.UnlockOSThread; the thread was unlocked and will be reused")
		s.pool.set.DropThreadLocks()
	}
}

// prepareYield makes co's next switch a yield to the rest of the loop and to the other
// ready fibers.
func (co *coroutine) prepareYield() {
	co.lastYieldTurn, co.wait.reason = co.sched.turn, notWaiting
	co.sched.enqueue(co.fiber)
}

// currentCoroutine returns the coroutine of the calling fiber.
func (c *Context) currentCoroutine() (*coroutine, error) {
	if !c.OnLoop() || c.sched.running.fiber == nil {
		return nil, c.notInFiberError()
	}
	return c.sched.running, nil
}

// beginWaitingCall begins a call that can wait, and yields if the fiber is over its budget.
func (c *Context) beginWaitingCall() (*coroutine, error) {
	if !c.OnLoop() || c.sched.running.fiber == nil {
		return nil, c.notInFiberError()
	}
	co := c.sched.running
	if c.sched.countCall() && c.sched.isOverBudget() {
		co.forceYield()
	}
	return co, co.cancelErr()
}

// beginSuspendingCall is beginWaitingCall for a call that always suspends a fiber that
// is not cancelled. A forced yield before it would suspend the fiber twice.
func (c *Context) beginSuspendingCall() (*coroutine, error) {
	if !c.OnLoop() || c.sched.running.fiber == nil {
		return nil, c.notInFiberError()
	}
	co := c.sched.running
	if co.canceled {
		return co, co.checkpoint()
	}
	c.sched.countStep()
	return co, nil
}

// Checkpoint begins an operation that can wait but may not have to. It yields
// if the fiber has made 1,024 such calls without waiting, or has kept the other
// fibers waiting for 5 ms. Then it returns ErrCanceled if the fiber is
// cancelled. In a callback it returns nil. Can wait.
func (c *Context) Checkpoint() error {
	if !c.OnLoop() {
		return c.notInFiberError()
	}
	return c.sched.running.checkpoint()
}

func (co *coroutine) checkpoint() error {
	if co.fiber != nil && co.sched.countCall() && co.sched.isOverBudget() {
		co.forceYield()
	}
	return co.cancelErr()
}

// forceYield suspends a fiber that is over its budget. It does nothing inside a cgo
// callback, whose C caller may hold locks, or if a thread lock prevents the switch.
func (co *coroutine) forceYield() {
	if co.sched.pool.set.CanSwitch() && !goid.InCgoCallback() {
		co.prepareYield()
		co.Switch(nil)
	}
}

func (co *coroutine) cancelErr() error {
	if co.canceled {
		return ErrCanceled
	}
	return nil
}

// A Waker ends one Park of one fiber. It may be copied, and is harmless once
// that Park is over. The zero Waker wakes nothing.
type Waker struct {
	co         *coroutine
	generation uint64
}

// Waker returns a Waker for the calling fiber's next Park. Any other wait
// before that Park makes it stale. In a callback it returns the zero Waker.
func (c *Context) Waker() Waker {
	defer c.mustLock().unlock()
	co := c.sched.running
	if co.fiber == nil {
		return Waker{}
	}
	return Waker{co, co.wait.generation}
}

// Wake makes the fiber's Park return nil, and reports whether it did: false
// means that the wait had ended already, so what was to be handed over still
// belongs to the caller.
func (w Waker) Wake() (woke bool) {
	co := w.co
	if co == nil {
		return false
	}
	defer co.sched.c.mustLock().unlock()
	switch {
	case w.generation != co.wait.generation:
		return false
	case co.wait.state == runnable:
		co.wait.state = wokenEarly
		return true
	case co.wait.state == parkedForWaker:
		return co.wake(nil)
	}
	return false
}

// Park returns nil when a Waker taken for it is woken, or ErrCanceled if
// cancellation comes first. Can wait.
func (c *Context) Park() error {
	co, err := c.currentCoroutine()
	switch {
	case err != nil:
		return err
	case co.wait.state == wokenEarly:
	case co.canceled:
		err = ErrCanceled
	default:
		co.sched.countStep()
		return co.park(parkedForWaker, inPark)
	}
	co.wait.reset()
	_ = c.Checkpoint() // a cancellation no longer changes the result
	return err
}
