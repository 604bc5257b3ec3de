package sim_test

import (
	"crypto/rand"
	"flag"
	"fmt"
	"io/fs"
	"log"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberfs"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/fiberws"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var crashLimit = flag.Int("crash-limit", 1000, "the number of crashes at which TestReported/crashes fails")

// TestMain imitates the TestMain of a user, as SIM_TEST_MAIN selects: one that makes its child
// processes act as a helper program, one that cannot run twice at once, or one that hangs in a replay.
func TestMain(m *testing.M) {
	if os.Getenv("SIM_TEST_IS_HELPER") != "" {
		fmt.Println("this is the helper program")
		os.Exit(3)
	}
	switch os.Getenv("SIM_TEST_MAIN") {
	case "helper":
		os.Setenv("SIM_TEST_IS_HELPER", "1")
	case "exclusive":
		if err := os.Mkdir(os.Getenv("SIM_TEST_LOCK"), 0o700); err != nil {
			log.Fatal("another process has the lock")
		}
	case "hang":
		if os.Getenv("SIM_REPLAY_REQUEST") != "" {
			time.Sleep(time.Minute)
		}
	}
	m.Run()
}

var getSigningKey = sync.OnceValue(rand.Text)

const markup = `</script><img src=x onerror=alert(1)><!--`

// TestReported has failing tests whose reports the tests below examine.
func TestReported(t *testing.T) {
	if os.Getenv("SIM_FAILING") == "" {
		t.Skip("SIM_FAILING is not set: other tests run this one in a subprocess")
	}
	explore := func(name string, test func(*testing.T, *sim.World)) {
		t.Run(name, func(t *testing.T) { sim.Explore(t, 40, test) })
	}
	explore("crashes", func(t *testing.T, w *sim.World) {
		startCount := 0
		h := w.Host("h", func(c *bartender.Context) error {
			startCount++
			for c.Sleep(10*time.Millisecond) == nil {
				c.Logger().Info("this floods the trace")
			}
			return nil
		})
		w.Host("other", parkForever)
		w.Disturb(10*time.Second, sim.AllFaults, h)
		w.Sleep(10 * time.Second)
		if len(w.GetFaults()) == 0 {
			t.Error("a different failure")
		}
		if startCount > *crashLimit {
			t.Error("too many crashes")
		}
	})
	explore("key", func(t *testing.T, w *sim.World) {
		fmt.Printf("seed %d: key %s, session %s\n", w.Seed(), getSigningKey(), rand.Text())
	})
	t.Run("leftover", func(t *testing.T) {
		var delay time.Duration
		t.Run("earlier", func(*testing.T) { delay = time.Second })
		t.Run("later", func(t *testing.T) {
			sim.Run(t, 1, func(t *testing.T, w *sim.World) { assert.Zero(t, delay) })
		})
	})
	explore("timeline", func(t *testing.T, w *sim.World) {
		w.Host("server", func(c *bartender.Context) error {
			l, err := fibernet.Listen(c, "tcp", ":80")
			require.NoError(t, err)
			handler := fiberws.Handler{Message: func(_ *fiberws.Conn, _ fiberws.Type, message []byte) error {
				c.Logger().Warn(string(message))
				return fiberfs.ReplaceFile(c, "state", message, 0o600)
			}}
			return fiberhttp.Serve(l, http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
				assert.NoError(t, fiberws.Accept(rw, r, handler))
			}))
		})
		w.Host("<b>", func(c *bartender.Context) error {
			conn, err := fiberws.Dial(c, "ws://server/")
			require.NoError(t, err)
			require.NoError(t, conn.Send(fiberws.Text, []byte("hello "+markup)))
			return c.Park()
		})
		w.Sleep(time.Second)
		t.Error(markup)
	})
}

func TestAFailureIsShrunkToTheFaultsThatCauseIt(t *testing.T) {
	listFaults := func(output string) []string {
		return regexp.MustCompile(`(?m)^ +\d+\.\d+s to +\d+\.\d+s .*$`).FindAllString(output, -1)
	}
	output, exitCode := runTestProcess(t, []string{"-test.run", "^TestReported$/^crashes$", "-crash-limit", "2"})
	assert.Equal(t, 1, exitCode)
	assert.Contains(t, output, "it fails with 2 of the seed's")
	faults := listFaults(output)
	require.Len(t, faults, 2, output)
	for _, fault := range faults {
		assert.Regexp(t, `h (crashes|is killed) \(fault \d+\)`, fault)
	}
	assert.Contains(t, output, "begins fault", "the logs must not displace the start of the first fault")

	replay := regexp.MustCompile(`(SIM_FAULTS=\S+) go test -run '(.*)' (?:-tags=\S+ )?\S+ -crash-limit 2\n`).FindStringSubmatch(output)
	require.NotNil(t, replay, output)
	output, _ = runTestProcess(t, []string{"-test.run", replay[2], "-crash-limit", "2"}, replay[1])
	assert.Contains(t, output, "too many crashes")
	assert.Equal(t, faults, listFaults(output))
}

func TestShrinkingKeepsTheOriginalError(t *testing.T) {
	// Without faults, the test would report "a different failure" first.
	output, _ := runTestProcess(t, []string{"-test.run=^TestReported$/^crashes$", "-crash-limit=0"})
	assert.Contains(t, output, "it fails with 1 of the seed's")
	assert.NotContains(t, output, "a different failure")

	output, _ = runTestProcess(t, []string{"-test.run=^TestReported$/^crashes$", "-crash-limit=0"}, "SIM_SHRINK=0")
	assert.Contains(t, output, "the faults were not shrunk")
}

func TestAReplayHasTheEnvironmentThatTheTestBinaryStartedWith(t *testing.T) {
	output, _ := runTestProcess(t, []string{"-test.run=^TestReported$/^crashes$", "-crash-limit=0"}, "SIM_TEST_MAIN=helper")
	assert.Contains(t, output, "it fails with 1 of the seed's")
}

func TestTheReportShowsWhyAReplayDidNotStart(t *testing.T) {
	output, _ := runFailingTest(t, "^TestFailing$/^assertion$", "SIM_TEST_MAIN=exclusive", "SIM_TEST_LOCK="+filepath.Join(t.TempDir(), "lock"))
	assert.Regexp(t, "the replay could not be checked.*another process has the lock", output)
}

func TestAReplayThatHangsIsKilled(t *testing.T) {
	output, exitCode := runFailingTest(t, "^TestFailing$/^duplicatename$", "SIM_TEST_MAIN=hang", "SIM_SHRINK=50ms")
	assert.Equal(t, 1, exitCode, output)
	assert.Contains(t, output, "the replay could not be checked in a new process: the timeout expired")
}

func TestTheReplayCommandHasTheBuildTags(t *testing.T) {
	info := &debug.BuildInfo{Path: "example.com/bank.test", Settings: []debug.BuildSetting{{Key: "-compiler", Value: "gc"}, {Key: "-tags", Value: "a,b"}}}
	assert.Equal(t, []string{"-tags=a,b", "example.com/bank"}, sim.GetBuildArguments(info))
}

func TestASeedReplaysExactlyAfterOneTimeInitialization(t *testing.T) {
	pattern := regexp.MustCompile(`seed 10: .*`)
	explored, exitCode := runFailingTest(t, "^TestReported$/^key$")
	require.Zero(t, exitCode, explored)
	replayed, _ := runFailingTest(t, "^TestReported$/^key$/^seed=10$")
	require.Regexp(t, pattern, explored)
	assert.Equal(t, pattern.FindString(explored), pattern.FindString(replayed))
}

func TestTheReportSaysWhenAFailureDoesNotReplay(t *testing.T) {
	output, _ := runFailingTest(t, "^TestReported$/^leftover$")
	assert.Contains(t, output, "the replay is not exact: in a new process, this seed passes. Look for state that an earlier test")
}

func TestTheTimelineHasEveryKindOfEventAndEscapesText(t *testing.T) {
	outputDirectory := t.TempDir()
	output, _ := runTestProcess(t, []string{"-test.run=^TestReported$/^timeline$", "-test.artifacts", "-test.outputdir", outputDirectory})
	paths, err := fs.Glob(os.DirFS(outputDirectory), "_artifacts/*/*/*/timeline.html")
	require.NoError(t, err)
	require.Len(t, paths, 1, output)
	path := filepath.Join(outputDirectory, paths[0])
	assert.Contains(t, output, "timeline: "+path)
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	page := string(data)
	for _, expected := range []string{`"Kind":"sync"`, `"Kind":"log"`, `"Peer":"server","ReceiveTime":0.`, `[text] hello \u003c/script`, "&lt;/script&gt;&lt;img"} {
		assert.Contains(t, page, expected)
	}
	assert.NotRegexp(t, `<img|<b>|<!--|https?://`, page)
	assert.Equal(t, 2, strings.Count(page, "</script>"))
}
