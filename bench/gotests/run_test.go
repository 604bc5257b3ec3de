package gotests

import (
	"flag"
	"maps"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

var (
	testTimeout  = flag.Duration("each-timeout", 30*time.Second, "the timeout of each net/http test")
	attemptCount = flag.Int("attempts", 4, "how often a net/http test runs before its failure counts")
	runsListed   = flag.Bool("listed", false, "also run the tests that are expected to fail, and log their output")
)

const (
	// maxProcesses exceeds the core count because most of the tests' time is spent waiting.
	maxProcesses = 8

	// The overlay prints these markers.
	usedMarker    = "overlay: using fiberhttp"
	refusedMarker = "overlay: refused network access"
)

func TestServer(t *testing.T)       { runSuite(t, "server") }
func TestServerOnLoop(t *testing.T) { runSuite(t, "server-loop") }
func TestClient(t *testing.T)       { runSuite(t, "client") }

// readList returns the reason for each test in testdata/name.txt. A line that starts with
// "# " gives the reason for the test names on the lines below it.
func readList(t *testing.T, name string) map[string]string {
	text, err := os.ReadFile("testdata/" + name + ".txt")
	require.NoError(t, err)
	reasons, reason := map[string]string{}, ""
	for line := range strings.Lines(string(text)) {
		if comment, ok := strings.CutPrefix(line, "# "); ok {
			reason = strings.TrimSpace(comment)
		} else if testName := strings.TrimSpace(line); testName == "" {
			reason = ""
		} else {
			require.NotEmpty(t, reason, "%s.txt has no reason for %s", name, testName)
			reasons[testName] = reason
		}
	}
	return reasons
}

// A suite is the test binary of net/http, with one side replaced by fiberhttp.
type suite struct {
	executable, workingDirectory string
	side                         string // "server", "server-loop" or "client"
	expectedFailures             map[string]string
	// processMutex is locked for writing by a repeated attempt, which thus runs alone.
	processMutex sync.RWMutex
}

func (s *suite) execute(args ...string) (output string, passed bool) {
	command := exec.Command(s.executable, args...)
	command.Dir = s.workingDirectory
	command.Env = []string{"FIBERHTTP_SIDE=" + s.side} // without the proxy variables
	combined, err := command.CombinedOutput()
	return string(combined), err == nil
}

// runAttempt runs the test called name. Many tests of net/http have timeouts of a few milliseconds,
// so an attempt after a failure does not compete with other tests for the CPU.
func (s *suite) runAttempt(name string, attempt int) (output string, passed bool) {
	lock := s.processMutex.RLocker()
	if attempt > 1 {
		lock = &s.processMutex
	}
	lock.Lock()
	defer lock.Unlock()
	return s.execute("-test.run=^"+name+"$", "-test.timeout="+testTimeout.String())
}

func runSuite(t *testing.T, side string) {
	s := &suite{side: side, expectedFailures: readList(t, side)}
	if side == "server-loop" {
		maps.Copy(s.expectedFailures, readList(t, "server"))
	}
	s.executable, s.workingDirectory = buildTestBinary(t)
	names, ok := s.execute("-test.list=^Test")
	require.True(t, ok, names)
	excluded := readList(t, "excluded")

	var group errgroup.Group
	group.SetLimit(maxProcesses)
	var mutex sync.Mutex
	counts := map[outcome]int{}
	for name := range s.expectedFailures {
		require.Contains(t, strings.Fields(names), name, "a list in testdata names a test that net/http does not have")
	}
	for name := range strings.FieldsSeq(names) {
		if excluded[name] != "" {
			continue
		}
		group.Go(func() error {
			t.Run(name, func(t *testing.T) {
				result := s.runTest(t, name)
				mutex.Lock()
				defer mutex.Unlock()
				counts[result]++
			})
			return nil
		})
	}
	require.NoError(t, group.Wait())
	t.Log(counts)
	require.Greater(t, counts[outcomePassed]+counts[outcomeListed]+counts[outcomeFailed], 0, "no test reached fiberhttp")
}

type outcome string

const (
	outcomePassed        outcome = "passed"
	outcomeFailed        outcome = "failed"
	outcomeListed        outcome = "listed as failing"
	outcomeNotApplicable outcome = "did not reach fiberhttp"
)

func (s *suite) runTest(t *testing.T, name string) outcome {
	reason := s.expectedFailures[name]
	if reason != "" && !*runsListed {
		return outcomeListed
	}
	for attempt := 1; ; attempt++ {
		output, passed := s.runAttempt(name, attempt)
		switch {
		case strings.Contains(output, refusedMarker):
			t.Errorf("%s goes beyond its own loopback listeners; add it to excluded.txt:\n%.3000s", name, output)
			return outcomeFailed
		case reason != "" && !passed:
			t.Logf("expected failure: %s\n%.1000s", reason, output)
			return outcomeListed
		case !strings.Contains(output, usedMarker):
			return outcomeNotApplicable
		case passed:
			if attempt > 1 {
				t.Logf("%s passed in attempt %d", name, attempt)
			}
			if reason != "" {
				t.Logf("%s passed, although %s.txt lists it", name, s.side)
			}
			return outcomePassed
		case attempt >= *attemptCount:
			t.Errorf("%.6000s", output)
			return outcomeFailed
		}
	}
}
