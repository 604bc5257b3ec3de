package sim_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"regexp"
	"sync"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// failingTests are tests that must fail, with regular expressions that their output must match.
var failingTests = map[string]struct {
	test             func(*testing.T, *sim.World)
	expectedPatterns []string
}{
	"assertion": {func(t *testing.T, w *sim.World) {
		w.Host("server", newServer(echoInput))
		w.Logf("early event")
		for i := range 5 {
			require.NoError(t, w.Host(fmt.Sprint("client", i), newPingClient(0)).Wait())
		}
		require.NotEqual(t, uint64(3), w.Seed())
	}, []string{"seed 3 failed", `replay: go test -run '\^TestFailing\$/\^assertion\$/\^seed=3\$'`, `0\.\d+s  client4 +writes client4:32768-server:7 "ping\\n"`, "early event"}},

	"fatal": {func(t *testing.T, w *sim.World) {
		w.Host("h", func(c *bartender.Context) error {
			c.Logger().Warn("about to fail")
			t.Fatal("in a fiber")
			return nil
		})
		w.Sleep(time.Second)
		fmt.Println("continued after the failure")
	}, []string{"in a fiber", "seed 1 failed", "h +logs .*about to fail"}},

	"panic": {func(t *testing.T, w *sim.World) {
		_ = w.Host("h", func(c *bartender.Context) error { panic("test panic") }).Wait()
		fmt.Println("continued after the failure")
	}, []string{"host h panicked: .*test panic", "report_test.go", "seed 1 failed"}},

	"handler": {func(t *testing.T, w *sim.World) {
		w.Host("server", newServer(func(*fibernet.Conn) { panic("test panic") }))
		_ = w.Host("client", readByteClient).Wait()
		fmt.Println("continued after the failure")
	}, []string{"host server panicked: test panic", "report_test.go", "seed 1 failed"}},

	"testpanic": {func(*testing.T, *sim.World) { panic("test panic") }, []string{"the test panicked: test panic", "seed 1 failed"}},

	"map": {func(t *testing.T, w *sim.World) {
		w.Host("server", newServer(echoInput))
		_ = w.Host("client", newClient(func(_ *bartender.Context, conn *fibernet.Conn) error {
			keys := map[int]bool{}
			for key := range 100 { // a small map has so few iteration orders that several runs could match
				keys[key] = true
			}
			for key := range keys {
				fmt.Fprint(conn, key)
			}
			return nil
		})).Wait()
	}, []string{`two runs of seed \d differ`, "range over a map", `in the first run:\s+\S+ +client +writes \S+ "\d+"\s+in the second:`}},

	"random": {func(t *testing.T, w *sim.World) {
		_ = w.Host("h", func(c *bartender.Context) error { return c.Sleep(rand.N(time.Hour)) }).Wait()
	}, []string{"two runs of seed 1 differ"}},

	"mutex": {func(t *testing.T, w *sim.World) {
		var mu sync.Mutex
		mu.Lock()
		_ = w.Host("h", func(c *bartender.Context) error { return offloadFunc(c, func(context.Context) { mu.Lock() }) }).Wait()
	}, []string{"seed 1 failed: the simulation cannot advance", `sync\.Mutex\.Lock`, "report_test.go"}},

	"leak": {func(*testing.T, *sim.World) { go time.Sleep(time.Hour) }, []string{"seed 1 failed: goroutines were leaked", `time\.Sleep`}},

	"blocked": {func(t *testing.T, w *sim.World) {
		w.Host("h", parkForever)
		<-make(chan int)
	}, []string{"seed 1 failed: the test has been blocked", "host h, fiber main: waits in Park"}},

	"blockingfiber": {func(t *testing.T, w *sim.World) {
		w.Host("idle", newServer(echoInput))
		_ = w.Host("h", func(c *bartender.Context) error {
			c.Go(func() { _ = c.Park() })
			_ = c.Yield()
			time.Sleep(time.Nanosecond)
			return nil
		}).Wait()
		fmt.Println("continued after the failure")
	}, []string{`host h blocks its loop.*\s+goroutine \d+ \[sleep.*\s+time\.Sleep.*\s+.*\s+.*\s+.*report_test\.go.*(\n[ \t]+\S.*)+\n +\n +replay:`}},

	"blockingcallback": {func(t *testing.T, w *sim.World) {
		w.Host("h", func(c *bartender.Context) error {
			c.After(time.Second, func() { <-time.After(time.Second) })
			return c.Park()
		})
		w.Sleep(time.Minute)
	}, []string{`host h blocks its loop.*\s+goroutine \d+ \[chan receive.*\s+.*\s+.*report_test\.go`}},

	"unattributedwrite": {func(t *testing.T, w *sim.World) {
		var h *sim.Host
		h = w.Host("h", func(c *bartender.Context) error {
			time.AfterFunc(time.Minute, func() { h.Store().Put("key", nil) })
			return c.Park()
		})
		w.Sleep(time.Second)
		h.Restart()
		w.Sleep(time.Hour)
	}, []string{"Store was written by a goroutine that may belong to the dead process", "report_test.go"}},

	"multiline": {func(t *testing.T, w *sim.World) {
		w.Logf("first line\nsecond line")
		t.Fail()
	}, []string{`logs first line\n {27,}second line`}},

	"clockrate": {func(t *testing.T, w *sim.World) { w.Host("h", parkForever).SetClock(0, 0) }, []string{"rate=0; expected"}},

	"duplicatename": {func(t *testing.T, w *sim.World) {
		w.Host("h", parkForever)
		w.Host("H", parkForever)
	}, []string{`host name "H" is already in use`}},

	"fibersleep": {func(t *testing.T, w *sim.World) {
		_ = w.Host("h", func(*bartender.Context) error {
			w.Sleep(time.Second)
			return nil
		}).Wait()
	}, []string{"in a fiber, use Context.Sleep"}},

	"link": {func(t *testing.T, w *sim.World) { w.SetLinks(sim.Link{Loss: 30}) }, []string{"Loss=30, Duplication=0; each must be from 0 to 1"}},
}

func TestFailing(t *testing.T) {
	if os.Getenv("SIM_FAILING") == "" {
		t.Skip("SIM_FAILING is not set: other tests run this one in a subprocess")
	}
	for name, c := range failingTests {
		t.Run(name, func(t *testing.T) {
			if name == "mutex" {
				sim.ShortenHangTimeout()
			}
			sim.Explore(t, 8, c.test)
		})
	}
}

func runFailingTest(t *testing.T, pattern string, env ...string) (output string, exitCode int) {
	return runTestProcess(t, []string{"-test.run=" + pattern}, env...)
}

func runTestProcess(t *testing.T, arguments []string, env ...string) (output string, exitCode int) {
	child := exec.CommandContext(t.Context(), os.Args[0], append([]string{"-test.timeout=2m", "-test.v"}, arguments...)...)
	child.Env = append(os.Environ(), append([]string{"SIM_FAILING=1", "SIM_SEEDS=", "SIM_TRACE=", "SIM_FAULTS=", "SIM_SHRINK=", "GORACE=atexit_sleep_ms=0"}, env...)...)
	out, _ := child.CombinedOutput()
	return string(out), child.ProcessState.ExitCode()
}

func TestAFailureReportsItsSeedAndCause(t *testing.T) {
	for name, c := range failingTests {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			output, exitCode := runFailingTest(t, "^TestFailing$/^"+name+"$")
			assert.Equal(t, 1, exitCode, "expected the exit status of a failed test, not of a crash")
			assert.NotRegexp(t, "continued after the failure|DATA RACE", output)
			for _, pattern := range c.expectedPatterns {
				assert.Regexp(t, pattern, output)
			}
		})
	}
}

func TestTheReplayCommandGivesTheSameTrace(t *testing.T) {
	traceLinePattern := regexp.MustCompile(`(?m)^ +\d+\.\d{6}s .*$`)
	exploreOutput, _ := runFailingTest(t, "^TestFailing$/^assertion$")
	assert.NotContains(t, exploreOutput, "seed=4", "Explore must stop at the first failure")
	pattern := regexp.MustCompile(`-run '(.*)'`).FindStringSubmatch(exploreOutput)
	require.NotNil(t, pattern)
	replayOutput, exitCode := runFailingTest(t, pattern[1])
	assert.Equal(t, 1, exitCode)
	assert.NotContains(t, replayOutput, "seed=2")
	require.NotEmpty(t, traceLinePattern.FindAllString(exploreOutput, -1))
	assert.Equal(t, traceLinePattern.FindAllString(exploreOutput, -1), traceLinePattern.FindAllString(replayOutput, -1))
}

func TestEnvironmentVariablesSelectSeedsAndEnableTraces(t *testing.T) {
	output, exitCode := runFailingTest(t, "^TestFailing$/^assertion$", "SIM_SEEDS=100-101", "SIM_TRACE=1")
	assert.Equal(t, 0, exitCode)
	assert.Regexp(t, `(?s)seed 100, the trace:.*server +starts.*seed 101`, output)
	output, _ = runFailingTest(t, "^TestFailing$/^duplicatename$", "SIM_SEEDS=100-101")
	assert.Contains(t, output, "replay: SIM_SEEDS=100-100 go test")
	output, _ = runFailingTest(t, "^TestFailing$/^duplicatename$", "SIM_SEEDS=many")
	assert.Contains(t, output, `SIM_SEEDS="many" is neither`)
}
