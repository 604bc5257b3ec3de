package bartender

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/bartender/bartender/internal/clock"
	"github.com/bartender/bartender/internal/labels"
	"github.com/bartender/bartender/internal/scopectx"
)

// A Priority orders ready fibers: higher first, and first in, first out among
// equals. Under sustained overload a lower-priority fiber still runs within about
// a second.
type Priority int8

// The priorities.
const (
	Low Priority = iota - 1
	Normal
	High
)

// String returns "low", "normal" or "high".
func (p Priority) String() string {
	if p < Low || p > High {
		return fmt.Sprintf("Priority(%d)", int(p))
	}
	return [...]string{"low", "normal", "high"}[p-Low]
}

// A Fiber is a function that runs on the loop and can wait.
type Fiber struct {
	c                 *Context
	body              fiberBody
	co                *coroutine    // nil before the start and after the end
	next              *Fiber        // in a ready queue
	readySince        clock.Instant // on scheduler.queueClock
	name              atomic.Pointer[func() string]
	inherited         inheritedState
	completion        completion
	priority          Priority
	canceled          bool
	requiredExemption shutdownExemption // to keep running during Close
}

// A fiberBody is what a fiber runs: a plain function, a member of a Group, or a Call.
type fiberBody interface {
	run()
	// funcName returns the name of the user's function. Any goroutine may call it.
	funcName() string
}

type funcBody func()

func (fn funcBody) run()             { fn() }
func (fn funcBody) funcName() string { return funcName(fn) }

// An inheritedState is what a new fiber copies from the fiber or callback that starts it.
type inheritedState struct {
	values         *scopectx.Values
	labels         labels.Set
	containsGoexit bool
}

func (c *Context) captureInheritedState() inheritedState {
	co := c.sched.running
	return inheritedState{co.values(), labels.Current(), co.fiber != nil && co.fiber.inherited.containsGoexit}
}

// Go queues fn to run in a new fiber, at the calling fiber's priority or else
// at Normal. The new fiber has its creator's profiler labels and the values of its
// creator's Ctx. It does not share its creator's cancellation; those of a Group do.
// After the Context has closed, fn never runs.
func (c *Context) Go(fn func()) *Fiber {
	defer c.mustLock().unlock()
	parent := c.sched.running
	return c.spawn(parent.priority(), c.captureInheritedState(), parent.requiredExemption(), fn)
}

// GoPriority is Go at priority p, which the fiber keeps across its waits.
func (c *Context) GoPriority(p Priority, fn func()) *Fiber {
	if p < Low || p > High {
		panic(fmt.Errorf("bartender: unknown %v", p))
	}
	defer c.mustLock().unlock()
	return c.spawn(p, c.captureInheritedState(), c.sched.running.requiredExemption(), fn)
}

// Spawner returns a function like Go, whose fibers have Normal priority and the
// values and labels of Spawner's caller, wherever on the loop they are made. It
// is for a server that starts its handlers in callbacks.
func (c *Context) Spawner() (spawn func(fn func()) *Fiber) {
	defer c.mustLock().unlock()
	inherited, exemption := c.captureInheritedState(), c.sched.running.requiredExemption()
	return func(fn func()) *Fiber {
		defer c.mustLock().unlock()
		return c.spawn(Normal, inherited, exemption, fn)
	}
}

func (c *Context) spawn(p Priority, inherited inheritedState, exemption shutdownExemption, fn func()) *Fiber {
	panicIfNil(fn)
	f := &Fiber{c: c, body: funcBody(fn), inherited: inherited, priority: p, requiredExemption: exemption}
	f.start()
	return f
}

// Rerun queues the function of a fiber that has ended to run again, no longer
// cancelled. Unlike Go it allocates nothing. It panics if f has not ended.
func (f *Fiber) Rerun() {
	defer f.c.mustLock().unlock()
	if !f.completion.done {
		panic(fmt.Errorf("%w: Rerun of a fiber that has not ended", ErrBusy))
	}
	f.start()
}

func (f *Fiber) start() {
	c := f.c
	f.canceled = !c.shutdown.admitWork(f.requiredExemption)
	f.completion.done = c.shutdown.stage == stageClosed
	if !f.completion.done {
		c.sched.addFiber(f)
	}
}

// Wait returns nil once f has ended. Can wait.
func (f *Fiber) Wait() error { return f.completion.wait(f.c, inFiberWait) }

// Cancel makes the wait that f is in, and every later one, fail with
// ErrCanceled. A fiber cancelled before it starts still runs.
func (f *Fiber) Cancel() {
	defer f.c.mustLock().unlock()
	if f.canceled {
		return
	}
	f.canceled = true
	if f.co != nil {
		f.co.updateCanceled()
	}
}

// ContainGoexit makes runtime.Goexit in f end only f, and returns f. Fibers that
// f starts afterwards inherit this. By default Goexit also ends the goroutine that
// called Run, so that t.FailNow in a fiber ends the test.
func (f *Fiber) ContainGoexit() *Fiber {
	defer f.c.mustLock().unlock()
	f.inherited.containsGoexit = true
	return f
}

// SetName sets what Context.Fibers and the Context's reports call f, and returns f.
func (f *Fiber) SetName(name string) *Fiber { return f.SetNameFunc(func() string { return name }) }

// SetNameFunc is SetName for a name that changes, or that is costly to make. Any
// goroutine may call name, at any time.
func (f *Fiber) SetNameFunc(name func() string) *Fiber {
	if name == nil {
		panic(errNilFunc)
	}
	defer f.c.mustLock().unlock()
	f.name.Store(&name)
	return f
}

// SetName names the running fiber, until it ends. In a callback it does nothing.
func (c *Context) SetName(name string) {
	defer c.mustLock().unlock()
	if co := c.sched.running; co.fiber != nil {
		co.debugInfo.name.Store(&name)
	}
}

// Err returns ErrCanceled if the running fiber is cancelled or inside an
// expired Timeout, and nil if not, or in a callback.
func (c *Context) Err() error {
	lock, err := c.lock()
	if err != nil {
		return err
	}
	defer lock.unlock()
	return c.sched.running.cancelErr()
}

// Yield lets the loop make a turn, and ready fibers of the same or a higher
// priority run. Can wait.
func (c *Context) Yield() error {
	co, err := c.beginSuspendingCall()
	if err != nil {
		return err
	}
	if err := co.checkThreadLock(); err != nil {
		return err
	}
	co.prepareYield()
	co.Switch(nil)
	return co.cancelErr()
}

// Sleep returns nil after d has passed. Can wait.
func (c *Context) Sleep(d time.Duration) error {
	co, err := c.beginSuspendingCall()
	if err != nil {
		return err
	}
	alarm := c.alarms.Add(c.clock.FromNow(d), 0, co.wakeWithTimeout)
	err = co.park(parked, inSleep)
	if err == ErrTimeout {
		return nil
	}
	c.alarms.Delete(alarm)
	return err
}
