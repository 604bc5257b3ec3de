package contract

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAlarmsFireInDeadlineThenCreationOrder(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		type alarm struct {
			sequence int
			delay    time.Duration
		}
		var expected, actual []alarm
		var alarmsToDelete []bartender.Alarm
		rng, startTime := rand.New(rand.NewPCG(2, 2)), c.Now()
		for i := range 3000 {
			a := alarm{i, time.Duration(rng.IntN(50)) * time.Second}
			handle := c.Alarm(startTime.Add(a.delay), func() { actual = append(actual, alarm{i, c.Now().Sub(startTime)}) })
			if rng.IntN(4) == 0 {
				expected = append(expected, a)
			} else {
				alarmsToDelete = append(alarmsToDelete, handle)
			}
		}
		for _, handle := range alarmsToDelete {
			require.True(t, c.DeleteAlarm(handle))
		}
		require.NoError(t, c.Sleep(time.Minute))
		slices.SortStableFunc(expected, func(a, b alarm) int { return cmp.Compare(a.delay, b.delay) })
		assert.Equal(t, expected, actual)
	}, withVirtualTime)
}

func TestEqualWallClockTimesKeepTheirOrder(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		at := time.Now().Add(time.Millisecond).Round(0)
		var firingOrder []int
		for i := range 20 {
			c.Alarm(at, func() { firingOrder = append(firingOrder, i) })
		}
		require.NoError(t, c.Run())
		assert.Len(t, firingOrder, 20)
		assert.IsIncreasing(t, firingOrder)
	})
}

func TestShortSleepsNeitherReturnEarlyNorBusyWait(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		const sleepCount = 20
		initialTurns := c.Stats().Turns
		for i := range sleepCount {
			d, startTime := time.Duration(i)*45*time.Microsecond, time.Now()
			require.NoError(t, c.Sleep(d))
			assert.GreaterOrEqual(t, time.Since(startTime), d)
		}
		assert.LessOrEqual(t, c.Stats().Turns-initialTurns, int64(3*sleepCount))
	})
}

func TestSleepMeasuresFromCallTimeNotTurnStart(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		time.Sleep(5 * time.Millisecond)
		startTime := time.Now()
		require.NoError(t, c.Sleep(3*time.Millisecond))
		assert.GreaterOrEqual(t, time.Since(startTime), 3*time.Millisecond)
	})
}

func TestExtremeTimesDoNotOverflow(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		var tr eventTrace
		c.After(math.MaxInt64, tr.newRecorder("After(MaxInt64)"))
		c.Every(math.MaxInt64, tr.newRecorder("Every(MaxInt64)"))
		c.Alarm(time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC), tr.newRecorder("latest"))
		c.After(math.MinInt64, tr.newRecorder("negative"))
		c.Alarm(time.Time{}, tr.newRecorder("earliest"))
		sleeper := startFiber(c, func() error {
			return c.Timeout(math.MaxInt64, func() error { return c.Sleep(math.MaxInt64) })
		})
		assertLoopIdle(t, c)
		require.NoError(t, extractError(bartender.Recv(c, time.After(time.Millisecond))), "Recv while only far-future alarms are pending")
		assert.Equal(t, eventTrace{"earliest", "negative"}, tr)
		sleeper.Cancel()
		assert.Equal(t, bartender.ErrCanceled, sleeper.waitForResult())
	})
}

func TestADueAlarmCanDeleteAnother(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		var tr eventTrace
		var second bartender.Alarm
		c.After(time.Second, func() {
			assert.True(t, c.DeleteAlarm(second))
			c.After(time.Second, tr.newRecorder("replacement"))
		})
		second = c.After(time.Second, tr.newRecorder("deleted"))
		startTime := c.Now()
		require.NoError(t, c.Run())
		assert.Equal(t, eventTrace{"replacement"}, tr)
		assert.Equal(t, 2*time.Second, c.Now().Sub(startTime))
	}, withVirtualTime)
}

func TestAStaleOrForeignAlarmDeletesNothing(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		foreignAlarm := looptest.New(t).After(time.Hour, noop)
		fired := c.After(0, noop)
		assert.False(t, c.DeleteAlarm(foreignAlarm))
		require.NoError(t, c.Run())
		replacement := c.After(time.Hour, noop)
		assert.False(t, c.DeleteAlarm(fired))
		assert.False(t, c.DeleteAlarm(bartender.Alarm{}))
		assert.True(t, c.DeleteAlarm(replacement))
		assert.False(t, c.DeleteAlarm(replacement))
		assert.NoError(t, c.Run(), "a deleted alarm must not keep Run alive")
	})
}

func TestEveryTicksUntilDeleted(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		var tickTimes []time.Duration
		var ticker bartender.Alarm
		startTime := c.Now()
		ticker = c.Every(time.Minute, func() {
			if tickTimes = append(tickTimes, c.Now().Sub(startTime)); len(tickTimes) == 3 {
				assert.True(t, c.DeleteAlarm(ticker))
			}
		})
		require.NoError(t, c.Run())
		assert.Equal(t, []time.Duration{time.Minute, 2 * time.Minute, 3 * time.Minute}, tickTimes)
	}, withVirtualTime)
}

func TestEverySkipsMissedTicksWithoutDrift(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		const period = 2 * time.Millisecond
		var tickEndTime time.Time
		c.Every(period, func() {
			time.Sleep(3 * period)
			tickEndTime = time.Now()
		})
		firstDeadline, _ := c.NextDeadline()
		for tickEndTime.IsZero() {
			require.NoError(t, extractError(c.Step(time.Hour)))
		}
		nextDeadline, _ := c.NextDeadline()
		assert.True(t, nextDeadline.After(tickEndTime))
		assert.Zero(t, nextDeadline.Sub(firstDeadline)%period)
	})
}

func TestVirtualTimeRunsAnHourOfRetriesExactly(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		startTime, attemptCount := c.Now(), 0
		assert.Equal(t, time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC), startTime)
		err := c.Timeout(time.Hour, func() (err error) {
			for backoff := time.Second; err == nil; backoff *= 2 {
				attemptCount++
				err = c.Sleep(backoff)
			}
			return err
		})
		assert.Equal(t, bartender.ErrTimeout, err)
		assert.Equal(t, 12, attemptCount)
		assert.Equal(t, time.Hour, c.Now().Sub(startTime))
	}, bartender.WithVirtualTime(time.Hour))
}

func TestVirtualTimeDoesNotAdvanceWhileWorkIsReady(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		startTime := c.Now()
		c.After(time.Nanosecond, noop)
		yieldTurns(t, c, 20)
		require.NoError(t, c.WaitIO(readable, newReadablePipe(t)))
		assert.Equal(t, startTime, c.Now())
	}, withVirtualTime)
}

func TestVirtualTimeWaitsForExternalEvents(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		const delay = 2 * time.Millisecond
		r, w := newPipe(t)
		for name, wait := range map[string]func() error{
			"task": func() error { return extractError(bartender.Recv(c, time.After(delay))) },
			"descriptor": func() error {
				time.AfterFunc(delay, func() { writeString(t, w, "x") })
				return extractError(readString(c, r))
			},
			"hold": func() error {
				defer c.Hold()()
				waker := c.Waker()
				time.AfterFunc(delay, func() { _ = c.Post(func() { waker.Wake() }) })
				return c.Park()
			},
		} {
			assert.NoError(t, c.Timeout(time.Nanosecond, wait), name)
		}
	}, bartender.WithVirtualTime(time.Hour))
}

func TestVirtualTimeAdvancesAfterIdleThreshold(t *testing.T) {
	const idleThreshold = 5 * time.Millisecond
	runInFiber(t, func(t *testing.T, c *Context) {
		r, _ := newPipe(t)
		startTime := time.Now()
		assert.Equal(t, bartender.ErrTimeout, c.WaitIOTimeout(readable, r, time.Hour))
		assert.GreaterOrEqual(t, time.Since(startTime), idleThreshold)
	}, bartender.WithVirtualTime(idleThreshold))
}
