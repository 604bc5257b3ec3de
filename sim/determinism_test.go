package sim_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// runConcurrentWorkload uses every kind of interaction between goroutines and a loop, and
// returns a log of the events and their times.
func runConcurrentWorkload(t *testing.T, w *sim.World) string {
	var eventLog strings.Builder
	start := time.Now()
	logEvent := func(name string, i int) { fmt.Fprintln(&eventLog, time.Since(start), name, i) }
	w.Host("server", newServer(echoInput))
	client := w.Host("client", func(c *bartender.Context) error {
		values, closedLater := make(chan int), make(chan struct{})
		ctx, cancel := context.WithCancel(context.Background())
		c.After(3*time.Millisecond, cancel)
		c.After(3*time.Millisecond, func() { close(closedLater) })
		jobs := map[string]func(i int){
			"ping":    func(int) { assert.NoError(t, newPingClient(0)(c)) },
			"send":    func(i int) { assert.NoError(t, bartender.Send(c, values, i)) },
			"recv":    func(int) { assert.NoError(t, errorOf(bartender.Recv(c, values))) },
			"close":   func(int) { _, _ = bartender.Recv(c, closedLater) },
			"context": func(int) { _ = c.Call(ctx, c.Park) },
			"timeout": func(int) {
				_ = c.Timeout(time.Millisecond, func() error { return offloadFunc(c, func(ctx context.Context) { <-ctx.Done() }) })
			},
			"call": func(i int) {
				_ = offloadFunc(c, func(ctx context.Context) {
					for range 3 {
						_ = c.Call(ctx, c.Yield)
						_ = c.Do(func() error {
							logEvent("do", i)
							return nil
						})
					}
				})
			},
		}
		return c.Group(func(g *bartender.Group) error {
			for i := range 4 {
				for _, name := range []string{"ping", "send", "recv", "close", "context", "timeout", "call"} {
					g.Go(func() error {
						jobs[name](i)
						logEvent(name, i)
						return nil
					})
				}
			}
			return nil
		})
	})
	require.NoError(t, client.Wait())
	return eventLog.String()
}

func TestASeedIsDeterministicWithAnyGOMAXPROCS(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	eventLogs := map[string]bool{}
	const seedCount = 20
	for seed := range uint64(seedCount) {
		var first string
		for _, procs := range []int{1, 2, 8, 8} {
			runtime.GOMAXPROCS(procs)
			sim.Run(t, seed, func(t *testing.T, w *sim.World) {
				eventLog := runConcurrentWorkload(t, w)
				if first == "" {
					first = eventLog
				}
				require.Equal(t, first, eventLog)
			})
		}
		eventLogs[first] = true
	}
	assert.Len(t, eventLogs, seedCount, "each seed must give a different event log")
}

// The expected duration was recorded on linux/amd64. It may change with the loop or the
// simulator, but must be the same on every machine, and under the race detector.
func TestASeedIsDeterministicAcrossMachines(t *testing.T) {
	sim.Run(t, 42, func(t *testing.T, w *sim.World) {
		var elapsed time.Duration
		w.Host("server", newServer(echoInput))
		require.NoError(t, w.Host("client", newClient(func(_ *bartender.Context, conn *fibernet.Conn) (err error) {
			defer func(start time.Time) { elapsed = time.Since(start) }(time.Now())
			for i := 0; i < 100 && err == nil; i++ {
				err = sendPing(conn)
			}
			return err
		})).Wait())
		assert.Equal(t, 731175337*time.Nanosecond, elapsed)
	})
}

func TestTheSeedDecidesSelectButNotTheOrderOfReadyFibers(t *testing.T) {
	choices := map[string]bool{}
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		var order []int
		require.NoError(t, w.Host("h", func(c *bartender.Context) error {
			for i := range 3 {
				c.Go(func() { order = append(order, i) })
			}
			a, b := bartender.NewChan[int](c, 0), bartender.NewChan[int](c, 0)
			a.Close()
			b.Close()
			chosen := ""
			for range 16 {
				i, _ := c.Select(a.RecvCase(new(int)), b.RecvCase(new(int)))
				chosen += fmt.Sprint(i)
			}
			choices[chosen] = true
			return c.Yield()
		}).Wait())
		assert.Equal(t, []int{0, 1, 2}, order)
	})
	assert.Greater(t, len(choices), 5)
}

func TestOneTimeInitializationIsNotReportedAsNondeterminism(t *testing.T) {
	key := sync.OnceValue(rand.Text)
	sim.Explore(t, 1, func(t *testing.T, w *sim.World) { w.Logf("%s %s", key(), rand.Text()) })
}

func TestWorldsCanRunInParallel(t *testing.T) {
	for range 2 {
		t.Run("", func(t *testing.T) {
			t.Parallel()
			sim.Explore(t, 5, func(t *testing.T, w *sim.World) { w.Logf("%s", runConcurrentWorkload(t, w)) })
		})
	}
}

func FuzzPingSucceedsWithAnySeed(f *testing.F) {
	f.Add(uint64(1))
	f.Fuzz(func(t *testing.T, seed uint64) {
		sim.Run(t, seed, func(t *testing.T, w *sim.World) {
			w.Host("server", newServer(echoInput))
			client := w.Host("client", newPingClient(time.Second))
			w.Disturb(2*time.Second, sim.Partitions|sim.Holds|sim.Delays)
			require.NoError(t, client.Wait())
		})
	})
}
