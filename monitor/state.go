package monitor

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/bartender/bartender/monitor/internal/delivery"
	"github.com/bartender/bartender/monitor/internal/history"
	"github.com/bartender/bartender/monitor/internal/storage"
	"github.com/bartender/bartender/monitor/internal/threshold"
)

// ErrLocked means that another Monitor is using the state file.
var ErrLocked = storage.ErrLocked

// stateVersion changes only when an older release would misread the file.
const stateVersion = 1

// persistentState is the schema of the state file.
type persistentState struct {
	Version int                             `json:"version"`
	Checks  map[string]persistentCheckState `json:"checks,omitempty"`

	// These have the fields of each delivery.State, by destination.
	Pending     map[string][]queuedNotice                      `json:"outbox,omitempty"`
	DeadLetters map[string][]delivery.DeadLetter[queuedNotice] `json:"set_aside,omitempty"`
	Deferred    map[string]map[string][]queuedNotice           `json:"deferred,omitempty"`

	// These are storage.Recorder's buffer. The history may already contain them.
	ClosedIncidents []incidentRecord `json:"ended,omitempty"`
	Coverage        []history.Span   `json:"watched,omitempty"`
}

// persistentCheckState is the part of checkState that survives a restart.
type persistentCheckState struct {
	Incident       *incidentState `json:"incident,omitempty"`
	FailureState   *failureState  `json:"trouble,omitempty"` // never nil while Incident is set
	Silence        *Silence       `json:"silence,omitempty"`
	LastSignal     *signal        `json:"signal,omitempty"`
	LastRemedyTime time.Time      `json:"remedied,omitzero"` // when a remedy last started or ended
}

// normalizeFields fills in the fields that version 1 allows a file to omit, and
// makes the thresholds consistent with the incident.
func (p *persistentCheckState) normalizeFields() {
	i := p.Incident
	if i == nil {
		if p.FailureState != nil && p.FailureState.Thresholds.Severity() != threshold.OK {
			p.FailureState = nil
		}
		return
	}
	if p.FailureState == nil || p.FailureState.Thresholds.Severity() != i.severity() {
		p.FailureState = new(failureState)
		for severity := threshold.Warning; severity <= i.severity(); severity++ {
			*p.FailureState.Thresholds.At(severity) = threshold.Counter{Crossed: true, FirstFailure: i.Opened, LastFailure: i.Opened}
		}
		p.FailureState.Downtime.SetDown(i.isOutage(), i.Opened)
	}
	if i.Began.IsZero() {
		i.Began, i.AckedSeverity = i.Opened, i.severity()
		i.setSeverity(i.severity(), i.Opened, i.Opened)
	}
}

// decodeState parses and validates the content of a state file.
func decodeState(data []byte) (persistentState, error) {
	data = bytes.TrimPrefix(data, []byte("\ufeff")) // An editor may add a byte order mark.
	// Decode the version first, because a newer format may not match persistentState.
	var header struct{ Version int }
	err := json.Unmarshal(data, &header)
	switch {
	case err != nil:
		return persistentState{}, err
	case header.Version > stateVersion:
		return persistentState{}, fmt.Errorf("%w: format %d, but the latest supported format is %d", history.ErrNewerFormat, header.Version, stateVersion)
	case header.Version < 1:
		return persistentState{}, errors.New("no format version")
	}
	var s persistentState
	if err := json.Unmarshal(data, &s); err != nil {
		return persistentState{}, err
	}
	for name, check := range s.Checks {
		if i := check.Incident; i != nil && (i.ID == "" || i.Level == OK) {
			return persistentState{}, fmt.Errorf("the incident of check %q has no id or no level", name)
		}
		check.normalizeFields()
		s.Checks[name] = check
	}
	for i, record := range s.ClosedIncidents {
		if record.ID == "" || record.Check == "" || len(record.Check) > maxNameBytes {
			return persistentState{}, fmt.Errorf("ended[%d] has no id or no valid check name", i)
		}
	}
	for name, notices := range s.Pending {
		for i, n := range notices {
			if n.ID == "" || n.Incident == "" || n.Check == "" || n.Kind == "" {
				return persistentState{}, fmt.Errorf("outbox[%q][%d] has no id, incident, check or kind", name, i)
			}
		}
	}
	return s, nil
}

// snapshotState extends the coverage to now, and returns a state that any
// goroutine may read. The loop never modifies the data that it shares with it.
func (m *Monitor) snapshotState() persistentState {
	m.recorder.ExtendCoverage()
	s := persistentState{Version: stateVersion, Checks: map[string]persistentCheckState{}, Pending: map[string][]queuedNotice{},
		DeadLetters: map[string][]delivery.DeadLetter[queuedNotice]{}, Deferred: map[string]map[string][]queuedNotice{}}
	s.ClosedIncidents, s.Coverage = m.recorder.Snapshot()
	for _, c := range m.env.checks {
		check := c.persistentCheckState
		if check.Incident != nil {
			check.Incident = new(*check.Incident)
			check.Incident.Notified = maps.Clone(check.Incident.Notified)
		}
		if check.FailureState != nil {
			check.FailureState = new(*check.FailureState)
		}
		if check != (persistentCheckState{}) {
			s.Checks[c.Name] = check
		}
	}
	for _, o := range m.notifier.outboxes {
		queue := o.queue.Snapshot()
		if len(queue.Pending) > 0 {
			s.Pending[o.Name] = queue.Pending
		}
		if len(queue.DeadLetters) > 0 {
			s.DeadLetters[o.Name] = queue.DeadLetters
		}
		if len(queue.Deferred) > 0 {
			s.Deferred[o.Name] = queue.Deferred
		}
	}
	return s
}

// restoreState creates unconfigured checks and outboxes from s. The next
// applyConfig handles them as on a reload: it configures those that the Config
// still has, and removes the rest.
func (m *Monitor) restoreState(s persistentState) {
	for name, check := range s.Checks {
		m.env.checksByName[name] = &checkState{Check: &Check{Name: name}, persistentCheckState: check, silenceSeenTime: storage.CoverageEnd(s.Coverage)}
	}
	for _, name := range slices.Concat(slices.Sorted(maps.Keys(s.Pending)), slices.Sorted(maps.Keys(s.DeadLetters)), slices.Sorted(maps.Keys(s.Deferred))) {
		m.notifier.ensureOutbox(name).queue.Restore(delivery.State[queuedNotice]{Pending: s.Pending[name], DeadLetters: s.DeadLetters[name], Deferred: s.Deferred[name]})
	}
	m.recorder.Restore(s.ClosedIncidents, s.Coverage)
}

// incidentRecord is an incident with its downtime. It implements storage.Record.
type incidentRecord struct {
	PastIncident
	Downtime []history.Span `json:"down,omitempty"`
}

// buildIncidentRecord returns a record of p's open incident, with its downtime until now.
func (p persistentCheckState) buildIncidentRecord(checkName, group string, now time.Time) incidentRecord {
	i := p.Incident
	return incidentRecord{Downtime: p.FailureState.Downtime.SpansUntil(now),
		ID: i.ID, Check: checkName, Group: group, Level: toLevel(i.PeakSeverity), Cause: i.PeakEvent.Text,
		Began: i.Began, Opened: i.Opened, Ack: cloneNote(i.Ack), Timeline: slices.Clone(i.Timeline)}
}

func (r incidentRecord) HistoryEntry() history.Incident {
	return history.Incident{Check: r.Check, ID: r.ID, Began: r.Began.Unix(), Ended: r.Ended.Unix(), Down: r.Downtime}
}

func (r incidentRecord) MarshalRecord() ([]byte, error) { return json.Marshal(r.PastIncident) }
