package sim_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAKilledProcessStartsNoTaskAndFiresNoAlarm(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		var effects []string
		h := w.Host("h", func(c *bartender.Context) error {
			c.Every(2*time.Second, func() { effects = append(effects, "alarm") })
			c.Go(func() { _ = offloadFunc(c, func(context.Context) { time.Sleep(time.Minute) }) }) // keeps the loop open
			_ = c.Park()
			return c.Shield(func() error {
				bartender.StartTask(c, func(context.Context) (int, error) {
					effects = append(effects, "task")
					return 0, nil
				})
				return offloadFunc(c, func(context.Context) { effects = append(effects, "offload") })
			})
		})
		w.Sleep(time.Second)
		h.Kill()
		w.Sleep(time.Hour)
		assert.Empty(t, effects)
	})
}

func TestTheGoroutinesAndTimersOfADeadProcessCannotWriteToTheStore(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		var h *sim.Host
		generation := byte('0')
		h = w.Host("h", func(c *bartender.Context) error {
			generation++
			store, value := h.Store(), []byte{generation}
			time.AfterFunc(time.Minute, func() { store.Append("timer", value) })
			go func() {
				time.Sleep(time.Minute)
				h.Store().Append("goroutine", value)
			}()
			return c.Park()
		})
		w.Sleep(time.Second)
		h.Restart()
		w.Sleep(time.Hour)
		for _, key := range []string{"timer", "goroutine"} {
			value, _ := h.Store().Get(key)
			assert.Equal(t, "2", string(value), key)
		}
	})
}

func TestAGoroutineThatOnlyARefusedTaskWouldStopIsNotALeak(t *testing.T) {
	sim.Run(t, 1, func(t *testing.T, w *sim.World) {
		h := w.Host("h", func(c *bartender.Context) error {
			stop := make(chan struct{})
			go func() { <-stop }()
			_ = c.Park()
			return c.Shield(func() error { return offloadFunc(c, func(context.Context) { close(stop) }) })
		})
		w.Sleep(time.Second)
		h.Restart()
		w.Sleep(time.Second)
	})
}

// grpc.Server.Stop and redis.PubSub.Close lock a mutex that the goroutines they unblock also need.
func TestCloseUnderAMutexDoesNotDeadlock(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		require.NoError(t, w.Host("h", func(c *bartender.Context) error {
			l, err := fibernet.Listen(c, "tcp", ":7")
			require.NoError(t, err)
			return offloadFunc(c, func(context.Context) {
				var mutex sync.Mutex
				var group sync.WaitGroup
				defer group.Wait()
				closing := make(chan struct{})
				for _, wait := range []func(){func() { _, _ = l.Accept() }, func() { <-closing }} {
					group.Go(func() {
						wait()
						mutex.Lock()
						defer mutex.Unlock()
					})
				}
				time.Sleep(10 * time.Millisecond)
				mutex.Lock()
				defer mutex.Unlock()
				close(closing)
				assert.NoError(t, l.Close())
				_ = l.Close()
			})
		}).Wait())
	})
}

func TestAllowNondeterminismDisablesTheComparisonOfRuns(t *testing.T) {
	runCount := 0
	sim.Explore(t, 3, func(t *testing.T, w *sim.World) {
		w.AllowNondeterminism()
		runCount++
		w.Logf("run %d", runCount)
	})
	assert.Equal(t, 3, runCount)
}
