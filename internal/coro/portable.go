//go:build bartender_portable

package coro

import (
	"iter"

	"github.com/bartender/bartender/internal/goid"
)

// Direct is false in the build in which every switch goes through the main coroutine.
const Direct = false

// CheckRuntime returns nil, because this build makes documented calls only.
func CheckRuntime() error { return nil }

// A Coroutine other than the main one is an iter.Pull iterator. The main one
// calls next, and an iterator calls its own yield.
type Coroutine struct {
	set      *Set
	lock     goid.Lock // set for the main coroutine only
	next     func() (struct{}, bool)
	yield    func(struct{}) bool
	returned bool // the body returned, and did not call runtime.Goexit
}

func (co *Coroutine) start(body func()) {
	co.next, _ = iter.Pull(func(yield func(struct{}) bool) {
		co.yield = yield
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
		if co == s.main {
			to.next()
		} else {
			co.yield(struct{}{})
		}
		to = s.running
		if to == co && s.onResume != nil {
			to = s.onResume(co)
		}
	}
}

func (co *Coroutine) suspendToExit() { co.yield(struct{}{}) }

// resumeToExit resumes co from suspendToExit, and returns when co has exited.
func (co *Coroutine) resumeToExit() {
	defer discardGoexitPanic()
	co.next()
}

// Prefetch does nothing in this build.
func (co *Coroutine) Prefetch() {}

// PrefetchClosure does nothing in this build.
func (co *Coroutine) PrefetchClosure() {}

// ReleaseThread does nothing in this build: no documented call destroys the
// thread of a coroutine.
func (co *Coroutine) ReleaseThread() {}
