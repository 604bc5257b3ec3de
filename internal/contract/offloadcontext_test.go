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

type offloadKey string

func getOffloadedContext(t *testing.T, ctx context.Context, c *bartender.Context) context.Context {
	merged, err := bartender.OffloadContext(ctx, c, func(merged context.Context) (context.Context, error) { return merged, nil })
	require.NoError(t, err)
	return merged
}

func blockUntilContextDone(ctx context.Context) (struct{}, error) {
	derived, cancel := context.WithCancel(ctx)
	defer cancel()
	<-derived.Done()
	return struct{}{}, derived.Err()
}

func TestOffloadContextMergesValuesAndDeadlines(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		fiberValues := context.WithValue(context.WithValue(context.Background(), offloadKey("fiber"), 1), offloadKey("both"), 1)
		fiberValues, cancel := context.WithTimeout(fiberValues, 2*time.Hour)
		defer cancel()
		require.NoError(t, c.Call(fiberValues, func() error {
			for timeout, expected := range map[time.Duration]time.Duration{time.Hour: time.Hour, 3 * time.Hour: 2 * time.Hour} {
				ctx, cancel := context.WithTimeout(context.WithValue(context.Background(), offloadKey("both"), 2), timeout)
				merged := getOffloadedContext(t, ctx, c)
				assert.Equal(t, []any{1, 2}, []any{merged.Value(offloadKey("fiber")), merged.Value(offloadKey("both"))})
				deadline, _ := merged.Deadline()
				assert.WithinDuration(t, time.Now().Add(expected), deadline, time.Minute)
				assert.NoError(t, merged.Err(), "the return of OffloadContext does not end the context")
				cancel()
				assert.Equal(t, context.Canceled, merged.Err())
			}
			return nil
		}))
	})
}

func TestOffloadContextKeepsTheCancellationCause(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		ctx, cancel := context.WithCancelCause(context.Background())
		merged := getOffloadedContext(t, ctx, c)
		assert.NoError(t, context.Cause(merged))
		cancel(assert.AnError)
		assert.Equal(t, assert.AnError, context.Cause(merged))
	})
}

func TestOffloadContextEndsWithEitherContext(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		ctx, cancel := context.WithCancel(context.Background())
		for _, ctx := range []context.Context{ctx, context.Background()} {
			assert.ErrorIs(t, c.Timeout(time.Millisecond, func() error {
				_, err := bartender.OffloadContext(ctx, c, blockUntilContextDone)
				return err
			}), bartender.ErrTimeout)
		}
		c.After(time.Millisecond, cancel)
		_, err := bartender.OffloadContext(ctx, c, blockUntilContextDone)
		assert.Equal(t, context.Canceled, err)
		assert.NoError(t, c.Err(), "ctx does not cancel the fiber")
		_, err = bartender.OffloadContext(ctx, c, func(context.Context) (int, error) { panic("ran with a context that is done") })
		assert.Equal(t, context.Canceled, err)

		ctx, cancel = context.WithTimeout(context.Background(), time.Millisecond)
		defer cancel()
		_, err = bartender.OffloadContext(ctx, c, blockUntilContextDone)
		assert.Equal(t, context.DeadlineExceeded, err)
	})
}

func TestOffloadContextRegistersOnceWithALongLivedContext(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		first := getOffloadedContext(t, t.Context(), c)
		second := getOffloadedContext(t, context.WithValue(t.Context(), offloadKey("a"), 1), c)
		assert.Equal(t, first.Done(), second.Done())
		assert.Equal(t, []any{nil, 1}, []any{first.Value(offloadKey("a")), second.Value(offloadKey("a"))})
	})
}

func TestAbandonedTaskDoesNotKeepRunAlive(t *testing.T) {
	release := make(chan struct{})
	defer close(release)
	require.NoError(t, bartender.Run(t.Context(), func(c *bartender.Context) error {
		task := bartender.StartTask(c, func(context.Context) (int, error) { <-release; return 1, nil })
		c.After(0, task.Abandon)
		value, err := task.Value()
		assert.Zero(t, value)
		assert.Equal(t, bartender.ErrCanceled, err)

		finished := bartender.StartTask(c, func(context.Context) (int, error) { return 2, nil })
		_, _ = finished.Value()
		finished.Abandon()
		value, err = finished.Value()
		assert.Equal(t, 2, value)
		return err
	}))
}

func TestCancelScopeCancelsOnlyTheCurrentRun(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		var scope bartender.CancelScope
		for range 2 {
			scope.Cancel()
			assert.Equal(t, bartender.ErrCanceled, scope.Run(c, func() error {
				ctx := c.Ctx()
				assert.NoError(t, ctx.Err())
				assert.Equal(t, bartender.ErrBusy, scope.Run(c, c.Yield))
				c.After(0, scope.Cancel)
				err := c.Sleep(time.Hour)
				assert.Equal(t, context.Canceled, ctx.Err())
				return err
			}))
			assert.NoError(t, c.Yield())
		}
	})
}
