package bartender

// A Cond is a condition variable for the fibers of one Context. It needs no lock,
// because no other fiber runs between a test of the condition and the call of Wait.
// Another fiber can run before Wait returns, so test the condition in a loop.
type Cond struct {
	c       *Context
	waiters waitQueue
}

// NewCond returns a Cond for the fibers of c. Any goroutine.
func NewCond(c *Context) *Cond { return &Cond{c: c} }

// Wait returns nil once Signal or Broadcast wakes the calling fiber, or ErrCanceled
// if cancellation comes first. A call that fails has consumed no Signal. Can wait.
func (cond *Cond) Wait() error {
	co, err := cond.c.currentCoroutine()
	switch {
	case err != nil:
		return err
	case co.canceled:
		_ = co.checkpoint()
		return ErrCanceled
	}
	// There is no checkpoint here: a Signal during its yield would be lost.
	co.sched.countStep()
	return cond.waiters.wait(co, parked, inCondWait)
}

// Signal wakes the fiber that has waited longest, if there is one.
func (cond *Cond) Signal() {
	defer cond.c.mustLock().unlock()
	cond.waiters.wakeOne()
}

// Broadcast wakes every waiting fiber, in the order in which they began to wait.
func (cond *Cond) Broadcast() {
	defer cond.c.mustLock().unlock()
	cond.waiters.wakeAll()
}
