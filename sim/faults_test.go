package sim_test

import (
	"net"
	"slices"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberfs"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
)

// newHeartbeatHost adds a host that sends its name to each of peers every 100 ms. It records in
// maxGaps the longest interval between two datagrams, under the key "sender>receiver".
func newHeartbeatHost(w *sim.World, name string, maxGaps map[string]time.Duration, peers *[]*sim.Host) *sim.Host {
	return w.Host(name, func(c *bartender.Context) error {
		conn, err := fibernet.ListenPacket(c, "udp", ":7")
		if err != nil {
			return err
		}
		c.Go(func() {
			for c.Sleep(100*time.Millisecond) == nil {
				for _, peer := range *peers {
					_, _ = conn.WriteTo([]byte(name), &net.UDPAddr{IP: peer.Addr().AsSlice(), Port: 7})
				}
			}
		})
		lastTimes := map[string]time.Time{}
		for buffer := make([]byte, 16); ; {
			n, _, err := conn.ReadFrom(buffer)
			if err != nil {
				return err
			}
			key := string(buffer[:n]) + ">" + name
			if last, ok := lastTimes[key]; ok {
				maxGaps[key] = max(maxGaps[key], time.Since(last))
			}
			lastTimes[key] = time.Now()
		}
	})
}

func TestSomeSeedsSeparateAVictimFromTheOthersForLongAndKeepItsClient(t *testing.T) {
	matchingSeeds := map[uint64]bool{}
	sim.Explore(t, 40, func(t *testing.T, w *sim.World) {
		if len(matchingSeeds) > 0 && !matchingSeeds[w.Seed()] {
			return
		}
		maxGaps := map[string]time.Duration{}
		var hosts []*sim.Host
		for _, name := range []string{"a", "b", "c", "client"} {
			hosts = append(hosts, newHeartbeatHost(w, name, maxGaps, &hosts))
		}
		w.Sleep(time.Second)
		w.Disturb(10*time.Second, sim.Partitions, hosts[:3]...)
		w.Sleep(time.Second)
		if min(maxGaps["a>b"], maxGaps["c>a"]) > 4*time.Second && max(maxGaps["client>a"], maxGaps["a>client"], maxGaps["b>c"]) < time.Second {
			matchingSeeds[w.Seed()] = true
		}
	})
	assert.NotEmpty(t, matchingSeeds)
}

func TestEachSeedHasItsOwnRateOfFaults(t *testing.T) {
	crashCounts := map[int]bool{}
	sim.Explore(t, 60, func(t *testing.T, w *sim.World) {
		startCount := 0
		w.Host("h", func(c *bartender.Context) error {
			startCount++
			return c.Park()
		})
		w.Disturb(10*time.Second, sim.Crashes|sim.Pauses)
		w.Sleep(time.Second)
		crashCounts[startCount-1] = true
	})
	assert.True(t, crashCounts[0] && crashCounts[1], "crashCounts=%v", crashCounts)
	assert.Greater(t, len(crashCounts), 6)
}

func TestAFaultIsNotEndedByTheRepairOfAnOverlappingOne(t *testing.T) {
	sim.Explore(t, 30, func(t *testing.T, w *sim.World) {
		maxGaps := map[string]time.Duration{}
		var hosts []*sim.Host
		for _, name := range []string{"a", "b"} {
			hosts = append(hosts, newHeartbeatHost(w, name, maxGaps, &hosts))
		}
		w.Sleep(time.Second)
		w.Disturb(10*time.Second, sim.Holds)
		w.Sleep(time.Second)
		for _, f := range w.GetFaults() {
			assert.GreaterOrEqual(t, maxGaps["a>b"], f.End-f.Start, f)
		}
	})
}

func TestACrashThatWaitsForTheDiskIsListedFromWhenItHappens(t *testing.T) {
	sim.Explore(t, 10, func(t *testing.T, w *sim.World) {
		start := time.Now()
		var deathTimes []time.Duration
		w.Host("h", func(c *bartender.Context) error {
			defer func() { deathTimes = append(deathTimes, time.Since(start)) }()
			for c.Sleep(300*time.Millisecond) == nil {
				_ = fiberfs.ReplaceFile(c, "state", nil, 0o600)
			}
			return nil
		})
		w.Sleep(time.Second)
		w.Disturb(10*time.Second, sim.Crashes)
		for _, f := range w.GetFaults() {
			if f.End-f.Start > 100*time.Millisecond {
				assert.True(t, slices.ContainsFunc(deathTimes, func(at time.Duration) bool { return (at - f.Start).Abs() < 50*time.Millisecond }), f)
			}
		}
	})
}
