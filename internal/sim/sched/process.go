package sched

import (
	"errors"
	"time"

	"github.com/bartender/bartender/internal/goid"
	"github.com/bartender/bartender/internal/list"
)

const (
	// A runnable goroutine is delayed by up to maxDispatchDelay. With probability
	// 1/slowDispatchOdds, it or a Loop that has input is delayed by up to maxSlowDispatchDelay
	// instead, so that events accumulate.
	maxDispatchDelay     = 50 * time.Microsecond
	maxSlowDispatchDelay = time.Millisecond
	slowDispatchOdds     = 8

	// A turn takes no simulated time until its Loop has run maxInstantTurns without sleeping;
	// each further one takes busyTurnDuration. So sleeps are exact, but a busy loop cannot stop
	// the clock.
	maxInstantTurns  = 200
	busyTurnDuration = 20 * time.Microsecond
)

// ErrKilled is the error of Loop.Sleep, and of simulated system calls, after Process.Kill.
var ErrKilled = errors.New("the simulated process has been killed")

// A Process is the loops and goroutines that are paused and killed together.
type Process struct {
	// OnBlockedLoop is called if the clock must advance while a loop of the Process is in the
	// middle of a turn. It must kill the Process.
	OnBlockedLoop func()

	scheduler        *Scheduler
	loops            []*Loop
	goroutineIDs     map[uintptr]bool  // the goroutines that Go and Launch have started
	pendingReleases  list.List[*Timer] // the release timers of goroutines that wait to be scheduled
	paused           bool
	deferredReleases []*Timer // release timers that fired during the pause
	killed           bool
}

// NewProcess returns a Process with no loops or goroutines.
func (s *Scheduler) NewProcess() *Process {
	return &Process{scheduler: s, goroutineIDs: map[uintptr]bool{}}
}

// Killed reports whether Kill has been called.
func (p *Process) Killed() bool { return p.killed }

// Paused reports whether p is between Pause and Resume.
func (p *Process) Paused() bool { return p.paused }

// OwnsCurrentGoroutine reports whether p.Go or p.Launch started the calling goroutine.
func (p *Process) OwnsCurrentGoroutine() bool { return p.goroutineIDs[goid.Current()] }

// Pause defers the release of every goroutine of p until Resume.
func (p *Process) Pause() { p.paused = !p.killed }

// Resume ends a Pause.
func (p *Process) Resume() {
	p.paused = false
	for _, t := range p.deferredReleases {
		p.scheduler.setTimerWithRandomPriority(t, 0)
	}
	p.deferredReleases = nil
}

// Kill makes the loops of p close immediately, and its goroutines run without delay.
func (p *Process) Kill() {
	p.killed = true
	p.Resume()
	for t := range p.pendingReleases.All {
		p.scheduler.setTimerWithRandomPriority(t, 0)
	}
	for _, l := range p.loops {
		// The first poller error ends a Context's run. A second, during Close, makes it cancel
		// shielded work and skip the grace period.
		l.remainingErrors, l.scheduled = 2, false
		l.Wake()
	}
}

// WakeLoops makes the loops of p compute their timeouts again.
func (p *Process) WakeLoops() {
	for _, l := range p.loops {
		l.Wake()
	}
}

// deferIfPaused reports whether p is paused. If so, t, which has just fired, must not release
// its goroutine, and fires again after Resume.
func (p *Process) deferIfPaused(t *Timer) bool {
	if p.paused {
		p.deferredReleases = append(p.deferredReleases, t)
	}
	return p.paused
}

func (p *Process) randomDelay(usualMaximum time.Duration) time.Duration {
	switch {
	case p.killed:
		return 0
	case p.scheduler.OneIn(slowDispatchOdds):
		return p.scheduler.RandomDuration(0, maxSlowDispatchDelay)
	}
	return p.scheduler.RandomDuration(0, usualMaximum)
}

func (p *Process) dispatchDelay() time.Duration { return p.randomDelay(maxDispatchDelay) }

// ReserveOrder returns a function that blocks until its caller is the only goroutine scheduled.
// Concurrent callers are processed in the order of their ReserveOrder calls. Both functions
// acquire the lock themselves.
func (p *Process) ReserveOrder() (wait func()) {
	s := p.scheduler
	s.Lock()
	defer s.Unlock()
	sequence := s.nextSequence()
	return func() {
		s.Lock()
		defer s.Unlock()
		if !s.stopped {
			p.waitUntilScheduled(sequence, p.dispatchDelay)
		}
	}
}

func (p *Process) waitUntilScheduled(sequence uint64, delay func() time.Duration) {
	timer, resume := new(Timer), make(chan struct{}, 1)
	node := &list.Link[*Timer]{Value: timer}
	timer.Fire = func() {
		if !p.deferIfPaused(timer) {
			p.pendingReleases.Remove(node)
			p.scheduler.releaseGoroutine(resume)
		}
	}
	p.scheduler.submitRequest(scheduleRequest{sequence, func() {
		p.pendingReleases.Push(node)
		p.scheduler.setTimerWithRandomPriority(timer, delay())
	}})
	p.scheduler.waitForRelease(resume)
}

// SleepTask releases the lock and blocks the calling task for the duration that delay returns,
// which is called under the lock. Kill ends the sleep.
func (p *Process) SleepTask(delay func() time.Duration) {
	if !p.scheduler.stopped {
		p.waitUntilScheduled(p.scheduler.nextSequence(), delay)
	}
}

// Launch is Go with a random delay. It acquires the lock itself.
func (p *Process) Launch(fn func()) {
	p.scheduler.Lock()
	defer p.scheduler.Unlock()
	p.startGoroutine(p.dispatchDelay, fn)
}

// Go calls fn on a new goroutine, without the lock, after the delay.
func (p *Process) Go(delay time.Duration, fn func()) {
	p.startGoroutine(func() time.Duration { return delay }, fn)
}

func (p *Process) startGoroutine(delay func() time.Duration, fn func()) {
	s, sequence := p.scheduler, p.scheduler.nextSequence()
	go func() {
		id := goid.Current()
		s.Lock()
		p.goroutineIDs[id] = true
		p.waitUntilScheduled(sequence, delay)
		s.Unlock()
		defer func() {
			s.Lock()
			defer s.Unlock()
			delete(p.goroutineIDs, id)
		}()
		fn()
	}()
}
