package sched

import (
	"slices"
	"sync"
	"time"
)

// A Loop is the scheduling state of one Context, which blocks in Sleep between its turns.
type Loop struct {
	process  *Process
	hasInput func() bool
	request  scheduleRequest
	timer    Timer
	resume   chan struct{}

	sleeping        bool
	deadline        time.Duration
	woken           bool
	requested       bool // its request is in Scheduler.requests
	scheduled       bool // the release time is final, and new input does not change it
	remainingErrors int  // the number of further Sleep calls that return ErrKilled

	running     bool          // its Context is in a run
	borrowed    bool          // a goroutine is in RunBetweenTurns
	stateChange sync.Cond     // broadcast by updateBusyState
	extraDelay  time.Duration // added once to the release time

	lastTurnTime     time.Duration
	consecutiveTurns int // turns since the Loop last slept while the clock advanced
}

// NewLoop returns a Loop that has input whenever hasInput returns true.
func (p *Process) NewLoop(hasInput func() bool) *Loop {
	l := &Loop{process: p, hasInput: hasInput, resume: make(chan struct{}, 1)}
	l.request = scheduleRequest{p.scheduler.nextSequence(), l.assignDeadline}
	l.timer.Fire = l.handleTimer
	l.stateChange.L = p.scheduler
	p.loops = append(p.loops, l)
	return l
}

// Close removes l from its Process.
func (l *Loop) Close() {
	l.process.loops = slices.DeleteFunc(l.process.loops, func(other *Loop) bool { return other == l })
}

// Sleep releases the lock and blocks until l has input, Wake is called or timeout expires, and
// the Scheduler then releases l.
func (l *Loop) Sleep(timeout time.Duration) error {
	l.sleeping, l.deadline = true, l.process.scheduler.Now()+timeout
	l.updateBusyState()
	l.Notify()
	l.process.scheduler.waitForRelease(l.resume)
	for l.borrowed {
		l.stateChange.Wait()
	}
	if l.remainingErrors > 0 {
		l.remainingErrors--
		return ErrKilled
	}
	return nil
}

// SetRunning records whether the Context of l is in a run.
func (l *Loop) SetRunning(running bool) {
	l.running = running
	l.updateBusyState()
}

// RunBetweenTurns waits until l is in Sleep, and calls fn without the lock before Sleep returns.
// If the Context of l is not in a run, it reports false and does not call fn.
func (l *Loop) RunBetweenTurns(fn func()) (ran bool) {
	for l.isBusy() {
		l.stateChange.Wait()
	}
	if !l.running {
		return false
	}
	l.borrowed = true
	l.updateBusyState()
	l.process.scheduler.Unlock()
	defer func() {
		l.process.scheduler.Lock()
		l.borrowed = false
		l.updateBusyState()
	}()
	fn()
	return true
}

// isBusy reports whether a goroutine is running code as the owner of the loop.
func (l *Loop) isBusy() bool { return l.borrowed || l.running && !l.sleeping }

func (l *Loop) updateBusyState() {
	s := l.process.scheduler
	s.busyLoops = slices.DeleteFunc(s.busyLoops, func(other *Loop) bool { return other == l })
	if l.isBusy() {
		s.busyLoops = append(s.busyLoops, l)
	}
	l.stateChange.Broadcast()
}

// DelayNextTurn postpones the next turn of l by d.
func (l *Loop) DelayNextTurn(d time.Duration) { l.extraDelay = d }

// Wake ends the current or the next Sleep.
func (l *Loop) Wake() {
	l.woken = true
	l.Notify()
}

// Notify signals that l may have input.
func (l *Loop) Notify() {
	if l.sleeping && !l.requested && !l.scheduled {
		l.requested = true
		l.process.scheduler.submitRequest(l.request)
	}
}

// assignDeadline sets the time at which l is released. The Go scheduler decides whether a loop
// sees a post before it sleeps or is woken by it, so both cases must give the same result.
func (l *Loop) assignDeadline() {
	l.requested = false
	s := l.process.scheduler
	remaining := l.deadline - s.Now()
	var delay time.Duration
	switch {
	case l.woken || remaining <= 0 || l.remainingErrors > 0:
	case l.hasInput():
		delay = min(l.process.randomDelay(0), remaining)
	default:
		if !l.timer.Pending() {
			s.setTimerWithRandomPriority(&l.timer, remaining)
		}
		return
	}
	if s.Now() > l.lastTurnTime {
		l.consecutiveTurns = 0
	}
	if l.consecutiveTurns >= maxInstantTurns && !l.process.killed {
		delay += busyTurnDuration
	}
	if !l.process.killed {
		delay += l.extraDelay
	}
	l.scheduled, l.extraDelay = true, 0
	s.setTimerWithRandomPriority(&l.timer, delay)
}

func (l *Loop) handleTimer() {
	if !l.scheduled {
		l.scheduled, l.consecutiveTurns = true, 0 // the timeout of Sleep has expired
	}
	if l.process.deferIfPaused(&l.timer) {
		return
	}
	l.sleeping, l.woken, l.scheduled = false, false, false
	l.updateBusyState()
	l.lastTurnTime = l.process.scheduler.Now()
	l.consecutiveTurns++
	l.process.scheduler.activeProcess = l.process
	l.process.scheduler.releaseGoroutine(l.resume)
}
