package contract

import (
	"context"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestBlockedOffloadsDelayNeitherLoopNorOtherOffloads(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		for range 100 {
			c.Go(func() { _, _ = bartender.Offload(c, blockUntilCanceled) })
		}
		require.NoError(t, c.Yield())
		v, err := bartender.Offload(c, func(context.Context) (int, error) {
			assert.False(t, c.OnLoop())
			return 42, errInjected
		})
		assert.Equal(t, 42, v)
		assert.Equal(t, errInjected, err)
	})
}

func TestACancelledOffloadWaitsForItsFunction(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		for _, result := range []error{nil, errInjected} {
			buffer := ""
			f := startFiber(c, func() error {
				v, err := bartender.Offload(c, func(ctx context.Context) (int, error) {
					<-ctx.Done()
					time.Sleep(time.Millisecond)
					buffer = "written late"
					return 42, result
				})
				assert.Equal(t, "written late", buffer)
				assert.Equal(t, 42, v)
				return err
			})
			f.Cancel()
			if err := f.waitForResult(); result == nil {
				assert.NoError(t, err, "a nil result is returned despite cancellation")
			} else {
				assert.ErrorIs(t, err, errInjected)
				assert.ErrorIs(t, err, bartender.ErrCanceled)
			}
		}
	})
}

func TestTaskContinuesAfterWaiterTimesOut(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		finish := make(chan int)
		task := bartender.StartTask(c, func(ctx context.Context) (int, error) { return <-finish, ctx.Err() })
		wait := func() error { return extractError(task.Value()) }
		assert.Equal(t, bartender.ErrTimeout, c.Timeout(time.Second, wait))
		other := startFiber(c, wait)
		finish <- 42
		for range 2 {
			v, err := task.Value()
			assert.NoError(t, err)
			assert.Equal(t, 42, v)
		}
		assert.NoError(t, other.waitForResult())
	}, withVirtualTime)
}

func TestATaskCanBeCancelledAndReadOutsideARun(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		task := bartender.StartTask(c, blockUntilCanceled)
		assert.Equal(t, bartender.ErrNotInFiber, extractError(task.Value()))
		go task.Cancel()
		require.NoError(t, c.Run())
		assert.Equal(t, context.Canceled, extractError(task.Value()))
	})
}

func TestRecvReadsGoChannelUntilClosed(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		ch := make(chan int, 1)
		ch <- 1
		for expected := 1; expected <= 2; expected++ {
			v, err := bartender.Recv(c, ch)
			require.NoError(t, err)
			assert.Equal(t, expected, v)
			if expected == 1 {
				c.After(0, func() { ch <- 2 })
			}
		}
		c.After(0, func() { close(ch) })
		assert.Equal(t, bartender.ErrClosed, extractError(bartender.Recv(c, ch)))
		assert.Equal(t, bartender.ErrClosed, extractError(bartender.Recv(c, ch)))
	})
}

func TestRecvLosesNoValueToCancellation(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		for range 100 {
			ch, actual := make(chan int, 1), 0
			f := startFiber(c, func() (err error) { actual, err = bartender.Recv(c, ch); return err })
			f.Cancel()
			ch <- 1
			err := f.waitForResult()
			require.Equal(t, 1, actual+len(ch))
			require.Equal(t, actual == 1, err == nil)
		}
	})
}
