package bartender

import (
	"sync"
	"sync/atomic"

	"github.com/bartender/bartender/internal/clock"
	"github.com/bartender/bartender/internal/coro"
	"github.com/bartender/bartender/internal/cpu"
	"github.com/bartender/bartender/internal/goid"
	"github.com/bartender/bartender/internal/labels"
	"github.com/bartender/bartender/internal/list"
)

// minIdleCoroutines is how many idle coroutines are kept after a burst.
const minIdleCoroutines = 64

// A coroutine is a goroutine that runs fibers, one after another.
type coroutine struct {
	coro.Coroutine
	sched         *scheduler
	goroutine     atomic.Uintptr // from goid.Current
	fiber         *Fiber         // nil while idle
	wait          waitRecord
	lastYieldTurn uint64    // scheduler.turn at the fiber's latest yield
	canceled      bool      // the fiber's waits fail; maintained by updateCanceled
	shieldCount   int32     // how many Shields the fiber is inside
	scope         *scope    // the innermost, or nil
	debugInfo     debugInfo // for other goroutines

	wakeWithTimeout func()                // ends the current wait with ErrTimeout
	waitLink        list.Link[*coroutine] // its entry in a waitQueue
	cachedTransfer  anyTransfer           // reused by its next wait on a Chan
	poolIndex       int                   // in pool.all
}

// A coroutinePool holds a Context's coroutines.
type coroutinePool struct {
	set        coro.Set
	mu         sync.Mutex // guards changes of all, which other goroutines read
	all        []*coroutine
	idle       []*coroutine
	lastGrowth clock.Instant
}

func (p *coroutinePool) excessIdleCount() int { return len(p.idle) - minIdleCoroutines }

func (p *coroutinePool) popIdle() *coroutine {
	last := len(p.idle) - 1
	co := p.idle[last]
	p.idle[last] = nil
	p.idle = p.idle[:last]
	return co
}

// clearEndedFibers drops the references from idle coroutines to their last fibers.
// The coroutines used since the previous call are at the end of p.idle.
func (p *coroutinePool) clearEndedFibers() {
	for i := len(p.idle) - 1; i >= 0 && p.idle[i].debugInfo.fiber.Load() != nil; i-- {
		p.idle[i].debugInfo.fiber.Store(nil)
	}
}

func (p *coroutinePool) add(co *coroutine) {
	p.mu.Lock()
	defer p.mu.Unlock()
	co.poolIndex = len(p.all)
	p.all = append(p.all, co)
	p.idle = append(p.idle, co)
}

func (p *coroutinePool) remove(co *coroutine) {
	p.mu.Lock()
	defer p.mu.Unlock()
	last := len(p.all) - 1
	moved := p.all[last]
	p.all[co.poolIndex], moved.poolIndex = moved, co.poolIndex
	p.all[last] = nil
	p.all = p.all[:last]
	if list.IsSparse(len(p.all), cap(p.all)) {
		p.all, p.idle = list.Shrink(p.all), list.Shrink(p.idle)
	}
}

// addCoroutine makes an idle coroutine. Only the loop may call it, because a
// coroutine inherits its creator's thread lock.
func (s *scheduler) addCoroutine() {
	co := &coroutine{sched: s}
	co.waitLink.Value = co
	co.wakeWithTimeout = func() { co.wake(ErrTimeout) }
	s.pool.add(co)
	s.pool.lastGrowth = s.turnStart
	s.pool.set.Start(&co.Coroutine, func() {
		co.initGoroutine()
		for co.fiber != nil { // it is resumed without a fiber in order to exit
			co.runFiber()
			co.becomeIdle()
			co.Switch(nil)
		}
		co.exit()
	})
}

// exitIdleCoroutines ends n idle coroutines.
func (s *scheduler) exitIdleCoroutines(n int) {
	for range n {
		s.dropThreadLocks()
		s.loop.Switch(&s.pool.popIdle().Coroutine)
	}
}

// initGoroutine records the identity of co's goroutine. Like becomeIdle, it is not
// inlined, to keep the frames below a fiber small: it has about 1 KB before its stack doubles.
//
//go:noinline
func (co *coroutine) initGoroutine() {
	co.goroutine.Store(goid.Current())
	co.takeOwnership()
}

// takeOwnership makes co's goroutine the owner of the loop.
func (co *coroutine) takeOwnership() { co.sched.c.ownership.goroutine.Store(co.goroutine.Load()) }

// assignFiber makes co the coroutine of a fiber that is about to start.
func (co *coroutine) assignFiber(f *Fiber) {
	co.fiber, f.co = f, co
	co.canceled, co.lastYieldTurn, co.wait.reason = f.canceled, 0, notWaiting
	co.debugInfo.fiber.Store(f)
}

func (co *coroutine) runFiber() {
	defer co.recoverFiber()
	co.fiber.inherited.labels.Apply()
	co.fiber.body.run()
	co.wait.reason = noFiber
}

// recoverFiber ends the fiber phase after a panic, so that the loop can raise it, and
// ends the coroutine after runtime.Goexit.
func (co *coroutine) recoverFiber() {
	if co.wait.reason == noFiber {
		return
	}
	v := recover()
	if v == nil {
		co.sched.mustGoexit = !co.fiber.inherited.containsGoexit
		co.endFiber()
		co.exit()
		return
	}
	co.wait.reason = noFiber
	co.sched.panicked = newPanicError(v)
	co.sched.resumesLeft = 0
}

//go:noinline
func (co *coroutine) becomeIdle() {
	co.ReleaseThread()
	labels.Set{}.Apply()
	co.endFiber()
	s := co.sched
	s.pool.idle = append(s.pool.idle, co)
	s.countStep()
}

func (co *coroutine) endFiber() {
	if co.scope != nil {
		co.scope.pop() // the root scope, which Ctx creates on demand
	}
	f := co.fiber
	co.fiber, f.co = nil, nil
	co.debugInfo.clearName()
	co.wait.reset()
	co.sched.fiberCount--
	f.completion.complete()
}

// exit removes co from the pool. It returns ownership of the loop before the goroutine
// ends, because the runtime may reuse its goid.Current value immediately.
func (co *coroutine) exit() {
	s := co.sched
	s.pool.remove(co)
	s.running = &s.loop
	s.loop.takeOwnership()
}

// prefetch starts loading what a switch to co will touch.
func (co *coroutine) prefetch() {
	co.Prefetch()
	cpu.Prefetch(co.goroutine.Load())
}

func (co *coroutine) priority() Priority {
	if co.fiber == nil {
		return Normal
	}
	return co.fiber.priority
}
