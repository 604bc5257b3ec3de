package stall

import "time"

const (
	// SlowTurnThreshold is the minimum duration of a turn that counts as slow.
	SlowTurnThreshold = 100 * time.Millisecond
	// A report is due after slowTurnsPerReport slow turns within reportWindow.
	slowTurnsPerReport = 3
	reportWindow       = time.Minute
)

// A SlowTurnTracker detects a loop that is blocked repeatedly, each time for less than the
// Watchdog's Limit. It costs nothing until a turn is slow. For up to reportWindow after that,
// IsTiming tells the loop to measure each fiber, so that the report can name the slowest.
type SlowTurnTracker struct {
	windowEnd     time.Duration
	slowTurnCount int // since the start of the current window
	maxDuration   time.Duration
	slowestFiber  string
}

// IsTiming reports whether the loop should measure its fibers and call RecordDuration.
func (r *SlowTurnTracker) IsTiming() bool {
	return r.slowTurnCount > 0 && r.slowTurnCount < slowTurnsPerReport
}

// RecordDuration records that the fiber called name ran for duration without yielding.
func (r *SlowTurnTracker) RecordDuration(name string, duration time.Duration) {
	if duration > r.maxDuration {
		r.maxDuration, r.slowestFiber = duration, name
	}
}

// EndTurn records a turn of the given duration that ended at now. It reports whether a report
// is due, which is at most once per reportWindow.
func (r *SlowTurnTracker) EndTurn(now, duration time.Duration) bool {
	if r.slowTurnCount > 0 && now > r.windowEnd {
		*r = SlowTurnTracker{}
	}
	if duration < SlowTurnThreshold {
		return false
	}
	if r.slowTurnCount == 0 {
		r.windowEnd = now + reportWindow
	}
	r.slowTurnCount++
	return r.slowTurnCount == slowTurnsPerReport
}

// SlowestFiber returns the name and duration of the longest run that was passed to
// RecordDuration in this window. The name is "" if there was none.
func (r *SlowTurnTracker) SlowestFiber() (name string, duration time.Duration) {
	return r.slowestFiber, r.maxDuration
}
