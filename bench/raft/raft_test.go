package raft

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	bugs     Bugs
	bugFlags = map[string]*bool{
		"no-fsync": &bugs.NoFsync, "rename-before-fsync": &bugs.RenameBeforeFsync, "clock-lease": &bugs.ClockLease,
		"leader-read": &bugs.LeaderRead, "update-across-yield": &bugs.UpdateAcrossYield,
	}
	rangeCount = flag.Int("ranges", 1, "the `number` of ranges of 40 seeds in which each planted bug must be found")
)

func init() {
	for name, enabled := range bugFlags {
		flag.BoolVar(enabled, name, false, "plant this bug")
	}
}

func checkCluster(bugs Bugs, faults sim.Faults) func(*testing.T, *sim.World) {
	return func(t *testing.T, w *sim.World) {
		var nodes, clients []*sim.Host
		h := new(history)
		for _, id := range voters {
			nodes = append(nodes, w.Host(formatHostName(id), func(c *bartender.Context) error { return RunNode(c, id, bugs) }))
		}
		for i := range clientsPerNode * len(voters) {
			clients = append(clients, w.Host(fmt.Sprint("client", i), func(c *bartender.Context) error {
				return runClient(c, voters[i%len(voters)], w.Rand(), h)
			}))
		}
		w.Sleep(time.Second)
		w.Disturb(10*time.Second, faults, nodes...)
		completedCount := len(h.completed)
		for waited := 0; waited < 30 && len(h.completed) < completedCount+20; waited++ {
			w.Sleep(time.Second)
		}
		assert.GreaterOrEqual(t, len(h.completed), completedCount+20, "completed operations after the repair of all faults")
		for _, client := range clients {
			client.Stop()
			require.NoError(t, client.Wait())
		}
		assert.Equal(t, len(h.requestIDs), len(slices.Compact(slices.Sorted(slices.Values(h.requestIDs)))), "the number of distinct request IDs")
		assert.True(t, h.isLinearizable(), "the history of %d operations is not linearizable", len(h.completed))
	}
}

const clientsPerNode = 2

func TestHistoryIsLinearizable(t *testing.T) {
	faults := sim.AllFaults | sim.ClockSkew
	if bugs.ClockLease {
		faults = leaseFaults
	}
	sim.Explore(t, 40, checkCluster(bugs, faults))
}

// leaseFaults are the faults that bear on a lease. Among all kinds, skew and a long partition of
// the leader coincide in only about one seed in 50.
const leaseFaults = sim.Partitions | sim.ClockSkew

func TestCorrectProgramSurvivesLeaseFaults(t *testing.T) {
	sim.Explore(t, 20, checkCluster(Bugs{}, leaseFaults))
}

// This shows that it is ClockSkew that exposes Bugs.ClockLease.
func TestLeaseIsSafeWhileClocksAgree(t *testing.T) {
	sim.Explore(t, 20, checkCluster(Bugs{ClockLease: true}, sim.Partitions))
}

func TestEachPlantedBugIsFoundWithin40Seeds(t *testing.T) {
	failedSeedPattern := regexp.MustCompile(`sim: seed \d+ failed`)
	for name := range bugFlags {
		for i := range *rangeCount {
			seeds := fmt.Sprint(1000*i+1, "-", 1000*i+40)
			t.Run(name+"/"+seeds, func(t *testing.T) {
				cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^TestHistoryIsLinearizable$", "-"+name)
				cmd.Env = append(os.Environ(), "SIM_SEEDS="+seeds, "SIM_SHRINK=0", "TMPDIR="+t.TempDir())
				output, _ := cmd.CombinedOutput()
				require.Regexp(t, failedSeedPattern, string(output))
				t.Log(failedSeedPattern.FindString(string(output)))
			})
		}
	}
}
