package contract

import (
	"context"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// stepUntilParked calls c.Step until no work is ready, so that every fiber has parked or ended.
func stepUntilParked(t *testing.T, c *Context) {
	for {
		if at, ok := c.NextDeadline(); !ok || at.After(c.Now()) {
			return
		}
		release := c.Hold()
		require.NoError(t, extractError(c.Step(0)))
		defer release()
	}
}

func TestCloseEndsEveryKindOfWait(t *testing.T) {
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		c := looptest.New(t, backend)
		results := map[string]error{}
		waitingCalls := newWaitingCalls(t, c)
		for name := range waitingCalls {
			wait := newWaitingCalls(t, c)[name] // separate descriptors and channels for each fiber
			stepUntilParked(t, c)               // so that the semaphore is acquired before wait runs
			c.Go(func() { results[name] = wait() })
		}
		stepUntilParked(t, c)
		require.Empty(t, results)
		require.NoError(t, c.Close())
		for name := range waitingCalls {
			assert.Equal(t, bartender.ErrCanceled, results[name], name)
		}
	})
}

func TestCloseRunsAcceptedPostsAndFibersButNoWatch(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		var tr eventTrace
		require.NoError(t, c.Watch(readable, newReadablePipe(t), tr.newRecorder("watch")))
		require.NoError(t, c.Post(tr.newRecorder("post")))
		c.After(time.Hour, tr.newRecorder("alarm"))
		c.Go(func() { tr.record(c.Err().Error()); c.AtTurnEnd(tr.newRecorder("flush")) })
		require.NoError(t, c.Close())
		assert.Equal(t, eventTrace{"post", "context canceled", "flush"}, tr)
	})
}

func TestAClosedContextRefusesWork(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		require.NoError(t, c.Close())
		r := newReadablePipe(t)
		for _, err := range []error{
			c.Run(), extractError(c.Step(0)), c.Post(noop), c.Call(t.Context(), returnNil), c.Watch(readable, r, noop),
			extractError(readString(c, r)), extractError(bartender.StartTask(c, blockUntilCanceled).Value()),
		} {
			assert.Equal(t, bartender.ErrClosed, err)
		}
		assert.NoError(t, c.Go(func() { t.Error("unexpected call of the function") }).Wait())
		c.Stop()
		c.Hold()()
		_, ok := c.PollFD()
		assert.False(t, ok)
		assert.NoError(t, c.CloseFD(r))
	})
}

func TestCloseOnTheLoopIsFinishedByRun(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		var tr eventTrace
		c.Hold()
		c.Go(func() { defer tr.record("unwound"); _ = c.Park() })
		c.Go(func() { assert.NoError(t, c.Close()); tr.record("returned") })
		require.NoError(t, c.Run())
		assert.Equal(t, eventTrace{"returned", "unwound"}, tr)
		assert.Equal(t, bartender.ErrClosed, c.Run())
	})
}

func TestCloseFailsPendingAndRunningCalls(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		results := make(chan error)
		call := func(fn func() error) { results <- c.Call(context.Background(), fn) }
		go call(c.Park)
		waitForPost(t, c)
		require.ErrorIs(t, c.Run(), bartender.ErrDeadlock)
		go call(func() error { t.Error("unexpected call of the function"); return nil })
		waitForPost(t, c)
		require.NoError(t, c.Close())
		assert.Equal(t, bartender.ErrClosed, <-results)
		assert.Equal(t, bartender.ErrClosed, <-results)
	})
}

func TestShieldedCleanupFinishesWithinGracePeriod(t *testing.T) {
	for name, cleanup := range map[string]func(c *Context, closing <-chan int) error{
		"Sleep": func(c *Context, _ <-chan int) error { return c.Sleep(time.Millisecond) },
		"Recv":  func(c *Context, closing <-chan int) error { return extractError(bartender.Recv(c, closing)) },
		"Offload": func(c *Context, closing <-chan int) error {
			return extractError(bartender.Offload(c, func(ctx context.Context) (int, error) { return <-closing, ctx.Err() }))
		},
		"Group": func(c *Context, closing <-chan int) (err error) {
			_ = c.Group(func(g *Group) error {
				g.Go(func() error { _, err = bartender.Recv(c, closing); return err })
				return nil
			})
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			runWithContext(t, func(t *testing.T, c *Context) {
				closing := make(chan int, 2)
				startedBeforeErr, startedAfterErr := errInjected, errInjected
				runShielded := func() error { return c.Shield(func() error { return cleanup(c, closing) }) }
				c.Go(func() { startedBeforeErr = runShielded() })
				c.Go(func() {
					_ = c.Park()
					c.After(time.Millisecond, func() { closing <- 1; closing <- 2 })
					startedAfterErr = runShielded()
				})
				stepUntilParked(t, c)
				require.NoError(t, c.Close())
				assert.NoError(t, startedBeforeErr)
				assert.NoError(t, startedAfterErr)
			}, bartender.WithGrace(time.Minute))
		})
	}
}

func TestCloseCancelsAndReportsShieldedFibersAfterGracePeriod(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		results := map[string]error{}
		for _, name := range []string{"Park", "Group", "Offload"} {
			wait := newWaitingCalls(t, c)[name]
			c.Go(func() { results[name] = c.Shield(wait) }).SetName("shielded " + name)
		}
		stepUntilParked(t, c)
		err := c.Close()
		assert.ErrorIs(t, err, bartender.ErrTimeout)
		assert.ErrorContains(t, err, "shielded Park")
		assert.ErrorContains(t, err, "helpers_test.go")
		assert.Equal(t, map[string]error{
			"Park": bartender.ErrCanceled, "Group": bartender.ErrCanceled, "Offload": bartender.ErrCanceled,
		}, results)
	}, bartender.WithGrace(5*time.Millisecond))
}

func TestCloseTimesOutOnTaskThatIgnoresCancellation(t *testing.T) {
	c := newContext(t, bartender.WithGrace(time.Millisecond))
	unblock := make(chan int)
	defer close(unblock)
	bartender.StartTask(c, func(context.Context) (int, error) { return <-unblock, nil })
	assert.ErrorContains(t, c.Close(), "0 fibers and 1 tasks had not ended")
}

func TestCloseWithNoGraceStillLetsFibersUnwind(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		unwound := false
		c.Go(func() { _ = c.Park(); unwound = true })
		stepUntilParked(t, c)
		assert.NoError(t, c.Close())
		assert.True(t, unwound)
	}, bartender.WithGrace(0))
}

func TestPanicInCleanupDoesNotPreventOtherCleanups(t *testing.T) {
	log, logger := looptest.NewLog()
	runWithContext(t, func(t *testing.T, c *Context) {
		unwoundCount := 0
		for range 4 {
			c.Go(func() { _ = c.Park(); unwoundCount++; panic(errInjected) })
		}
		stepUntilParked(t, c)
		assert.ErrorIs(t, recoverError(func() { _ = c.Close() }), errInjected)
		assert.Equal(t, 4, unwoundCount)
		assert.Equal(t, bartender.ErrClosed, c.Run())
		require.Len(t, log, 3)
		for range 3 {
			assert.Contains(t, <-log, "injected failure")
		}
	}, logger)
}
