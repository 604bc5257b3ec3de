package web

import "time"

// Status is the view model of the status page, and of every page's header.
// States and levels are their lower-case names, which are also CSS classes.
type Status struct {
	Instance     string
	Time         time.Time
	Summary      string // such as "1 critical, 12 ok"
	WorstState   string
	Faults       []string
	Groups       []Group
	Checks       []Check
	OmittedCount int // checks beyond the query's Limit
	Destinations []Destination
	DeadLetters  []DeadLetter // in any order
}

// Group is the badge of one group of checks.
type Group struct {
	Name, Summary   string
	WorstState      string
	WorstStateCount int // checks in WorstState
}

// Check is one row of the table of checks.
type Check struct {
	Name, Kind, Group, Description string
	State, Cause                   string
	Remarks                        []string
	HasRootCause                   bool      // another check's outage explains the failure
	Began, Since                   time.Time // as in monitor.Incident; zero without an incident
	Checked                        time.Time
	Latency                        string
	Samples                        []Sample // at most MaxSamples, oldest first
}

// Sample is the duration and the level of one run.
type Sample struct {
	Seconds   float32
	Level     string
	LevelRank int // 0 for ok, 1 for warning, 2 for critical
}

// Destination has the counters of one delivery queue.
type Destination struct {
	Name                     string
	Pending, DeadLetterCount int
	Delivered, Failures      uint64
}

// DeadLetter is a notice that was set aside.
type DeadLetter struct {
	Time                              time.Time
	Destination, Title, Cause, Reason string
}

// History is the view model of the incident and uptime tables.
type History struct {
	Time                 time.Time
	Incidents            []Incident // the latest first
	OmittedIncidentCount int
	Gaps                 []Period // in which the monitor did not run
	TotalUptime          []Uptime // of all matching checks: day, week, month and year
	Checks               []CheckUptime
	OmittedCheckCount    int
	UnknownLastDay       time.Duration // how much of the last 24 hours is neither up nor down
}

// Incident is one row of the table of incidents.
type Incident struct {
	ID, Check, Group, Level, Cause string
	Began, Ended                   time.Time // Ended is zero while it is open
	Removed, Acknowledged          bool
	AckNote                        string
	Timeline                       []Event
}

// Event is one entry of an incident's timeline.
type Event struct {
	Time       time.Time
	What, Text string
}

// Period is a time interval.
type Period struct{ From, To time.Time }

// CheckUptime is one row of the uptime table.
type CheckUptime struct {
	Name    string
	Uptimes []Uptime // day, week, month and year
}

// Uptime is one cell of the uptime table, such as "99.95%" and "12% unknown".
type Uptime struct{ Percentage, UnknownPercentage string }
