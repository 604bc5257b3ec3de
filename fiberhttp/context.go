package fiberhttp

import (
	"context"
	"net/http"
	"sync/atomic"
)

// A requestContext is the Ctx of the handler's fiber, plus the values of its connection.
type requestContext struct {
	context.Context
	exchange *exchange
	// standard is nil until Done is called. Package context finds it through Value, even behind
	// context.WithValue, and then cancels derived contexts synchronously and with no goroutine.
	standard atomic.Pointer[standardContext]
}

// A standardContext is a child of the fiber's Ctx from context.WithCancel.
type standardContext struct {
	context.Context
	cancel context.CancelFunc
}

func (c *requestContext) Done() <-chan struct{} {
	if c.standard.Load() == nil {
		child := new(standardContext)
		child.Context, child.cancel = context.WithCancel(c.Context)
		if !c.standard.CompareAndSwap(nil, child) {
			child.cancel()
		}
	}
	return c.standard.Load().Done()
}

// current returns the context whose Err agrees with Done.
func (c *requestContext) current() context.Context {
	if child := c.standard.Load(); child != nil {
		return child.Context
	}
	return c.Context
}

func (c *requestContext) Err() error { return c.current().Err() }

// exchangeKey is the context key for the *exchange of a request.
type exchangeKey struct{}

func (c *requestContext) Value(key any) any {
	switch key {
	case http.LocalAddrContextKey:
		return c.exchange.conn.LocalAddr()
	case exchangeKey{}:
		return c.exchange
	}
	return c.current().Value(key)
}

// callWhenDone calls fn, which must not block, synchronously with the cancellation of c.
func (c *requestContext) callWhenDone(fn func()) {
	if c.Context.Err() != nil {
		fn()
		return
	}
	c.Context.(interface{ AfterFunc(func()) func() bool }).AfterFunc(fn)
}

// String keeps fmt from reading the fields of c, which would race with the loop.
func (c *requestContext) String() string { return "fiberhttp request context" }
