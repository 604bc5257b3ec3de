package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bartender/bartender/monitor"
)

// TestMain runs main instead of the tests in the subprocesses that fixture.newCommand starts.
func TestMain(m *testing.M) {
	if os.Getenv("BARWATCH_TEST_RUN_MAIN") != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

// fixture is a configuration file and a webhook receiver, whose URL the file can reference as ${HOOK}.
type fixture struct {
	t          *testing.T
	file       string
	webhookURL string
	notices    chan monitor.Notice
}

func newFixture(t *testing.T, text string) *fixture {
	t.Parallel()
	f := &fixture{t: t, file: filepath.Join(makeTmpfsDirectory(t), "watch.yaml"), notices: make(chan monitor.Notice, 10000)}
	webhook := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		var n monitor.Notice
		if json.NewDecoder(r.Body).Decode(&n) == nil {
			f.notices <- n
		}
	}))
	t.Cleanup(webhook.Close)
	f.webhookURL = webhook.URL
	f.writeConfig(text)
	return f
}

// makeTmpfsDirectory is t.TempDir, but in /dev/shm if that exists. The monitor waits only 2 s for
// a save, and fsync on a busy disk can take longer.
func makeTmpfsDirectory(t *testing.T) string {
	dir, err := os.MkdirTemp("/dev/shm", "barwatch-test-")
	if err != nil {
		return t.TempDir()
	}
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(dir)) })
	return dir
}

func (f *fixture) writeConfig(text string) {
	text = "listen: 127.0.0.1:0\nnotify: [webhook: {url: '${HOOK}'}]\nchecks:\n" + text
	require.NoError(f.t, os.WriteFile(f.file, []byte(text), 0o600))
}

func (f *fixture) newCommand(args ...string) *exec.Cmd {
	cmd := exec.CommandContext(f.t.Context(), os.Args[0], append(args, "-config", f.file)...)
	cmd.Env = append(os.Environ(), "BARWATCH_TEST_RUN_MAIN=1", "HOOK="+f.webhookURL, "SUDO_USER=ann", "GORACE=atexit_sleep_ms=0")
	return cmd
}

// assertCommand runs barwatch with args, and checks its exit code and that its output matches pattern.
func (f *fixture) assertCommand(expectedExitCode int, pattern string, args ...string) {
	f.t.Helper()
	cmd := f.newCommand(args...)
	out, _ := cmd.CombinedOutput()
	assert.Regexp(f.t, pattern, string(out))
	assert.Equal(f.t, expectedExitCode, cmd.ProcessState.ExitCode(), args)
}

type daemon struct {
	*exec.Cmd
	t       *testing.T
	log     *bufio.Scanner
	pageURL string
}

func (f *fixture) startDaemon() *daemon {
	d := &daemon{Cmd: f.newCommand("run"), t: f.t}
	log, err := d.StderrPipe()
	require.NoError(f.t, err)
	require.NoError(f.t, d.Start())
	f.t.Cleanup(func() { d.Wait() })
	d.log = bufio.NewScanner(log)
	_, d.pageURL, _ = strings.Cut(d.waitForLogLine("watching"), "page=")
	return d
}

func (d *daemon) waitForLogLine(text string) string {
	var seen string
	for d.log.Scan() {
		seen += d.log.Text() + "\n"
		if strings.Contains(d.log.Text(), text) {
			return d.log.Text()
		}
	}
	require.FailNow(d.t, "the log ended", "without %q:\n%s", text, seen)
	return ""
}

func (d *daemon) stopWithSignal(sig os.Signal) error {
	require.NoError(d.t, d.Process.Signal(sig))
	for d.log.Scan() {
	}
	return d.Wait()
}

func (d *daemon) getStatus() (status monitor.Status) {
	resp, err := http.Get(d.pageURL + "status.json")
	require.NoError(d.t, err)
	defer resp.Body.Close()
	require.NoError(d.t, json.NewDecoder(resp.Body).Decode(&status))
	return status
}

func (d *daemon) waitForRuns(n uint64) {
	targetRuns := d.getStatus().Runs + n
	pollUntil(func() bool { return d.getStatus().Runs >= targetRuns })
}

// pollUntil polls condition, without a timeout, until it returns true.
func pollUntil(condition func() bool) {
	for !condition() {
		time.Sleep(2 * time.Millisecond)
	}
}

// stoppableListener closes each connection while stopped is true. It stays bound, so no other test
// can take its port.
type stoppableListener struct {
	net.Listener
	stopped atomic.Bool
}

func (l *stoppableListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil || !l.stopped.Load() {
			return conn, err
		}
		conn.Close()
	}
}

func TestOneAlarmAndOneRecoveryAcrossARestart(t *testing.T) {
	f := newFixture(t, "")
	shop := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, "ok") }))
	socket := &stoppableListener{Listener: shop.Listener}
	shop.Listener = socket
	shop.Start()
	defer shop.Close()
	f.writeConfig(fmt.Sprintf("- {name: shop, http: {url: %q, status: 200, contains: ok}, every: 20ms, timeout: 20s}", shop.URL))

	d := f.startDaemon()
	d.waitForRuns(3)
	assert.Empty(t, f.notices)
	socket.stopped.Store(true)
	alarm := <-f.notices
	assert.Equal(t, monitor.Alarm, alarm.Kind)
	d.waitForRuns(5)
	require.NoError(t, d.stopWithSignal(syscall.SIGTERM))

	d = f.startDaemon()
	d.waitForRuns(5)
	assert.Empty(t, f.notices)
	socket.stopped.Store(false)
	recovery := <-f.notices
	assert.Equal(t, monitor.Recovery, recovery.Kind)
	assert.Equal(t, alarm.Incident, recovery.Incident)
	d.waitForRuns(5)
	require.NoError(t, d.stopWithSignal(os.Interrupt))
	assert.Empty(t, f.notices)
}

func TestKillAtAnyMomentLosesNoIncident(t *testing.T) {
	f := newFixture(t, "")
	var healthy atomic.Bool
	var requests atomic.Int64
	flapping := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if requests.Add(1)%7 < 3 && !healthy.Load() {
			w.WriteHeader(http.StatusInternalServerError)
		}
	}))
	defer flapping.Close()
	// A flapping check keeps its incident open, so each generation adds two checks and removes two.
	formatChecks := func(generation int) (text string) {
		for i := range 4 {
			text += fmt.Sprintf("- {name: c%d, http: {url: %q}, every: 10ms, timeout: 20s, raise_after: 1, clear_after: 1}\n", 2*generation+i, flapping.URL)
		}
		return text
	}
	random := rand.New(rand.NewPCG(1, 2))
	for generation := range 12 {
		before := len(f.notices)
		f.writeConfig(formatChecks(generation))
		d := f.startDaemon()
		pollUntil(func() bool { return len(f.notices) > before })
		time.Sleep(time.Duration(random.IntN(30_000)) * time.Microsecond) // This only randomizes the time of the kill.
		require.Error(t, d.stopWithSignal(syscall.SIGKILL))
	}
	healthy.Store(true)
	d := f.startDaemon()
	pollUntil(func() bool {
		status := d.getStatus()
		return status.States[monitor.StateOK] == 4 && status.Destinations[0].Pending == 0
	})
	require.NoError(t, d.stopWithSignal(syscall.SIGTERM))

	history, err := monitor.ReadHistory(filepath.Join(filepath.Dir(f.file), "watch.state"), monitor.HistoryQuery{})
	require.NoError(t, err)
	historyCounts := map[string]int{}
	for _, i := range history.Incidents {
		historyCounts[i.ID]++
		assert.NotZero(t, i.Ended)
	}
	seen, open := map[string]bool{}, map[string]string{}
	for len(f.notices) > 0 {
		switch n := <-f.notices; {
		case seen[n.ID]: // a duplicate: the process was killed before it saved the delivery
		case n.Kind == monitor.Alarm:
			require.Equal(t, 1, historyCounts[n.Incident], "the history has each incident once")
			require.Empty(t, open[n.Check], "an alarm before the last one's recovery")
			seen[n.ID], open[n.Check] = true, n.Incident
		default:
			require.Equal(t, open[n.Check], n.Incident, "a recovery without its alarm")
			seen[n.ID] = true
			delete(open, n.Check)
		}
	}
	assert.Empty(t, open)
	damaged, _ := filepath.Glob(filepath.Dir(f.file) + "/*damaged*")
	assert.Empty(t, damaged)
}

const passingAndFailingChecks = `
- {name: fine, command: [echo, all well], every: 1h}
- {name: größe, command: [sh, -c, "echo too big at ${HOOK}; exit 2"], every: 1h, raise_after: 1}
`

func TestOperatorCommands(t *testing.T) {
	f := newFixture(t, passingAndFailingChecks)
	f.assertCommand(2, "not running with the state file /.*/watch.state", "status")
	d := f.startDaemon()
	f.assertCommand(2, "in use by another monitor", "run")
	for path, mode := range map[string]os.FileMode{"watch.state.d": 0o700, "watch.state.d/sock": 0o600} {
		info, err := os.Stat(filepath.Join(filepath.Dir(f.file), path))
		require.NoError(t, err)
		assert.Equal(t, mode, info.Mode().Perm())
	}
	f.assertCommand(0, `ok +- +fine .* all well`, "recheck", "fine")
	f.assertCommand(1, `critical +[\d :-]+ +größe .* too big at \[secret\]`, "recheck", "größe")
	f.assertCommand(2, `no such check: "nope"`, "recheck", "nope")
	f.assertCommand(0, "acknowledged 1 incident\n", "ack", "größe", "tried", "kill", "-9")
	f.assertCommand(0, "silenced 1 check until", "silence", "f*", "2h")
	f.assertCommand(2, `"soon" is not a duration`, "silence", "fine", "soon")
	d.stopWithSignal(syscall.SIGKILL)
	historyPattern := `(?s)still open +\d+s +critical +größe +too big at \[secret\] \[acknowledged by ann.*DAY +WEEK +MONTH +YEAR`
	f.assertCommand(0, historyPattern, "history", "grosse")

	f.startDaemon()
	f.assertCommand(0, historyPattern, "history", "-since", "12h")
	f.assertCommand(0, "No incidents", "history", "-until", "2001-01-01")
	f.assertCommand(0, `"what": "acknowledged"`, "history", "-json")
	f.assertCommand(2, `"last night" is not a time`, "history", "-since", "last night")
	f.assertCommand(0, `(?s)1 critical.*größe.*acknowledged by ann \(tried kill -9\).*fine.*silenced until [\d :-]+ by ann`, "status")
	f.assertCommand(0, "lifted the silence of 1 check", "silence", "fine", "0")
	f.assertCommand(0, `(?s)"checks": \[\s+\{\s+"name": "fine"`, "status", "-json", "FIN")
}

func TestSIGHUPReloadsOnlyValidConfig(t *testing.T) {
	f := newFixture(t, passingAndFailingChecks)
	d := f.startDaemon()
	f.writeConfig("- {name: new, dsk: }")
	require.NoError(t, d.Process.Signal(syscall.SIGHUP))
	assert.Contains(t, d.waitForLogLine("not reloaded"), "watch.yaml:4: dsk: unknown key; did you mean disk?")
	f.assertCommand(0, "(?s)FAULT: the last reload was refused.*dsk: unknown key.*größe", "status")
	f.writeConfig("- {name: new, disk: }")
	require.NoError(t, d.Process.Signal(syscall.SIGHUP))
	d.waitForLogLine("INFO reloaded")
	assert.Empty(t, d.getStatus().Faults)
	checks := d.getStatus().Checks
	require.Len(t, checks, 1)
	assert.Equal(t, "new", checks[0].Name)
}

func TestCheckRunsEverythingOnce(t *testing.T) {
	f := newFixture(t, passingAndFailingChecks)
	f.assertCommand(1, "1 critical, 1 ok", "check")
	f.writeConfig("- {name: fine, command: 'true'}")
	f.assertCommand(0, "1 ok", "check")
	f.writeConfig("- {name: mark, command: [touch, ran]}")
	f.assertCommand(0, "is valid: 1 check, 1 destination", "validate")
	assert.NoFileExists(t, filepath.Join(filepath.Dir(f.file), "ran"))
	f.writeConfig(`- {name: env, command: [sh, -c, 'echo "hook=$HOOK user=$SUDO_USER"']}`)
	f.assertCommand(0, "hook= user=ann", "check")
	f.assertCommand(0, `^barwatch \S* go1`, "version")
	f.assertCommand(2, "flag provided but not defined: -jsn", "status", "-jsn")
	f.writeConfig("- {name: fine, command: 'true', every: often}")
	f.assertCommand(2, `watch.yaml:4: every: "often" is not a duration`, "check")
	f.assertCommand(2, `(?s)unknown command "chek".*Usage`, "chek")
	f.assertCommand(2, "wrong number of arguments for ack", "ack")
	assert.Empty(t, f.notices)
	assert.NoFileExists(t, filepath.Join(filepath.Dir(f.file), "watch.state"))
}

func TestTestCommandReportsDeliveryResult(t *testing.T) {
	f := newFixture(t, passingAndFailingChecks)
	f.assertCommand(0, "^webhook: sent\n$", "test")
	assert.Equal(t, monitor.Test, (<-f.notices).Kind)
	f.assertCommand(2, `no destination is named "chat"`, "test", "chat")
	f.webhookURL = strings.Replace(f.webhookURL, "http", "https", 1)
	f.assertCommand(1, "^webhook: .*HTTP", "test", "webhook")
}

func TestPagesRejectUnknownHostHeader(t *testing.T) {
	f := newFixture(t, "- {name: job, heartbeat: {within: 1h, token: sesame}}\n")
	d := f.startDaemon()
	getWithHost := func(host, path string) string {
		req, err := http.NewRequest("GET", d.pageURL+path, nil)
		require.NoError(t, err)
		req.Host = host
		resp, err := http.DefaultClient.Do(req)
		require.NoError(t, err)
		defer resp.Body.Close()
		body, _ := io.ReadAll(resp.Body)
		return fmt.Sprint(resp.StatusCode, " ", string(body))
	}
	for _, path := range []string{"", "status.json", "history.json", "metrics", "check?name=job"} {
		assert.Regexp(t, `^403 .*"status.example.com".*hosts`, getWithHost("status.example.com:9120", path))
		for _, host := range []string{"localhost:9120", "127.0.0.1", "[::1]:9120"} {
			assert.Regexp(t, "^200", getWithHost(host, path))
		}
	}
	assert.Equal(t, "200 ok\n", getWithHost("status.example.com", "healthz"))
	assert.Equal(t, "204 ", getWithHost("status.example.com", "heartbeat/job?token=sesame"))

	f.writeConfig("- {name: job, heartbeat: {within: 1h, token: sesame}}\nhosts: Status.example.com:443")
	require.NoError(t, d.Process.Signal(syscall.SIGHUP))
	d.waitForLogLine("INFO reloaded")
	assert.Regexp(t, "^200", getWithHost("status.example.com.", ""))
	assert.Regexp(t, "^403", getWithHost("localhost.example.com", ""))
}

func TestCommentMayContainFlagLikeArguments(t *testing.T) {
	for line, expected := range map[string]string{
		"ack db tried kill -9":                    "|db tried kill -9",
		"-config f silence db 2h rm -rf --all -h": "f|db 2h rm -rf --all -h",
		"ack db kill -9 --config=f":               "f|db kill -9",
		"ack -config f db -- it had -config x":    "f|db it had -config x",
	} {
		in, err := parseArgs(strings.Fields(line))
		require.NoError(t, err)
		assert.Equal(t, expected, in.configFile.displayPath+"|"+strings.Join(in.args, " "))
	}
}

func TestUnusableConfigFileDoesNotFallBackToDefaults(t *testing.T) {
	t.Chdir(t.TempDir())
	assert.ErrorContains(t, executeCommand([]string{"check", "-config", ""}), "a file is required")
	assert.EqualError(t, executeCommand([]string{"check", "-config", "./"}), "./ is a directory")
	require.NoError(t, os.WriteFile("barwatch.yml", nil, 0o600))
	assert.EqualError(t, executeCommand([]string{"check"}), "barwatch.yml: the file is empty")
	require.NoError(t, os.Symlink("unmounted", "barwatch.yaml"))
	assert.ErrorIs(t, executeCommand([]string{"check"}), os.ErrNotExist)
}

func TestDefaultConfigChecksLocalMachine(t *testing.T) {
	cfg, err := configSource{}.loadConfig()
	require.NoError(t, err)
	assert.Equal(t, "127.0.0.1:9120", cfg.Listen)
	status, err := monitor.Once(t.Context(), cfg.Config)
	require.NoError(t, err)
	assert.GreaterOrEqual(t, len(status.Checks), 2)
	for _, c := range status.Checks {
		assert.Regexp(t, `% (of inodes )?used|^load \d`, c.Cause)
	}
}
