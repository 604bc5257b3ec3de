package sim

import (
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/bartender/bartender/internal/sim/trace"
)

const (
	seedsEnvVar  = "SIM_SEEDS"  // overrides the seeds of every Explore
	traceEnvVar  = "SIM_TRACE"  // enables logging of the full trace
	faultsEnvVar = "SIM_FAULTS" // lists the IDs of the only faults to inject
	shrinkEnvVar = "SIM_SHRINK" // is the timeout for shrinking a failure

	nondeterminismSources = "a range over a map, random numbers that are not from World.Rand, a go or select statement, or TLS in a parallel test"

	// Explore checks determinism for its first initialRepeatCount seeds, and for every multiple
	// of repeatInterval.
	initialRepeatCount = 8
	repeatInterval     = 32
	// maxComparedEvents is the number of initial events of two runs that are compared
	// individually.
	maxComparedEvents = 200_000
)

// Run runs test in a new World. If it fails, Run replays it in child processes of the test binary
// to find a minimal set of faults with which it still fails. The log then shows those faults, the
// end of the trace and the command that replays it, and T.ArtifactDir has an HTML timeline. With
// SIM_TRACE=1 in the environment the log shows the whole trace, pass or fail. In a fuzz test,
// take the seed as an argument.
//
// Run also seeds crypto/rand, so that TLS is deterministic, unless the test is parallel.
func Run(t *testing.T, seed uint64, test func(*testing.T, *World)) {
	t.Helper()
	runOnce(t, test, runOptions{seed: seed})
}

// Explore is Run for the seeds from 1 to seeds, each as a subtest with a name such as
// "seed=7". It stops at the first that fails. In the environment, SIM_SEEDS=5000 or
// SIM_SEEDS=5001-9000 gives other seeds.
//
// It runs the first eight seeds twice, and every 32nd. If the runs still differ when they are
// retried, it fails and reports the first event that differs. So test must not depend on state
// from an earlier call.
//
// One-time initialization, such as generating a key, happens in the first seed. So if -run
// selects only a later seed, Explore runs the first seed before it, to give it the same state.
func Explore(t *testing.T, seeds int, test func(*testing.T, *World)) {
	t.Helper()
	first, last, err := parseSeedRange(seeds, os.Getenv(seedsEnvVar))
	if err != nil {
		t.Fatal(err)
	}
	runner := seedRunner{test: test, firstSeed: first, defaultSeedCount: uint64(seeds)}
	for seed, passed := first, true; passed; seed++ {
		checkDeterminism := seed-first < initialRepeatCount || seed%repeatInterval == 0
		passed = t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) { runner.runSeed(t, seed, checkDeterminism) })
		if seed == last {
			return
		}
	}
}

func parseSeedRange(seeds int, envValue string) (first, last uint64, err error) {
	if seeds < 1 {
		return 0, 0, fmt.Errorf("sim: Explore: seeds must be at least 1, not %d", seeds)
	}
	if envValue == "" {
		return 1, uint64(seeds), nil
	}
	firstText, lastText, isRange := strings.Cut(envValue, "-")
	if !isRange {
		firstText, lastText = "1", envValue
	}
	first, firstErr := strconv.ParseUint(firstText, 10, 64)
	last, lastErr := strconv.ParseUint(lastText, 10, 64)
	if firstErr != nil || lastErr != nil || first > last {
		return 0, 0, fmt.Errorf("sim: %s=%q is neither a number of seeds, as in 5000, nor a range, as in 5001-9000", seedsEnvVar, envValue)
	}
	return first, last, nil
}

type seedRunner struct {
	test             func(*testing.T, *World)
	firstSeed        uint64
	defaultSeedCount uint64
	hasRunFirstSeed  bool
}

func (runner *seedRunner) runSeed(t *testing.T, seed uint64, checkDeterminism bool) {
	options := runOptions{seed: seed}
	if runner.firstSeed != 1 || seed > runner.defaultSeedCount {
		options.replayPrefix = fmt.Sprintf("%s=%d-%d ", seedsEnvVar, runner.firstSeed, seed)
	}
	if !runner.hasRunFirstSeed && seed != runner.firstSeed {
		runOnce(t, runner.test, runOptions{seed: runner.firstSeed, replayPrefix: options.replayPrefix, isWarmUp: true})
	}
	runner.hasRunFirstSeed = true
	if !checkDeterminism {
		runOnce(t, runner.test, options)
		return
	}
	options.headLimit = maxComparedEvents
	runAndRecord := func() *trace.Log { return runOnce(t, runner.test, options) }
	first := runAndRecord()
	if first.Nondeterministic {
		return
	}
	second := runAndRecord()
	firstDiff := trace.Diff(first, second)
	if firstDiff == "" {
		return
	}
	// The first run may have included one-time initialization, such as generating a key.
	diff := trace.Diff(second, runAndRecord())
	if diff == "" {
		diff = trace.Diff(second, runAndRecord())
	}
	if diff != "" {
		t.Fatalf("sim: two runs of seed %d differ, so a failure could not be replayed. Look for state left by an earlier run, and for %s. "+
			"If that is intended, call World.AllowNondeterminism.\nreplay: %s\n%s", seed, nondeterminismSources, options.replayPrefix+buildReplayCommand(t.Name()), diff)
	}
	if seed != runner.firstSeed {
		t.Logf("sim: the first run of seed %d initialized state that outlives it, so a later seed may differ when it runs alone: %s", seed, firstDiff)
	}
}

type runOptions struct {
	seed         uint64
	headLimit    int    // the number of initial events to retain
	replayPrefix string // the environment variables of the replay command
	isWarmUp     bool   // the run only initializes the process for another seed
}

// runOnce runs test in a new World. It returns only if the test passes, or in a warm-up skips.
func runOnce(t *testing.T, test func(*testing.T, *World), options runOptions) *trace.Log {
	t.Helper()
	if test == nil {
		t.Fatal("sim: nil test function")
	}
	id, request := allocateRunID(t, options.seed), parentRequest
	log := &trace.Log{HeadLimit: options.headLimit}
	b := &bubble{seed: options.seed, test: test, traceLog: log}
	logFullTrace := os.Getenv(traceEnvVar) != "" && !options.isWarmUp
	if logFullTrace {
		log.HeadLimit = math.MaxInt
	}
	if ids := os.Getenv(faultsEnvVar); ids != "" && !options.isWarmUp {
		b.enabledFaults, log.Detailed = newFaultFilter(strings.Split(ids, ",")), true
	}
	isRequested := request != nil && request.Run == id
	if isRequested {
		b.enabledFaults, log.Detailed = request.EnabledFaults, request.WithTimeline
	}
	b.runTest(t)
	switch {
	case isRequested:
		request.respond(t, b)
	case b.failed:
		if options.isWarmUp {
			t.Logf("sim: seed %d runs before the selected seed, to initialize the process; %s=N-N runs seed N alone", options.seed, seedsEnvVar)
		}
		t.Fatal(reportFailure(t, b, id, options.replayPrefix+buildReplayCommand(t.Name())))
	case options.isWarmUp:
	case b.skipped:
		t.SkipNow()
	case logFullTrace:
		t.Logf("sim: seed %d, %s", options.seed, formatTrace(log))
	}
	return log
}

// formatTrace formats the whole trace if log has retained it for SIM_TRACE, and otherwise a summary.
func formatTrace(log *trace.Log) string {
	if log.HeadLimit == math.MaxInt {
		return log.FormatHead()
	}
	return log.FormatSummary()
}
