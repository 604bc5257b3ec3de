// Package timefmt formats and parses the durations and times in the monitor's
// configuration, pages and notices.
package timefmt

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// Day is 24 hours.
const Day = 24 * time.Hour

// FormatAge formats d with at most two units: 45s, 12m, 3h20m, 2d23h, 15d.
func FormatAge(d time.Duration) string {
	switch seconds := max(int64(d/time.Second), 0); {
	case seconds < 120:
		return fmt.Sprintf("%ds", seconds)
	case seconds < 2*3600:
		return fmt.Sprintf("%dm", seconds/60)
	case seconds < 48*3600:
		return fmt.Sprintf("%dh%02dm", seconds/3600, seconds/60%60)
	case seconds < 10*86400 && seconds/3600%24 > 0:
		return fmt.Sprintf("%dd%dh", seconds/86400, seconds/3600%24)
	default:
		return fmt.Sprintf("%dd", seconds/86400)
	}
}

// FormatTime formats t in now's location. It omits the date if that is now's date.
func FormatTime(t, now time.Time) string {
	text := t.In(now.Location()).Format(time.DateTime)
	return strings.TrimPrefix(text, now.Format(time.DateOnly+" "))
}

// FormatLatency formats seconds as "0.4 ms", "12 ms" or "1.5 s".
func FormatLatency(seconds float64) string {
	switch {
	case seconds < 0.01:
		return fmt.Sprintf("%.1f ms", seconds*1000)
	case seconds < 1:
		return fmt.Sprintf("%.0f ms", seconds*1000)
	}
	return fmt.Sprintf("%.1f s", seconds)
}

// durationUnits maps each lower-case unit name to its duration.
var durationUnits = func() map[string]time.Duration {
	units := map[string]time.Duration{}
	for unit, names := range map[time.Duration]string{
		time.Nanosecond: "ns", time.Microsecond: "us µs μs", time.Millisecond: "ms msec millisecond milliseconds",
		time.Second: "s sec secs second seconds", time.Minute: "m min mins minute minutes",
		time.Hour: "h hr hrs hour hours", Day: "d day days", 7 * Day: "w wk week weeks",
	} {
		for name := range strings.FieldsSeq(names) {
			units[name] = unit
		}
	}
	return units
}()

// durationTermPattern matches a leading number and its unit.
var durationTermPattern = regexp.MustCompile(`^(\d+\.?\d*|\.\d+)[\s\pZ]*(\pL+)[\s\pZ]*`)

// ParseDuration extends [time.ParseDuration] with spaces, long unit names, days
// and weeks. Its error message is a predicate, to which the caller prepends text.
func ParseDuration(text string) (time.Duration, error) {
	text = strings.TrimSpace(text)
	if d, err := time.ParseDuration(text); err == nil {
		return d, nil
	}
	var total float64
	for {
		term := durationTermPattern.FindStringSubmatch(text)
		if term != nil && term[2] == "M" {
			return 0, errors.New("is not a duration: M could mean months, so write m for minutes, or count in days")
		}
		if term == nil || durationUnits[strings.ToLower(term[2])] == 0 {
			return 0, errors.New("is not a duration, such as 500ms, 30s, 5m, 2h, 7d or 1w")
		}
		n, _ := strconv.ParseFloat(term[1], 64)
		total += n * float64(durationUnits[strings.ToLower(term[2])])
		if total >= math.MaxInt64 {
			return 0, errors.New("exceeds the maximum duration, 292 years")
		}
		text = text[len(term[0]):]
		if text == "" {
			return time.Duration(math.Round(total)), nil
		}
	}
}

// ParsePastTime parses a duration before now, a time of day (its latest
// occurrence), a date with an optional time in now's location, or RFC 3339.
func ParsePastTime(text string, now time.Time) (time.Time, error) {
	text = strings.TrimSpace(text)
	if age, err := ParseDuration(text); err == nil {
		return now.Add(-age.Abs()), nil
	}
	if t, err := time.Parse(time.RFC3339, text); err == nil {
		return t, nil
	}
	wallTime, hasDate, ok := ParseWallTime(text)
	if !ok {
		return time.Time{}, fmt.Errorf("%q is not a time, such as 12h, 22:00, 2027-03-01 or 2027-03-01 22:00", text)
	}
	if !hasDate {
		wallTime = CombineDateAndTime(now, wallTime)
		if ResolveWallTime(wallTime, now.Location()).After(now) {
			wallTime = wallTime.AddDate(0, 0, -1)
		}
	}
	return ResolveWallTime(wallTime, now.Location()), nil
}

// ParseWallTime parses a time of day, a date, or both. The result has no time
// zone yet, and is represented in UTC.
func ParseWallTime(text string) (wallTime time.Time, hasDate, ok bool) {
	for _, layout := range []string{"15:04", time.TimeOnly, time.DateOnly, "2006-01-02 15:04", time.DateTime} {
		if t, err := time.Parse(layout, strings.Replace(text, "T", " ", 1)); err == nil {
			return t, strings.HasPrefix(layout, "2006"), true
		}
	}
	return time.Time{}, false, false
}

// CombineDateAndTime returns the wall time, in UTC, with the date of date and the time of timeOfDay.
func CombineDateAndTime(date, timeOfDay time.Time) time.Time {
	return time.Date(date.Year(), date.Month(), date.Day(), timeOfDay.Hour(), timeOfDay.Minute(), timeOfDay.Second(), 0, time.UTC)
}

// ResolveWallTime returns the instant at which the local time in location equals
// wallTime. As in cron, an ambiguous time resolves to its first occurrence, and a
// skipped one to the instant of the offset transition. time.Date guarantees neither.
func ResolveWallTime(wallTime time.Time, location *time.Location) time.Time {
	offsetAt := func(t time.Time) time.Duration {
		_, seconds := t.In(location).Zone()
		return time.Duration(seconds) * time.Second
	}
	offsetBefore, offsetAfter := offsetAt(wallTime.Add(-Day)), offsetAt(wallTime.Add(Day))
	for _, offset := range []time.Duration{offsetBefore, offsetAfter} {
		if t := wallTime.Add(-offset); offsetAt(t) == offset {
			return t.In(location)
		}
	}
	transition, _ := wallTime.Add(-offsetBefore).In(location).ZoneBounds()
	return transition
}
