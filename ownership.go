package bartender

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/bartender/bartender/internal/goid"
)

// ownership records which goroutine owns the loop. During a run that is the caller
// of Run or the coroutine of the running fiber. Between runs it is the goroutine
// that has locked mu.
type ownership struct {
	goroutine atomic.Uintptr // from goid.Current, or zero if there is no owner
	mu        sync.Mutex
	inRun     bool          // written by the owner, with mu locked
	runDone   chan struct{} // under mu; if not nil, closed at the end of this run
}

// tryAcquire makes the caller the owner, unless a run is in progress.
func (o *ownership) tryAcquire() bool {
	o.mu.Lock()
	if o.inRun {
		o.mu.Unlock()
		return false
	}
	o.goroutine.Store(goid.Current())
	return true
}

func (o *ownership) release() {
	o.goroutine.Store(0)
	o.mu.Unlock()
}

// beginRun follows tryAcquire, and keeps the ownership without mu until endRun.
func (o *ownership) beginRun() {
	o.inRun = true
	o.mu.Unlock()
}

func (o *ownership) endRun() {
	o.mu.Lock()
	o.inRun = false
	if o.runDone != nil {
		close(o.runDone)
		o.runDone = nil
	}
	o.release()
}

// runDoneChannel returns a channel that is closed when the current run ends, or nil
// if there is no run.
func (o *ownership) runDoneChannel() <-chan struct{} {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.inRun && o.runDone == nil {
		o.runDone = make(chan struct{})
	}
	return o.runDone
}

// OnLoop reports whether the caller owns the loop, as a callback or a fiber
// of c does. Any goroutine.
func (c *Context) OnLoop() bool { return c.ownership.goroutine.Load() == goid.Current() }

// A loopLock is the result of Context.lock. c is nil if the caller was OnLoop.
type loopLock struct{ c *Context }

// lock makes the caller the owner of the loop until unlock, if it is not OnLoop
// already. During a run, it fails on every other goroutine. Each method that
// cannot wait begins with lock or mustLock.
func (c *Context) lock() (loopLock, error) {
	return callInlined(func() (loopLock, error) {
		if c.OnLoop() {
			return loopLock{}, nil
		}
		return c.lockSlow()
	})
}

// mustLock is lock for methods that return no error.
func (c *Context) mustLock() loopLock {
	lock, _ := callInlined(func() (loopLock, error) {
		if c.OnLoop() {
			return loopLock{}, nil
		}
		return c.mustLockSlow()
	})
	return lock
}

// callInlined calls fn. Two direct calls exceed the compiler's inlining budget,
// but a function literal that is called once has a budget of its own.
func callInlined(fn func() (loopLock, error)) (loopLock, error) { return fn() }

func (c *Context) lockSlow() (loopLock, error) {
	acquired := c.ownership.tryAcquire()
	if !acquired {
		return loopLock{}, ErrWrongGoroutine
	}
	return loopLock{c}, nil
}

func (c *Context) mustLockSlow() (loopLock, error) {
	lock, err := c.lockSlow()
	if err != nil {
		panic(err)
	}
	return lock, nil
}

func (l loopLock) unlock() {
	if l.c != nil {
		l.c.unlockSlow()
	}
}

//go:noinline
func (c *Context) unlockSlow() {
	c.metrics.publish(c)
	c.ownership.release()
}

// notInFiberError returns the error for a wait by a caller that is not a fiber of c.
func (c *Context) notInFiberError() error {
	lock, err := c.lock()
	if err != nil {
		return err
	}
	lock.unlock()
	return ErrNotInFiber
}

// runAsOwner runs body as a run: the calling goroutine owns the loop, and fibers
// can be resumed. The clean-up is deferred because a fiber's runtime.Goexit
// ends this goroutine too.
func (c *Context) runAsOwner(body func() error) (err error) {
	if c.OnLoop() {
		return fmt.Errorf("%w: Run or Step called on the loop", ErrBusy)
	}
	if err := c.beginRun(); err != nil {
		return err
	}
	defer c.endRun()
	defer func() {
		if v := recover(); v != nil {
			panic(newPanicError(v))
		}
	}()
	if !c.shutdown.hasBegun() {
		err = body()
	}
	if c.shutdown.hasBegun() {
		err = joinErrors(err, c.finishClose())
	}
	return err
}

func (c *Context) beginRun() error {
	acquired := c.ownership.tryAcquire()
	if !acquired {
		return fmt.Errorf("%w: the Context is running", ErrWrongGoroutine)
	}
	if c.shutdown.stage == stageClosed {
		c.ownership.release()
		return ErrClosed
	}
	canSwitch := c.sched.pool.set.Enter()
	if !canSwitch {
		c.ownership.release()
		return fmt.Errorf("%w: the Context's parked fibers need the same thread lock as its last run had", ErrWrongGoroutine)
	}
	c.ownership.beginRun()
	c.mailbox.endSleep()
	c.clock.RecordActivity()
	c.sched.beginRun()
	c.notifySimulator(true)
	return nil
}

func (c *Context) endRun() {
	c.sched.endRun(c.shutdown.stage == stageClosed)
	c.mailbox.endRun()
	c.metrics.publish(c)
	c.ownership.endRun()
	c.notifySimulator(false)
}
