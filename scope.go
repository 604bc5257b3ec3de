package bartender

import (
	"context"
	"time"

	"github.com/bartender/bartender/internal/alarm"
	"github.com/bartender/bartender/internal/clock"
	"github.com/bartender/bartender/internal/scopectx"
)

// A scope is a region of one fiber's code that can be cancelled by itself
// (Timeout, Group, Call, CancelScope) or that hides cancellation from outside (Shield).
type scope struct {
	co         *coroutine
	outer      *scope
	shield     bool
	canceled   bool
	group      *Group        // if not nil, its members are cancelled with the scope
	deadline   clock.Instant // or forever
	alarm      alarm.ID      // for the deadline of a Timeout
	cancelFunc func()        // s.cancel, made once because scopes are reused

	// The values are those of unmergedValues, if that is not nil, and then those of
	// values. They are merged on first use.
	values         *scopectx.Values
	unmergedValues context.Context
	ctx            *scopectx.Context // nil until first use
}

// Timeout runs fn in the calling fiber, and cancels its waits once d has
// passed. If fn then returns that cancellation, Timeout turns it into
// ErrTimeout, keeping what fn wrapped around it; any other result passes
// unchanged. Timeouts nest, and an outer cancellation stays ErrCanceled. Call
// it in a fiber; it waits only where fn does.
func (c *Context) Timeout(d time.Duration, fn func() error) error {
	s, err := c.openScope(fn != nil)
	if err != nil {
		return err
	}
	defer s.pop()
	s.deadline = c.clock.FromNow(d)
	if d > 0 {
		s.alarm = c.alarms.Add(s.deadline, 0, s.cancelFunc)
	} else {
		s.cancel()
	}
	err = fn()
	if s.isCancelOrigin() {
		return replaceCancel(err, ErrTimeout)
	}
	return err
}

// Shield runs fn in the calling fiber, hidden from any cancellation outside
// it, for clean-up that has to wait. A Timeout inside still works. Only a
// Close whose grace period has expired cancels fn, and until then a closing
// Context does all that an open one does for fn. Call it in a fiber.
func (c *Context) Shield(fn func() error) error {
	s, err := c.openScope(fn != nil)
	if err != nil {
		return err
	}
	defer s.pop()
	s.shield = true
	s.co.countShield(+1)
	s.co.updateCanceled()
	return fn()
}

// A CancelScope lets a callback or another fiber cancel one region of a fiber's code. Unlike a
// Group it has no members, and allocates nothing. The zero value is ready to use.
type CancelScope struct {
	scope *scope // nil outside Run
}

// Run calls fn in the calling fiber of c, and returns its result unchanged. It returns ErrBusy
// if another Run of s is in progress. It waits only where fn does.
func (s *CancelScope) Run(c *Context, fn func() error) error {
	opened, err := c.openScope(fn != nil)
	if err != nil {
		return err
	}
	defer opened.pop()
	if s.scope != nil {
		return ErrBusy
	}
	s.scope = opened
	defer func() { s.scope = nil }()
	return fn()
}

// Cancel makes the waits inside the current Run fail with ErrCanceled, and ends its Ctx.
// Outside Run it does nothing. Call it on the loop.
func (s *CancelScope) Cancel() {
	if s.scope != nil {
		defer s.scope.co.sched.c.mustLock().unlock()
		s.scope.cancel()
	}
}

// Ctx returns the running fiber's innermost scope as a context.Context, for
// libraries. It is done when the fiber's waits would fail, when that Timeout,
// Shield, Group or Call returns, or when the fiber ends.
//
// It has the nearest deadline of a Timeout or a Call, which passes even while
// the loop is blocked. Its error is then context.DeadlineExceeded, and otherwise
// context.Canceled. Under WithVirtualTime it shows no deadline, since libraries
// would read that on the real clock. It has the values of the contexts that were
// given to Run and Call, so Call inside a fiber is the way to add some.
//
// In a callback it has the values of Run, and is done when Close begins.
func (c *Context) Ctx() context.Context {
	defer c.mustLock().unlock()
	return c.sched.running.ctx()
}

// EndCtx ends what Ctx has returned for the running fiber's innermost scope, so
// that the next Ctx is a new one. A server that handles several requests in one
// fiber calls it after each. Outside a fiber it does nothing.
func (c *Context) EndCtx() {
	if !c.OnLoop() {
		return
	}
	if co := c.sched.running; co.fiber != nil && co.scope != nil {
		co.scope.endCtx()
		co.scope.ctx = nil
	}
}

func (c *Context) openScope(haveFunc bool) (*scope, error) {
	if !haveFunc {
		return nil, errNilFunc
	}
	co, err := c.currentCoroutine()
	if err != nil {
		return nil, err
	}
	return co.pushScope(), nil
}

func (co *coroutine) pushScope() *scope {
	var s *scope
	if last := len(co.sched.freeScopes) - 1; last >= 0 {
		s = co.sched.freeScopes[last]
		co.sched.freeScopes = co.sched.freeScopes[:last]
	} else {
		s = new(scope)
		s.cancelFunc = s.cancel
	}
	s.co, s.outer, s.deadline = co, co.scope, forever
	if s.outer != nil {
		s.values, s.unmergedValues = s.outer.values, s.outer.unmergedValues
	} else if co.fiber != nil {
		s.values = co.fiber.inherited.values
	}
	co.scope = s
	return s
}

func (s *scope) pop() {
	co, sched := s.co, s.co.sched
	sched.c.alarms.Delete(s.alarm)
	s.endCtx()
	co.scope = s.outer
	if s.shield {
		co.countShield(-1)
	}
	if s.shield || s.canceled {
		co.updateCanceled()
	}
	*s = scope{cancelFunc: s.cancelFunc}
	if len(sched.freeScopes) < maxPhaseSteps {
		sched.freeScopes = append(sched.freeScopes, s)
	}
}

func (co *coroutine) countShield(change int32) {
	co.shieldCount += change
	c := co.sched.c
	c.shutdown.shieldCount += int(change)
	if c.shutdown.hasBegun() {
		c.mailbox.setRejectPosts(c.shutdown.currentExemption() == exemptNone)
	}
}

func (s *scope) cancel() {
	if !s.canceled {
		s.canceled = true
		s.co.updateCanceled()
	}
}

// isCancelOrigin reports whether s is cancelled and the code around it is not.
func (s *scope) isCancelOrigin() bool { return s.canceled && !s.co.propagateCancel(s.outer) }

// updateCanceled recomputes co.canceled, and wakes co if its wait must fail. It never
// switches: the fiber unwinds when it is next resumed.
func (co *coroutine) updateCanceled() {
	co.canceled = co.propagateCancel(co.scope)
	if co.canceled && co.wait.state != parkedUninterruptible {
		co.wake(ErrCanceled)
	}
}

// propagateCancel reports whether code directly inside s is cancelled. It also cancels
// the groups and contexts of the cancelled scopes that it visits.
func (co *coroutine) propagateCancel(s *scope) bool {
	if s == nil {
		return co.fiber.canceled
	}
	outerCanceled := co.propagateCancel(s.outer)
	shielded := s.shield && co.sched.c.shutdown.stage < stageForced
	if !s.canceled && (!outerCanceled || shielded) {
		return false
	}
	s.endCtx()
	if s.group != nil {
		s.group.cancelMembers()
	}
	return true
}

// deadlineParent returns the next scope whose deadline applies in s, or nil. Outside a
// member of a Group is the scope of that Group.
func (s *scope) deadlineParent() *scope {
	switch {
	case s.shield:
		return nil
	case s.outer != nil || s.co.fiber == nil:
		return s.outer
	}
	if g := s.co.fiber.group(); g != nil {
		return g.scope
	}
	return nil
}

func (s *scope) nearestDeadline() clock.Instant {
	deadline := forever
	for ; s != nil; s = s.deadlineParent() {
		deadline = min(deadline, s.deadline)
	}
	return deadline
}

// cancelExpiredScopes cancels the scopes around co whose deadlines have passed. A
// goroutine that was given Ctx can observe that before the alarm fires.
func (co *coroutine) cancelExpiredScopes() {
	now := co.sched.c.clock.Now()
	for s := co.scope; s != nil; s = s.deadlineParent() {
		if s.deadline <= now {
			s.cancel()
		}
	}
}

// inheritContext gives s the values and the deadline of ctx.
func (s *scope) inheritContext(ctx context.Context) {
	s.addValues(ctx)
	clk := s.co.sched.c.clock
	if deadline, ok := ctx.Deadline(); ok && !clk.Virtual() {
		s.deadline = clk.InstantOfDeadline(deadline)
	}
}

func (s *scope) addValues(ctx context.Context) {
	s.mergeValues()
	s.unmergedValues = ctx
}

func (s *scope) mergeValues() {
	if s.unmergedValues != nil {
		s.values = s.values.With(s.unmergedValues)
		s.unmergedValues = nil
	}
}

func (co *coroutine) values() *scopectx.Values {
	if co.scope == nil {
		return co.fiber.inherited.values
	}
	co.scope.mergeValues()
	return co.scope.values
}

// ctx returns the context of the innermost scope. A fiber that is in none gets
// one, which lasts until it ends.
func (co *coroutine) ctx() *scopectx.Context {
	if co.scope == nil {
		co.pushScope()
	}
	s, c := co.scope, co.sched.c
	if s.ctx != nil {
		return s.ctx
	}
	var deadline time.Time
	if nearest := s.nearestDeadline(); nearest != forever && !c.clock.Virtual() {
		deadline = c.clock.DeadlineOf(nearest)
	}
	s.ctx = scopectx.New(co.values(), deadline)
	if co.canceled || co.fiber == nil && c.shutdown.hasBegun() {
		s.endCtx()
	}
	return s.ctx
}

func (s *scope) endCtx() {
	if s.ctx != nil {
		s.ctx.Cancel(s.ctxErr())
	}
}

func (s *scope) ctxErr() error {
	if deadline := s.nearestDeadline(); deadline != forever && deadline <= s.co.sched.c.clock.Now() {
		return context.DeadlineExceeded
	}
	return context.Canceled
}
