package monitor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestHungProbeAndActionBlockNothingElse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var callCount atomic.Int32
		release, receiver := make(chan bool), make(chan Notice, 1)
		blockingFunc := func(context.Context) error { callCount.Add(1); <-release; return nil }
		m := startMonitor(t, Config{
			Checks: []Check{{Name: "stuck", Probe: Func(blockingFunc)}},
			Notify: []Destination{
				{Action: ActionFunc(func(ctx context.Context, _ Notice) error { return blockingFunc(ctx) })},
				{Action: newChannelAction(receiver)},
			},
		})
		defer close(release)
		assert.Equal(t, "an earlier call timed out and has still not returned", (<-receiver).Cause)
		time.Sleep(5 * time.Minute)
		s, err := m.Status(t.Context(), Query{})
		require.NoError(t, err)
		assert.Greater(t, s.Runs, uint64(10))
		assert.Greater(t, s.Destinations[0].Failures, uint64(1))
		assert.EqualValues(t, 2, callCount.Load(), "neither is called again while it hangs")
	})
}

func TestOverrunningCheckNeverOverlapsAndCountsWhatItMissed(t *testing.T) {
	var activeCount, overlapCount atomic.Int32
	slowProbe := Func(func(ctx context.Context) error {
		if activeCount.Add(1) > 1 {
			overlapCount.Add(1)
		}
		defer activeCount.Add(-1)
		<-ctx.Done()
		return ctx.Err()
	})
	runWithSynctest(t, 1024, Config{Checks: []Check{{Name: "slow", Probe: slowProbe, Every: time.Minute, Timeout: 179 * time.Second}}}, func(f fixture) {
		f.advanceTime(3 * time.Minute)
		assert.Equal(t, "timed out after 2m59s", f.getCheckStatus("slow").Cause)
		f.advanceTime(9 * time.Minute)
		assert.Equal(t, Counters{Runs: 4, Failures: 4, Missed: 7}, f.getCheckStatus("slow").Counters)
	})
	assert.Zero(t, overlapCount.Load())
}

func TestChecksAreStaggeredAndDoNotDrift(t *testing.T) {
	var cfg Config
	for i := range 20 {
		cfg.Checks = append(cfg.Checks, Check{Name: fmt.Sprint(i), Probe: new(fakeProbe), Every: 10 * time.Second})
	}
	runWithVirtualTime(t, cfg, func(f fixture) {
		startTime := f.env.c.Now()
		f.advanceTime(303 * time.Second)
		f.reloadConfig(cfg) // keeps each check's phase
		f.advanceTime(296*time.Second + 900*time.Millisecond)
		for i, c := range f.buildStatus(Query{}).Checks {
			assert.Equal(t, Counters{Runs: 60}, c.Counters)
			assert.Equal(t, 590*time.Second+time.Duration(i)*500*time.Millisecond, c.Checked.Sub(startTime))
			assert.False(t, c.Overdue)
		}
		f.scheduler.unscheduleCheck(f.env.checks[0])
		f.advanceTime(time.Minute)
		assert.True(t, f.getCheckStatus("0").Overdue)
	})
}

func TestCloseLetsARemedyFinish(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		started, outcome := make(chan bool), make(chan error, 1)
		c := newImmediateCheck("web", newCriticalProbe())
		c.Remedy = &Remedy{Action: ActionFunc(func(ctx context.Context, _ Notice) error {
			close(started)
			time.Sleep(2 * time.Second) // between stopping a service and starting it
			outcome <- ctx.Err()
			return nil
		})}
		m := startMonitor(t, Config{Checks: []Check{c}})
		<-started
		require.NoError(t, m.Close())
		assert.NoError(t, <-outcome)
	})
}

func TestInvalidProbesAreRejected(t *testing.T) {
	for _, p := range []Probe{(*Traffic)(nil), (*Heartbeat)(nil), Func(nil)} {
		assert.EqualError(t, Config{Checks: []Check{{Name: "a", Probe: p}}}.Validate(), "checks.0: no probe is given")
	}
	assert.ErrorContains(t, Heartbeat{time.Hour, "sesame\n"}.Validate(), "line break")
}

func TestCancelledOnceLeavesChecksPending(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	s, err := Once(ctx, Config{Checks: []Check{{Name: "long", Probe: Func(func(ctx context.Context) error {
		cancel()
		<-ctx.Done()
		return ctx.Err()
	})}}})
	assert.ErrorIs(t, err, context.Canceled)
	assert.Equal(t, "1 pending", s.Summary())
}

func TestInvalidOperationsReturnSpecificErrors(t *testing.T) {
	m := startMonitor(t, Config{Checks: []Check{newImmediateCheck("web", new(fakeProbe))}})
	_, err := m.Recheck(t.Context(), "wbe")
	assert.ErrorIs(t, err, ErrNoCheck)
	_, err = m.Silence(t.Context(), "db*", time.Hour, Note{})
	assert.ErrorIs(t, err, ErrNoCheck)
	_, err = m.Silence(t.Context(), "web", -time.Hour, Note{})
	assert.EqualError(t, err, "cannot silence for -1h0m0s")
	_, err = m.Ack(t.Context(), "web", Note{})
	assert.EqualError(t, err, `"web" has no open incident`)
}

func TestOnceRunsEachProbeAndSendsNoNotices(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		receiver := new(fakeAction)
		cfg := withStateFile(t, newConfig(receiver,
			Check{Name: "beat", Probe: Heartbeat{time.Hour, "sesame"}},
			Check{Name: "fine", Probe: new(fakeProbe)},
			Check{Name: "slow", Probe: Func(func(context.Context) error { time.Sleep(2 * time.Second); return nil }), Slow: time.Second},
			Check{Name: "warns", Probe: Func(func(context.Context) error { return fmt.Errorf("queue: %w", Warn(errors.New("long"))) })},
			Check{Name: "panics", Probe: Func(func(context.Context) error { panic("oops") }), Remedy: &Remedy{Action: receiver}},
		))
		cfg.Logger = discardLogger
		s, err := Once(t.Context(), cfg)
		require.NoError(t, err)
		assert.Equal(t, "1 critical, 2 warning, 1 pending, 1 ok", s.Summary())
		assert.Equal(t, "panic: oops", s.Checks[0].Cause)
		assert.Contains(t, s.Checks[1].Cause, "took 2.0 s, more than 1s")
		assert.Equal(t, "queue: long", s.Checks[2].Cause)
		assert.Empty(t, receiver.takeSummary())
		assert.NoFileExists(t, cfg.State)
	})
}

func TestPatternsThatMatchNoCheckAreRejected(t *testing.T) {
	for pattern, valid := range map[string]bool{"*": true, "web*": true, "web1*": true, "web1": true, "web": false, "db*": false, "x*": false} {
		cfg := Config{Checks: []Check{newImmediateCheck("web1", newCriticalProbe())}, Maintenance: []Window{{From: "02:00", For: time.Hour, Checks: []string{pattern}}}}
		assert.Equal(t, valid, cfg.Validate() == nil, pattern)
	}
}

func TestHungChecksDoNotStarveAHealthyOne(t *testing.T) {
	const limit, hungCount = 32, 40 // Each pool admits six runs.
	var activeCount, overLimitCount atomic.Int32
	blockingFunc := Func(func(ctx context.Context) error {
		if activeCount.Add(1) > limit*3/4/descriptorsPerProbe {
			overLimitCount.Add(1)
		}
		defer activeCount.Add(-1)
		<-ctx.Done()
		return ctx.Err()
	})
	var cfg Config
	for i := range hungCount {
		cfg.Checks = append(cfg.Checks, Check{Name: fmt.Sprint("hung", i), Probe: blockingFunc, Every: 2 * time.Second, Timeout: time.Hour})
	}
	cfg.Checks = append(cfg.Checks, Check{Name: "healthy", Probe: new(fakeProbe), Every: 500 * time.Millisecond, Timeout: time.Hour})
	runWithSynctest(t, limit, cfg, func(f fixture) {
		f.advanceTime(30 * time.Second)
		assert.GreaterOrEqual(t, f.getCheckStatus("healthy").Runs, uint64(50), "of 60 periods")
		s := f.buildStatus(Query{})
		assert.Zero(t, s.Failures, "an evicted run has no result")
		assert.Regexp(t, `checks that hang are run late \(\d+ waiting\); the limit on open files is 32`, s.Faults)
	})
	assert.Zero(t, overLimitCount.Load())
}

func TestResourceExhaustionIsNotAServiceFailure(t *testing.T) {
	var exhausted atomic.Bool
	receiver, remedyAction := new(fakeAction), new(fakeAction)
	c := newImmediateCheck("web", Func(func(context.Context) error {
		if exhausted.Load() {
			return &net.OpError{Op: "dial", Net: "tcp", Err: os.NewSyscallError("socket", syscall.EMFILE)}
		}
		return nil
	}))
	c.Remedy = &Remedy{Action: remedyAction}
	runWithVirtualTime(t, newConfig(receiver, c), func(f fixture) {
		f.advanceTime(time.Second)
		exhausted.Store(true)
		f.advanceTime(2 * time.Minute)
		s := f.buildStatus(Query{})
		assert.Equal(t, "1 ok", s.Summary())
		assert.Contains(t, s.Faults[0], "the monitor is short of resources: dial tcp: socket: too many open files")
		f.advanceTime(2 * time.Minute)
		assert.Equal(t, "alarm web critical", receiver.takeSummary(), "a check that cannot run for inconclusiveTimeout alarms")
		assert.Contains(t, receiver.notices[0].Cause, "not checked, because the monitor is short of resources")
		exhausted.Store(false)
		f.advanceTime(2 * time.Minute)
		assert.Empty(t, f.buildStatus(Query{}).Faults)
		assert.Zero(t, f.queryHistory(HistoryQuery{}).Uptime.Day.Down)
	})
	assert.Empty(t, remedyAction.takeSummary())

	assert.True(t, Failed(&fs.PathError{Op: "fork/exec", Err: syscall.EAGAIN}).Inconclusive)
	assert.True(t, Failed(&net.DNSError{Err: "dial udp: socket: too many open files"}).Inconclusive)
	assert.False(t, Failed(&net.OpError{Op: "dial", Net: "unix", Err: syscall.EAGAIN}).Inconclusive)
}

func TestTrafficCountsHungRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		traffic, release := new(Traffic), make(chan bool)
		serveRequests := func(h http.HandlerFunc) {
			for range 3 {
				go traffic.Wrap(h).ServeHTTP(httptest.NewRecorder(), httptest.NewRequest("GET", "/", nil))
			}
			time.Sleep(5 * time.Minute)
		}
		serveRequests(func(w http.ResponseWriter, _ *http.Request) { w.(http.Flusher).Flush(); <-release })
		assert.Equal(t, OK, traffic.Check(t.Context()).Level, "streams have begun their response")
		serveRequests(func(http.ResponseWriter, *http.Request) { <-release })
		assert.Equal(t, Result{Level: Warning, Cause: "3 of 3 requests in 60s took over 1s"}, traffic.Check(t.Context()))
		close(release)
		synctest.Wait()
		assert.Empty(t, traffic.activeRequests)
	})
}

func TestTrafficPeriodDefaultsToAQuarterOfItsWindow(t *testing.T) {
	p, err := Config{Checks: []Check{{Name: "app", Probe: &Traffic{Window: 8 * time.Second}}}}.compile()
	require.NoError(t, err)
	assert.Equal(t, 2*time.Second, p.Checks[0].Every)
}

func TestTrafficEvaluatesTheLastWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		traffic := new(Traffic)
		serveRequests := func(n int, h http.HandlerFunc) Result {
			for range n {
				traffic.Wrap(h).ServeHTTP(httptest.NewRecorder(), httptest.NewRequest("GET", "/", nil))
			}
			return traffic.Check(t.Context())
		}
		failingHandler := func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(103); w.WriteHeader(503) }
		assert.Equal(t, OK, serveRequests(2, failingHandler).Level, "too few to count")
		serveRequests(96, http.NotFound)
		assert.Equal(t, Result{Level: OK, Cause: "100 requests in 60s, 4 failed, mean 0.0 ms"}, serveRequests(2, failingHandler))
		assert.Equal(t, Result{Level: Critical, Cause: "6 of 102 requests in 60s failed"}, serveRequests(2, failingHandler))
		time.Sleep(time.Minute)
		assert.Equal(t, Result{Level: OK, Cause: "no requests in 60s"}, serveRequests(0, nil))
		streamingHandler := func(w http.ResponseWriter, _ *http.Request) { w.(http.Flusher).Flush(); time.Sleep(2 * time.Second) }
		assert.Equal(t, OK, serveRequests(5, streamingHandler).Level)
		assert.Equal(t, Result{Level: Warning, Cause: "3 of 8 requests in 60s took over 1s"}, serveRequests(3, func(http.ResponseWriter, *http.Request) { time.Sleep(2 * time.Second) }))
	})
}

func TestTrafficAlarmsOnAPanicAndLetsHandlersHijack(t *testing.T) {
	traffic, receiver, mux := new(Traffic), make(chan Notice, 1), http.NewServeMux()
	startMonitor(t, Config{Checks: []Check{{Name: "app", Probe: traffic, Every: time.Hour}}, Notify: []Destination{{Action: newChannelAction(receiver)}}})
	mux.HandleFunc("/abort", func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	mux.HandleFunc("/boom/{id}", func(http.ResponseWriter, *http.Request) { panic("oops") })
	mux.HandleFunc("/raw", func(w http.ResponseWriter, _ *http.Request) {
		if conn, _, err := w.(http.Hijacker).Hijack(); assert.NoError(t, err) {
			io.WriteString(conn, "HTTP/1.0 418 Teapot\r\n\r\n")
			conn.Close()
		}
	})
	server := httptest.NewUnstartedServer(traffic.Wrap(mux))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.Start()
	defer server.Close()

	resp, err := http.Get(server.URL + "/raw")
	require.NoError(t, err)
	resp.Body.Close()
	assert.Equal(t, http.StatusTeapot, resp.StatusCode)
	for _, path := range []string{"/abort", "/boom/7"} {
		_, err = http.Get(server.URL + path)
		assert.Error(t, err, "net/http still sees the panic")
	}
	assert.Equal(t, "panic in /boom/{id}: oops", (<-receiver).Cause)
}
