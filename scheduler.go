package bartender

import (
	"runtime"
	"time"

	"github.com/bartender/bartender/internal/clock"
	"github.com/bartender/bartender/internal/coro"
	"github.com/bartender/bartender/internal/goid"
)

const (
	// callBudget is how many calls that can wait a fiber may make without waiting.
	callBudget = 1024
	// bytesPerCall is how much of a raw Read or Write counts as one more call.
	bytesPerCall = 8 << 10
	// starvationThreshold is how long a ready fiber waits before it runs ahead of higher priorities.
	starvationThreshold = 800 * time.Millisecond
)

// The scheduler decides which fiber runs next.
type scheduler struct {
	c          *Context
	loop       coroutine  // represents the caller of Run, and never has a fiber
	running    *coroutine // the loop, unless a fiber runs
	ready      readyQueues
	pool       coroutinePool
	fiberCount int // fibers that have not ended, started or not

	// The limits of the fiber phase.
	resumesLeft int // how many more fibers this turn may resume
	callsLeft   int // of the running fiber's callBudget

	turn       uint64
	turnStart  clock.Instant
	queueClock clock.Instant // measures waits; also advances under virtual time while hasBacklog
	hasBacklog bool          // the last turn ended with ready fibers

	// Reasons for a switch to the loop before the end of the phase.
	needsCoroutine bool
	mustGoexit     bool // a fiber called runtime.Goexit, and does not contain it
	panicked       *PanicError

	freeScopes []*scope
}

func (s *scheduler) init(c *Context) {
	s.c, s.loop.sched, s.running = c, s, &s.loop
	s.pool.set.Init(&s.loop.Coroutine, s.selectSwitchTarget)
	s.loop.pushScope()
}

// beginRun makes the caller the loop's goroutine. The time that fibers have been
// ready since the last run does not count toward starvationThreshold.
func (s *scheduler) beginRun() {
	s.loop.goroutine.Store(goid.Current())
	if s.hasBacklog || s.ready.len == 0 {
		return
	}
	s.setTime(s.c.clock.Now())
	for f := range s.ready.all {
		f.readySince = s.queueClock
	}
}

// endRun ends the idle coroutines, which would tie the next run to this one's
// thread lock. Parked fibers do that anyway, and then a host that calls Step
// can keep them.
func (s *scheduler) endRun(last bool) {
	if last || len(s.pool.idle) == len(s.pool.all) {
		s.exitIdleCoroutines(len(s.pool.idle))
	}
}

func (s *scheduler) beginTurn(now clock.Instant) {
	s.turn++
	s.setTime(now)
	if s.hasBacklog && s.c.clock.Virtual() {
		s.queueClock += time.Millisecond // virtual time does not advance while fibers are ready
	}
}

func (s *scheduler) setTime(now clock.Instant) {
	s.queueClock += min(now-s.turnStart, forever/2-s.queueClock)
	s.turnStart = now
}

// addFiber queues a fiber that is to start.
func (s *scheduler) addFiber(f *Fiber) {
	s.fiberCount++
	s.enqueue(f)
}

func (s *scheduler) enqueue(f *Fiber) {
	f.readySince = s.queueClock
	s.ready.push(f)
}

// runFibers is the fiber phase. Fibers switch among themselves, and switch back
// only at its end, or for addCoroutine, a panic or runtime.Goexit.
func (s *scheduler) runFibers() {
	s.resumesLeft = maxPhaseSteps
	if s.ready.len > 0 {
		s.c.slice.Begin(s.turnStart)
	}
	s.loop.Switch(nil)
	for s.needsCoroutine {
		s.needsCoroutine = false
		s.addCoroutine()
		s.loop.Switch(nil)
	}
	if s.mustGoexit {
		s.mustGoexit = false
		runtime.Goexit()
	}
	s.hasBacklog = s.ready.len > 0
	s.pool.clearEndedFibers()
	if p := s.panicked; p != nil {
		s.panicked = nil
		panic(p)
	}
	if surplus := s.pool.excessIdleCount(); surplus > 0 {
		if s.c.clock.Virtual() || s.turnStart-s.pool.lastGrowth >= idleTrimInterval {
			s.exitIdleCoroutines(min(surplus, maxPhaseSteps))
		}
	}
}

// selectSwitchTarget transfers ownership to the coroutine that runs next, and returns it.
func (s *scheduler) selectSwitchTarget() *coro.Coroutine {
	from := s.running
	if !s.pool.set.CanSwitch() && from.failWaitUnderThreadLock() {
		return &from.Coroutine
	}
	from.wait.since = s.queueClock
	from.debugInfo.setReason(from.wait.reason)
	to := s.dequeueNext()
	if to != from {
		s.running = to
		to.takeOwnership()
	}
	if len(s.pool.all) > minIdleCoroutines && s.ready.len > 0 {
		s.ready.nextQueue().prefetch()
	}
	return &to.Coroutine
}

// dequeueNext takes a fiber off the ready queues and returns its coroutine, or else
// returns the loop.
func (s *scheduler) dequeueNext() *coroutine {
	health := &s.c.metrics
	if health.timedFiber != nil {
		health.stopTiming(s.c.clock.Now())
	}
	if s.resumesLeft == 0 || s.ready.len == 0 {
		return &s.loop
	}
	q := s.ready.nextQueue()
	f, co := q.head, q.head.co
	switch {
	case co != nil && co.lastYieldTurn == s.turn:
		return &s.loop // a yield lasts until the next turn
	case co == nil && len(s.pool.idle) == 0:
		s.needsCoroutine = true
		return &s.loop
	case co == nil:
		co = s.pool.popIdle()
		co.assignFiber(f)
	}
	s.ready.pop(q, s.queueClock)
	s.callsLeft = callBudget
	s.resumesLeft--
	if health.slowTurns.IsTiming() {
		health.startTiming(f, s.c.clock.Now())
	}
	return co
}

// countCall counts a call of the running fiber, and reports whether the caller
// must call isOverBudget.
func (s *scheduler) countCall() bool {
	s.callsLeft--
	return s.c.slice.CountStep() || s.callsLeft < 0
}

// countStep is countCall for a fiber that is about to park or end.
func (s *scheduler) countStep() {
	if s.c.slice.CountStep() && s.c.slice.Expired() {
		s.resumesLeft = 0
	}
}

// isOverBudget reports whether the running fiber must yield.
func (s *scheduler) isOverBudget() bool {
	if !s.c.slice.Expired() && (s.c.config.Simulator == nil || !s.c.simulatesSliceExpiry()) {
		return s.callsLeft < 0
	}
	s.resumesLeft = 0
	return true
}

// allFibers returns the fibers that have not ended.
func (s *scheduler) allFibers() []*Fiber {
	fibers := make([]*Fiber, 0, s.fiberCount)
	for _, co := range s.pool.all {
		if co.fiber != nil {
			fibers = append(fibers, co.fiber)
		}
	}
	for f := range s.ready.all {
		if f.co == nil {
			fibers = append(fibers, f)
		}
	}
	return fibers
}

// readyQueues hold the fibers that can run, a queue for each priority.
type readyQueues struct {
	levels  [High - Low + 1]readyQueue
	starved *readyQueue // if not nil, it goes next whatever its priority
	len     int
}

type readyQueue struct{ head, tail *Fiber }

// prefetch starts loading the memory of the first two fibers in q, in two stages: a
// load from main memory can take longer than one fiber runs.
func (q *readyQueue) prefetch() {
	if co := q.head.co; co != nil {
		co.PrefetchClosure()
	}
	if f := q.head.next; f != nil && f.co != nil {
		f.co.prefetch()
	}
}

func (r *readyQueues) push(f *Fiber) {
	q := &r.levels[f.priority-Low]
	if q.head == nil {
		q.head = f
	} else {
		q.tail.next = f
	}
	q.tail = f
	r.len++
}

// nextQueue returns the queue whose first fiber goes next. There must be one.
func (r *readyQueues) nextQueue() *readyQueue {
	if r.starved != nil {
		return r.starved
	}
	level := len(r.levels) - 1
	for r.levels[level].head == nil {
		level--
	}
	return &r.levels[level]
}

// pop removes the first fiber of q, and then looks for a lower-priority fiber past
// starvationThreshold. Such fibers alternate with the others, so neither side starves.
func (r *readyQueues) pop(q *readyQueue, now clock.Instant) {
	f := q.head
	q.head, f.next = f.next, nil
	if q.head == nil {
		q.tail = nil // or the last fiber would keep its function's variables alive
	}
	r.len--
	if r.starved != nil || r.len == 0 {
		r.starved = nil
		return
	}
	oldest := now - starvationThreshold
	for level := range f.priority - Low {
		if lower := &r.levels[level]; lower.head != nil && lower.head.readySince < oldest {
			r.starved, oldest = lower, lower.head.readySince
		}
	}
}

func (r *readyQueues) all(yield func(*Fiber) bool) {
	for _, q := range r.levels {
		for f := q.head; f != nil; f = f.next {
			if !yield(f) {
				return
			}
		}
	}
}
