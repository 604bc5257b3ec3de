package contract

import (
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFibersStartInOrderAndAlternateOnYield(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		var tr eventTrace
		for _, name := range []string{"a", "b"} {
			c.Go(func() {
				tr.record(name + "1")
				require.NoError(t, c.Yield())
				tr.record(name + "2")
			})
		}
		assert.Empty(t, tr)
		require.NoError(t, c.Run())
		assert.Equal(t, eventTrace{"a1", "b1", "a2", "b2"}, tr)
	})
}

func TestWaitReturnsOnceTheFiberHasEnded(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		startTime := c.Now()
		f := c.Go(func() { _ = c.Sleep(time.Hour) })
		canceledWaiter, activeWaiter := startFiber(c, f.Wait), startFiber(c, f.Wait)
		canceledWaiter.Cancel()
		require.NoError(t, f.Wait())
		assert.Equal(t, time.Hour, c.Now().Sub(startTime))
		assert.Equal(t, bartender.ErrCanceled, canceledWaiter.waitForResult())
		assert.NoError(t, activeWaiter.waitForResult())
		assert.NoError(t, f.Wait())

		var self *bartender.Fiber
		self = c.Go(func() { assert.ErrorIs(t, self.Wait(), bartender.ErrDeadlock) })
		require.NoError(t, self.Wait())
	}, withVirtualTime)
}

func TestCallsThatCannotWaitNeverSwitch(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		otherRan := false
		other := c.Go(func() { otherRan = true })
		for range 2000 { // exceeds the budget of 1,024 calls that can wait
			c.Go(noop).SetName("idle").Cancel()
			c.Waker().Wake()
			ch := bartender.NewChan[int](c, 1)
			_, _ = ch.TrySend(1)
			_, _, _ = ch.TryRecv()
			_, _ = c.TrySelect(ch.RecvCase(nil))
			ch.Close()
			c.DeleteAlarm(c.After(0, noop))
			_, _ = c.Err(), c.CloseFD(-1)
		}
		assert.False(t, otherRan)
		require.NoError(t, other.Wait())
	})
}

func TestFiberOverBudgetYieldsBeforeOperation(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		ch, sentCount := bartender.NewChan[int](c, 10_000), 0
		observedLength := 0
		c.Go(func() {
			observedLength = ch.Len()
			assert.Equal(t, sentCount, observedLength, "ch.Len must equal the number of completed sends")
		})
		for ; sentCount < 2000; sentCount++ {
			require.NoError(t, ch.Send(sentCount))
		}
		assert.Equal(t, 1024, observedLength)
	}, withVirtualTime)
}

func TestYieldAndSleepOverBudgetTakeOneTurn(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		for name, suspend := range map[string]func() error{"Yield": c.Yield, "Sleep": func() error { return c.Sleep(0) }} {
			require.NoError(t, c.Yield()) // resets the budget
			initialTurns := c.Stats().Turns
			for range 1024 {
				require.NoError(t, c.Checkpoint())
			}
			require.NoError(t, suspend())
			assert.EqualValues(t, 1, c.Stats().Turns-initialTurns, name)
		}
	}, withVirtualTime)
}

func TestCanceledFiberThatRetriesYieldOrSleepIsForcedToYield(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		for name, suspend := range map[string]func() error{"Yield": c.Yield, "Sleep": func() error { return c.Sleep(0) }} {
			f := c.Go(func() {
				otherRan := false
				c.Go(func() { otherRan = true })
				for range 1025 {
					require.Equal(t, bartender.ErrCanceled, suspend(), name)
				}
				assert.True(t, otherRan, name)
			})
			f.Cancel()
			require.NoError(t, f.Wait())
		}
	}, withVirtualTime)
}

func TestPrioritiesAreStrictInheritedAndKeptAcrossWaits(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		var tr eventTrace
		for _, p := range []bartender.Priority{bartender.Low, bartender.Normal, bartender.High} {
			c.GoPriority(p, func() {
				tr.record(p.String())
				c.Go(tr.newRecorder(p.String() + " child"))
				require.NoError(t, c.Sleep(time.Second))
			})
			c.GoPriority(p, tr.newRecorder(p.String()+" second"))
		}
		require.NoError(t, c.Run())
		assert.Equal(t, eventTrace{
			"high", "high second", "high child", "normal", "normal second", "normal child", "low", "low second", "low child",
		}, tr)

		tr = nil
		for i, p := range []bartender.Priority{bartender.Low, bartender.High} {
			c.After(time.Duration(i), func() { // so that the alarm of the Low fiber is set first
				c.GoPriority(p, func() {
					require.NoError(t, c.Sleep(time.Hour-time.Duration(i)))
					tr.record(p.String())
				})
			})
		}
		require.NoError(t, c.Run())
		assert.Equal(t, eventTrace{"high", "low"}, tr)
	}, withVirtualTime)
}

func TestLowerPriorityFibersAreNotStarved(t *testing.T) {
	runOverloaded := func(t *testing.T, c *Context) {
		lowerRunCount, highRunCount := 0, 0
		c.GoPriority(bartender.Low, func() { lowerRunCount++ })
		c.GoPriority(bartender.Normal, func() { lowerRunCount++ })
		c.GoPriority(bartender.High, func() {
			for lowerRunCount < 2 && c.Yield() == nil {
				highRunCount++
			}
		})
		require.NoError(t, c.Run())
		assert.Greater(t, highRunCount, 2)
	}
	t.Run("virtual time", func(t *testing.T) { runWithContext(t, runOverloaded, withVirtualTime) })
	t.Run("real time", func(t *testing.T) { runOverloaded(t, newContext(t)) })
}

func TestTimeBeforeRunDoesNotCountTowardStarvation(t *testing.T) {
	c := newContext(t)
	var tr eventTrace
	c.GoPriority(bartender.Low, tr.newRecorder("low"))
	c.GoPriority(bartender.High, tr.newRecorder("high"))
	c.GoPriority(bartender.High, tr.newRecorder("high"))
	time.Sleep(850 * time.Millisecond)
	require.NoError(t, c.Run())
	assert.Equal(t, eventTrace{"high", "high", "low"}, tr)
}

func TestTheFirstCauseEndsAPark(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		var waker bartender.Waker
		park := func() error { waker = c.Waker(); return c.Park() }

		woken := startFiber(c, park)
		assert.True(t, waker.Wake())
		assert.False(t, waker.Wake())
		woken.Cancel()
		assert.NoError(t, woken.waitForResult())

		canceled := startFiber(c, park)
		canceled.Cancel()
		assert.False(t, waker.Wake())
		assert.Equal(t, bartender.ErrCanceled, canceled.waitForResult())
	})
}

func TestAWakeBeforeItsParkIsKept(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		waker := c.Waker()
		assert.True(t, waker.Wake())
		assert.False(t, waker.Wake())
		assert.NoError(t, c.Timeout(0, c.Park), "an earlier Wake takes precedence over cancellation")
		assert.Equal(t, bartender.ErrTimeout, c.Timeout(time.Second, c.Park))
	}, withVirtualTime)
}

func TestAStaleWakerEndsNoOtherWait(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		assert.False(t, bartender.Waker{}.Wake())

		waker := c.Waker()
		c.After(time.Second, func() { assert.False(t, waker.Wake()) })
		require.NoError(t, c.Sleep(time.Minute))

		require.NoError(t, c.Go(func() { waker = c.Waker() }).Wait())
		successor := startFiber(c, c.Park) // reuses the coroutine of the ended fiber
		assert.False(t, waker.Wake())
		successor.Cancel()
		assert.Equal(t, bartender.ErrCanceled, successor.waitForResult())
	}, withVirtualTime)
}
