package looptest

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/faults"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/require"
)

var (
	simulationEnabled bool
	// skipReasons maps the name of each running test that called SkipSimulation to its reason.
	skipReasons = map[string]string{}
)

// EnableSimulation makes ForEachBackend also run each test on a simulated host, as the subtest
// "sim". The seed is 1, or the seeds are 1 to N if the environment has SIM_SEEDS=N.
func EnableSimulation() { simulationEnabled = true }

// SkipSimulation skips the "sim" subtests below t, and logs reason. The subtests for the
// real backends still run. A test that uses real sockets or descriptors, or that measures
// the process, calls it first.
func SkipSimulation(t testing.TB, reason string) {
	skipReasons[t.Name()] = reason
	t.Cleanup(func() { delete(skipReasons, t.Name()) })
}

// runSimulated runs test once per seed, with the option that selects a simulated host.
func runSimulated(t *testing.T, test func(*testing.T, bartender.Option)) {
	for name, reason := range skipReasons {
		if strings.HasPrefix(t.Name(), name+"/") {
			t.Skip("not simulated:", reason)
		}
	}
	runInWorld := func(t *testing.T, w *sim.World) {
		t.Cleanup(func() {
			if t.Failed() {
				t.Log("if this test needs the real kernel, or calls T.Run, call looptest.SkipSimulation at its start")
			}
		})
		hostOption := w.Host("test", func(c *bartender.Context) error { return c.Park() }).Option()
		test(t, func(c *config.Config) {
			logger := c.Logger
			hostOption(c)
			faults.Option(c)
			if logger != nil {
				c.Logger = logger
			}
		})
	}
	seedCount, _ := strconv.Atoi(os.Getenv("SIM_SEEDS"))
	if seedCount < 2 {
		sim.Run(t, 1, runInWorld)
	}
	for seed := 1; seedCount >= 2 && seed <= seedCount && !t.Failed(); seed++ {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) { sim.Run(t, uint64(seed), runInWorld) })
	}
}

// RunInSimulation runs test as the main fiber of a simulated host only. It is for tests that
// depend on time or on socket buffer sizes: a real kernel under load can deliver data after a
// virtual clock has advanced.
func RunInSimulation(t *testing.T, test func(*testing.T, *bartender.Context)) {
	CheckLeaks(t)
	sim.Run(t, 1, func(t *testing.T, w *sim.World) {
		require.NoError(t, w.Host("test", func(c *bartender.Context) error {
			test(t, c)
			return nil
		}).Wait())
	})
}
