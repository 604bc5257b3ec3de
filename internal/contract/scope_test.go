package contract

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCancellationEndsEveryKindOfWaitAndPersists(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		for name, wait := range newWaitingCalls(t, c) {
			f := startFiber(c, func() error {
				assert.NoError(t, c.Err(), name)
				assert.Equal(t, bartender.ErrCanceled, wait(), name)
				assert.Equal(t, bartender.ErrCanceled, c.Err(), name)
				return wait()
			})
			f.Cancel()
			assert.Equal(t, bartender.ErrCanceled, f.waitForResult(), name)
		}
	})
}

func TestTimeoutEndsEveryKindOfWait(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		for name, wait := range newWaitingCalls(t, c) {
			startTime := c.Now()
			assert.Equal(t, bartender.ErrTimeout, c.Timeout(time.Second, wait), name)
			assert.Equal(t, time.Second, c.Now().Sub(startTime), name)
			assert.NoError(t, c.Err(), name)
		}
	}, withVirtualTime)
}

func TestACancelledFiberFailsEvenWhereItNeedNotWait(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		r, ch, ran := newReadablePipe(t), bartender.NewChan[int](c, 1), false
		f := c.Go(func() {
			ran = true
			for _, err := range []error{c.Yield(), c.Checkpoint(), c.Sleep(0), ch.Send(1), extractError(readString(c, r))} {
				assert.Equal(t, bartender.ErrCanceled, err)
			}
			c.Go(func() { assert.NoError(t, c.Err(), "a fiber from Go must not inherit cancellation") })
		})
		f.Cancel()
		require.NoError(t, f.Wait())
		assert.True(t, ran, "cancelled before it started")
		assert.Zero(t, ch.Len())
		assert.NoError(t, extractError(readString(c, r)))
	})
}

func TestSelfCanceledFiberRunsUntilNextWait(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		var f *bartender.Fiber
		var err error
		f = c.Go(func() { f.Cancel(); err = c.Sleep(time.Hour) })
		require.NoError(t, f.Wait())
		assert.Equal(t, bartender.ErrCanceled, err)
	})
}

func TestTimeoutChangesOnlyItsOwnCancellation(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		expireWith := func(result error) error {
			return c.Timeout(time.Second, func() error { _ = c.Park(); return result })
		}
		assert.NoError(t, expireWith(nil))
		assert.Equal(t, errInjected, expireWith(errInjected))
		assert.Equal(t, bartender.ErrTimeout, expireWith(bartender.ErrCanceled))
		assert.ErrorIs(t, expireWith(fmt.Errorf("reading: %w", bartender.ErrCanceled)), bartender.ErrTimeout)
		assert.Equal(t, bartender.ErrCanceled, c.Timeout(time.Second, func() error { return bartender.ErrCanceled }))

		joinedErr := errors.Join(errInjected, bartender.ErrCanceled)
		for _, result := range []error{joinedErr, fmt.Errorf("saving: %w", joinedErr)} {
			err := expireWith(result)
			assert.ErrorIs(t, err, errInjected)
			assert.ErrorIs(t, err, bartender.ErrTimeout)
			assert.NotErrorIs(t, err, bartender.ErrCanceled)
		}
	}, withVirtualTime)
}

func TestTimeoutsNest(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		runNested := func(outer, inner time.Duration) (errs [2]error) {
			errs[0] = c.Timeout(outer, func() error {
				errs[1] = c.Timeout(inner, c.Park)
				return c.Yield()
			})
			return errs
		}
		assert.Equal(t, [2]error{nil, bartender.ErrTimeout}, runNested(time.Hour, time.Second))
		assert.Equal(t, [2]error{bartender.ErrTimeout, bartender.ErrCanceled}, runNested(time.Second, time.Hour))
		assert.Equal(t, [2]error{bartender.ErrTimeout, bartender.ErrCanceled}, runNested(time.Second, time.Second))
	}, withVirtualTime)
}

func TestUnexpiredTimeoutLeavesNoAlarm(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		require.NoError(t, c.Timeout(time.Second, returnNil))
		assert.NoError(t, c.Timeout(time.Hour, func() error { return c.Sleep(time.Minute) }))
		_, pending := c.NextDeadline()
		assert.False(t, pending)
	}, withVirtualTime)
}

func TestShieldHidesCancellationUntilItReturns(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		startTime := c.Now()
		f := startFiber(c, func() error {
			assert.NoError(t, c.Shield(func() error { return c.Sleep(time.Minute) }), "cancelled during Shield")
			assert.NoError(t, c.Shield(func() error { return c.Sleep(time.Minute) }), "cancelled before Shield")
			assert.Equal(t, bartender.ErrTimeout, c.Shield(func() error { return c.Timeout(time.Minute, c.Park) }))
			return c.Yield()
		})
		f.Cancel()
		assert.Equal(t, bartender.ErrCanceled, f.waitForResult())
		assert.Equal(t, 3*time.Minute, c.Now().Sub(startTime))
	}, withVirtualTime)
}
