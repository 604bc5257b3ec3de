package contract

import (
	"context"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// runWithSecondContext runs test in a fiber of c while other runs on another goroutine.
func runWithSecondContext(t *testing.T, test func(t *testing.T, c, other *Context)) {
	runInFiber(t, func(t *testing.T, c *Context) {
		other := looptest.New(t)
		looptest.RunInBackground(t, other)
		test(t, c, other)
	})
}

func TestCallOnRunsOnTheOtherLoopWhileOnlyTheCallerWaits(t *testing.T) {
	runWithSecondContext(t, func(t *testing.T, c, other *Context) {
		assert.Equal(t, errInjected, c.CallOn(other, func() error {
			assert.True(t, other.OnLoop())
			return other.CallOn(c, func() error { // succeeds only if c's loop is not blocked
				assert.True(t, c.OnLoop())
				return c.CallOn(c, func() error { return errInjected })
			})
		}))
		assertPanicPropagates(t, func() { _ = c.CallOn(other, func() error { raisePanic(); return nil }) })
		assert.ErrorContains(t, c.CallOn(other, nil), "nil function")
		assert.ErrorContains(t, c.CallOn(nil, returnNil), "nil Context")
	})
}

func TestCallOnPassesValuesDeadlineAndCancellationAndWaitsForItsFunction(t *testing.T) {
	runWithSecondContext(t, func(t *testing.T, c, other *Context) {
		require.NoError(t, c.Call(withKey(context.Background(), "request"), func() error {
			return c.Timeout(time.Hour, func() error {
				expected, _ := c.Ctx().Deadline()
				return c.CallOn(other, func() error {
					actual, _ := other.Ctx().Deadline()
					assert.WithinDuration(t, expected, actual, 0)
					assert.True(t, hasKey(other.Ctx(), "request"))
					return nil
				})
			})
		}))

		started, cleanedUp := make(chan int, 1), false
		caller := startFiber(c, func() error {
			return c.CallOn(other, func() error {
				started <- 1
				err := other.Park()
				cleanedUp = other.Shield(func() error { return other.Sleep(time.Millisecond) }) == nil
				return err
			})
		})
		require.NoError(t, extractError(bartender.Recv(c, started)))
		caller.Cancel()
		assert.Equal(t, bartender.ErrCanceled, caller.waitForResult())
		assert.True(t, cleanedUp)
		assert.Equal(t, bartender.ErrTimeout, c.Timeout(time.Millisecond, func() error { return c.CallOn(other, other.Park) }))
	})
}

func TestCallOnStoppedLoopIsCancelableAndFailsOnClose(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		other := looptest.New(t)
		call := func() error {
			return c.CallOn(other, func() error { t.Error("unexpected call of the function"); return nil })
		}
		assert.Equal(t, bartender.ErrTimeout, c.Timeout(time.Millisecond, call))
		pending := startFiber(c, call)
		runOnOtherGoroutine(func() { assert.NoError(t, other.Close()) })
		assert.Equal(t, bartender.ErrClosed, pending.waitForResult())
		assert.Equal(t, bartender.ErrClosed, call())
	})
}

func TestSendPreservesOrderAndWaitsWhileChannelIsFull(t *testing.T) {
	runWithSecondContext(t, func(t *testing.T, c, other *Context) {
		ch, sentCount := make(chan int, 4), 0
		sender := startFiber(c, func() (err error) {
			for ; sentCount < 1000 && err == nil; sentCount++ {
				err = bartender.Send(c, ch, sentCount)
			}
			return err
		})
		require.NoError(t, c.Sleep(time.Millisecond))
		assert.Equal(t, cap(ch), sentCount)
		require.NoError(t, c.CallOn(other, func() error {
			for expected := range 1000 {
				actual, err := bartender.Recv(other, ch)
				if err != nil || actual != expected {
					return errInjected
				}
			}
			return nil
		}))
		assert.NoError(t, sender.waitForResult())
	})
}

func TestASendThatFailsHasSentNothing(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		for range 100 {
			ch := make(chan int, 1)
			ch <- 0
			f := startFiber(c, func() error { return bartender.Send(c, ch, 1) })
			f.Cancel()
			<-ch
			err := f.waitForResult()
			require.Equal(t, err == nil, len(ch) == 1)
		}
	})
}

// Without Context.yieldThread, the goroutine would run only when the runtime preempts
// the loop. Go's scheduler ignores one yield in 61, so up to maxFailures attempts may fail.
func TestBusyLoopRunsNewGoroutineWithinAFewTurns(t *testing.T) {
	const attemptCount, maxFailures = 20, 3
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		failureCount := 0
		for range attemptCount { // each has its own Context, so that no earlier yield causes a backoff
			require.NoError(t, bartender.Run(context.Background(), func(c *Context) error {
				var ran atomic.Bool
				bartender.StartTask(c, func(context.Context) (int, error) { ran.Store(true); return 0, nil })
				yieldTurns(t, c, 3)
				if !ran.Load() {
					failureCount++
				}
				return nil
			}, backend))
		}
		assert.LessOrEqual(t, failureCount, maxFailures)
	})
}
