package monitor

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"slices"
	"time"

	"github.com/bartender/bartender/monitor/internal/history"
	"github.com/bartender/bartender/monitor/internal/match"
	"github.com/bartender/bartender/monitor/internal/storage"
	"github.com/bartender/bartender/monitor/internal/timefmt"
)

// maxHistoryRows is the default and the maximum of HistoryQuery.Limit.
const maxHistoryRows = 100_000

// A search of causes reads every record. With more than maxIncidentsForCauseSearch of them, it is
// made only if no check matches by its name, group or description.
const maxIncidentsForCauseSearch = 20_000

// HistoryQuery selects what a History lists.
type HistoryQuery struct {
	Match        string    // as [Query].Match, with the causes of each incident; a removed check has no group or description
	Check        string    // only the check of exactly this name
	Since, Until time.Time // only incidents that were open at some time between these; no limits
	Limit        int       // at most this many incidents, and as many checks; 100,000
}

// ParseTime parses a time in the past, for a [HistoryQuery]: a duration before now
// such as 12h, the last occurrence of a time of day such as 22:00, a date with or
// without a time in now's location, or RFC 3339.
func ParseTime(text string, now time.Time) (time.Time, error) {
	return timefmt.ParsePastTime(text, now)
}

// History is the result of a [HistoryQuery]. The caller owns it.
type History struct {
	Time      time.Time      `json:"time"`
	Incidents []PastIncident `json:"incidents"` // the latest to begin first, open ones included
	Omitted   int            `json:"omitted"`   // incidents, by the Limit

	// Unwatched has the intervals in which the monitor did not run, between Since
	// and Until and after its first start, the latest first and up to the Limit.
	Unwatched []Period `json:"unwatched"`

	Uptime        Uptimes       `json:"uptime"`         // of all the checks that match, summed
	Checks        []CheckUptime `json:"checks"`         // those with the most recent downtime first
	ChecksOmitted int           `json:"checks_omitted"` // by the Limit
}

// PastIncident is an incident in the history.
type PastIncident struct {
	ID       string    `json:"id"`
	Check    string    `json:"check"`
	Group    string    `json:"group,omitempty"`
	Level    Level     `json:"level"` // the highest that it reached
	Cause    string    `json:"cause"` // at the time that it reached Level
	Began    time.Time `json:"began"` // the first failure
	Opened   time.Time `json:"opened"`
	Ended    time.Time `json:"ended,omitzero"`    // the first of the results that cleared it; zero while it is open
	Removed  bool      `json:"removed,omitempty"` // it ended because its check was renamed or removed
	Ack      *Note     `json:"ack,omitempty"`
	Timeline []Event   `json:"timeline"` // up to 100 events: the first 50 and the last
}

// Length returns the incident's duration, until now if it is still open.
func (i PastIncident) Length(now time.Time) time.Duration { return cmp.Or(i.Ended, now).Sub(i.Began) }

// Period is a time interval.
type Period struct {
	From time.Time `json:"from"`
	To   time.Time `json:"to"`
}

// Uptime partitions a time interval. Its fields are in seconds.
type Uptime struct {
	Up      int64 `json:"up"`      // watched, and not down; a warning is up
	Down    int64 `json:"down"`    // within an incident, with critical results that were not advisory
	Unknown int64 `json:"unknown"` // the monitor was not running, or did not have the check
}

// String returns the percentage of the watched time that was up, such as "99.95%", or
// "unknown". It rounds down, so only zero downtime gives "100%".
func (u Uptime) String() string {
	switch {
	case u.Up+u.Down == 0:
		return "unknown"
	case u.Down == 0:
		return "100%"
	}
	return fmt.Sprintf("%.2f%%", math.Floor(1e4*float64(u.Up)/float64(u.Up+u.Down))/100)
}

// Doubt returns the percentage of the time that is unknown, such as "12% unknown", or
// "" if none or all of it is.
func (u Uptime) Doubt() string {
	if u.Unknown == 0 || u.Up+u.Down == 0 {
		return ""
	}
	percent := 100 * float64(u.Unknown) / float64(u.Up+u.Down+u.Unknown)
	switch {
	case percent < 1:
		return "<1% unknown"
	case percent > 99:
		return ">99% unknown"
	}
	return fmt.Sprintf("%.0f%% unknown", percent)
}

// Uptimes has the uptime of the last 24 hours, and of the last 7, 30 and 365 days.
type Uptimes struct {
	Day   Uptime `json:"day"`
	Week  Uptime `json:"week"`
	Month Uptime `json:"month"`
	Year  Uptime `json:"year"`
}

// uptimeWindowSeconds has the length of each field of Uptimes.
var uptimeWindowSeconds = [...]int64{86400, 7 * 86400, 30 * 86400, 365 * 86400}

// All returns Day, Week, Month and Year.
func (u Uptimes) All() []Uptime { return []Uptime{u.Day, u.Week, u.Month, u.Year} }

func (u *Uptimes) fieldPointers() [len(uptimeWindowSeconds)]*Uptime {
	return [...]*Uptime{&u.Day, &u.Week, &u.Month, &u.Year}
}

func (u *Uptimes) addUptimes(other Uptimes) {
	for i, sum := range u.fieldPointers() {
		addend := other.fieldPointers()[i]
		*sum = Uptime{sum.Up + addend.Up, sum.Down + addend.Down, sum.Unknown + addend.Unknown}
	}
}

// CheckUptime is the uptime of one check.
type CheckUptime struct {
	Name string `json:"name"`
	Uptimes
}

// compareByDowntime orders by descending downtime, the shortest window first, and then by name.
func compareByDowntime(a, b CheckUptime) int {
	if difference := cmp.Or(b.Day.Down-a.Day.Down, b.Week.Down-a.Week.Down, b.Month.Down-a.Month.Down, b.Year.Down-a.Year.Down); difference != 0 {
		return cmp.Compare(difference, 0)
	}
	return cmp.Compare(a.Name, b.Name)
}

// historyOverlay is the data that a query merges with the history database, which
// may not contain it yet. Any goroutine may read it.
type historyOverlay struct {
	now      time.Time
	filter   historyFilter
	checks   []configuredCheck // those that match filter
	records  []incidentRecord  // open or recently closed; not filtered
	coverage []history.Span
}

type configuredCheck struct {
	name      string
	addedTime int64 // Unix seconds
}

// History returns past and open incidents, and uptime. It reads the history on
// the caller's goroutine, so it does not block the loop.
func (m *Monitor) History(ctx context.Context, q HistoryQuery) (History, error) {
	overlay, err := callOnLoop(ctx, m, func() (historyOverlay, error) {
		m.recorder.ExtendCoverage()
		o := historyOverlay{now: m.env.c.Now(), filter: q.buildFilter(m.env.config())}
		o.records, o.coverage = m.recorder.Snapshot()
		for _, c := range m.env.checks {
			if o.filter.matchesCheck(c.Name) {
				o.checks = append(o.checks, configuredCheck{c.Name, c.addedTime.Unix()})
			}
			if o.filter.includesName(c.Name) && c.Incident != nil {
				o.records = append(o.records, c.buildIncidentRecord(c.Name, c.Group, o.now))
			}
		}
		return o, nil
	})
	if err != nil {
		return History{}, err
	}
	return storage.QueryHistory(m.history, func(v history.View) (History, error) { return overlay.executeQuery(v, q) })
}

// ReadHistory is like [Monitor.History], for a state file that no Monitor has open.
// It writes nothing. It has no configuration, so q.Match searches only names and causes.
func ReadHistory(stateFile string, q HistoryQuery) (History, error) {
	s, err := storage.ReadState(stateFile, decodeState)
	if err != nil {
		return History{}, fmt.Errorf("state file %s: %w", stateFile, err)
	}
	store, err := history.Open(storage.HistoryPath(stateFile), true)
	if err != nil && (!errors.Is(err, fs.ErrNotExist) || s.Version == 0) {
		return History{}, fmt.Errorf("history: %w", err)
	}
	defer store.Close()
	o := historyOverlay{now: time.Now(), filter: q.buildFilter(new(compiledConfig)), records: s.ClosedIncidents, coverage: s.Coverage}
	for name, check := range s.Checks {
		if check.Incident != nil {
			o.records = append(o.records, check.buildIncidentRecord(name, "", storage.CoverageEnd(s.Coverage)))
		}
	}
	return history.Read(store, func(v history.View) (History, error) {
		for _, name := range v.CheckNames() {
			if o.filter.matchesCheck(name) {
				o.checks = append(o.checks, configuredCheck{name, o.now.Unix()})
			}
		}
		return o.executeQuery(v, q)
	})
}

// historyFilter applies the Check and Match of a HistoryQuery.
type historyFilter struct {
	checkName    string
	terms        match.Terms
	config       *compiledConfig
	ignoreCauses bool
}

func (q HistoryQuery) buildFilter(config *compiledConfig) historyFilter {
	return historyFilter{checkName: q.Check, terms: match.ParseTerms(q.Match), config: config}
}

func (f historyFilter) includesName(name string) bool {
	return f.checkName == "" || name == f.checkName
}

// findUnmatchedTerms returns the terms that are not in the check's name, group or description.
func (f historyFilter) findUnmatchedTerms(name string) match.Terms {
	if len(f.terms) == 0 {
		return nil
	}
	if i, ok := f.config.checkIndexes[name]; ok {
		return f.terms.Unmatched(f.config.searchTexts[i])
	}
	return f.terms.Unmatched(match.FoldText(name))
}

func (f historyFilter) matchesCheck(name string) bool {
	return f.includesName(name) && len(f.findUnmatchedTerms(name)) == 0
}

func (f historyFilter) matchesIncident(i PastIncident) bool {
	if !f.includesName(i.Check) {
		return false
	}
	terms := f.findUnmatchedTerms(i.Check)
	return len(terms) == 0 || !f.ignoreCauses && terms.MatchesTexts(append(mapSlice(i.Timeline, func(e Event) string { return e.Text }), i.Cause)...)
}

// selectRecords is the history.Selector for f.
func (f historyFilter) selectRecords(name string) (include bool, recordFilter func([]byte) bool) {
	terms := f.findUnmatchedTerms(name)
	if len(terms) == 0 || f.ignoreCauses {
		return f.includesName(name) && len(terms) == 0, nil
	}
	return f.includesName(name), func(record []byte) bool {
		if !terms.MayMatchJSON(record) {
			return false
		}
		var i PastIncident
		return json.Unmarshal(record, &i) == nil && f.matchesIncident(i)
	}
}

// executeQuery runs q over the union of v and o.
func (o historyOverlay) executeQuery(v history.View, q HistoryQuery) (History, error) {
	limit := min(cmp.Or(max(q.Limit, 0), maxHistoryRows), maxHistoryRows)
	period := history.Span{From: max(q.Since.Unix(), 0), To: history.OpenEnded}
	if !q.Until.IsZero() {
		period.To = q.Until.Unix()
	}
	o.filter.ignoreCauses = len(o.filter.terms) > 0 && len(o.checks) > 0 && v.HasMoreIncidentsThan(maxIncidentsForCauseSearch)
	encodedRecords, totalCount := v.FindIncidents(o.filter.selectRecords, period, limit)
	h := History{Time: o.now, Incidents: make([]PastIncident, len(encodedRecords))}
	for i, encoded := range encodedRecords {
		if err := json.Unmarshal(encoded, &h.Incidents[i]); err != nil {
			return History{}, fmt.Errorf("%w: an incident's record is invalid: %w", history.ErrCorrupt, err)
		}
	}
	unwrittenDowntime := map[string][]history.Span{} // by check name
	for _, r := range o.records {
		if !o.filter.matchesIncident(r.PastIncident) || v.Contains(r.HistoryEntry()) {
			continue
		}
		unwrittenDowntime[r.Check] = append(unwrittenDowntime[r.Check], r.Downtime...)
		if r.Began.Unix() <= period.To && cmp.Or(r.Ended, o.now).Unix() >= period.From {
			h.Incidents = append(h.Incidents, r.PastIncident)
			totalCount++
		}
	}
	slices.SortFunc(h.Incidents, func(a, b PastIncident) int { return cmp.Or(b.Began.Compare(a.Began), cmp.Compare(a.Check, b.Check)) })
	h.Incidents = h.Incidents[:min(len(h.Incidents), limit)]
	h.Omitted = totalCount - len(h.Incidents)
	for i := range h.Incidents { // Copy the data that o.records shares with the loop.
		incident := &h.Incidents[i]
		incident.Timeline, incident.Ack = slices.Clone(incident.Timeline), cloneNote(incident.Ack)
	}

	coverage := history.NewCoverage(append(v.CoverageSpans(), o.coverage...), o.now.Unix())
	h.Unwatched = mapSlice(coverage.FindGaps(period, limit), func(gap history.Span) Period {
		return Period{time.Unix(gap.From, 0).In(o.now.Location()), time.Unix(gap.To, 0).In(o.now.Location())}
	})
	h.Checks = make([]CheckUptime, len(o.checks))
	var downtime []history.Span
	for i, c := range o.checks {
		downtime = append(v.AppendDowntime(downtime[:0], c.name), unwrittenDowntime[c.name]...)
		h.Checks[i] = CheckUptime{c.name, computeUptimes(coverage, c.getConfiguredSpans(v, o.now.Unix()), downtime)}
		h.Uptime.addUptimes(h.Checks[i].Uptimes)
	}
	slices.SortFunc(h.Checks, compareByDowntime)
	h.ChecksOmitted = max(len(h.Checks)-limit, 0)
	h.Checks = h.Checks[:len(h.Checks)-h.ChecksOmitted]
	return h, nil
}

// getConfiguredSpans returns the intervals in which c was configured, including the current one if v lacks it.
func (c configuredCheck) getConfiguredSpans(v history.View, now int64) []history.Span {
	spans := v.ConfiguredSpans(c.name)
	if len(spans) == 0 || spans[len(spans)-1].To != history.OpenEnded {
		spans = append(spans, history.Span{From: c.addedTime, To: history.OpenEnded})
	}
	if current := &spans[len(spans)-1]; current.From > now { // It was added while the clock was ahead.
		current.From = c.addedTime
	}
	return spans
}

func computeUptimes(coverage history.Coverage, configured, downtime []history.Span) (uptimes Uptimes) {
	for i, u := range uptimes.fieldPointers() {
		u.Up, u.Down = coverage.ComputeUptime(uptimeWindowSeconds[i], configured, downtime)
		u.Unknown = uptimeWindowSeconds[i] - u.Up - u.Down
	}
	return uptimes
}
