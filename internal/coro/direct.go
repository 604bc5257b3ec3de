//go:build !bartender_portable

package coro

import (
	"iter"
	"runtime"
	"unsafe"

	"github.com/bartender/bartender/internal/cpu"
	"github.com/bartender/bartender/internal/goid"
)

// Direct is true in the build that switches without going through the main coroutine.
const Direct = true

// A slot is an iter.Pull pair in which exactly one goroutine is suspended.
// Alternate calls of next and yield swap the caller with that goroutine,
// whichever it is. Each coroutine except the main one adds one slot, so exactly
// one is running, and it resumes another by swapping with that one's slot.
type slot struct {
	next     func() (struct{}, bool)
	yield    func(struct{}) bool
	useYield bool // the next swap calls yield, not next
}

// A Coroutine is a goroutine that is suspended in a slot while it is not running.
type Coroutine struct {
	set         *Set
	lock        goid.Lock
	suspendedIn *slot
	stackTop    uintptr // approximate stack pointer at the last suspension
	own         slot
	returned    bool // the body returned, and did not call runtime.Goexit
}

func (co *Coroutine) start(body func()) {
	if co.set.main.hasOwnThreadLock() {
		runOnUnlockedGoroutine(func() { co.create(body) })
	} else {
		co.create(body)
	}
}

func (co *Coroutine) create(body func()) {
	co.suspendedIn = &co.own
	co.own.next, _ = iter.Pull(func(yield func(struct{}) bool) {
		co.own.yield, co.lock = yield, goid.CurrentLock()
		defer co.exit()
		body()
		co.returned = true
	})
}

// Switch resumes to, or the Set's next coroutine if to is nil. It returns when
// another coroutine switches to co, which must be the running one.
func (co *Coroutine) Switch(to *Coroutine) {
	s := co.set
	if to == nil {
		to = s.next()
	}
	for to != co {
		s.running = to
		target := to.suspendedIn
		co.suspendedIn = target
		co.stackTop = uintptr(unsafe.Pointer(&to)) - 128

		// This is target.swap, inlined: after a switch, each frame costs a
		// mispredicted return.
		switch {
		case co.hasOwnThreadLock():
			target.swapByProxy()
		case target.useYield:
			target.useYield = false
			target.yield(struct{}{})
		default:
			target.useYield = true
			target.next()
		}

		// co is also resumed if the owner of its slot exits. s.running is then
		// another coroutine, to which co switches.
		to = s.running
		if to == co && s.onResume != nil {
			to = s.onResume(co)
		}
	}
}

func (p *slot) swap() {
	p.useYield = !p.useYield
	if p.useYield {
		p.next()
	} else {
		p.yield(struct{}{})
	}
}

// suspendToExit suspends co in its own slot, because its exit resumes the
// goroutine in that slot, which must be the caller of resumeToExit.
func (co *Coroutine) suspendToExit() { co.own.swap() }

// resumeToExit resumes co from suspendToExit, and returns when co has exited.
func (co *Coroutine) resumeToExit() {
	resume := func() {
		defer discardGoexitPanic()
		co.own.swap()
	}
	if co.set.main.hasOwnThreadLock() {
		runOnUnlockedGoroutine(resume)
	} else {
		resume()
	}
}

// Prefetch starts loading the stack and the slot that a switch to co will touch. With
// many coroutines, they have left the CPU cache by the time co is resumed.
func (co *Coroutine) Prefetch() {
	cpu.Prefetch(co.stackTop)
	cpu.PrefetchLine(uintptr(unsafe.Pointer(co.suspendedIn)))
}

// PrefetchClosure starts loading the closure that a switch to co will call. It
// reads the slot, so it belongs one switch after Prefetch.
func (co *Coroutine) PrefetchClosure() {
	closure := unsafe.Pointer(&co.suspendedIn.next)
	if co.suspendedIn.useYield {
		closure = unsafe.Pointer(&co.suspendedIn.yield)
	}
	cpu.PrefetchLine(*(*uintptr)(closure))
}

// hasOwnThreadLock reports whether co is locked to a thread although the
// coroutines were created unlocked, as in a cgo callback. The runtime would end
// the process if co swapped.
func (co *Coroutine) hasOwnThreadLock() bool { return co.lock.Thread() != 0 && co.set.lock.Thread == 0 }

// swapByProxy suspends another goroutine in the slot on behalf of the caller.
//
//go:noinline
func (p *slot) swapByProxy() { runOnUnlockedGoroutine(p.swap) }

func runOnUnlockedGoroutine(fn func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		fn()
	}()
	<-done
}

// ReleaseThread does for the running coroutine what the exit of a goroutine does:
// if it has locked itself to a thread, that thread is destroyed, since its state
// may have been changed.
func (co *Coroutine) ReleaseThread() {
	if co.hasOwnThreadLock() {
		destroyThread()
	}
}

// destroyThread moves the caller off its locked thread, and ends the thread. Only
// an ordinary goroutine can end one, by returning while locked to it, and a swap
// is the way to put such a goroutine on this thread.
func destroyThread() {
	var exchange slot
	suspended, locked := make(chan struct{}), make(chan struct{})
	go func() {
		exchange.next, _ = iter.Pull(func(yield func(struct{}) bool) {
			exchange.yield = yield
			close(suspended)
			<-locked // returning then resumes the caller, on another thread
		})
		exchange.swap()
		runtime.LockOSThread()
		close(locked)
	}()
	<-suspended
	for goid.CurrentLock().Thread() != 0 {
		runtime.UnlockOSThread()
	}
	exchange.swap()
}
