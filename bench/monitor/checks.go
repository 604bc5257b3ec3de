//go:build linux

package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bartender/bartender/bench/internal/proc"
	"github.com/bartender/bartender/bench/internal/table"
	"github.com/bartender/bartender/monitor"
)

var (
	cpuPerCheck = table.Column{Name: "CPU µs per check", Better: table.Lower}
	checkRate   = table.Column{Name: "Checks/s"}
	missedRuns  = table.Column{Name: "Missed"}
	peakMB      = table.Column{Name: "Peak resident MB"}
	statusP50   = table.Column{Name: "status p50 ms"}
	statusP99   = table.Column{Name: "status p99 ms"}
	commandMS   = table.Column{Name: "Whole status command, ms"}
	allMS       = table.Column{Name: "status -all, ms"}
)

// fixture is the HTTP server that the checks request, pinned to the load core, and a temporary directory.
type fixture struct {
	dir, url        string
	requests, conns atomic.Int64
}

func withFixture(measure func(*fixture, table.Trial) (table.Sample, error)) func(table.Trial) (table.Sample, error) {
	return func(t table.Trial) (table.Sample, error) {
		dir, err := os.MkdirTemp("", "barwatch")
		err = cmp.Or(err, proc.LoadCore.Pin())
		if err != nil {
			return nil, err
		}
		defer os.RemoveAll(dir)
		f := &fixture{dir: dir}
		server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			f.requests.Add(1)
			io.WriteString(w, "ok")
		}))
		server.Config.ConnState = func(_ net.Conn, s http.ConnState) {
			if s == http.StateNew {
				f.conns.Add(1)
			}
		}
		server.Start()
		defer server.Close()
		f.url = server.URL
		return measure(f, t)
	}
}

// daemon is the process under measurement, pinned to the server core.
type daemon struct {
	*proc.Server
	url string
}

// startDaemon writes config to a file, runs program, and waits until it responds to HTTP. In
// config and args, ADDR is replaced with a free address and FILE with the file's path.
func (f *fixture) startDaemon(config, program string, args ...string) (daemon, error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return daemon{}, err
	}
	l.Close()
	expandPlaceholders := strings.NewReplacer("ADDR", l.Addr().String(), "FILE", f.configPath()).Replace
	if err := os.WriteFile(f.configPath(), []byte(expandPlaceholders(config)), 0o600); err != nil {
		return daemon{}, err
	}
	shellArgs := []string{"-c", `echo pid $$; exec "$0" "$@"`, program}
	for _, arg := range args {
		shellArgs = append(shellArgs, expandPlaceholders(arg))
	}
	s, err := proc.ServerCore.Start("pid ", "sh", shellArgs...) // Start stores the text after "pid " in Addr, so Addr is the process ID.
	if err != nil {
		return daemon{}, err
	}
	d := daemon{s, "http://" + l.Addr().String()}
	for range 500 {
		_, err = readResponseBody(http.Get(d.url))
		if err == nil {
			return d, nil
		}
		time.Sleep(10 * time.Millisecond)
	}
	return d, s.Stop(err)
}

func (f *fixture) configPath() string { return filepath.Join(f.dir, "config.yaml") }

func buildBarwatch() (string, error) {
	return proc.Build("github.com/bartender/bartender/cmd/barwatch")
}

func (f *fixture) startBarwatch(checks int, every time.Duration) (daemon, error) {
	program, err := buildBarwatch()
	if err != nil {
		return daemon{}, err
	}
	var config strings.Builder
	config.WriteString("listen: ADDR\nchecks:\n")
	for i := range checks {
		fmt.Fprintf(&config, "  - name: site-%d\n    http: {url: %q, status: 200, contains: ok}\n    every: %v\n", i, fmt.Sprint(f.url, "/", i), every)
	}
	return f.startDaemon(config.String(), program, "run", "-config", "FILE")
}

func readResponseBody(resp *http.Response, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return nil, errors.New(resp.Status)
	}
	return io.ReadAll(resp.Body)
}

// getStatus sends the request of "barwatch status": the worst 50 checks, on a new connection to
// the control socket.
func (f *fixture) getStatus() (s monitor.Status, err error) {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true, DialContext: func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("unix", filepath.Join(f.dir, "config.state.d", "sock"))
	}}}
	body, err := readResponseBody(client.Post("http://barwatch/status", "application/json", strings.NewReader(`{"Query": {"Limit": 50}}`)))
	err = cmp.Or(err, json.Unmarshal(body, &s))
	if err == nil && s.Failures > 0 {
		err = fmt.Errorf("%d checks failed: %s", s.Failures, s.Checks[0].Cause)
	}
	return s, err
}

// measureCPUPerCheck divides the CPU time of d during runLoad by the number of requests that the
// fixture's server received.
func (f *fixture) measureCPUPerCheck(d daemon, runLoad func() error) (table.Sample, error) {
	start, requests, conns := time.Now(), f.requests.Load(), f.conns.Load()
	cpu, err := d.CPUDuring(runLoad)
	requests, conns = f.requests.Load()-requests, f.conns.Load()-conns
	if err == nil && (requests == 0 || conns < requests*95/100) {
		err = fmt.Errorf("%d requests used %d connections, expected one connection per request", requests, conns)
	}
	return table.Sample{cpuPerCheck: float64(cpu.Total.Microseconds()) / float64(requests), checkRate: float64(requests) / time.Since(start).Seconds()}, err
}

// newCheckTable compares barwatch and blackbox-exporter at 1,000 checks of status and body per
// second. The exporter runs a check only when scraped, so its figure includes serving the scrape,
// over keep-alive connections without compression.
func newCheckTable() table.Table {
	const warmUp = 200 * time.Millisecond
	measureBarwatch := func(f *fixture, t table.Trial) (table.Sample, error) {
		d, err := f.startBarwatch(1000, time.Second)
		if err != nil {
			return nil, err
		}
		time.Sleep(warmUp)
		sample, err := f.measureCPUPerCheck(d, func() error { time.Sleep(10 * t.Duration); return nil })
		_, checkErr := f.getStatus()
		return sample, d.Stop(cmp.Or(err, checkErr))
	}
	measureBlackbox := func(f *fixture, t table.Trial) (table.Sample, error) {
		d, err := f.startDaemon("modules: {web: {prober: http, http: {preferred_ip_protocol: ip4, valid_status_codes: [200], fail_if_body_not_matches_regexp: [ok]}}}",
			"prometheus-blackbox-exporter", "--config.file=FILE", "--web.listen-address=ADDR")
		if err != nil {
			return nil, err
		}
		client := http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 64, DisableCompression: true}}
		defer client.CloseIdleConnections()
		scrapeFor := func(duration time.Duration) error {
			var g errgroup.Group
			g.SetLimit(64)
			for start, due := time.Now(), time.Duration(0); due < duration; due += time.Millisecond {
				time.Sleep(due - time.Since(start))
				g.Go(func() error {
					body, err := readResponseBody(client.Get(d.url + "/probe?module=web&target=" + f.url))
					if err == nil && !strings.Contains(string(body), "\nprobe_success 1") {
						err = errors.New("a probe failed")
					}
					return err
				})
			}
			return g.Wait()
		}
		checkErr := scrapeFor(warmUp)
		sample, err := f.measureCPUPerCheck(d, func() error { return scrapeFor(10 * t.Duration) })
		return sample, d.Stop(cmp.Or(checkErr, err))
	}
	return table.Table{Title: "An HTTP check on a new connection", Columns: []table.Column{cpuPerCheck, checkRate}, Rows: []table.Row{{Name: "check", Sides: []table.Side{
		{Name: "barwatch", Role: table.Ours, Measure: withFixture(measureBarwatch)},
		{Name: "blackbox-exporter", Measure: withFixture(measureBlackbox)},
	}}}}
}

func newScaleTable() table.Table {
	row := func(name string, scraped bool) table.Row {
		measure := withFixture(func(f *fixture, _ table.Trial) (table.Sample, error) {
			d, err := f.startBarwatch(10_000, 10*time.Second)
			if err != nil {
				return nil, err
			}
			sample, err := f.measureAtScale(d, scraped)
			return sample, d.Stop(err)
		})
		return table.Row{Name: name, Sides: []table.Side{{Name: "barwatch", Role: table.Ours, Measure: measure}}}
	}
	return table.Table{Title: "10,000 HTTP checks every 10 s, on one core, for 20 s, with 50 status requests a second", Once: true,
		Columns: []table.Column{checkRate, missedRuns, peakMB, statusP50, statusP99, commandMS, allMS},
		Rows:    []table.Row{row("scale/plain", false), row("scale/metrics-every-5s", true)}}
}

func (f *fixture) measureAtScale(d daemon, scraped bool) (table.Sample, error) {
	const duration = 20 * time.Second
	var latencies []time.Duration
	var lastStatus monitor.Status
	sample, err := f.measureCPUPerCheck(d, func() error {
		var g errgroup.Group
		repeatEvery := func(period time.Duration, fn func() error) {
			g.Go(func() (err error) {
				for start, due := time.Now(), period; due <= duration && err == nil; due += period {
					time.Sleep(due - time.Since(start))
					err = fn()
				}
				return err
			})
		}
		repeatEvery(20*time.Millisecond, func() (err error) {
			start := time.Now()
			lastStatus, err = f.getStatus()
			latencies = append(latencies, time.Since(start))
			return err
		})
		if scraped {
			repeatEvery(5*time.Second, func() error { _, err := readResponseBody(http.Get(d.url + "/metrics")); return err })
		}
		return g.Wait()
	})
	if err != nil {
		return nil, err
	}
	slices.Sort(latencies)
	toMilliseconds := func(d time.Duration) float64 { return d.Seconds() * 1000 }
	sample[statusP50], sample[statusP99], sample[missedRuns] = toMilliseconds(latencies[len(latencies)/2]), toMilliseconds(latencies[len(latencies)*99/100]), float64(lastStatus.Missed)

	program, _ := buildBarwatch()
	for column, args := range map[table.Column][]string{commandMS: {"status"}, allMS: {"status", "-all"}} {
		var durations []time.Duration
		for range 3 {
			start := time.Now()
			if _, err := proc.LoadCore.Output(program, append(args, "-config", f.configPath())...); err != nil {
				return nil, err
			}
			durations = append(durations, time.Since(start))
		}
		slices.Sort(durations)
		sample[column] = toMilliseconds(durations[1])
	}

	sample[peakMB], err = d.readMemoryMB("VmHWM")
	return sample, err
}

// readMemoryMB returns a field of /proc/PID/status, converted to megabytes.
func (d daemon) readMemoryMB(field string) (float64, error) {
	text, err := os.ReadFile("/proc/" + d.Addr + "/status")
	_, size, _ := strings.Cut(string(text), field+":")
	var kib float64
	_, scanErr := fmt.Sscan(size, &kib)
	return kib * 1024 / 1e6, cmp.Or(err, scanErr)
}
