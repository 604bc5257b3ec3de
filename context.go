package bartender

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/bartender/bartender/internal/alarm"
	"github.com/bartender/bartender/internal/bubble"
	"github.com/bartender/bartender/internal/clock"
	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/coro"
	"github.com/bartender/bartender/internal/list"
	"github.com/bartender/bartender/internal/sys"
	"github.com/bartender/bartender/internal/yield"
)

type configRef = config.Ref

// A Context is one event loop. Unless a field says otherwise, only the goroutine
// that owns the loop may access it.
type Context struct {
	configRef              // gives the module's other packages access to config
	config       settings  // never changes
	ownership    ownership // which goroutine owns the loop
	clock        *clock.Clock
	slice        clock.TimeSlice // the time limit of the current phase
	fds          fdTable
	alarms       alarm.Heap
	mailbox      mailbox // messages from other goroutines
	sched        scheduler
	turnEndFuncs list.Ring[func()]   // the functions given to AtTurnEnd
	tasks        list.List[taskInfo] // running tasks
	yielder      yield.Yielder       // yields the loop's thread to other goroutines
	selectRand   rand.PCG            // has a fixed seed, so that a run is reproducible
	shutdown     shutdownState
	metrics      loopMetrics
}

const (
	// maxPhaseSteps is the most alarms, posts or fibers that one turn runs.
	maxPhaseSteps = 4096
	// idleTrimInterval is how long unused coroutines and alarm slots are kept after a burst.
	idleTrimInterval = time.Second

	forever = clock.Forever
)

// New returns a Context that is ready to Run. Close releases it.
func New(opts ...Option) (*Context, error) {
	if err := coro.CheckRuntime(); err != nil {
		return nil, fmt.Errorf("bartender: %w", err)
	}
	s, err := applyOptions(opts)
	if err != nil {
		return nil, err
	}
	poller, err := openPoller(s)
	if err != nil {
		return nil, err
	}
	c := &Context{config: s, clock: clock.New(s.Virtual)}
	if s.Poller == nil { // a simulated poller needs no self-pipe
		if err := c.yielder.Open(); err != nil {
			poller.Close()
			return nil, err
		}
	}
	c.fds = fdTable{kernel: s.Kernel, poller: poller}
	c.configRef = config.NewRef(&c.config)
	c.selectRand.Seed(s.Seed, 0)
	c.initSimulation()
	c.slice.Init(c.clock)
	c.alarms.Init()
	c.mailbox.init(poller)
	c.sched.init(c)
	c.metrics.init(c)
	return c, nil
}

// Run makes a Context, runs main in a fiber, and closes the Context when main
// returns. It cancels main when ctx is done; a ctx that can be done counts as
// a Hold. Every Context.Ctx has the values of ctx. The result is main's error,
// joined with any from running or closing.
func Run(ctx context.Context, main func(*Context) error, opts ...Option) (err error) {
	if main == nil {
		return errNilFunc
	}
	c, err := New(opts...)
	if err != nil {
		return err
	}
	var result error
	defer func() {
		closeErr := c.Close()
		err = joinErrors(result, err, closeErr)
	}()
	c.sched.loop.scope.addValues(ctx)
	f := c.Go(func() {
		defer c.Stop()
		result = main(c)
		if c.shutdown.hasBegun() {
			result = replaceCancel(result, ctx.Err()) // cancellation by Close is not a failure
		}
	})
	f.SetName("main")
	if ctx.Err() != nil {
		f.Cancel()
	} else if ctx.Done() != nil {
		c.Hold()
		stop := c.sendWhenDone(ctx, funcMessage(f.Cancel))
		defer stop()
	}
	return c.Run()
}

// Run runs the loop on the calling goroutine. It returns nil after Stop, when
// it may be called again, or when nothing is left: no watch, alarm, fiber,
// task, post, queued write or hold. If all that is left are parked fibers, it
// returns ErrDeadlock with their stacks. A panic in a callback or a fiber
// comes out of Run as a *PanicError.
func (c *Context) Run() error {
	if !c.config.InBubble && bubble.IsInside() {
		return bubble.ErrCreatedOutsideBubble
	}
	return c.runAsOwner(func() error {
		for !c.shouldStop() {
			if !c.isAlive() {
				return c.checkDeadlock()
			}
			if err := c.turn(forever); err != nil {
				return err
			}
		}
		return nil
	})
}

// Step makes one turn, for a host with a loop of its own, and waits up to
// maxWait for something to do. more is false where Run would have returned.
// Between steps the host can sleep on PollFD until NextDeadline.
func (c *Context) Step(maxWait time.Duration) (more bool, err error) {
	err = c.runAsOwner(func() error {
		if !c.isAlive() || c.mailbox.stopRequested.Load() {
			maxWait = 0
		}
		if err := c.turn(max(maxWait, 0)); err != nil {
			return err
		}
		if c.shouldStop() {
			return nil
		}
		more = c.isAlive()
		if !more {
			return c.checkDeadlock()
		}
		return nil
	})
	return more, err
}

// turn is one iteration of the loop. Every phase is bounded, so none starves another.
func (c *Context) turn(maxWait time.Duration) error {
	if err := c.poll(maxWait); err != nil { // 1. wait, unless something is ready
		return err
	}
	now := c.beginTurn()
	c.fds.dispatch()                         // 2. descriptor callbacks
	c.fireAlarms(now)                        // 3. due alarms
	c.mailbox.deliverMessages(&c.slice, now) // 4. functions from other goroutines
	c.sched.runFibers()                      // 5. ready fibers
	for range c.turnEndFuncs.Len() {
		c.turnEndFuncs.Pop()() // 6. the flush of queued writes
	}
	c.endTurn(now)
	return nil
}

// poll collects the events of descriptors. It waits up to maxWait if the turn
// would have no other work.
func (c *Context) poll(maxWait time.Duration) error {
	if c.fds.hasUndelivered() {
		return nil // a panic interrupted the previous dispatch
	}
	c.yieldThread()
	timeout := c.pollTimeout(maxWait)
	if timeout > 0 && c.config.BusyPoll > 0 && !c.isDeterministic() {
		busyPollTime := min(timeout, c.config.BusyPoll)
		if err := c.busyPoll(busyPollTime); err != nil || c.hasReadyWork() {
			return err
		}
		timeout = c.pollTimeout(maxWait - busyPollTime)
	}
	if timeout > 0 {
		defer c.mailbox.endSleep()
		if c.mailbox.beginSleep() {
			return c.fds.poll(min(timeout, sys.MaxPollTimeout))
		}
	}
	// Step must consume a pending wake-up from PollFD, and a simulated poller must be called in every turn.
	if c.fds.registeredCount > 0 || maxWait < forever || c.config.Poller != nil {
		return c.fds.poll(0)
	}
	c.fds.beginBatch()
	return nil
}

// busyPoll polls without sleeping until there is work, or for d.
func (c *Context) busyPoll(d time.Duration) error {
	start := c.clock.Now()
	for now := start; now-start < d && !c.hasReadyWork(); {
		if err := c.fds.poll(0); err != nil {
			return err
		}
		before := now
		now = c.clock.Now()
		c.yielder.RecordWork(before, now)
		c.yieldThread()
	}
	return nil
}

// yieldThread lets other goroutines run if the last turn made one runnable, or if
// the loop has worked for longer than the yield interval without sleeping.
func (c *Context) yieldThread() {
	overdue, wokeGoroutine := c.yielder.IsDue(), c.mailbox.wokeGoroutine
	c.mailbox.wokeGoroutine = false
	switch {
	case overdue && c.tasks.Front() != nil:
		c.yielder.YieldToNetwork()
	case overdue || wokeGoroutine:
		c.yielder.Yield()
	}
}

// pollTimeout returns how long the next poll may wait.
func (c *Context) pollTimeout(maxWait time.Duration) time.Duration {
	if c.hasReadyWork() {
		return 0
	}
	if when, ok := c.alarms.Next(); ok {
		maxWait = min(maxWait, c.realTimeUntil(when))
	}
	if c.sched.pool.excessIdleCount() > 0 || c.alarms.IsSparse() && !c.clock.Virtual() {
		maxWait = min(maxWait, idleTrimInterval)
	}
	return maxWait
}

// beginTurn advances virtual time if the turn has no other work, and returns the time.
func (c *Context) beginTurn() clock.Instant {
	c.metrics.beginTurn()
	if c.clock.Virtual() {
		c.metrics.turnHasWork = c.hasReadyWork() || c.jumpToNextAlarm()
	}
	now := c.clock.Now()
	c.sched.beginTurn(now)
	return now
}

func (c *Context) endTurn(start clock.Instant) {
	if c.metrics.turnHasWork {
		c.clock.RecordActivity()
	}
	c.turnEndFuncs.Trim()
	now := c.clock.Now()
	c.yielder.RecordWork(start, now)
	c.metrics.endTurn(c, now, now-start)
}

// hasReadyWork reports whether the next turn has work that needs no waiting.
func (c *Context) hasReadyWork() bool {
	return c.sched.ready.len > 0 || c.turnEndFuncs.Len() > 0 || c.alarms.HasDue() || c.mailbox.hasWork() || c.fds.hasReadyEvents()
}

// hasExternalEventSource reports whether a descriptor, a task or a Hold can create work.
func (c *Context) hasExternalEventSource() bool {
	return c.fds.claimCount > 0 || c.tasks.Front() != nil || c.mailbox.holdCount.Load() > 0
}

// isAlive reports whether any work is pending or possible. The mailbox is checked
// last, because a goroutine posts before it releases its Hold.
func (c *Context) isAlive() bool {
	return c.sched.ready.len > 0 || c.turnEndFuncs.Len() > 0 || c.alarms.Len() > 0 || c.hasExternalEventSource() || c.mailbox.hasMessages()
}

// shouldStop reports whether the run should end, and consumes a pending Stop.
func (c *Context) shouldStop() bool { return c.mailbox.consumeStop() || c.shutdown.hasBegun() }

// AtTurnEnd calls fn once, as a callback, after the fibers of this turn have
// run. Use it to flush their queued output in one write.
func (c *Context) AtTurnEnd(fn func()) {
	panicIfNil(fn)
	defer c.mustLock().unlock()
	c.turnEndFuncs.Push(fn)
}

// PollFD returns a descriptor that is readable when Step has an event or a
// post to handle, or false on Select, which has none. Ask again after each
// Step: on Epoll it can change once a borrowed descriptor has been closed
// while a duplicate stays open. Any goroutine.
func (c *Context) PollFD() (fd int, ok bool) {
	fd = c.mailbox.pollFD()
	return fd, fd >= 0
}

// NextDeadline returns when Step is next due even if PollFD does not become readable, or
// false if never. Ask again after any other call on the Context.
func (c *Context) NextDeadline() (at time.Time, ok bool) {
	defer c.mustLock().unlock()
	if c.hasReadyWork() {
		return c.Now(), true
	}
	if when, ok := c.alarms.Next(); ok {
		return c.clock.TimeOf(when), true
	}
	return time.Time{}, false
}
