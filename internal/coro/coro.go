// Package coro switches between coroutines: goroutines of which exactly one is
// running, and which transfer control to each other without Go's scheduler.
//
// There are two builds. direct.go switches straight from one coroutine to
// another. It relies on behavior of iter.Pull that Go does not document, which
// CheckRuntime verifies. portable.go, selected by the tag bartender_portable,
// makes documented calls only.
package coro

import (
	"errors"
	"runtime"

	"github.com/bartender/bartender/internal/goid"
)

// A Set is a group of coroutines that switch among themselves. Its main
// coroutine represents whichever goroutine last called Enter.
type Set struct {
	next    func() *Coroutine // chooses the target of Switch(nil)
	main    *Coroutine
	running *Coroutine
	started int            // number of live coroutines, without main
	lock    goid.LockState // the thread lock under which those were created

	// onResume, if not nil, is called by a resumed coroutine before its Switch
	// returns. It returns the coroutine to run instead.
	onResume func(resumed *Coroutine) *Coroutine
}

// Init makes main the main coroutine of s. Switch(nil) resumes what next returns.
func (s *Set) Init(main *Coroutine, next func() *Coroutine) {
	main.set, s.next = s, next
	s.main, s.running = main, main
	s.Enter()
}

// Enter makes the calling goroutine the main coroutine, and returns CanSwitch.
func (s *Set) Enter() bool {
	s.main.lock = goid.CurrentLock()
	return s.CanSwitch()
}

// CanSwitch reports whether the caller's thread lock allows it to switch. The
// runtime ends the process if a coroutine is resumed under a different lock
// than it was created under.
func (s *Set) CanSwitch() bool { return Direct && s.lock.Thread == 0 || s.lockMatches() }

func (s *Set) lockMatches() bool { return s.started == 0 || s.lock == goid.CurrentLock().State() }

// DropThreadLocks undoes the calls of runtime.LockOSThread that make CanSwitch false.
func (s *Set) DropThreadLocks() {
	for range goid.CurrentLock().State().UserLocks - s.lock.UserLocks {
		runtime.UnlockOSThread()
	}
}

// Start makes co a coroutine of s, which calls body when it is first resumed.
// When body returns or calls runtime.Goexit, the main coroutine resumes. Only
// the main coroutine may call Start.
func (s *Set) Start(co *Coroutine, body func()) {
	if s.started == 0 {
		s.lock = s.main.lock.State()
	}
	s.started++
	co.set = s
	co.start(body)
}

var errGoexit = errors.New("coro: runtime.Goexit")

// exit is deferred around the body of co.
func (co *Coroutine) exit() {
	s := co.set
	co.ReleaseThread()
	if !s.CanSwitch() {
		s.DropThreadLocks()
	}
	defer func() {
		s.started--
		s.running = s.main
	}()
	if co.returned {
		return
	}
	if v := recover(); v != nil {
		panic(v)
	}
	// iter.Pull repeats a Goexit in the goroutine that it resumes, where nothing can
	// stop it. It repeats a panic too, and a panic replaces the Goexit there. So co
	// suspends until the main coroutine is ready to recover one.
	s.onResume = func(main *Coroutine) *Coroutine {
		s.onResume = nil
		co.resumeToExit()
		return main
	}
	s.running = s.main
	co.suspendToExit()
	panic(errGoexit)
}

func discardGoexitPanic() {
	if v := recover(); v != nil && v != errGoexit {
		panic(v)
	}
}

// Callers returns the stack of co, without letting its body run. It returns nil
// if the caller's thread lock may not allow the switch to co.
func (s *Set) Callers(co *Coroutine) []uintptr {
	const maxDepth = 64
	pcs := make([]uintptr, maxDepth)
	caller := s.running
	switch {
	case co == caller:
		return pcs[:runtime.Callers(2, pcs)]
	case !s.CanSwitch() || !goid.CanReadLocks() && goid.IsLockedSlow():
		return nil
	}
	s.onResume = func(resumed *Coroutine) *Coroutine {
		if resumed == co {
			pcs = pcs[:runtime.Callers(3, pcs)]
		}
		return caller
	}
	caller.Switch(co)
	s.onResume = nil
	return pcs
}
