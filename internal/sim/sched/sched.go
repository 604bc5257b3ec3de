// Package sched runs the goroutines of a testing/synctest bubble one at a time, in
// an order that a seed decides.
//
// Loops and tasks block until the Scheduler releases them. It releases one, and waits until
// every goroutine in the bubble is blocked again before it releases the next. When no timer is
// due, it sleeps on the bubble's clock. A released goroutine may wake others, which run
// concurrently until they block. Their scheduling requests come in any order, so they are sorted
// before they are assigned a deadline or a random number.
package sched

import (
	"cmp"
	"container/heap"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing/synctest"
	"time"
)

// A Scheduler is the clock and the order of events of one simulation.
type Scheduler struct {
	// The Mutex guards the whole simulation. Methods and Timer functions are called with it
	// locked, unless their documentation says otherwise.
	sync.Mutex
	// Rand is the source of all scheduling and network randomness.
	Rand *rand.Rand
	// StepCount is the number of times that all goroutines in the bubble have blocked. It needs
	// no lock.
	StepCount atomic.Int64

	epoch         int64 // Unix nanoseconds, since Time.Sub is measurably slower
	timers        timerHeap
	sequence      uint64 // the last sequence number; orders timers and requests by creation
	requests      []scheduleRequest
	released      bool     // a goroutine has been released in the current step
	activeProcess *Process // the Process of the released Loop; nil for any other goroutine
	busyLoops     []*Loop  // the loops that are in the middle of a turn
	sleeping      bool
	stopped       bool
	wakeup        chan struct{} // interrupts the sleep in Run
}

// A scheduleRequest asks for a release time, for a goroutine that has blocked or for a Loop that
// may have input.
type scheduleRequest struct {
	sequence       uint64
	assignDeadline func()
}

// New returns a Scheduler for the caller's bubble. It needs no lock.
func New(seed uint64) *Scheduler {
	return &Scheduler{Rand: NewRand(seed, 0), epoch: time.Now().UnixNano(), wakeup: make(chan struct{}, 1)}
}

// NewRand returns one of a seed's independent streams of random numbers.
func NewRand(seed, stream uint64) *rand.Rand {
	seedSource := rand.NewPCG(seed, stream) // otherwise consecutive seeds would give similar first outputs
	return rand.New(rand.NewPCG(seedSource.Uint64(), seedSource.Uint64()))
}

// Now returns the simulated time since New. It needs no lock.
func (s *Scheduler) Now() time.Duration { return time.Duration(time.Now().UnixNano() - s.epoch) }

// ActiveProcess returns the Process whose Loop is running a turn, or nil.
func (s *Scheduler) ActiveProcess() *Process { return s.activeProcess }

// RandomDuration returns a uniformly random duration in [minimum, maximum].
func (s *Scheduler) RandomDuration(minimum, maximum time.Duration) time.Duration {
	return minimum + time.Duration(s.Rand.Uint64N(uint64(maximum-minimum)+1))
}

// OneIn returns true with probability 1/n.
func (s *Scheduler) OneIn(n int) bool { return s.Rand.IntN(n) == 0 }

// Run schedules goroutines until Stop is called. It acquires the lock itself.
func (s *Scheduler) Run() {
	timer := time.NewTimer(math.MaxInt64)
	defer timer.Stop()
	for {
		synctest.Wait()
		s.StepCount.Add(1)
		sleep, stopped := s.runStep()
		if stopped {
			return
		}
		if sleep > 0 {
			timer.Reset(sleep)
			select {
			case <-timer.C:
			case <-s.wakeup:
			}
		}
	}
}

// Stop makes Run return.
func (s *Scheduler) Stop() {
	s.stopped = true
	s.interruptSleep()
}

// runStep fires the timers that are due, until one releases a goroutine. If none does, it
// returns the time until the next deadline.
func (s *Scheduler) runStep() (sleep time.Duration, stopped bool) {
	s.Lock()
	defer s.Unlock()
	s.sleeping, s.released, s.activeProcess = false, false, nil
	now := s.Now()
	for !s.released && !s.stopped {
		s.processRequests()
		next := time.Duration(math.MaxInt64)
		if len(s.timers) > 0 {
			next = s.timers[0].deadline
		}
		if next <= now {
			heap.Pop(&s.timers).(*Timer).Fire()
		} else if blocked := s.findBlockedProcess(); blocked != nil {
			blocked.OnBlockedLoop()
		} else {
			s.sleeping = true
			return next - now, false
		}
	}
	return 0, s.stopped
}

// findBlockedProcess returns a live Process that has a loop in the middle of a turn, or nil.
func (s *Scheduler) findBlockedProcess() *Process {
	for _, l := range s.busyLoops {
		if p := l.process; !p.killed && p.OnBlockedLoop != nil {
			return p
		}
	}
	return nil
}

func (s *Scheduler) processRequests() {
	slices.SortFunc(s.requests, func(a, b scheduleRequest) int { return cmp.Compare(a.sequence, b.sequence) })
	for _, request := range s.requests {
		request.assignDeadline()
	}
	s.requests = s.requests[:0]
}

func (s *Scheduler) submitRequest(request scheduleRequest) {
	s.requests = append(s.requests, request)
	s.interruptSleep()
}

// interruptSleep ends the sleep in Run. It is needed when a timer of package time wakes a
// goroutine, which then changes the schedule.
func (s *Scheduler) interruptSleep() {
	if !s.sleeping {
		return
	}
	s.sleeping = false
	select {
	case s.wakeup <- struct{}{}:
	default:
	}
}

func (s *Scheduler) nextSequence() uint64 {
	s.sequence++
	return s.sequence
}

// releaseGoroutine unblocks the goroutine that receives from resume, which has capacity 1.
func (s *Scheduler) releaseGoroutine(resume chan struct{}) {
	s.released = true
	resume <- struct{}{}
}

// A Latch blocks the test goroutine while the simulation runs.
type Latch struct {
	scheduler *Scheduler
	timer     Timer
	resume    chan struct{}
	opened    bool
}

// NewLatch returns a closed Latch.
func (s *Scheduler) NewLatch() *Latch {
	l := &Latch{scheduler: s, resume: make(chan struct{}, 1)}
	l.timer.Fire = func() {
		l.opened = true
		s.releaseGoroutine(l.resume)
	}
	return l
}

// OpenAfter opens l after d, once every other timer that is due by then has fired. It replaces
// the deadline of an earlier call.
func (l *Latch) OpenAfter(d time.Duration) {
	if !l.opened {
		l.scheduler.setTimerWithPriority(&l.timer, d, lastPriority)
	}
}

// Wait releases the lock, blocks until l opens, and reacquires the lock.
func (l *Latch) Wait() { l.scheduler.waitForRelease(l.resume) }

func (s *Scheduler) waitForRelease(resume chan struct{}) {
	s.Unlock()
	<-resume
	s.Lock()
}
