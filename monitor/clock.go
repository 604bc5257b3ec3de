package monitor

import (
	"slices"
	"time"
)

// correctPastTime returns the past time t as the wall clock now reads it. If t has a monotonic
// reading, that gives its true age. If not, and it is after now, the result is now.
func correctPastTime(t, now time.Time) time.Time {
	corrected := now.Add(min(t.Sub(now), 0))
	if t.IsZero() || corrected.Round(0).Sub(t).Abs() < time.Second {
		return t
	}
	return corrected
}

// correctTimes corrects the times from which intervals are measured, after the wall clock has been set.
// Otherwise a time in the future would postpone a heartbeat's alarm, a reminder or a remedy, or prolong a silence.
func (m *Monitor) correctTimes() {
	now := m.env.c.Now()
	for _, c := range m.env.checks {
		c.addedTime, c.LastRemedyTime = correctPastTime(c.addedTime, now), correctPastTime(c.LastRemedyTime, now)
		c.correctSignalTime(now)
		if seen := correctPastTime(c.silenceSeenTime, now); c.Silence != nil && seen.Unix() != c.silenceSeenTime.Unix() {
			c.Silence = &Silence{seen.Add(c.Silence.Until.Sub(c.silenceSeenTime)), c.Silence.Note}
			c.silenceSeenTime = seen
		}
		if c.FailureState != nil {
			c.FailureState.Thresholds.MapTimes(func(t time.Time) time.Time { return correctPastTime(t, now) })
		}
		if c.Incident != nil {
			c.Incident.correctTimes(now)
		}
	}
}

// correctTimes applies correctPastTime to the times in i. It keeps the recorded times that were read
// from the state file, which are correct if the clock is behind, as after a boot without a hardware clock.
func (i *incidentState) correctTimes(now time.Time) {
	i.Timeline = slices.Clone(i.Timeline) // Snapshots share the old slice.
	recordedTimes := []*time.Time{&i.Began, &i.Opened, &i.Since}
	for index := range i.Timeline {
		recordedTimes = append(recordedTimes, &i.Timeline[index].Time)
	}
	for _, t := range recordedTimes {
		if hasMonotonicReading := *t != t.Round(0); hasMonotonicReading {
			*t = correctPastTime(*t, now)
		}
	}
	for name, last := range i.Notified {
		last.Time = correctPastTime(last.Time, now)
		i.Notified[name] = last
	}
}
