package sim_test

import (
	"context"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func getClockOffset(c *bartender.Context) time.Duration { return time.Until(c.Now()) }

func TestSetClockAppliesToNowAndTimersAndSurvivesARestart(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		var offsets []time.Duration
		h := w.Host("h", func(c *bartender.Context) error {
			offsets = append(offsets, getClockOffset(c).Round(time.Second))
			return c.Sleep(time.Minute)
		})
		h.SetClock(time.Hour, 2)
		for range 2 {
			elapsed, err := measureWait(h)
			require.NoError(t, err)
			assert.InDelta(t, 30*time.Second, elapsed, float64(2*time.Microsecond))
			h.Restart()
		}
		assert.Equal(t, []time.Duration{time.Hour, time.Hour + 30*time.Second}, offsets)
	})
}

func TestAPendingTimerFollowsTheRateButNotTheOffset(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		h := w.Host("h", func(c *bartender.Context) error { return c.Sleep(time.Minute) })
		w.Sleep(20 * time.Second)
		h.SetClock(-time.Hour, 4)
		elapsed, err := measureWait(h)
		require.NoError(t, err)
		assert.InDelta(t, 10*time.Second, elapsed, float64(time.Microsecond))
	})
}

func TestAlarmsAndSocketDeadlinesUseTheHostsClock(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		w.Host("server", newServer(echoInput))
		client := w.Host("client", newClient(func(c *bartender.Context, conn *fibernet.Conn) error {
			deadline := c.Now().Add(time.Minute)
			require.NoError(t, conn.SetReadDeadline(deadline))
			assert.ErrorIs(t, errorOf(conn.ReadByte()), bartender.ErrTimeout)
			assert.WithinDuration(t, deadline, c.Now(), 10*time.Millisecond)
			return nil
		}))
		client.SetClock(-24*time.Hour, 0.9)
		require.NoError(t, client.Wait())
	})
}

func TestContextDeadlinesStayOnTheBubblesClock(t *testing.T) {
	for _, rate := range []float64{0.3, 1, 1.0001, 7} {
		sim.Run(t, 1, func(t *testing.T, w *sim.World) {
			h := w.Host("h", func(c *bartender.Context) error {
				expected := time.Now().Add(time.Duration(float64(time.Minute) / rate))
				err := c.Timeout(time.Minute, func() error {
					deadline, _ := c.Ctx().Deadline()
					assert.WithinDuration(t, expected, deadline, time.Microsecond)
					return offloadFunc(c, func(ctx context.Context) { <-ctx.Done() })
				})
				assert.ErrorIs(t, err, bartender.ErrTimeout)

				expected = time.Now().Add(time.Minute)
				ctx, cancel := context.WithDeadline(context.Background(), expected)
				defer cancel()
				assert.ErrorIs(t, c.Call(ctx, c.Park), context.DeadlineExceeded)
				assert.WithinDuration(t, expected, time.Now(), 2*time.Millisecond)
				return nil
			})
			h.SetClock(time.Hour, rate)
			require.NoError(t, h.Wait())
		})
	}
}

func TestClockSkewIsBoundedAndRestoresTheManualSetting(t *testing.T) {
	var minSkew, maxSkew time.Duration
	sim.Explore(t, 30, func(t *testing.T, w *sim.World) {
		var skew time.Duration
		h := w.Host("h", func(c *bartender.Context) error {
			for c.Sleep(50*time.Millisecond) == nil {
				skew = getClockOffset(c) - time.Hour
				minSkew, maxSkew = min(minSkew, skew), max(maxSkew, skew)
			}
			return nil
		})
		h.SetClock(time.Hour, 1)
		w.Disturb(10*time.Second, sim.ClockSkew)
		w.Sleep(time.Second)
		assert.Zero(t, skew)
	})
	assert.InDelta(t, -1.55, minSkew.Seconds(), 0.55)
	assert.InDelta(t, 1.55, maxSkew.Seconds(), 0.55)
	assert.Zero(t, sim.AllFaults&sim.ClockSkew)
}
