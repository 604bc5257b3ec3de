//go:build linux

package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/bartender/bartender/bench/internal/table"
	"github.com/bartender/bartender/monitor"
)

const historyCheckCount, pastIncidentCount = 10_000, 1_000_000

var (
	startMS = table.Column{Name: "Start ms"}
	fileMB  = table.Column{Name: "File MB"}
	anonMB  = table.Column{Name: "Resident MB, less mapped files"}

	historyQueries = []struct {
		column table.Column
		path   string
	}{
		{table.Column{Name: "All, ms"}, "/history.json"},
		{table.Column{Name: "One night, ms"}, "/history.json?since=100d&until=99d12h"},
		{table.Column{Name: "Search, ms"}, "/history.json?match=site-12"},
		{table.Column{Name: "History page, ms"}, "/history"},
		{table.Column{Name: "Check's page, ms"}, "/check?name=site-1234"},
	}
)

func newHistoryTable() table.Table {
	columns := []table.Column{startMS}
	for _, q := range historyQueries {
		columns = append(columns, q.column)
	}
	return table.Table{Title: "10,000 HTTP checks every 10 s with a million past incidents; medians of 9 requests", Once: true,
		Columns: append(columns, fileMB, anonMB, peakMB),
		Rows:    []table.Row{{Name: "history", Sides: []table.Side{{Name: "barwatch", Role: table.Ours, Measure: withFixture((*fixture).measureHistory)}}}}}
}

func (f *fixture) measureHistory(table.Trial) (table.Sample, error) {
	statePath := filepath.Join(f.dir, "config.state")
	_, buildErr := buildBarwatch()
	if err := cmp.Or(buildErr, writeHistory(statePath)); err != nil {
		return nil, err
	}
	startTime := time.Now()
	d, err := f.startBarwatch(historyCheckCount, 10*time.Second)
	if err != nil {
		return nil, err
	}
	sample := table.Sample{startMS: time.Since(startTime).Seconds() * 1000}
	return sample, d.Stop(d.measureHistoryQueries(sample, statePath))
}

func (d daemon) measureHistoryQueries(sample table.Sample, statePath string) error {
	time.Sleep(10 * time.Second) // One period, so that each check has run once.
	var h monitor.History
	body, err := readResponseBody(http.Get(d.url + "/history.json"))
	if err := cmp.Or(err, json.Unmarshal(body, &h)); err != nil {
		return err
	}
	if incidentCount := len(h.Incidents) + h.Omitted; incidentCount != pastIncidentCount {
		return fmt.Errorf("the history has %d incidents, expected %d", incidentCount, pastIncidentCount)
	}
	for _, q := range historyQueries {
		var durations []float64
		for range 9 {
			startTime := time.Now()
			if _, err := readResponseBody(http.Get(d.url + q.path)); err != nil {
				return err
			}
			durations = append(durations, time.Since(startTime).Seconds()*1000)
		}
		slices.Sort(durations)
		sample[q.column] = durations[len(durations)/2]
	}
	info, err := os.Stat(statePath + ".history")
	if err != nil {
		return err
	}
	anon, anonErr := d.readMemoryMB("RssAnon")
	peak, peakErr := d.readMemoryMB("VmHWM")
	sample[fileMB], sample[anonMB], sample[peakMB] = float64(info.Size())/1e6, anon, peak
	return cmp.Or(anonErr, peakErr)
}

// writeHistory distributes the incidents over 399 days and random checks. It writes each batch to
// the state file's "ended" list, which a Monitor then moves to the history.
func writeHistory(statePath string) error {
	type span struct{ From, To, Down int64 }
	type endedIncident struct {
		monitor.PastIncident
		Down []span
	}
	const batchSize, historySpan = 25_000, 399 * 24 * time.Hour
	const cause = "status 503 Service Unavailable, expected 200"
	random, now := rand.New(rand.NewPCG(1, 2)), time.Now()
	cfg := monitor.Config{State: statePath, Logger: slog.New(slog.DiscardHandler)}
	for first := 0; first < pastIncidentCount; first += batchSize {
		file := struct {
			Version int
			Ended   []endedIncident
			Watched []span
		}{Version: 1, Watched: []span{{From: now.Add(-historySpan).Unix(), To: now.Unix()}}}
		for i := first; i < first+batchSize; i++ {
			startTime := now.Add(time.Duration(i)*(historySpan/pastIncidentCount) - historySpan - time.Hour)
			opened, end := startTime.Add(time.Minute), startTime.Add(5*time.Minute)
			file.Ended = append(file.Ended, endedIncident{monitor.PastIncident{
				ID: fmt.Sprintf("%016x", random.Uint64()), Check: fmt.Sprint("site-", random.IntN(historyCheckCount)),
				Level: monitor.Critical, Cause: cause, Began: startTime, Opened: opened, Ended: end,
				Timeline: []monitor.Event{{Time: startTime, What: "first failure", Text: cause}, {Time: opened, What: "critical", Text: cause}, {Time: end, What: "recovered", Text: "200 OK"}},
			}, []span{{startTime.Unix(), end.Unix(), 300}}})
		}
		data, err := json.Marshal(file)
		if err := cmp.Or(err, os.WriteFile(statePath, data, 0o600)); err != nil {
			return err
		}
		if err := importStateFile(cfg); err != nil {
			return err
		}
	}
	return os.Remove(statePath)
}

// importStateFile starts a Monitor, waits until it has loaded cfg.State, and closes it.
func importStateFile(cfg monitor.Config) error {
	m, err := monitor.Start(cfg)
	if err != nil {
		return err
	}
	s, err := m.Status(context.Background(), monitor.Query{})
	if len(s.Faults) > 0 {
		err = fmt.Errorf("faults: %v", s.Faults)
	}
	return cmp.Or(m.Close(), err)
}
