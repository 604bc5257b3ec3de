package sim_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func offloadFunc(c *bartender.Context, fn func(context.Context)) error {
	return errorOf(bartender.Offload(c, func(ctx context.Context) (struct{}, error) {
		fn(ctx)
		return struct{}{}, ctx.Err()
	}))
}

func TestSleepsAreExactAndEveryClockAgrees(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		start := time.Now()
		require.NoError(t, w.Host("h", func(c *bartender.Context) error {
			defer func() { assert.Equal(t, time.Now(), c.Now()) }()
			return c.Sleep(30 * time.Hour)
		}).Wait())
		assert.Equal(t, 30*time.Hour, time.Since(start))
	})
}

func TestTheClockDoesNotAdvanceDuringACPUBoundTask(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		require.NoError(t, w.Host("h", func(c *bartender.Context) error {
			return c.Timeout(10*time.Millisecond, func() error {
				return offloadFunc(c, func(context.Context) {
					busyWait(15 * time.Millisecond) // longer than the timeout
				})
			})
		}).Wait())
	})
}

// busyWait spins for d of real time, during which the bubble's clock does not advance.
func busyWait(d time.Duration) {
	realNow := func() time.Duration {
		var now syscall.Timeval
		_ = syscall.Gettimeofday(&now)
		return time.Duration(now.Nano())
	}
	for start := realNow(); realNow()-start < d; {
	}
}

func TestABusyLoopDoesNotStopTheClock(t *testing.T) {
	sim.Run(t, 1, func(t *testing.T, w *sim.World) {
		turnCount := 0
		w.Host("h", func(c *bartender.Context) error {
			for c.Yield() == nil {
				turnCount++
			}
			return nil
		})
		w.Sleep(10 * time.Millisecond)
		assert.Greater(t, turnCount, 100)
	})
}

func TestHostsAndTheTestCanCallIntoALoop(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		var other *bartender.Context
		w.Host("other", func(c *bartender.Context) error {
			other = c
			return c.Park()
		})
		w.Sleep(0)
		sleepOneMinute := func() error { return other.Sleep(time.Minute) }
		elapsed, err := measureWait(w.Host("h", func(c *bartender.Context) error { return c.CallOn(other, sleepOneMinute) }))
		require.NoError(t, err)
		assert.Equal(t, time.Minute, elapsed)
		assert.NoError(t, other.Call(t.Context(), sleepOneMinute))
	})
}

func TestServeCoresRunsOnOneHost(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		var server *sim.Host
		server = w.Host("server", func(c *bartender.Context) error {
			return offloadFunc(c, func(ctx context.Context) {
				serve := func(_ *bartender.Context, l *fibernet.Listener) error { return l.Serve(echoInput) }
				_ = fibernet.ServeCores(ctx, "tcp", ":7", 3, serve, server.Option())
			})
		})
		w.Sleep(time.Second)
		var clients []*sim.Host
		for i := range 6 {
			clients = append(clients, w.Host(fmt.Sprint("client", i), newPingClient(0)))
		}
		for _, h := range clients {
			assert.NoError(t, h.Wait())
		}
	})
}

func TestACrashedHostCannotAffectTheNetworkOrTheStore(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		var server *sim.Host
		unwound := false
		server = w.Host("server", newServer(func(conn *fibernet.Conn) {
			c := conn.Context()
			defer func() {
				_ = c.Shield(func() error {
					_, _ = io.WriteString(conn, "goodbye")
					_ = conn.Close()
					_, _ = fibernet.Dial(c, "tcp", "observer:7")
					return c.Sleep(time.Second)
				})
				server.Store().Put("deferred", nil)
				unwound = true
			}()
			server.Store().Put("before", []byte("kept"))
			_, _ = io.WriteString(conn, "hello")
			_ = c.Park()
		}))
		w.Host("observer", newServer(func(*fibernet.Conn) { t.Error("a crashed host has dialled") }))
		var received []byte
		client := w.Host("client", newClient(func(_ *bartender.Context, conn *fibernet.Conn) (err error) {
			received, err = io.ReadAll(conn)
			return err
		}))
		w.Sleep(time.Second)
		server.Crash()
		w.Sleep(0)
		assert.True(t, unwound, "the fiber must unwind immediately, despite Shield")
		assert.ErrorIs(t, client.Wait(), syscall.ECONNRESET)
		assert.ErrorIs(t, server.Wait(), sim.ErrCrashed)
		assert.Equal(t, "hello", string(received))
		assert.Equal(t, []string{"before"}, server.Store().Keys())
		assert.ErrorIs(t, w.Host("late", readByteClient).Wait(), syscall.ECONNREFUSED)
		server.Restart()
		assert.NoError(t, w.Host("later", readByteClient).Wait())
	})
}

func TestACrashedProcessCannotWriteToTheStoreAfterARestart(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		var h *sim.Host
		h = w.Host("h", func(c *bartender.Context) error {
			h.Store().Append("log", []byte("start "))
			defer h.Store().Append("log", []byte("end"))
			return offloadFunc(c, func(context.Context) {
				time.Sleep(time.Minute)
				h.Store().Append("log", []byte("task "))
			})
		})
		w.Sleep(time.Second)
		h.Restart()
		require.NoError(t, h.Wait())
		log, _ := h.Store().Get("log")
		assert.Equal(t, "start start task end", string(log))
	})
}

func TestAHostCanCrashItselfAtAnExactPoint(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		var h *sim.Host
		h = w.Host("h", func(c *bartender.Context) error {
			h.Store().Put("a", nil)
			h.Crash()
			h.Store().Put("b", nil)
			return c.Sleep(time.Hour)
		})
		assert.ErrorIs(t, h.Wait(), sim.ErrCrashed)
		w.Sleep(0)
		h.Store().Put("by the test", nil)
		h.Store().Delete("none")
		assert.Equal(t, []string{"a", "by the test"}, h.Store().Keys())
	})
}

func TestATestMayEndWhileAGoroutineWaitsToBeScheduled(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		h := w.Host("h", parkForever)
		w.Sleep(0)
		h.Stop()
		w.Sleep(0)
	})
}

func TestAKilledProcessEndsItsConnectionsCleanly(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		server, client := w.Host("server", newServer(echoInput)), w.Host("client", readByteClient)
		w.Sleep(time.Second)
		server.Kill()
		assert.ErrorIs(t, client.Wait(), io.EOF)
	})
}

func TestAConnectionToAMachineThatLostPowerStaysHalfOpen(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		server, client := w.Host("server", newServer(echoInput)), w.Host("client", readByteClient)
		w.Sleep(time.Second)
		w.Isolate(server)
		server.Restart()
		w.Sleep(time.Second)
		w.Rejoin(server)
		elapsed, err := measureWait(client)
		assert.ErrorIs(t, err, syscall.ECONNRESET)
		assert.InDelta(t, 14, elapsed.Seconds(), 0.5, "at the first keep-alive probe")
	})
}

func TestStopLetsAHostCleanUp(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		var h *sim.Host
		h = w.Host("h", func(c *bartender.Context) error {
			defer h.Store().Put("saved", nil)
			return c.Park()
		})
		w.Sleep(time.Second)
		h.Stop()
		assert.ErrorIs(t, h.Wait(), context.Canceled)
		assert.Equal(t, []string{"saved"}, h.Store().Keys())
	})
}

func TestAPausedHostsAlarmsAreLate(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		start := time.Now()
		h := w.Host("h", func(c *bartender.Context) error { return c.Sleep(time.Second) })
		w.Sleep(time.Millisecond)
		h.Pause()
		w.Sleep(time.Minute)
		h.Resume()
		require.NoError(t, h.Wait())
		assert.Equal(t, time.Minute+time.Millisecond, time.Since(start))
	})
}

func TestErrStuckListsTheStateOfEachFiber(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		w.Host("server", newServer(echoInput))
		w.Host("failing", func(*bartender.Context) error { return errors.New("startup failed") })
		paused := w.Host("paused", parkForever)
		client := w.Host("client", readByteClient)
		w.Sleep(time.Second)
		paused.Pause()
		err := client.Wait()
		require.ErrorIs(t, err, sim.ErrStuck)
		for _, expected := range []string{
			"host client, fiber main: waits until client:32768-server:7 is readable", "helpers_test.go",
			"host failing has exited with the result startup failed", "waits in Park, and the host is paused",
		} {
			assert.ErrorContains(t, err, expected)
		}
	})
}

func TestDisturbRepairsEveryFaultThatItInjects(t *testing.T) {
	startCount, failureCount := 0, 0
	sim.Explore(t, 50, func(t *testing.T, w *sim.World) {
		server := w.Host("server", func(c *bartender.Context) error {
			startCount++
			return newServer(echoInput)(c)
		})
		lastFailure := time.Now()
		w.Host("client", func(c *bartender.Context) error {
			for c.Sleep(100*time.Millisecond) == nil {
				if c.Timeout(time.Second, func() error { return newPingClient(0)(c) }) != nil && c.Err() == nil {
					lastFailure = time.Now()
					failureCount++
				}
			}
			return nil
		})
		w.Disturb(10*time.Second, sim.AllFaults, server)
		w.Sleep(5 * time.Second)
		assert.Greater(t, time.Since(lastFailure), 3*time.Second)
	})
	assert.Greater(t, startCount, 70)
	assert.Greater(t, failureCount, 50)
}

func TestAnAdditionalContextCannotWriteToTheStoreAfterARestart(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		var h *sim.Host
		serve := func(c *bartender.Context, _ *fibernet.Listener) error {
			h.Store().Append("log", []byte("started "))
			defer h.Store().Append("log", []byte("saved "))
			return offloadFunc(c, func(context.Context) { time.Sleep(time.Minute) })
		}
		h = w.Host("h", func(c *bartender.Context) error {
			return offloadFunc(c, func(ctx context.Context) { _ = fibernet.ServeCores(ctx, "tcp", ":7", 1, serve, h.Option()) })
		})
		w.Sleep(30 * time.Second)
		h.Restart()
		w.Sleep(45 * time.Second)
		log, _ := h.Store().Get("log")
		assert.Equal(t, "started started ", string(log))
	})
}

func TestDisturbPreservesManuallyInjectedFaults(t *testing.T) {
	for name, fault := range map[string]func(w *sim.World, a, b *sim.Host){
		"partition": (*sim.World).Partition,
		"hold":      (*sim.World).Hold,
		"pause":     func(_ *sim.World, a, _ *sim.Host) { a.Pause() },
	} {
		t.Run(name, func(t *testing.T) {
			exploreSeeds(t, func(t *testing.T, w *sim.World) {
				server := w.Host("server", newServer(echoInput))
				client := w.Host("client", func(c *bartender.Context) error {
					if err := c.Sleep(time.Minute); err != nil {
						return err
					}
					return c.Timeout(time.Second, func() error { return newPingClient(0)(c) })
				})
				w.Sleep(time.Second)
				fault(w, server, client)
				w.Disturb(10*time.Second, sim.NetworkFaults|sim.Pauses)
				assert.ErrorIs(t, client.Wait(), bartender.ErrTimeout)
			})
		})
	}
}
