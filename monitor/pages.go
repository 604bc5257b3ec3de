package monitor

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"time"

	"github.com/bartender/bartender/monitor/internal/web"
)

// ServeHTTP serves these paths:
//
//	/                the status page
//	/check?name=     the page of one check
//	/history         past incidents and uptime
//	/status.json     the status as JSON
//	/history.json    the history as JSON
//	/metrics         Prometheus metrics
//	/healthz         200 while the Monitor's loop responds
//	/heartbeat/NAME  records a heartbeat
//
// To mount it under a prefix, use [http.StripPrefix]. Only heartbeats change
// state, and only they are authenticated.
func (m *Monitor) ServeHTTP(w http.ResponseWriter, r *http.Request) { m.handler.ServeHTTP(w, r) }

// webBackend implements web.Backend. It converts Status and History to the view models of package web.
type webBackend struct{ m *Monitor }

func (b webBackend) Now() time.Time { return b.m.env.c.Now() }

func (b webBackend) Ping(ctx context.Context) error {
	_, err := callOnLoop(ctx, b.m, func() (struct{}, error) { return struct{}{}, nil })
	return err
}

func (b webBackend) HeartbeatToken(name string) (token string, ok bool) {
	token, ok = b.m.env.config().heartbeatTokens[name]
	return token, ok
}

func (b webBackend) RecordHeartbeat(name string) error {
	return b.m.env.emitSignal(func() { b.m.scheduler.handleHeartbeat(name) })
}

func (b webBackend) WriteStatusJSON(ctx context.Context, w io.Writer, q web.StatusQuery) error {
	s, err := b.m.Status(ctx, Query(q))
	if err == nil {
		json.NewEncoder(w).Encode(s) // It fails only if the client has disconnected.
	}
	return err
}

func (b webBackend) WriteHistoryJSON(ctx context.Context, w io.Writer, q web.HistoryQuery) error {
	h, err := b.m.History(ctx, HistoryQuery(q))
	if err == nil {
		json.NewEncoder(w).Encode(h) // It fails only if the client has disconnected.
	}
	return err
}

func (b webBackend) Status(ctx context.Context, q web.StatusQuery) (web.Status, error) {
	s, err := b.m.Status(ctx, Query(q))
	return newStatusView(s), err
}

func (b webBackend) CheckStatus(ctx context.Context, name string) (web.Status, error) {
	s, err := callOnLoop(ctx, b.m, func() (Status, error) {
		s := b.m.buildStatus(Query{Limit: 1})
		s.Checks = nil
		if c := b.m.env.checksByName[name]; c != nil {
			s.Checks = append(s.Checks, b.m.buildCheckStatus(c, findRootCauses(b.m.env.checks)))
		}
		return s, nil
	})
	return newStatusView(s), err
}

func (b webBackend) History(ctx context.Context, q web.HistoryQuery) (web.History, error) {
	h, err := b.m.History(ctx, HistoryQuery(q))
	return newHistoryView(h), err
}

func (b webBackend) Metrics(ctx context.Context, q web.StatusQuery) (web.Metrics, error) {
	// Causes are not searched, so that the set of series does not depend on results.
	s, err := callOnLoop(ctx, b.m, func() (Status, error) { return b.m.buildFilteredStatus(Query(q), false), nil })
	return newMetricsView(s), err
}

// mapSlice returns the result of convert for each element of s.
func mapSlice[From, To any](s []From, convert func(From) To) []To {
	converted := make([]To, len(s))
	for i := range s {
		converted[i] = convert(s[i])
	}
	return converted
}

func newStatusView(s Status) web.Status {
	view := web.Status{Instance: s.Instance, Time: s.Time, Summary: s.Summary(), WorstState: string(findWorstState(s.States)), Faults: s.Faults,
		Checks: mapSlice(s.Checks, newCheckView), OmittedCount: s.Omitted, Destinations: mapSlice(s.Destinations, newDestinationView)}
	for _, g := range s.Groups {
		view.Groups = append(view.Groups, web.Group{Name: g.Name, Summary: g.Summary(), WorstState: string(g.Worst()), WorstStateCount: g.States[g.Worst()]})
	}
	for _, d := range s.Destinations {
		for _, a := range d.SetAside {
			view.DeadLetters = append(view.DeadLetters, web.DeadLetter{Time: a.Time, Destination: d.Name, Title: a.Notice.Title(), Cause: a.Notice.Cause, Reason: a.Reason})
		}
	}
	return view
}

func newCheckView(c CheckStatus) web.Check {
	view := web.Check{Name: c.Name, Kind: c.Kind, Group: c.Group, Description: c.Description, State: string(c.State), Cause: c.Cause,
		Remarks: c.Remarks(), HasRootCause: c.RootCause != "", Checked: c.Checked, Latency: c.Latency()}
	view.Samples = mapSlice(c.Recent, func(s Sample) web.Sample {
		return web.Sample{Seconds: s.Seconds, Level: s.Level.String(), LevelRank: int(s.Level)}
	})
	if c.Incident != nil {
		view.Began, view.Since = c.Incident.Began, c.Incident.Since
	}
	return view
}

func newDestinationView(d DestinationStatus) web.Destination {
	return web.Destination{Name: d.Name, Pending: d.Pending, DeadLetterCount: len(d.SetAside), Delivered: d.Delivered, Failures: d.Failures}
}

func newHistoryView(h History) web.History {
	return web.History{
		Time: h.Time, Incidents: mapSlice(h.Incidents, newIncidentView), OmittedIncidentCount: h.Omitted,
		Gaps:        mapSlice(h.Unwatched, func(p Period) web.Period { return web.Period(p) }),
		TotalUptime: newUptimeViews(h.Uptime), UnknownLastDay: time.Duration(h.Uptime.Day.Unknown) * time.Second,
		Checks: mapSlice(h.Checks, func(c CheckUptime) web.CheckUptime {
			return web.CheckUptime{Name: c.Name, Uptimes: newUptimeViews(c.Uptimes)}
		}),
		OmittedCheckCount: h.ChecksOmitted,
	}
}

func newIncidentView(i PastIncident) web.Incident {
	view := web.Incident{ID: i.ID, Check: i.Check, Group: i.Group, Level: i.Level.String(), Cause: i.Cause, Began: i.Began, Ended: i.Ended,
		Removed: i.Removed, Timeline: mapSlice(i.Timeline, func(e Event) web.Event { return web.Event(e) })}
	if i.Ack != nil {
		view.Acknowledged, view.AckNote = true, i.Ack.String()
	}
	return view
}

func newUptimeViews(uptimes Uptimes) []web.Uptime {
	return mapSlice(uptimes.All(), func(u Uptime) web.Uptime { return web.Uptime{Percentage: u.String(), UnknownPercentage: u.Doubt()} })
}

func newMetricsView(s Status) web.Metrics {
	return web.Metrics{
		StateCounts: mapSlice(statesByRank[:], func(state State) web.StateCount { return web.StateCount{State: string(state), Count: s.States[state]} }),
		Checks:      mapSlice(s.Checks, newCheckMetricsView), Destinations: mapSlice(s.Destinations, newDestinationView),
		FaultCount: len(s.Faults), SaveFailing: s.SaveFailing,
	}
}

func newCheckMetricsView(c CheckStatus) web.CheckMetrics {
	view := web.CheckMetrics{Name: c.Name, Suppressed: c.Held != "", Runs: c.Runs, Failures: c.Failures, Missed: c.Missed}
	if c.Incident != nil {
		view.IncidentLevel = int(c.Incident.Level)
	}
	if len(c.Recent) > 0 {
		last := c.Recent[len(c.Recent)-1]
		view.Succeeded, view.Seconds, view.EndTime = last.Level == OK, last.Seconds, c.Checked
	}
	return view
}
