// Package scopectx provides a context.Context that its creator can cancel with either
// context.Canceled or context.DeadlineExceeded. It costs one allocation, and creates its
// channel and timer only when Done or AfterFunc is called.
package scopectx

import (
	"context"
	"sync"
	"time"

	"github.com/bartender/bartender/internal/list"
)

// Values are the values of a chain of contexts, without their cancellation. A
// nil *Values has none.
type Values struct {
	ctx   context.Context
	inner *Values // the values that ctx inherits from an ancestor Context
	outer *Values // the fallback for keys that ctx lacks
}

// valuesKey is the key for which a Context, or one derived from it, returns its *Values.
type valuesKey struct{}

// With returns the values of ctx, with v as the fallback for keys that ctx lacks. It does not
// link v into the chain again if ctx already inherits it.
func (v *Values) With(ctx context.Context) *Values {
	if ctx == context.Background() {
		return v
	}
	inner, _ := ctx.Value(valuesKey{}).(*Values)
	outer := v
	if inner.includes(v) {
		outer = nil
	}
	if _, isScopeContext := ctx.(*Context); isScopeContext && outer == nil {
		return inner
	}
	return &Values{ctx: context.WithoutCancel(ctx), inner: inner, outer: outer}
}

func (v *Values) includes(other *Values) bool {
	if other == nil || v == other {
		return true
	}
	return v != nil && (v.inner.includes(other) || v.outer.includes(other))
}

// A Context is done when Cancel is called or its deadline passes.
type Context struct {
	values   *Values
	deadline time.Time // zero if there is none

	mu         sync.Mutex // guards the fields below
	err        error
	done       chan struct{}
	timer      *time.Timer
	afterFuncs list.List[func()]
	joined     map[<-chan struct{}]*Context // results of joinCancellation that are not done, by other.Done()
}

// New returns a Context. A zero deadline means none.
func New(values *Values, deadline time.Time) *Context {
	return &Context{values: values, deadline: deadline}
}

// Deadline implements context.Context.
func (c *Context) Deadline() (time.Time, bool) { return c.deadline, !c.deadline.IsZero() }

// Value implements context.Context.
func (c *Context) Value(key any) any { return c.values.lookup(key) }

func (v *Values) lookup(key any) any {
	if key == (valuesKey{}) {
		return v
	}
	for ; v != nil; v = v.outer {
		if value := v.ctx.Value(key); value != nil {
			return value
		}
	}
	return nil
}

// Done implements context.Context.
func (c *Context) Done() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.done != nil {
		return c.done
	}
	c.done = make(chan struct{})
	if c.err != nil {
		close(c.done)
	} else if !c.deadline.IsZero() {
		c.timer = time.AfterFunc(time.Until(c.deadline), func() { c.Cancel(context.DeadlineExceeded) })
	}
	return c.done
}

// Err implements context.Context.
func (c *Context) Err() error {
	if !c.deadline.IsZero() && time.Until(c.deadline) <= 0 {
		c.Cancel(context.DeadlineExceeded)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err
}

// AfterFunc lets package context propagate the cancellation of c without a goroutine. That
// package passes only non-blocking functions, so Cancel calls them synchronously.
func (c *Context) AfterFunc(fn func()) (stop func() bool) {
	c.Done() // starts the timer
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		go fn() // the caller may have locked a mutex that fn locks
		return func() bool { return false }
	}
	link := &list.Link[func()]{Value: fn}
	c.afterFuncs.Push(link)
	return func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.err != nil || !link.Linked() {
			return false
		}
		c.afterFuncs.Remove(link)
		return true
	}
}

// Cancel cancels c with err. It does nothing if c is already canceled.
func (c *Context) Cancel(err error) {
	afterFuncs := c.markCanceled(err)
	for fn := range afterFuncs.All {
		fn()
	}
}

func (c *Context) markCanceled(err error) (afterFuncs list.List[func()]) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return afterFuncs
	}
	c.err = err
	if c.done != nil {
		close(c.done)
	}
	if c.timer != nil {
		c.timer.Stop()
	}
	afterFuncs, c.afterFuncs = c.afterFuncs, afterFuncs
	return afterFuncs
}

// String returns a constant, so that formatting c does not race with writes to its fields.
func (c *Context) String() string { return "bartender.Ctx" }
