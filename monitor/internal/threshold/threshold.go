// Package threshold debounces a check's results: it decides when failures are
// confirmed, when they have cleared, and when the check is flapping. Its types
// are part of the state file, so their JSON keys are fixed.
package threshold

import (
	"slices"
	"time"
)

// Severity is a monitor.Level that distinguishes advisory critical results from outages.
type Severity int

// The severities, in ascending order.
const (
	OK Severity = iota
	Warning
	Advisory // critical, but the service still works
	Outage
)

const (
	stableRunCount = 20        // consecutive passes that end flapping
	maxFlapWindow  = time.Hour // the upper bound of Policy.flapWindow
	maxRecurrences = 3         // the value of Counter.Recurrences that counts as flapping
)

// Policy has the settings of the check that a Counter belongs to.
type Policy struct {
	RaiseAfter, ClearAfter int
	Period                 time.Duration
}

// flapWindow returns min(20*p.Period, 1h). A failure within that interval of the previous one counts as flapping.
func (p Policy) flapWindow() time.Duration {
	return stableRunCount * min(p.Period, maxFlapWindow/stableRunCount)
}

// Counter tracks results against one severity. A result of at least that
// severity is a failure, and any other is a pass.
//
// Crossed is set by RaiseAfter consecutive failures, or by a Score of
// 3*RaiseAfter, which a check reaches if more than one run in three fails.
// ClearAfter consecutive passes clear it. Flapping is set if Score set Crossed,
// if the failures began within the flap window of PreviousFailure, or if
// Recurrences reaches maxRecurrences. Clearing then also requires
// stableRunCount consecutive passes, or a flap window without a failure.
type Counter struct {
	Streak          int       `json:"streak,omitempty"`  // consecutive failures, or if negative, consecutive passes
	Score           int       `json:"score,omitempty"`   // +2 for a failure, -1 for a pass
	Recurrences     int       `json:"returns,omitempty"` // failures that followed a pass while Crossed was set
	Crossed         bool      `json:"crossed,omitempty"`
	Flapping        bool      `json:"flapping,omitempty"`
	FirstFailure    time.Time `json:"began,omitzero"`
	LastFailure     time.Time `json:"failed,omitzero"`
	PreviousFailure time.Time `json:"earlier,omitzero"` // LastFailure when Crossed was last cleared; zero after the flap window
}

func (c *Counter) recordFailure(p Policy, now time.Time) {
	if c.isIdle() {
		c.FirstFailure = now
	}
	if c.Crossed && c.Streak < 0 {
		c.Recurrences++
		c.Flapping = c.Flapping || c.Recurrences >= maxRecurrences
	}
	c.LastFailure = now
	c.Streak = min(max(c.Streak, 0)+1, p.RaiseAfter)
	c.Score += min(2, 3*p.RaiseAfter-c.Score)
	streakReached := c.Streak == p.RaiseAfter
	if !c.Crossed && (streakReached || c.Score == 3*p.RaiseAfter) {
		c.Crossed = true
		c.Flapping = !streakReached || c.IsWithinFlapWindow(p)
	}
}

func (c *Counter) recordPass(p Policy, now time.Time) {
	c.Streak = min(c.Streak, 0) - 1
	c.Score = max(c.Score-1, 0)
	isStable := -c.Streak >= stableRunCount || now.Sub(c.LastFailure) >= p.flapWindow()
	if c.Crossed && -c.Streak >= p.ClearAfter && (isStable || !c.Flapping) {
		*c = Counter{PreviousFailure: c.LastFailure}
	}
	if c.isIdle() {
		*c = Counter{PreviousFailure: c.PreviousFailure}
		if now.Sub(c.PreviousFailure) >= p.flapWindow() {
			c.PreviousFailure = time.Time{}
		}
	}
}

func (c *Counter) isIdle() bool { return !c.Crossed && c.Score == 0 }

// IsWithinFlapWindow reports whether FirstFailure is within the flap window of PreviousFailure.
func (c *Counter) IsWithinFlapWindow(p Policy) bool {
	return !c.PreviousFailure.IsZero() && c.FirstFailure.Sub(c.PreviousFailure) < p.flapWindow()
}

// Set has one Counter for each severity above OK.
type Set [Outage]Counter

// At returns the Counter for severity, which must be above OK.
func (s *Set) At(severity Severity) *Counter { return &s[severity-1] }

// Record counts a result of the given severity, and reports whether a Streak or a Score changed.
func (s *Set) Record(p Policy, result Severity, now time.Time) (changed bool) {
	for severity := Warning; severity <= Outage; severity++ {
		c := s.At(severity)
		before := *c
		if result >= severity {
			c.recordFailure(p, now)
		} else {
			c.recordPass(p, now)
		}
		changed = changed || c.Streak != before.Streak || c.Score != before.Score
	}
	return changed
}

// Reset clears all fields of each Counter except PreviousFailure.
func (s *Set) Reset() {
	for i := range s {
		s[i] = Counter{PreviousFailure: s[i].PreviousFailure}
	}
}

// MapTimes replaces each time t in s with convert(t).
func (s *Set) MapTimes(convert func(time.Time) time.Time) {
	for i := range s {
		c := &s[i]
		c.FirstFailure, c.LastFailure, c.PreviousFailure = convert(c.FirstFailure), convert(c.LastFailure), convert(c.PreviousFailure)
	}
}

// Severity returns the highest severity whose Counter is Crossed, or OK.
func (s *Set) Severity() Severity {
	severity := Outage
	for severity > OK && !s.At(severity).Crossed {
		severity--
	}
	return severity
}

// IsFlapping reports whether any Counter is Flapping.
func (s *Set) IsFlapping() bool {
	return slices.ContainsFunc(s[:], func(c Counter) bool { return c.Flapping })
}

// IsIdle reports whether no Counter is Crossed or has a Score.
func (s *Set) IsIdle() bool {
	return !slices.ContainsFunc(s[:], func(c Counter) bool { return !c.isIdle() })
}

// NeedsConfirmation reports whether any Counter is partway to setting or clearing Crossed.
func (s *Set) NeedsConfirmation(p Policy) bool {
	return slices.ContainsFunc(s[:], func(c Counter) bool {
		if c.Crossed {
			return c.Streak < 0 && -c.Streak < p.ClearAfter
		}
		return c.Score > 0
	})
}
