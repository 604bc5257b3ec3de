package contract

import (
	"context"
	"iter"
	"maps"
	"math"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// collectFDErrors passes fd to each call that takes a descriptor, and returns the errors by name.
func collectFDErrors(c *Context, fd int) map[string]error {
	return map[string]error{
		"Watch":         c.Watch(readable, fd, noop),
		"WaitIO":        c.WaitIO(writable, fd),
		"WaitIOTimeout": c.WaitIOTimeout(readable, fd, time.Hour),
		"Read":          extractError(readString(c, fd)),
		"Write":         extractError(c.Write(fd, []byte("x"))),
		"CloseFD":       c.CloseFD(fd),
	}
}

func TestInvalidDescriptorReturnsEBADF(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		closedFD := newReadablePipe(t)
		require.NoError(t, c.WaitIO(readable, closedFD))
		unix.Close(closedFD)
		for _, fd := range []int{closedFD, -1, math.MinInt, 1 << 30, math.MaxInt} {
			for name, err := range collectFDErrors(c, fd) {
				assert.ErrorIs(t, err, unix.EBADF, "%s of %d", name, fd)
			}
			c.Unwatch(readable, fd)
		}
		assertLoopIdle(t, c)
	})
}

func TestDescriptorReusedByPollerIsRejected(t *testing.T) {
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		r, w := newPipe(t)
		unix.Close(r)
		unix.Close(w)
		require.NoError(t, bartender.Run(context.Background(), func(c *Context) error {
			for _, fd := range []int{r, w} {
				require.ErrorContains(t, c.Watch(readable, fd, noop), "reserved by the poller")
				for name, err := range collectFDErrors(c, fd) {
					assert.ErrorIs(t, err, unix.EBADF, name)
				}
			}
			return extractError(bartender.Recv(c, time.After(time.Millisecond))) // the poller's wake-up descriptor still works
		}, backend))
	})
}

func TestNilFunctionsAreRefused(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		for i, err := range []error{
			c.Watch(readable, newReadablePipe(t), nil), c.Post(nil), c.Call(t.Context(), nil), c.Do(nil),
			c.Timeout(time.Second, nil), c.Shield(nil), c.Group(nil), bartender.NewSemaphore(c, 1).Do(nil),
			extractError(bartender.Offload[int](c, nil)), bartender.Run(t.Context(), nil),
			recoverError(func() { c.Go(nil) }),
			recoverError(func() { c.GoPriority(bartender.High, nil) }),
			recoverError(func() { c.Alarm(c.Now(), nil) }),
			recoverError(func() { c.After(0, nil) }),
			recoverError(func() { c.Every(time.Second, nil) }),
			recoverError(func() { c.AtTurnEnd(nil) }),
			recoverError(func() { bartender.StartTask[int](c, nil) }),
			c.Group(func(g *Group) error { return recoverError(func() { g.Go(nil) }) }),
		} {
			assert.ErrorContains(t, err, "nil function", i)
		}
		assertLoopIdle(t, c)
	})
}

func TestArgumentsOutOfRangeAreNamed(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		r := newReadablePipe(t)
		for _, ev := range []bartender.Event{0, readable | writable, 4} {
			for _, err := range []error{c.Watch(ev, r, noop), c.WaitIO(ev, r), recoverError(func() { c.Unwatch(ev, r) })} {
				assert.ErrorContains(t, err, "unknown event")
			}
		}
		for text, err := range map[string]error{
			`no backend "uring"`:        extractError(bartender.New(bartender.WithBackend("uring"))),
			"nil Option":                extractError(bartender.New(nil)),
			"nil Owner":                 extractError(c.Own(r, nil)),
			"unknown Priority(2)":       recoverError(func() { c.GoPriority(2, noop) }),
			"interval must be positive": recoverError(func() { c.Every(0, noop) }),
			"negative Chan":             recoverError(func() { bartender.NewChan[int](c, -1) }),
			"nil pointer":               recoverError(func() { bartender.NewChan[int](c, 0).SendCase(nil) }),
			"limit must be positive":    recoverError(func() { bartender.NewSemaphore(c, 0) }),
			"negative Group":            c.Group(func(g *Group) error { return recoverError(func() { g.SetLimit(-1) }) }),
		} {
			assert.ErrorContains(t, err, text)
		}
	})
}

func TestAWaitOutsideAFiberIsRefused(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		waitingCalls := newWaitingCalls(t, c)
		waitingCalls["Yield"] = c.Yield
		waitingCalls["Shield"] = func() error { return c.Shield(returnNil) }
		checkCalls := func() {
			for name, wait := range waitingCalls {
				assert.Equal(t, bartender.ErrNotInFiber, wait(), name)
			}
		}
		checkCalls()
		c.After(0, func() {
			checkCalls()
			assert.Equal(t, bartender.ErrNotInFiber, c.Call(t.Context(), returnNil))
			assert.Equal(t, bartender.Waker{}, c.Waker())
			assert.NoError(t, c.Err())
			assert.NoError(t, c.Checkpoint())
			c.Stop()
		})
		require.NoError(t, c.Run())
	})
}

// newLoopOnlyCalls returns one call of each kind that is valid only on the loop. A call
// without an error result is wrapped to return its panic value.
func newLoopOnlyCalls(t *testing.T, c *Context, g *Group) map[string]func() error {
	r, ch, f, waker := newReadablePipe(t), bartender.NewChan[int](c, 1), c.Go(noop), c.Waker()
	h := ownFD(t, c, duplicateFD(t, r)).handle
	calls := newWaitingCalls(t, c)
	for name, call := range map[string]func(){
		"Unwatch":         func() { c.Unwatch(readable, r) },
		"Alarm":           func() { c.Alarm(c.Now(), noop) },
		"After":           func() { c.After(0, noop) },
		"Every":           func() { c.Every(1, noop) },
		"DeleteAlarm":     func() { c.DeleteAlarm(bartender.Alarm{}) },
		"Ctx":             func() { c.Ctx() },
		"Spawner":         func() { c.Spawner() },
		"Context.SetName": func() { c.SetName("") },
		"NextDeadline":    func() { c.NextDeadline() },
		"Go":              func() { c.Go(noop) },
		"GoPriority":      func() { c.GoPriority(bartender.Low, noop) },
		"Waker":           func() { c.Waker() },
		"Wake":            func() { waker.Wake() },
		"Cancel":          f.Cancel,
		"Rerun":           f.Rerun,
		"SetName":         func() { f.SetName("") },
		"Chan.Close":      ch.Close,
		"Chan.Len":        func() { ch.Len() },
		"Group.Go":        func() { g.Go(returnNil) },
		"Group.Cancel":    g.Cancel,
		"SetLimit":        func() { g.SetLimit(1) },
		"StartTask":       func() { bartender.StartTask(c, blockUntilCanceled) },
		"AtTurnEnd":       func() { c.AtTurnEnd(noop) },
		"ReportLoss":      func() { c.ReportLoss(errInjected) },
		"Interrupt":       func() { h.Interrupt(readable) },
	} {
		calls[name] = func() error { return recoverError(call) }
	}
	maps.Copy(calls, map[string]func() error{
		"Run": c.Run, "Close": c.Close, "Err": c.Err, "Yield": c.Yield, "Checkpoint": c.Checkpoint, "FD.Close": h.Close,
		"Step":      func() error { return extractError(c.Step(0)) },
		"Watch":     func() error { return c.Watch(readable, r, noop) },
		"CloseFD":   func() error { return c.CloseFD(r) },
		"Shield":    func() error { return c.Shield(returnNil) },
		"TrySend":   func() error { return extractError(ch.TrySend(1)) },
		"TryRecv":   func() error { _, _, err := ch.TryRecv(); return err },
		"TrySelect": func() error { return extractError(c.TrySelect()) },
		"Own":       func() error { return extractError(c.Own(r, &recordingOwner{})) },
		"FD.Wait":   func() error { return h.Wait(readable) },
		"FD.Notify": func() error { return h.Notify(readable) },
	})
	return calls
}

func TestCallFromWrongGoroutineReportsErrWrongGoroutine(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		require.NoError(t, c.Group(func(g *Group) error {
			calls := newLoopOnlyCalls(t, c, g)
			checkCalls := func() {
				for name, call := range calls {
					assert.ErrorIs(t, call(), bartender.ErrWrongGoroutine, name)
				}
			}
			runOnOtherGoroutine(checkCalls) // while this fiber owns the loop
			runInIterator(checkCalls)
			return extractError(bartender.Offload(c, func(context.Context) (int, error) { checkCalls(); return 0, nil }))
		}))
	})
}

// runInIterator calls fn in an iter.Pull coroutine, which is not a fiber.
func runInIterator(fn func()) {
	next, stop := iter.Pull(func(func(int) bool) { fn() })
	defer stop()
	next()
}

func TestCallAndDoAreRefusedInOtherCoroutines(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		checkCalls := func() {
			assert.ErrorIs(t, c.Call(t.Context(), returnNil), bartender.ErrWrongGoroutine)
			assert.ErrorIs(t, c.Do(returnNil), bartender.ErrWrongGoroutine)
		}
		runInIterator(checkCalls)
		require.NoError(t, bartender.Run(t.Context(), func(*Context) error { checkCalls(); return nil }))
	})
}

func TestRunAndStepAreRefusedOnTheLoop(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		assert.ErrorIs(t, c.Run(), bartender.ErrBusy)
		assert.ErrorIs(t, extractError(c.Step(0)), bartender.ErrBusy)
	})
}

func TestANewGoroutineDoesNotInheritTheLoopFromAnEndedOne(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		for range 20 {
			c.Go(noop)
			runOnOtherGoroutine(func() { assert.NoError(t, c.Run()) })
			startGoroutines(4, func(int) { assert.False(t, c.OnLoop()) })()
		}
	})
}

func TestBetweenRunsAnyGoroutineMayMakeCallsThatCannotWait(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		runCount := 0
		startGoroutines(4, func(int) {
			for range 25 {
				c.Go(func() { runCount++ })
				c.After(0, func() { runCount++ })
			}
		})()
		require.NoError(t, c.Run())
		assert.Equal(t, 200, runCount)
	})
}
