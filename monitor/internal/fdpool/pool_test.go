package fdpool

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bartender/bartender"
)

// fixture has an exhausted Pool of four descriptors, and records the order in which waiters acquire them.
type fixture struct {
	*Pool
	c        *bartender.Context
	acquired []string
}

func runWithPool(t *testing.T, test func(*fixture)) {
	require.NoError(t, bartender.Run(context.Background(), func(c *bartender.Context) error {
		f := &fixture{Pool: New(c, 4), c: c}
		require.NoError(t, f.Acquire(4, false))
		test(f)
		return nil
	}, bartender.WithVirtualTime(time.Minute)))
}

func (f *fixture) startWaiter(name string, count int, urgent bool) *bartender.Fiber {
	fiber := f.c.Go(func() {
		if f.Acquire(count, urgent) == nil {
			f.acquired = append(f.acquired, name)
		}
	})
	f.c.Sleep(time.Second)
	return fiber
}

func (f *fixture) releaseAndWait(count int) {
	f.Release(count)
	f.c.Sleep(time.Second)
}

func TestUrgentWaitersAreFirstAndEachPriorityIsFIFO(t *testing.T) {
	runWithPool(t, func(f *fixture) {
		f.startWaiter("large", 4, false)
		f.startWaiter("small", 2, false)
		f.startWaiter("urgent large", 4, true)
		f.startWaiter("urgent small", 2, true)
		f.releaseAndWait(2)
		assert.Empty(t, f.acquired, "a small request does not overtake a large one")
		assert.Equal(t, 4, f.WaiterCount())
		for _, count := range []int{2, 4, 2, 4} {
			f.releaseAndWait(count)
		}
		assert.Equal(t, []string{"urgent large", "urgent small", "large", "small"}, f.acquired)
		assert.Zero(t, f.WaiterCount())
	})
}

func TestCancelledWaiterUnblocksTheNextAndTakesNothing(t *testing.T) {
	for _, urgent := range []bool{false, true} {
		runWithPool(t, func(f *fixture) {
			first := f.startWaiter("first", 4, urgent)
			f.startWaiter("second", 2, false)
			f.releaseAndWait(2)
			first.Cancel()
			f.c.Sleep(time.Second)
			assert.Equal(t, []string{"second"}, f.acquired)
			assert.Zero(t, f.WaiterCount())
			assert.Zero(t, f.available)
		})
	}
}
