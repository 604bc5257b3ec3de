package monitor

import (
	"cmp"
	"crypto/rand"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/bartender/bartender/monitor/internal/history"
	"github.com/bartender/bartender/monitor/internal/storage"
	"github.com/bartender/bartender/monitor/internal/threshold"
)

// maxTimelineEvents is the maximum length of a timeline. Beyond it, the middle events are dropped.
const maxTimelineEvents = 100

// Incident is a failure of one check, from its first failing result to the one
// that clears it.
type Incident struct {
	ID       string    `json:"id"`
	Level    Level     `json:"level"`
	Opened   time.Time `json:"opened"`             // when the failures reached the check's threshold
	Cause    string    `json:"cause"`              // of the latest failure
	Ack      *Note     `json:"ack,omitempty"`      // set while it is acknowledged
	Attempts int       `json:"attempts,omitempty"` // of the remedy
	Began    time.Time `json:"began,omitzero"`     // the first failure
	Since    time.Time `json:"since,omitzero"`     // the first result at the current Level
	Advisory bool      `json:"advisory,omitempty"` // Level is Critical, and the results have [Result].Advisory set
	Flapping bool      `json:"flapping,omitempty"` // the check alternates between failing and passing, so it stays open until that stops
}

// Event is one entry in the timeline of an incident.
type Event struct {
	Time time.Time `json:"time"`

	// What is "first failure", "warning", "critical", "cause changed", "flapping", "acknowledged",
	// "silenced", "silence lifted", "silence ended", "remedy", "recovered" or "removed".
	What string `json:"what"`
	Text string `json:"text,omitempty"` // the cause, or the operator's Note
}

// incidentState is an open Incident with its internal fields.
type incidentState struct {
	Incident
	NoticeCount   int                      `json:"notices"`         // the suffix of the last notice's ID
	Notified      map[string]notifiedState `json:"told,omitempty"`  // by destination
	AckedSeverity threshold.Severity       `json:"acked,omitempty"` // the severity when Ack was set
	PeakEvent     Event                    `json:"worst,omitzero"`  // the first event at PeakSeverity
	PeakSeverity  threshold.Severity       `json:"peak,omitempty"`
	Timeline      []Event                  `json:"timeline,omitempty"`
}

// failureState tracks a check's recent failures. A check without any has none.
type failureState struct {
	Thresholds    threshold.Set    `json:"thresholds"`
	FirstCause    string           `json:"first_cause,omitempty"`
	FirstPassTime time.Time        `json:"passed,omitzero"` // of the first OK result since the last failure
	Downtime      history.Downtime `json:"downtime,omitzero"`
	Inherited     inheritedState   `json:"inherited,omitzero"`
}

// inheritedState has the fields of a closed incident that carry over to one that opens within the flap window.
type inheritedState struct {
	Ack           *Note              `json:"ack,omitempty"`
	AckedSeverity threshold.Severity `json:"acked,omitempty"`
	Attempts      int                `json:"attempts,omitempty"`
}

func toSeverity(level Level, advisory bool) threshold.Severity {
	if level == Critical && !advisory {
		return threshold.Outage
	}
	return threshold.Severity(level)
}

func toLevel(severity threshold.Severity) Level { return min(Level(severity), Critical) }

func (r Result) severity() threshold.Severity { return toSeverity(r.Level, r.Advisory) }

func (r Result) isOutage() bool { return r.severity() == threshold.Outage }

func (c *Check) thresholdPolicy() threshold.Policy {
	return threshold.Policy{RaiseAfter: c.RaiseAfter, ClearAfter: c.ClearAfter, Period: c.Every}
}

// recordResult counts r, and reports whether a threshold counter changed.
func (f *failureState) recordResult(policy threshold.Policy, r Result, now time.Time) (changed bool) {
	switch {
	case r.Level == OK && f.FirstPassTime.IsZero():
		f.FirstPassTime = now
	case r.Level != OK && f.Thresholds.IsIdle():
		f.FirstCause, f.FirstPassTime, f.Downtime = r.Cause, time.Time{}, history.Downtime{}
	case r.Level != OK:
		f.FirstPassTime = time.Time{}
	}
	f.Downtime.SetDown(r.isOutage(), now)
	return f.Thresholds.Record(policy, r.severity(), now)
}

func newIncidentID() string { return strings.ToLower(rand.Text()[:16]) }

func newIncident(began time.Time, firstCause string, now time.Time) *incidentState {
	i := &incidentState{ID: newIncidentID(), Opened: now, Began: began}
	if began.Before(now) {
		i.addEvent(began, "first failure", firstCause)
	}
	return i
}

// severity returns threshold.OK if i is nil.
func (i *incidentState) severity() threshold.Severity {
	if i == nil {
		return threshold.OK
	}
	return toSeverity(i.Level, i.Advisory)
}

// isOutage returns false if i is nil.
func (i *incidentState) isOutage() bool { return i.severity() == threshold.Outage }

// inheritState copies the previous incident's acknowledgement and remedy attempts to i.
func (i *incidentState) inheritState(previous inheritedState, now time.Time) {
	i.Ack, i.AckedSeverity, i.Attempts = previous.Ack, previous.AckedSeverity, previous.Attempts
	if previous.Ack != nil {
		i.addEvent(now, "acknowledged", strings.TrimSpace("in the incident before "+previous.Ack.String()))
	}
}

// setSeverity changes i's severity. since is the time of the first result at that severity.
func (i *incidentState) setSeverity(severity threshold.Severity, since, now time.Time) {
	i.Level, i.Advisory, i.Since = toLevel(severity), severity == threshold.Advisory, since
	if severity > i.AckedSeverity {
		i.Ack = nil // An acknowledgement does not cover a higher severity.
	}
	i.addEvent(now, i.Level.String(), i.Cause)
	if severity > i.PeakSeverity {
		i.PeakSeverity, i.PeakEvent = severity, i.Timeline[len(i.Timeline)-1]
	}
}

// addEvent appends to i.Timeline. It never overwrites an element, because snapshots share the slice.
func (i *incidentState) addEvent(now time.Time, what, text string) {
	if len(i.Timeline) >= maxTimelineEvents {
		i.Timeline = slices.Concat(i.Timeline[:maxTimelineEvents/2], i.Timeline[maxTimelineEvents/2+1:])
	}
	i.Timeline = append(i.Timeline, Event{now, what, text})
}

// maxCauseEvents limits the changes of cause in a timeline, so that they cannot displace the other events.
const maxCauseEvents = 20

// measurementPattern matches a number with its unit, and in group 1 a status code, which is not a measurement.
var measurementPattern = regexp.MustCompile(`((?:status|code) \d+)|\d[\d.,:a-zµ]*(?: (?:[µm]?s|[kKMGT]?i?B)\b)?`)

// recordCauseChange adds an event if i.Cause differs from the last recorded cause in more than its measurements.
func (i *incidentState) recordCauseChange(now time.Time) {
	var lastCause string
	var changeCount int
	for _, e := range i.Timeline {
		switch e.What {
		case "cause changed":
			changeCount++
			fallthrough
		case Warning.String(), Critical.String():
			lastCause = e.Text
		}
	}
	if lastCause != i.Cause && changeCount < maxCauseEvents &&
		measurementPattern.ReplaceAllString(lastCause, "$1") != measurementPattern.ReplaceAllString(i.Cause, "$1") {
		i.addEvent(now, "cause changed", i.Cause)
	}
}

// incidentTracker is the state machine from results to incidents, for every kind of check.
type incidentTracker struct {
	*environment
	notifier *notifier
	recorder *storage.Recorder[incidentRecord]
}

// processLastResult counts c.lastResult, and opens, updates or closes c's
// incident. It reports whether the incident's severity rose.
func (t *incidentTracker) processLastResult(c *checkState) (escalated bool) {
	t.recorder.ExtendCoverage()
	if c.FailureState == nil && c.lastResult.Level == OK {
		return false
	}
	if c.FailureState == nil {
		c.FailureState = new(failureState)
	}
	failures, previous := c.FailureState, c.Incident.severity()
	changed := failures.recordResult(c.thresholdPolicy(), c.lastResult, c.lastResultTime)
	if changed {
		t.saver.MarkDirtyThrottled()
	}
	current := failures.Thresholds.Severity()
	switch {
	case current == threshold.OK && previous != threshold.OK:
		t.closeIncident(c, false)
	case current != threshold.OK:
		t.updateIncident(c, current)
	}
	if failures.Thresholds == (threshold.Set{}) {
		c.FailureState = nil
	}
	return current > previous
}

// updateIncident opens c's incident if there is none, and sets it to severity, the highest crossed threshold.
func (t *incidentTracker) updateIncident(c *checkState, severity threshold.Severity) {
	failures, previous, now := c.FailureState, c.Incident.severity(), c.lastResultTime
	if c.Incident == nil {
		counter := failures.Thresholds.At(threshold.Warning)
		c.Incident = newIncident(counter.FirstFailure, failures.FirstCause, now)
		if counter.IsWithinFlapWindow(c.thresholdPolicy()) {
			c.Incident.inheritState(failures.Inherited, now)
		}
	}
	i := c.Incident
	if c.lastResult.Level != OK {
		i.Cause = c.lastResult.Cause
	}
	if severity != previous {
		since := failures.Thresholds.At(severity).FirstFailure
		if severity < previous {
			since = now
		}
		i.setSeverity(severity, since, now)
		t.saver.MarkDirty()
		t.log.Warn("check is "+i.Level.String(), "check", c.Name, "incident", i.ID, "cause", i.Cause)
	} else if c.lastResult.severity() == severity {
		i.recordCauseChange(now)
	}
	flapping := failures.Thresholds.IsFlapping()
	if flapping && !i.Flapping {
		i.addEvent(now, "flapping", "")
	}
	i.Flapping = flapping
}

// closeIncident closes c's incident, because c recovered or was removed. It enqueues
// the Recovery notices, and passes the incident to t.recorder.
func (t *incidentTracker) closeIncident(c *checkState, removed bool) {
	i, failures := c.Incident, c.FailureState
	now := t.c.Now()
	if i.Began.After(now) { // It was read from a state file that was saved while the clock was ahead.
		i.Began, i.Opened = cmp.Or(c.addedTime, now), cmp.Or(c.addedTime, now)
	}
	i.Began, i.Opened = correctPastTime(i.Began, now), correctPastTime(i.Opened, now)
	end := Event{correctPastTime(cmp.Or(failures.FirstPassTime, now), now), "recovered", cmp.Or(c.lastResult.Cause, "the check passes again")}
	if removed {
		end = Event{now, "removed", "the check was renamed or removed from the configuration while it was " + i.Level.String()}
	}
	t.log.Info("check "+end.What, "check", c.Name, "incident", i.ID, "cause", end.Text)
	t.notifier.notifyRecovery(c, end.Text, removed)
	i.addEvent(end.Time, end.What, end.Text)
	failures.Downtime.SetDown(false, end.Time)
	record := c.buildIncidentRecord(c.Name, c.Group, end.Time)
	record.Ended, record.Removed = end.Time, removed
	t.recorder.Add(record)

	c.Incident = nil
	*failures = failureState{Thresholds: failures.Thresholds, Inherited: inheritedState{i.Ack, i.AckedSeverity, i.Attempts}}
	failures.Thresholds.Reset()
	t.saver.MarkDirty()
}

// excludeFromDowntime splits every open downtime interval around from..to, in which no check ran.
func (t *incidentTracker) excludeFromDowntime(from, to time.Time) {
	for _, c := range t.checksByName {
		if f := c.FailureState; f != nil && !f.Downtime.Since.IsZero() {
			f.Downtime.SetDown(false, from)
			f.Downtime.SetDown(true, to)
		}
	}
}
