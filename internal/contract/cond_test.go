package contract

import (
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCondWakesWaitersInOrder(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		cond := bartender.NewCond(c)
		cond.Signal() // has no effect without a waiter
		var woken []int
		for i := range 4 {
			startFiber(c, func() error {
				assert.NoError(t, cond.Wait())
				woken = append(woken, i)
				return nil
			})
		}
		c.After(0, cond.Signal)
		require.NoError(t, c.Sleep(time.Second))
		assert.Equal(t, []int{0}, woken)
		cond.Broadcast()
		require.NoError(t, c.Sleep(time.Second))
		assert.Equal(t, []int{0, 1, 2, 3}, woken)
	}, withVirtualTime)
}

func TestCondSignalSkipsCanceledWaiterAndSurvivesLaterCancel(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		cond := bartender.NewCond(c)
		first, second := startFiber(c, cond.Wait), startFiber(c, cond.Wait)
		first.Cancel()
		cond.Signal()
		second.Cancel()
		assert.Equal(t, bartender.ErrCanceled, first.waitForResult())
		assert.NoError(t, second.waitForResult())
		assert.Equal(t, bartender.ErrTimeout, c.Timeout(time.Second, cond.Wait))
		assert.Equal(t, bartender.ErrTimeout, c.Timeout(0, cond.Wait))
	}, withVirtualTime)
}

func TestCondWaitDoesNotMissSignalAtCallBudget(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		cond := bartender.NewCond(c)
		for callCount := 1020; callCount <= 1028; callCount++ {
			require.NoError(t, c.Yield())
			for range callCount {
				require.NoError(t, c.Checkpoint())
			}
			c.Go(cond.Signal)
			require.NoError(t, c.Timeout(time.Second, cond.Wait), callCount)
		}
	}, withVirtualTime)
}

func TestCondWaitFailsOutsideFiber(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		assert.Equal(t, bartender.ErrNotInFiber, bartender.NewCond(c).Wait())
	})
}
