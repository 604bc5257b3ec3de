package monitor

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/monitor/internal/timefmt"
)

var discardLogger = slog.New(slog.DiscardHandler)

const day = timefmt.Day

// fixture is a Monitor under virtual time. The test runs as a fiber on its loop.
type fixture struct {
	*Monitor
	t *testing.T
}

// runWithVirtualTime runs test on the loop of a new Monitor. The clock does not advance
// while a probe or an action runs, so every run has zero duration.
func runWithVirtualTime(t *testing.T, cfg Config, test func(fixture)) {
	t.Helper()
	if cfg.Logger == nil {
		cfg.Logger = discardLogger
	}
	m, err := newMonitor(cfg)
	require.NoError(t, err)
	m.runLoop(context.Background(), func() { test(fixture{m, t}) }, bartender.WithVirtualTime(time.Minute))
	require.NoError(t, m.closeErr)
}

// runWithSynctest is like runWithVirtualTime, for probes and actions that hang or sleep.
// They share the clock of testing/synctest with the loop, and it advances only when all
// of them are blocked. descriptorLimit replaces the process's limit.
func runWithSynctest(t *testing.T, descriptorLimit int, cfg Config, test func(fixture)) {
	t.Helper()
	cfg.Logger = discardLogger
	synctest.Test(t, func(t *testing.T) {
		m, err := newMonitor(cfg)
		require.NoError(t, err)
		m.descriptorLimit = descriptorLimit
		m.runLoop(context.Background(), func() { test(fixture{m, t}) })
		require.NoError(t, m.closeErr)
	})
}

// advanceTime advances the clock by d, and runs the work that is due at the end of d.
func (f fixture) advanceTime(d time.Duration) {
	require.NoError(f.t, f.env.c.Sleep(d+time.Microsecond))
}

// callOffLoop calls fn on another goroutine, as users of the API do, and requires that it succeeds.
func callOffLoop[T any](f fixture, fn func(context.Context) (T, error)) T {
	f.t.Helper()
	v, err := bartender.Offload(f.env.c, fn)
	require.NoError(f.t, err)
	return v
}

func (f fixture) reloadConfig(cfg Config) {
	callOffLoop(f, func(ctx context.Context) (int, error) { return 0, f.Reload(ctx, cfg) })
}

func (f fixture) silenceChecks(pattern string, d time.Duration) int {
	return callOffLoop(f, func(ctx context.Context) (int, error) { return f.Silence(ctx, pattern, d, Note{By: "ann"}) })
}

func (f fixture) ackIncidents(pattern string) int {
	return callOffLoop(f, func(ctx context.Context) (int, error) { return f.Ack(ctx, pattern, Note{"ann", "on it"}) })
}

func (f fixture) getCheckStatus(name string) CheckStatus {
	return f.buildCheckStatus(f.env.checksByName[name], findRootCauses(f.env.checks))
}

func (f fixture) sendRequest(method, target string, header ...string) *httptest.ResponseRecorder {
	w, req := httptest.NewRecorder(), httptest.NewRequest(method, target, nil)
	if header != nil {
		req.Header.Set(header[0], header[1])
	}
	return callOffLoop(f, func(context.Context) (*httptest.ResponseRecorder, error) { f.ServeHTTP(w, req); return w, nil })
}

func (f fixture) getPage(target string) string {
	w := f.sendRequest(http.MethodGet, target)
	require.Equal(f.t, http.StatusOK, w.Code)
	return w.Body.String()
}

// fakeProbe is a Probe whose result the test sets.
type fakeProbe struct {
	mu     sync.Mutex
	result Result
}

func newCriticalProbe() *fakeProbe {
	return &fakeProbe{result: Result{Level: Critical, Cause: "it is critical"}}
}

func (p *fakeProbe) setLevel(l Level) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.result = l.Resultf("it is %v", l)
}

func (p *fakeProbe) Check(context.Context) Result {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.result
}

// fakeAction is an Action that records its notices, or fails while down is set.
type fakeAction struct {
	mu              sync.Mutex
	down            bool
	notices         []Notice
	summarizedCount int
}

func (a *fakeAction) Do(_ context.Context, n Notice) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.down {
		return errors.New("unreachable")
	}
	a.notices = append(a.notices, n)
	return nil
}

func (a *fakeAction) setDown(down bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.down = down
}

// takeSummary describes the notices since its last call: "alarm web critical, recovery web ok".
func (a *fakeAction) takeSummary() string {
	a.mu.Lock()
	defer a.mu.Unlock()
	var summaries []string
	for _, n := range a.notices[a.summarizedCount:] {
		summaries = append(summaries, fmt.Sprint(n.Kind, " ", n.Check, " ", n.Level))
	}
	a.summarizedCount = len(a.notices)
	return strings.Join(summaries, ", ")
}

func newConfig(a *fakeAction, checks ...Check) Config {
	return Config{Checks: checks, Notify: []Destination{{Action: a}}, Instance: "here"}
}

// newImmediateCheck returns a check with a period of one minute, and RaiseAfter and ClearAfter of 1.
func newImmediateCheck(name string, p Probe) Check {
	return Check{Name: name, Probe: p, Every: time.Minute, RaiseAfter: 1, ClearAfter: 1}
}

func withStateFile(t *testing.T, cfg Config) Config {
	cfg.State = filepath.Join(t.TempDir(), "state")
	return cfg
}

// startMonitor calls Start, which uses the clock of package time, and closes the Monitor when the test ends.
func startMonitor(t *testing.T, cfg Config) *Monitor {
	cfg.Logger = discardLogger
	m, err := Start(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, m.Close()) })
	return m
}

func newChannelAction(ch chan<- Notice) Action {
	return ActionFunc(func(_ context.Context, n Notice) error { ch <- n; return nil })
}

func newChildCheck(name string, p Probe, parent string) Check {
	c := newImmediateCheck(name, p)
	c.DependsOn = []string{parent}
	return c
}

// newCyclicProbe returns a Probe that repeats a pattern of results: . is ok, w warning and c critical.
func newCyclicProbe(pattern string) Probe {
	var runs atomic.Int64
	return probeFunc(func(context.Context) Result {
		level := Level(strings.IndexByte(".wc", pattern[int(runs.Add(1)-1)%len(pattern)]))
		return level.Resultf("it is %v", level)
	})
}

type probeFunc func(context.Context) Result

func (f probeFunc) Check(ctx context.Context) Result { return f(ctx) }

func (f fixture) queryHistory(q HistoryQuery) History {
	return callOffLoop(f, func(ctx context.Context) (History, error) { return f.History(ctx, q) })
}

// runWithStartOffset is like runWithVirtualTime, for a Monitor that starts at epoch + offset.
func runWithStartOffset(t *testing.T, offset time.Duration, cfg Config, test func(fixture)) {
	cfg.Logger = discardLogger
	m, err := newMonitor(cfg)
	require.NoError(t, err)
	m.closeErr = bartender.Run(context.Background(), func(c *bartender.Context) error {
		require.NoError(t, c.Sleep(offset))
		return m.serve(c, func() { test(fixture{m, t}) })
	}, bartender.WithVirtualTime(time.Minute))
	m.closeFiles()
	require.NoError(t, m.closeErr)
}
