// Package maintenance evaluates one-time and recurring maintenance windows.
package maintenance

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/bartender/bartender/monitor/internal/timefmt"
)

// Spec has the calendar fields of monitor.Window, which documents them.
type Spec struct {
	From string
	For  time.Duration
	Days []string
	Zone string
}

// Window is a parsed Spec.
type Window struct {
	start    time.Time // a wall time in location, represented in UTC
	duration time.Duration
	location *time.Location
	weekdays [7]bool // indexed by time.Weekday; all false for a one-time window
}

// Parse validates spec. Its errors start with the configuration key.
func Parse(spec Spec) (*Window, error) {
	location, err := time.LoadLocation(cmp.Or(spec.Zone, "Local"))
	if err != nil {
		return nil, err
	}
	start, hasDate, ok := timefmt.ParseWallTime(spec.From)
	w := &Window{start: start, duration: spec.For, location: location}
	switch {
	case spec.For <= 0:
		return nil, fmt.Errorf("for: a positive duration is required, such as 2h, not %v", spec.For)
	case !ok:
		return nil, fmt.Errorf("from: %q is neither a time (02:30) nor a date and time (2027-03-01 02:30)", spec.From)
	case hasDate && len(spec.Days) > 0:
		return nil, fmt.Errorf("days: not allowed, because from (%q) has a date and does not recur", spec.From)
	case hasDate:
		return w, nil
	case spec.For > 7*timefmt.Day:
		return nil, fmt.Errorf("for: %v exceeds one week, the maximum for a recurring window", spec.For)
	}
	for weekday := range w.weekdays {
		w.weekdays[weekday] = len(spec.Days) == 0
	}
	for _, name := range spec.Days {
		weekday, ok := parseWeekday(name)
		if !ok {
			return nil, fmt.Errorf("days: %q is not a day of the week", name)
		}
		w.weekdays[weekday] = true
	}
	return w, nil
}

func parseWeekday(name string) (time.Weekday, bool) {
	for d := time.Sunday; d <= time.Saturday; d++ {
		if strings.EqualFold(name, d.String()) || strings.EqualFold(name, d.String()[:3]) {
			return d, true
		}
	}
	return 0, false
}

// Contains reports whether t is within an occurrence of w.
func (w *Window) Contains(t time.Time) bool {
	occurrenceContains := func(wallTime time.Time) bool {
		start := timefmt.ResolveWallTime(wallTime, w.location)
		return !t.Before(start) && t.Sub(start) < w.duration
	}
	if w.weekdays == [7]bool{} {
		return occurrenceContains(w.start)
	}
	// Iterate over calendar days, because a day with a DST transition is not 24 hours long.
	startToday := timefmt.CombineDateAndTime(t.In(w.location), w.start)
	for daysAgo := range int(w.duration/timefmt.Day) + 3 {
		wallTime := startToday.AddDate(0, 0, -daysAgo)
		if w.weekdays[wallTime.Weekday()] && occurrenceContains(wallTime) {
			return true
		}
	}
	return false
}
