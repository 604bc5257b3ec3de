// Package stall detects a blocked loop and finds the source location at which it is blocked.
package stall

import (
	"sync"
	"sync/atomic"
	"time"
)

// checksPerLimit is the number of consecutive checks, Limit/checksPerLimit apart, that must
// observe the same turn before it is reported.
const checksPerLimit = 4

// A Watchdog reports a turn that lasts longer than Limit. Its timer stops when a check finds
// the loop waiting in the poller, and Arm restarts it, so an idle loop runs no timer.
type Watchdog struct {
	// Limit is the maximum duration of a turn. Zero disables the Watchdog.
	Limit time.Duration
	// Observe returns a counter that changes with each turn, and whether the loop is waiting
	// in the poller. Observe and Report are called on the timer's goroutine.
	Observe func() (turn int64, asleep bool)
	// Report is called once for each turn that exceeds Limit.
	Report func()

	armed          atomic.Bool
	mu             sync.Mutex // guards the fields below
	timer          *time.Timer
	stopped        bool
	lastTurn       int64 // the turn counter at the latest check
	unchangedCount int   // consecutive checks that observed lastTurn again
}

// Arm starts the timer if it is stopped. The loop calls it at the start of each turn.
func (w *Watchdog) Arm() {
	if !w.armed.Load() && w.Limit > 0 {
		w.startTimer()
	}
}

func (w *Watchdog) startTimer() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.armed.Store(true)
	w.lastTurn, _ = w.Observe()
	w.unchangedCount = 0
	if w.timer == nil {
		w.timer = time.AfterFunc(w.Limit/checksPerLimit, w.handleTimer)
	} else {
		w.timer.Reset(w.Limit / checksPerLimit)
	}
}

func (w *Watchdog) handleTimer() {
	if w.checkProgress() {
		w.Report()
	}
}

func (w *Watchdog) checkProgress() (stalled bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	// Clear armed before calling Observe, so that a loop that wakes in between restarts the
	// timer.
	w.armed.Store(false)
	turn, asleep := w.Observe()
	if w.stopped || asleep {
		return false
	}
	w.armed.Store(true)
	w.timer.Reset(w.Limit / checksPerLimit)
	if turn != w.lastTurn {
		w.lastTurn, w.unchangedCount = turn, 0
		return false
	}
	w.unchangedCount++
	return w.unchangedCount == checksPerLimit
}

// Stop disables w permanently.
func (w *Watchdog) Stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.stopped = true
	if w.timer != nil {
		w.timer.Stop()
	}
}
