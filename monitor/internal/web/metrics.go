package web

import (
	"bufio"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"
)

// Metrics has the values of the /metrics endpoint.
type Metrics struct {
	StateCounts  []StateCount
	Checks       []CheckMetrics
	Destinations []Destination
	FaultCount   int
	SaveFailing  bool
}

// StateCount is the number of checks in one state.
type StateCount struct {
	State string
	Count int
}

// CheckMetrics has the values of one check.
type CheckMetrics struct {
	Name                   string
	IncidentLevel          int // 0 without an incident
	Suppressed             bool
	Runs, Failures, Missed uint64

	// These describe the last run, and are unset if Runs is 0.
	Succeeded bool
	Seconds   float32
	EndTime   time.Time
}

var labelEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

// writeMetrics writes m in the Prometheus text format. Label values are configured
// names only, so a monitored service cannot increase the cardinality.
func writeMetrics(out io.Writer, m Metrics) {
	w := bufio.NewWriterSize(out, 32<<10)
	defer w.Flush()
	var familyName string
	beginFamily := func(suffix, help string) {
		metricType := "gauge"
		familyName = "barwatch_" + suffix
		if strings.HasSuffix(familyName, "_total") {
			metricType = "counter"
		}
		fmt.Fprintf(w, "# HELP %s %s\n# TYPE %[1]s %[3]s\n", familyName, help, metricType)
	}
	writeSample := func(label, labelValue string, value float64) {
		fmt.Fprintf(w, "%s{%s=\"%s\"} %s\n", familyName, label, labelEscaper.Replace(labelValue), strconv.FormatFloat(value, 'f', -1, 64))
	}
	writeCheckFamily := func(suffix, help string, requiresRun bool, getValue func(*CheckMetrics) float64) {
		beginFamily("check_"+suffix, help)
		for i := range m.Checks {
			if c := &m.Checks[i]; !requiresRun || c.Runs > 0 {
				writeSample("check", c.Name, getValue(c))
			}
		}
	}
	writeDestinationFamily := func(suffix, help string, getValue func(Destination) float64) {
		beginFamily("notices_"+suffix, help)
		for _, d := range m.Destinations {
			writeSample("destination", d.Name, getValue(d))
		}
	}

	beginFamily("checks", "Checks in each state.")
	for _, s := range m.StateCounts {
		writeSample("state", s.State, float64(s.Count))
	}
	writeCheckFamily("level", "Level of the open incident: 0 none, 1 warning, 2 critical.", false, func(c *CheckMetrics) float64 { return float64(c.IncidentLevel) })
	writeCheckFamily("held", "Whether alarms are held by a silence, maintenance or a dependency.", false, func(c *CheckMetrics) float64 { return boolToFloat(c.Suppressed) })
	writeCheckFamily("success", "Whether the last result was ok.", true, func(c *CheckMetrics) float64 { return boolToFloat(c.Succeeded) })
	writeCheckFamily("duration_seconds", "Length of the last run.", true, func(c *CheckMetrics) float64 { return float64(int64(c.Seconds*1e6)) / 1e6 })
	writeCheckFamily("last_run_timestamp_seconds", "When the last run ended.", true, func(c *CheckMetrics) float64 { return float64(c.EndTime.UnixMilli()) / 1e3 })
	writeCheckFamily("runs_total", "Runs.", false, func(c *CheckMetrics) float64 { return float64(c.Runs) })
	writeCheckFamily("failures_total", "Runs that were not ok.", false, func(c *CheckMetrics) float64 { return float64(c.Failures) })
	writeCheckFamily("missed_total", "Periods that passed without a run.", false, func(c *CheckMetrics) float64 { return float64(c.Missed) })
	writeDestinationFamily("pending", "Notices waiting to be delivered.", func(d Destination) float64 { return float64(d.Pending) })
	writeDestinationFamily("delivered_total", "Notices delivered.", func(d Destination) float64 { return float64(d.Delivered) })
	writeDestinationFamily("set_aside", "Notices given up on, for all recipients or for some, among the last 100 of them.", func(d Destination) float64 { return float64(d.DeadLetterCount) })
	writeDestinationFamily("failures_total", "Attempts to deliver that failed.", func(d Destination) float64 { return float64(d.Failures) })
	beginFamily("faults", "Faults of the monitor itself, as the page lists them.")
	fmt.Fprintln(w, familyName, m.FaultCount)
	beginFamily("state_save_failing", "Whether the last write of the state file failed.")
	fmt.Fprintln(w, familyName, boolToFloat(m.SaveFailing))
}

func boolToFloat(b bool) float64 {
	if b {
		return 1
	}
	return 0
}
