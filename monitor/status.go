package monitor

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/bartender/bartender/monitor/internal/delivery"
	"github.com/bartender/bartender/monitor/internal/match"
	"github.com/bartender/bartender/monitor/internal/timefmt"
)

// Query selects the checks that a Status lists.
type Query struct {
	Match string // only those with each of these words in their name, group, description or cause, ignoring case and accents
	Group string // only those in this group
	Limit int    // at most this many, the worst; all if zero
}

// Status is a snapshot of a Monitor. The caller owns it.
type Status struct {
	Instance     string              `json:"instance"`
	Time         time.Time           `json:"time"`
	States       map[State]int       `json:"states"` // how many checks are in each, regardless of the Query
	Counters                         // of all checks
	Checks       []CheckStatus       `json:"checks"`           // root causes first, then by State, with the failures that they explain after other failures
	Omitted      int                 `json:"omitted"`          // by the Query's Limit
	Groups       []GroupStatus       `json:"groups,omitempty"` // by name, regardless of the Query
	Destinations []DestinationStatus `json:"destinations"`
	Faults       []string            `json:"faults,omitempty"` // problems of the monitor itself
	SaveFailing  bool                `json:"save_failing"`     // the last write of the state file failed
}

// State summarizes the status of a check.
type State string

// The states, worst first.
const (
	StateCritical State = "critical"
	StateWarning  State = "warning"
	StateFailing  State = "failing" // the last result was not OK, but no incident is open
	StatePending  State = "pending" // no result yet, or no first heartbeat
	StateOK       State = "ok"
)

var statesByRank = [...]State{StateCritical, StateWarning, StateFailing, StatePending, StateOK}

// Counters has totals since the Monitor started.
type Counters struct {
	Runs     uint64 `json:"runs"`
	Failures uint64 `json:"failures"` // runs that were not OK
	Missed   uint64 `json:"missed"`   // periods without a run, because the previous run had not yet started
}

// CheckStatus is the state of one check.
type CheckStatus struct {
	Name     string    `json:"name"`
	Kind     string    `json:"kind"` // the Probe's type, in lower case
	State    State     `json:"state"`
	Cause    string    `json:"cause"`            // of the last result
	Checked  time.Time `json:"checked,omitzero"` // the time of the last result
	Overdue  bool      `json:"overdue"`          // the next result is late
	Recent   []Sample  `json:"recent"`           // oldest first
	Held     string    `json:"held,omitempty"`   // why its alarms are suppressed; empty if they are not
	Incident *Incident `json:"incident,omitempty"`
	Silence  *Silence  `json:"silence,omitempty"`

	Group       string `json:"group,omitempty"`
	Description string `json:"description,omitempty"`
	RootCause   string `json:"root_cause,omitempty"` // the check whose outage explains this one's failure
	Explains    int    `json:"explains,omitempty"`   // how many checks have this one as their RootCause
	Counters
}

// Sample is the duration and the level of one run.
type Sample struct {
	Seconds float32 `json:"seconds"`
	Level   Level   `json:"level"`
}

// DestinationStatus is the state of one destination.
type DestinationStatus struct {
	Name      string `json:"name"`
	Pending   int    `json:"pending"`
	Delivered uint64 `json:"delivered"`
	Failures  uint64 `json:"failures"`        // attempts that failed
	Error     string `json:"error,omitempty"` // of the last attempt

	SetAside []SetAside `json:"set_aside,omitempty"` // the last 100, oldest first
}

// GroupStatus counts the checks of one group.
type GroupStatus struct {
	Name   string        `json:"name"`
	States map[State]int `json:"states"`
}

// Worst returns the state of the group's worst check.
func (g GroupStatus) Worst() State { return findWorstState(g.States) }

// Summary formats the group's counts, as [Status.Summary] does.
func (g GroupStatus) Summary() string { return formatStateCounts(g.States) }

func findWorstState(counts map[State]int) State {
	for _, state := range statesByRank {
		if counts[state] > 0 {
			return state
		}
	}
	return StateOK
}

// Summary formats the number of checks in each State, worst first: "1 critical, 12 ok".
func (s Status) Summary() string { return formatStateCounts(s.States) }

func formatStateCounts(counts map[State]int) string {
	var parts []string
	for _, state := range statesByRank {
		if n := counts[state]; n > 0 {
			parts = append(parts, fmt.Sprint(n, " ", state))
		}
	}
	return cmp.Or(strings.Join(parts, ", "), "no checks")
}

// Latency formats the duration of the last run, such as "12 ms", or "" before the first.
func (c CheckStatus) Latency() string {
	if len(c.Recent) == 0 {
		return ""
	}
	return timefmt.FormatLatency(float64(c.Recent[len(c.Recent)-1].Seconds))
}

// Remarks returns notes to display beside the cause, such as "flapping" or "overdue".
func (c CheckStatus) Remarks() (remarks []string) {
	addRemark := func(words ...string) { remarks = append(remarks, strings.TrimSpace(strings.Join(words, " "))) }
	if c.Overdue {
		addRemark("overdue")
	}
	if i := c.Incident; i != nil {
		passing := len(c.Recent) > 0 && c.Recent[len(c.Recent)-1].Level == OK
		switch {
		case passing && i.Flapping:
			addRemark("flapping, and passing now")
		case passing:
			addRemark("recovering")
		case i.Flapping:
			addRemark("flapping")
		}
		if passing && i.Cause != "" {
			addRemark("last failure:", i.Cause)
		}
		if i.Ack != nil {
			addRemark("acknowledged", i.Ack.String())
		}
		if i.Attempts > 0 {
			addRemark("remedy attempts:", strconv.Itoa(i.Attempts))
		}
	}
	if c.Explains == 1 {
		addRemark("explains 1 other failure")
	} else if c.Explains > 1 {
		addRemark("explains", strconv.Itoa(c.Explains), "other failures")
	}
	if c.RootCause != "" && c.Held != c.RootCause+" is down" {
		addRemark("root cause:", c.RootCause)
	}
	if c.Silence != nil {
		addRemark(c.Held, c.Silence.String())
	} else if c.Held != "" {
		addRemark("alarms held:", c.Held)
	}
	return remarks
}

// Age formats a duration as pages and notices do: 45s, 12m, 3h20m, 2d23h, 15d.
func Age(d time.Duration) string { return timefmt.FormatAge(d) }

// Clock formats t as pages do: in now's location, and without its date if that is now's date.
func Clock(t, now time.Time) string { return timefmt.FormatTime(t, now) }

// Indexes into statesByRank.
const rankFailing, rankPending, rankOK = 2, 3, 4

// stateRank returns the index of c's State in statesByRank.
func (c *checkState) stateRank() int {
	switch {
	case c.Incident != nil:
		return int(Critical - c.Incident.Level)
	case c.lastResult.Level != OK:
		return rankFailing
	case c.Runs == 0 || c.isAwaitingFirstHeartbeat():
		return rankPending
	}
	return rankOK
}

// stateCounts is the number of checks at each stateRank.
type stateCounts [len(statesByRank)]int

func (c stateCounts) toMap() map[State]int {
	counts := map[State]int{}
	for rank, state := range statesByRank {
		counts[state] = c[rank]
	}
	return counts
}

// rootCauses maps failing checks to the outages that explain them.
type rootCauses struct {
	byCheck         map[*checkState]*checkState // for each failing check that has a parent down
	dependentCounts map[*checkState]int         // the number of failures that each root cause explains
}

func findRootCauses(checks []*checkState) rootCauses {
	r := rootCauses{map[*checkState]*checkState{}, map[*checkState]int{}}
	for _, c := range checks {
		if len(c.parents) > 0 && c.stateRank() <= rankFailing && r.findRoot(c) != c {
			r.dependentCounts[r.byCheck[c]]++
		}
	}
	return r
}

// findRoot follows the first parent that is down, recursively, and memoizes the result. It returns c if there is none.
func (r rootCauses) findRoot(c *checkState) *checkState {
	if root := r.byCheck[c]; root != nil {
		return root
	}
	i := slices.IndexFunc(c.parents, (*checkState).isDown)
	if i < 0 {
		return c
	}
	root := r.findRoot(c.parents[i])
	r.byCheck[c] = root
	return root
}

// sortKeyCount is the number of sort keys: one for each State, one for root causes, and one for their dependents.
const sortKeyCount = len(statesByRank) + 2

// getSortKey returns the key by which Status.Checks is sorted, given c's stateRank. Root
// causes are first, and the failures that they explain follow all other failures.
func (r rootCauses) getSortKey(c *checkState, rank int) int {
	switch {
	case rank > rankFailing:
		return rank + 2
	case r.byCheck[c] != nil:
		return rankFailing + 2
	case r.dependentCounts[c] > 0:
		return 0
	}
	return rank + 1
}

// matchesTerms reports whether each of terms is in searchText or, if searchCauses is set, in a cause of c.
func (c *checkState) matchesTerms(terms match.Terms, searchText string, searchCauses bool) bool {
	if matched := terms.Matches(searchText); matched || !searchCauses {
		return matched
	}
	var incidentCause string
	if c.Incident != nil {
		incidentCause = c.Incident.Cause
	}
	return terms.Unmatched(searchText).MatchesTexts(c.lastResult.Cause, incidentCause)
}

func (m *Monitor) buildStatus(q Query) Status { return m.buildFilteredStatus(q, true) }

func (m *Monitor) buildFilteredStatus(q Query, searchCauses bool) Status {
	config, checks := m.env.config(), m.env.checks
	s := Status{Instance: config.Instance, Time: m.env.c.Now(), SaveFailing: m.env.saver.Err() != nil, Faults: m.listFaults(),
		Destinations: mapSlice(m.notifier.outboxes, buildDestinationStatus)}
	limit, terms, roots := cmp.Or(max(q.Limit, 0), len(checks)), match.ParseTerms(q.Match), findRootCauses(checks)
	var buckets [sortKeyCount][]*checkState
	var counts stateCounts
	var matchCount int
	groupCounts := map[string]*stateCounts{}
	for name := range config.groupMembers {
		groupCounts[name] = new(stateCounts)
	}
	for _, c := range checks {
		rank := c.stateRank()
		counts[rank]++
		if c.Group != "" {
			groupCounts[c.Group][rank]++
		}
		s.Counters = Counters{s.Runs + c.Runs, s.Failures + c.Failures, s.Missed + c.Missed}
		if q.Group != "" && c.Group != q.Group || !c.matchesTerms(terms, config.searchTexts[c.index], searchCauses) {
			continue
		}
		matchCount++
		if key := roots.getSortKey(c, rank); len(buckets[key]) < limit {
			buckets[key] = append(buckets[key], c)
		}
	}
	s.States = counts.toMap()
	s.Checks = make([]CheckStatus, min(limit, matchCount))
	s.Omitted = matchCount - len(s.Checks)
	for i, c := range slices.Concat(buckets[:]...)[:len(s.Checks)] {
		s.Checks[i] = m.buildCheckStatus(c, roots)
	}
	for _, name := range slices.Sorted(maps.Keys(groupCounts)) {
		s.Groups = append(s.Groups, GroupStatus{name, groupCounts[name].toMap()})
	}
	return s
}

func (m *Monitor) buildCheckStatus(c *checkState, roots rootCauses) CheckStatus {
	now := m.env.c.Now()
	s := CheckStatus{Name: c.Name, Kind: c.kind, Group: c.Group, Description: c.Description,
		State: statesByRank[c.stateRank()], Cause: c.lastResult.Cause, Checked: c.lastResultTime,
		Overdue: c.Runs > 0 && now.Sub(c.lastResultTime)-c.Timeout-time.Second > c.Every,
		Recent:  append([]Sample{}, c.recentSamples...), Held: m.notifier.getGlobalSuppressionReason(c, now),
		Explains: roots.dependentCounts[c], Counters: c.Counters}
	if root := roots.byCheck[c]; root != nil {
		s.RootCause = root.Name
	}
	if c.Incident != nil {
		s.Incident = new(c.Incident.Incident)
		s.Incident.Ack = cloneNote(s.Incident.Ack)
		if c.Runs == 0 {
			s.Cause = c.Incident.Cause // The incident was read from the state file.
		}
	}
	if c.isSilenced(now) {
		s.Silence = new(*c.Silence)
	}
	return s
}

func buildDestinationStatus(o *outbox) DestinationStatus {
	state, stats := o.queue.Snapshot(), o.queue.Stats()
	s := DestinationStatus{Name: o.Name, Pending: len(state.Pending), Delivered: stats.Delivered, Failures: stats.Failures, Error: stats.LastError}
	if len(state.DeadLetters) > 0 {
		s.SetAside = mapSlice(state.DeadLetters, func(d delivery.DeadLetter[queuedNotice]) SetAside { return SetAside{d.Notice.Notice, d.Time, d.Reason} })
	}
	return s
}

// listFaults returns the value of Status.Faults.
func (m *Monitor) listFaults() (faults []string) {
	addFault := func(format string, args ...any) { faults = append(faults, fmt.Sprintf(format, args...)) }
	for _, o := range m.notifier.outboxes {
		faults = append(faults, o.queue.ListFaults()...)
	}
	if fault := m.reloadFault.Load(); fault != nil {
		faults = append(faults, *fault)
	}
	if fault := m.callerFault.Load(); fault != nil {
		faults = append(faults, *fault)
	}
	if s := m.scheduler; s.lastInconclusiveCause != "" && m.env.c.Now().Sub(s.lastInconclusiveTime) < housekeepingInterval {
		addFault("some checks could not run, because the monitor is short of resources: %s", s.lastInconclusiveCause)
	}
	if n := m.scheduler.probes.slowPool.WaiterCount(); n > 0 {
		addFault("checks that hang are run late (%d waiting); the limit on open files is %d", n, m.descriptorLimit)
	}
	if err := m.env.saver.Err(); err != nil {
		addFault("cannot save the state: %v", err)
	}
	if err := m.recorder.Err(); err != nil {
		addFault("cannot write the history: %v", err)
	}
	if m.files != nil {
		faults = append(faults, m.files.ListFaults()...)
	}
	for i := range faults {
		faults[i] = m.env.config().sanitize(faults[i])
	}
	return faults
}
