package bartender

import (
	"errors"
	"fmt"

	"github.com/bartender/bartender/internal/list"
)

// A Group is a set of fibers that end before Context.Group returns.
type Group struct {
	c           *Context
	scope       *scope // nil once Context.Group has returned
	members     list.List[*Fiber]
	activeCount int
	limit       int
	queued      list.Ring[*groupMember] // members that limit keeps from starting
	canceled    bool
	joining     bool // the function has returned, and its fiber waits for the members

	errs      []error // failures, in order
	cancelErr error   // the first result that was only the group's cancellation
	panicked  *PanicError
}

// A groupMember is a fiber of a Group, and that fiber's body.
type groupMember struct {
	fiber    Fiber
	group    *Group
	fn       func() error
	link     list.Link[*Fiber]
	returned bool // fn did, and neither panicked nor called runtime.Goexit
}

func (m *groupMember) run() {
	defer m.finish()
	m.group.recordResult(m.fn())
	m.returned = true
}

func (m *groupMember) funcName() string { return funcName(m.fn) }

// group returns the Group that f is a member of, or nil.
func (f *Fiber) group() *Group {
	if m, ok := f.body.(*groupMember); ok {
		return m.group
	}
	return nil
}

// Group calls fn in the calling fiber, and returns when fn and every fiber
// started with g.Go have ended. The first error, from fn or a member, cancels
// the rest, and so does cancelling the caller. The errors come back joined,
// without those that only report that cancellation. A panic in a member cancels
// the rest too, and then comes out of Group as a *PanicError. Can wait.
func (c *Context) Group(fn func(*Group) error) (err error) {
	s, err := c.openScope(fn != nil)
	if err != nil {
		return err
	}
	if err := s.co.checkThreadLock(); err != nil {
		s.pop()
		return err
	}
	g := &Group{c: c, scope: s, canceled: c.Checkpoint() != nil}
	s.group = g
	returned := false
	defer func() { err = g.waitForMembers(returned) }()
	g.recordResult(fn(g))
	returned = true
	return nil
}

// waitForMembers waits for the members. returned is false if the group's own function
// is panicking.
func (g *Group) waitForMembers(returned bool) error {
	if !returned {
		g.Cancel()
	}
	co := g.scope.co
	g.joining = true
	for g.activeCount > 0 {
		_ = co.park(parkedUninterruptible, inGroup)
	}
	g.scope.pop()
	g.scope = nil
	switch {
	case g.panicked != nil && returned:
		panic(g.panicked)
	case g.panicked != nil:
		g.c.logPanic("bartender: another panic in a Group", g.panicked)
	case len(g.errs) == 0 && co.canceled:
		return g.cancelErr
	}
	return joinErrors(g.errs...)
}

// Go queues fn to run in a fiber of the group, which takes from the caller what
// one from Context.Go does. Members may call it too. It panics once the group
// has ended.
func (g *Group) Go(fn func() error) {
	c := g.c
	defer c.mustLock().unlock()
	if fn == nil {
		panic(errNilFunc)
	}
	if g.scope == nil {
		panic(fmt.Errorf("bartender: Go on a Group that has ended: %w", ErrClosed))
	}
	m := &groupMember{group: g, fn: fn}
	m.fiber = Fiber{c: c, body: m, inherited: c.captureInheritedState(), priority: c.sched.running.priority()}
	m.link.Value = &m.fiber
	g.queued.Push(m)
	g.startQueuedMembers()
}

// SetLimit lets at most n members run at once; zero, the default, means any
// number. Go never waits: the others start in order as members end.
func (g *Group) SetLimit(n int) {
	defer g.c.mustLock().unlock()
	if n < 0 {
		panic(fmt.Errorf("bartender: negative Group limit %d", n))
	}
	g.limit = n
	g.startQueuedMembers()
}

// Cancel cancels the group's function and its members, present and future.
// That is not a failure: by itself it makes Context.Group return nil.
func (g *Group) Cancel() {
	defer g.c.mustLock().unlock()
	if g.scope != nil {
		g.scope.cancel()
	}
}

// startQueuedMembers starts queued members, up to the limit. They are cancelled only
// through the group, which a Shield may protect.
func (g *Group) startQueuedMembers() {
	for g.queued.Len() > 0 && (g.limit == 0 || g.activeCount < g.limit) {
		m := g.queued.Pop()
		g.members.Push(&m.link)
		g.activeCount++
		m.fiber.canceled = g.canceled
		m.fiber.requiredExemption = g.scope.co.requiredExemption()
		g.c.sched.addFiber(&m.fiber)
	}
	g.queued.Trim()
}

// finish is deferred by a member.
func (m *groupMember) finish() {
	g := m.group
	if v := recover(); v != nil {
		g.recordPanic(newPanicError(v))
	} else if !m.returned {
		g.recordResult(errGoexit)
	}
	g.members.Remove(&m.link)
	g.activeCount--
	g.startQueuedMembers()
	if g.activeCount == 0 && g.joining {
		g.scope.co.wake(nil)
	}
}

func (g *Group) recordPanic(p *PanicError) {
	if g.panicked != nil {
		g.c.logPanic("bartender: another panic in a Group", p)
		return
	}
	g.panicked = p
	g.scope.cancel()
}

func (g *Group) recordResult(err error) {
	if g.c.sched.running.canceled && errors.Is(err, ErrCanceled) {
		if g.cancelErr == nil {
			g.cancelErr = err
		}
		err = stripCancel(err)
	}
	if err != nil {
		g.errs = append(g.errs, err)
		g.scope.cancel()
	}
}

func (g *Group) cancelMembers() {
	if g.canceled {
		return
	}
	g.canceled = true
	for f := range g.members.All {
		f.Cancel()
	}
}
