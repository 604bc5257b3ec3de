package main

import (
	"flag"
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	ackUnreplicated = flag.Bool("carry-on", false, "enable a deliberate bug in TestNoAcknowledgedWriteIsLost, which then fails")
	ackUnsynced     = flag.Bool("no-sync", false, "enable a deliberate bug in TestWritesSurviveCrashes, which then fails")
)

func addServers(w *sim.World, options options) (primary, backup *sim.Host) {
	options.directory = "data"
	backup = w.Host("backup", runBackup(":7000", options))
	return w.Host("primary", runPrimary(":7000", "backup:7000", options)), backup
}

// findLostWrites injects faults while a client writes. It then crashes the primary, and returns
// the acknowledged keys that the backup does not have.
func findLostWrites(t *testing.T, w *sim.World, options options, faults sim.Faults) (lost []string) {
	primary, backup := addServers(w, options)

	var acknowledged []string
	client := w.Host("client", func(c *bartender.Context) error {
		servers, current := []*peer{newPeer(c, "primary:7000"), newPeer(c, "backup:7000")}, 0
		for i := 0; c.Sleep(250*time.Millisecond) == nil; i++ {
			key := fmt.Sprint("k", i)
			if servers[current].sendRequest(2*time.Second, "SET "+key+" v") == "OK" {
				acknowledged = append(acknowledged, key)
			} else {
				current = 1 - current
			}
		}
		return nil
	})
	w.Sleep(time.Second)
	w.Disturb(10*time.Second, faults, primary, backup)
	client.Crash()
	primary.Crash()
	w.Sleep(2 * failoverTimeout)

	require.NotEmpty(t, acknowledged)
	require.NoError(t, w.Host("auditor", func(c *bartender.Context) error {
		server := newPeer(c, "backup:7000")
		for _, key := range acknowledged {
			if server.sendRequest(time.Second, "GET "+key) != "VALUE v" {
				lost = append(lost, key)
			}
		}
		return nil
	}).Wait())
	return lost
}

func TestNoAcknowledgedWriteIsLost(t *testing.T) {
	sim.Explore(t, 100, func(t *testing.T, w *sim.World) {
		assert.Empty(t, findLostWrites(t, w, options{ackUnreplicated: *ackUnreplicated}, sim.NetworkFaults|sim.Pauses), "lost writes")
	})
}

func TestWritesSurviveCrashes(t *testing.T) {
	sim.Explore(t, 100, func(t *testing.T, w *sim.World) {
		assert.Empty(t, findLostWrites(t, w, options{ackUnsynced: *ackUnsynced}, sim.AllFaults), "lost writes")
	})
}

func TestACrashExposesTheMissingSyncInEachRangeOf40Seeds(t *testing.T) {
	for first := uint64(1); first < 5000; first += 1000 {
		found := false
		for seed := first; seed < first+40 && !found; seed++ {
			sim.Run(t, seed, func(t *testing.T, w *sim.World) {
				if found = len(findLostWrites(t, w, options{ackUnsynced: true}, sim.AllFaults)) > 0; found {
					t.Log("found by seed", seed)
				}
			})
		}
		assert.True(t, found, "from seed %d", first)
	}
}

func TestVersionsAndThePromotionSurviveRestarts(t *testing.T) {
	sim.Explore(t, 10, func(t *testing.T, w *sim.World) {
		primary, backup := addServers(w, options{})
		expectReply := func(server *sim.Host, request, expected string) {
			w.Sleep(time.Second)
			require.NoError(t, w.Host(fmt.Sprint("client", time.Now().UnixNano()), func(c *bartender.Context) error {
				assert.Contains(t, newPeer(c, server.Name()+":7000").sendRequest(time.Minute, request), expected)
				return nil
			}).Wait())
		}
		expectReply(primary, "SET color red", "OK")
		primary.Disk().SetError(syscall.ENOSPC)
		expectReply(primary, "SET color green", "no space left") // only the backup has it
		primary.Disk().SetError(0)
		primary.Restart()
		expectReply(primary, "SET color blue", "OK")
		primary.Crash()
		w.Sleep(2 * failoverTimeout)
		expectReply(backup, "SET size 1", "OK")
		backup.Restart()
		primary.Restart()
		expectReply(backup, "GET color", "VALUE blue")
		expectReply(primary, "GET size", "taken over")
	})
}

func TestAPartitionExposesTheDeliberateBug(t *testing.T) {
	found := false
	for seed := uint64(1); seed <= 100 && !found; seed++ {
		sim.Run(t, seed, func(t *testing.T, w *sim.World) {
			found = len(findLostWrites(t, w, options{ackUnreplicated: true}, sim.Partitions)) > 0
		})
	}
	assert.True(t, found)
}

func TestThePrimaryRejectsReadsAndWritesAfterFailover(t *testing.T) {
	sim.Explore(t, 10, func(t *testing.T, w *sim.World) {
		primary, backup := addServers(w, options{})
		w.Sleep(time.Second)
		require.NoError(t, w.Host("client", func(c *bartender.Context) error {
			toPrimary, toBackup := newPeer(c, "primary:7000"), newPeer(c, "backup:7000")
			assert.Equal(t, "OK", toPrimary.sendRequest(time.Minute, "SET color red"))
			assert.Equal(t, "VALUE red", toPrimary.sendRequest(time.Minute, "GET color"))
			assert.Contains(t, toPrimary.sendRequest(time.Minute, "SET color"), "ERR expected")
			assert.Contains(t, toBackup.sendRequest(time.Minute, "GET color"), "ask the primary")
			w.Partition(primary, backup)
			assert.NoError(t, c.Sleep(2*failoverTimeout))
			w.Heal(primary, backup)
			assert.Equal(t, "OK", toBackup.sendRequest(time.Minute, "SET color blue"))
			assert.Contains(t, toPrimary.sendRequest(time.Minute, "GET color"), "taken over")
			assert.Contains(t, toPrimary.sendRequest(time.Minute, "SET color green"), "taken over")
			assert.Equal(t, "VALUE blue", toBackup.sendRequest(time.Minute, "GET color"))
			return nil
		}).Wait())
	})
}
