//go:build linux

package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"time"

	"github.com/bartender/bartender/bench/internal/table"
	"github.com/bartender/bartender/monitor"
)

var (
	healthyFailures = table.Column{Name: "Healthy: failures"}
	healthyMissed   = table.Column{Name: "Healthy: missed"}
	healthyRuns     = table.Column{Name: "Healthy: runs"}
	alarmsDelivered = table.Column{Name: "Alarms delivered"}
)

// newHungChecksTable measures 20 healthy checks with a period of 1 s while many other checks hang.
func newHungChecksTable() table.Table {
	row := func(name string, checkCount, openFileLimit, bytesBeforeStall int) table.Row {
		measure := withFixture(func(f *fixture, _ table.Trial) (table.Sample, error) {
			return f.measureHungChecks(checkCount, openFileLimit, bytesBeforeStall)
		})
		return table.Row{Name: name, Sides: []table.Side{{Name: "barwatch", Role: table.Ours, Measure: measure}}}
	}
	return table.Table{Title: "Checks that hang until a timeout of 5 s, and 20 healthy ones every second, for 20 s", Once: true,
		Columns: []table.Column{peakMB, healthyRuns, healthyFailures, healthyMissed, alarmsDelivered},
		Rows:    []table.Row{row("hung/2000-checks-1024-files", 2000, 1024, 0), row("hung/1000-stalled-after-900kB", 1000, 8192, 900_000)}}
}

// measureHungChecks runs checkCount checks of a server that sends bytesBeforeStall bytes and then stalls.
func (f *fixture) measureHungChecks(checkCount, openFileLimit, bytesBeforeStall int) (table.Sample, error) {
	var delivered atomic.Int64
	partialBody := strings.Repeat("x", bytesBeforeStall)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost {
			delivered.Add(1)
			return
		}
		if bytesBeforeStall > 0 {
			io.WriteString(w, partialBody)
			w.(http.Flusher).Flush()
		}
		<-r.Context().Done()
	}))
	defer server.Close()
	var config strings.Builder
	fmt.Fprintf(&config, "listen: ADDR\nnotify: [webhook: {url: %q}]\nchecks:\n", server.URL)
	for i := range checkCount {
		fmt.Fprintf(&config, "  - {name: hung-%d, http: {url: %q, contains: ok}, every: 5s, timeout: 5s, raise_after: 1}\n", i, server.URL)
	}
	for i := range 20 {
		fmt.Fprintf(&config, "  - {name: healthy-%d, http: {url: %q, contains: ok}, every: 1s, timeout: 5s}\n", i, f.url)
	}
	program, err := buildBarwatch()
	if err != nil {
		return nil, err
	}
	d, err := f.startDaemon(config.String(), "sh", "-c", fmt.Sprintf(`ulimit -n %d && exec "$0" run -config FILE`, openFileLimit), program)
	if err != nil {
		return nil, err
	}
	time.Sleep(20 * time.Second)
	var s monitor.Status
	body, err := readResponseBody(http.Get(d.url + "/status.json?match=healthy"))
	err = cmp.Or(err, json.Unmarshal(body, &s))
	if s.SaveFailing {
		err = fmt.Errorf("the state was not saved: %v", s.Faults)
	}
	sample := table.Sample{alarmsDelivered: float64(delivered.Load())}
	for _, c := range s.Checks {
		sample[healthyRuns] += float64(c.Runs)
		sample[healthyFailures] += float64(c.Failures)
		sample[healthyMissed] += float64(c.Missed)
	}
	var peakErr error
	sample[peakMB], peakErr = d.readMemoryMB("VmHWM")
	return sample, d.Stop(cmp.Or(err, peakErr))
}
