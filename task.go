package bartender

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/bartender/bartender/internal/list"
	"github.com/bartender/bartender/internal/scopectx"
)

// A Task is a function running on a goroutine of its own, whose result fibers
// can wait for. It keeps Run alive until it returns.
type Task[T any] struct {
	c          *Context
	fn         func(context.Context) (T, error)
	link       list.Link[taskInfo] // in Context.tasks
	completion completion
	abandoned  bool
	collected  bool // Value has taken the result before deliver

	started atomic.Bool
	ended   atomic.Bool // value and result are final
	// mustPost is set by the loop when it stops checking for the result, and by the
	// goroutine when it has one. If the loop sets it first, the goroutine posts the Task.
	mustPost atomic.Bool
	value    T // value and result are accessed only by the goroutine until fn ends
	result   funcResult
}

// A taskInfo is the part of a running Task that does not depend on its result type.
type taskInfo struct {
	ctx               *scopectx.Context
	offloaded         bool              // ctx is that of a fiber's scope, and is cancelled with it
	requiredExemption shutdownExemption // to keep running during Close
}

// StartTask runs fn on a new goroutine, so fn must not touch the loop's state.
// Its context has the values of Ctx, and is cancelled by Task.Cancel, by closing
// c, and when fn returns.
func StartTask[T any](c *Context, fn func(context.Context) (T, error)) *Task[T] {
	if fn == nil {
		panic(errNilFunc)
	}
	defer c.mustLock().unlock()
	t := &Task[T]{c: c, fn: fn}
	t.link.Value = taskInfo{ctx: scopectx.New(c.sched.running.values(), time.Time{}), requiredExemption: c.sched.running.requiredExemption()}
	if c.shutdown.stage == stageClosed {
		t.result.err = ErrClosed
		t.completion.complete()
		return t
	}
	admitted := c.shutdown.admitWork(t.link.Value.requiredExemption)
	if !admitted {
		t.Cancel()
	}
	t.mustPost.Store(true)
	t.register()
	c.mailbox.wokeGoroutine = true
	t.launch()
	return t
}

func (t *Task[T]) launch() {
	if launch := t.c.config.Launch; launch != nil {
		waitForScheduler := t.c.reserveSimulationOrder()
		launch(func(mayStart bool) {
			defer t.finish()
			defer waitForScheduler()
			t.result.err = ErrCanceled
			if mayStart {
				t.callFunc()
			}
		})
		return
	}
	go t.run()
}

// isDeterministic reports whether the order of events must not be left to Go's scheduler.
func (c *Context) isDeterministic() bool { return c.clock.Virtual() || c.config.Launch != nil }

func (t *Task[T]) run() {
	defer t.finish()
	t.callFunc()
}

func (t *Task[T]) callFunc() {
	defer t.result.recoverPanic()
	t.started.Store(true)
	t.result.err = errGoexit
	t.value, t.result.err = t.fn(t.link.Value.ctx)
}

func (t *Task[T]) finish() {
	if !t.link.Value.offloaded {
		t.Cancel()
	}
	t.ended.Store(true)
	loopWasFirst := t.mustPost.Swap(true)
	if loopWasFirst {
		t.c.mailbox.send(t)
	}
}

// register makes the Context wait for t, until deliver.
func (t *Task[T]) register() {
	t.c.tasks.Push(&t.link)
	t.c.shutdown.countExternalWork(t.link.Value.requiredExemption, +1)
}

func (t *Task[T]) deliver() {
	if t.collected {
		return
	}
	if p := t.result.panicked; p != nil && t.completion.waiters.isEmpty() {
		t.c.logPanic("bartender: a task panicked with no fiber waiting for it", p)
	}
	if !t.abandoned {
		t.unregister()
	}
}

// unregister undoes register, and wakes the fibers that wait for t.
func (t *Task[T]) unregister() {
	t.c.tasks.Remove(&t.link)
	t.c.shutdown.countExternalWork(t.link.Value.requiredExemption, -1)
	t.completion.complete()
}

// Value returns the task's result, or panics with a *PanicError if it
// panicked. If the wait is cancelled the task runs on, and Value may be called
// again. Can wait.
func (t *Task[T]) Value() (v T, err error) {
	t.tryCollect()
	if err := t.completion.wait(t.c, inTaskValue); err != nil {
		return v, err
	}
	if t.abandoned {
		return v, ErrCanceled
	}
	return t.value, t.result.returnOrPanic()
}

// tryCollect completes t if its function is short enough to end during a yield of the thread,
// which saves suspending the calling fiber. That depends on Go's scheduler, so a deterministic
// run does not try.
func (t *Task[T]) tryCollect() {
	co, err := t.c.currentCoroutine()
	if err != nil || co.canceled || t.completion.done || t.c.isDeterministic() {
		return
	}
	t.yieldUntilStarted()
	if t.ended.Load() {
		t.collected = true
		t.unregister()
	}
}

func (t *Task[T]) yieldUntilStarted() {
	for yieldCount := 0; yieldCount < maxThreadYields && !t.started.Load(); yieldCount++ {
		t.c.yielder.Yield()
	}
}

// Cancel cancels the task's context. Any goroutine.
func (t *Task[T]) Cancel() { t.link.Value.ctx.Cancel(context.Canceled) }

// Abandon cancels the task's context and discards its result: Value returns ErrCanceled, and
// neither Run nor Close waits for the goroutine any longer. It does nothing if the loop already
// has the result.
func (t *Task[T]) Abandon() {
	defer t.c.mustLock().unlock()
	if !t.completion.done {
		t.abandoned = true
		t.Cancel()
		t.unregister()
	}
}

// Offload runs fn, which may block, on a new goroutine while only the calling
// fiber waits. fn gets the fiber's Ctx, so a response body or a child process
// that it returns stays usable. Cancelling the fiber ends that context, but
// Offload always waits for fn to return, so fn may use the caller's buffers. If
// fn succeeds even so, its result is returned; if it fails, the error matches
// ErrCanceled too. A panic in fn comes out of Offload as a *PanicError. Can wait.
func Offload[T any](c *Context, fn func(context.Context) (T, error)) (v T, err error) {
	if fn == nil {
		return v, errNilFunc
	}
	co, err := c.beginWaitingCall()
	if err != nil {
		return v, err
	}
	return offload(co, fn, inOffload)
}

// OffloadContext is Offload for a caller that has a context of its own, such as that of an
// HTTP request. The context of fn has the values of ctx and then those of the fiber's Ctx, has
// the earlier of their deadlines, and is done when either is, but not when OffloadContext
// returns. If ctx is already done, fn does not run and the error is ctx.Err(). Can wait.
func OffloadContext[T any](ctx context.Context, c *Context, fn func(context.Context) (T, error)) (v T, err error) {
	if fn == nil {
		return v, errNilFunc
	}
	co, err := c.beginWaitingCall()
	if err != nil {
		return v, err
	}
	if err := ctx.Err(); err != nil {
		return v, co.markIfCanceled(err)
	}
	merged := co.ctx().Merge(ctx)
	return offload(co, func(context.Context) (T, error) { return fn(merged) }, inOffload)
}

// maxThreadYields is how often the loop yields its thread for one goroutine. Go's
// scheduler sometimes resumes the loop without running another goroutine.
const maxThreadYields = 3

func offload[T any](co *coroutine, fn func(context.Context) (T, error), reason waitReason) (v T, err error) {
	if err := co.checkThreadLock(); err != nil {
		return v, err
	}
	c := co.sched.c
	t := &Task[T]{c: c, fn: fn}
	t.link.Value = taskInfo{ctx: co.ctx(), offloaded: true, requiredExemption: co.requiredExemption()}
	// A short function ends during the yield, which saves a post. That depends on
	// Go's scheduler, so a deterministic run always posts.
	t.mustPost.Store(c.isDeterministic())
	t.launch()
	t.yieldUntilStarted()
	finished := t.mustPost.Swap(true) && !c.isDeterministic()
	if !finished {
		t.register()
		_ = t.completion.waiters.wait(co, parkedUninterruptible, reason)
	}
	return t.value, co.markIfCanceled(t.result.returnOrPanic())
}

// markIfCanceled makes the failure of a function that was given co's Ctx match
// ErrCanceled, if co is cancelled by now.
func (co *coroutine) markIfCanceled(err error) error {
	if err == nil {
		return nil
	}
	co.cancelExpiredScopes()
	switch {
	case !co.canceled || errors.Is(err, ErrCanceled):
		return err
	case err == context.DeadlineExceeded:
		return ErrCanceled
	case errors.Is(err, context.DeadlineExceeded) && co.scope.ctxErr() == context.DeadlineExceeded:
		return &replacedCancelError{wrapped: err, cause: ErrCanceled}
	}
	return errors.Join(ErrCanceled, err)
}

// Recv receives from an ordinary Go channel while only the calling fiber
// waits. It returns ErrClosed if ch is closed. A value that it takes is never
// lost to a cancellation. Can wait.
func Recv[T any](c *Context, ch <-chan T) (v T, err error) {
	co, err := c.beginWaitingCall()
	if err != nil {
		return v, err
	}
	for attempt, retry := 1, true; retry; attempt++ {
		select {
		case v, ok := <-ch:
			return mapRecvResult(v, ok)
		default:
			retry = c.yieldToChannelPeer(attempt)
		}
	}
	return recvOffLoop(co, ch)
}

func recvOffLoop[T any](co *coroutine, ch <-chan T) (T, error) {
	return offload(co, func(ctx context.Context) (v T, _ error) {
		if ctx.Err() != nil {
			return v, ErrCanceled // select would choose at random, which is not reproducible
		}
		select {
		case v, ok := <-ch:
			return mapRecvResult(v, ok)
		case <-ctx.Done():
			return v, ErrCanceled
		}
	}, inRecv)
}

func mapRecvResult[T any](v T, ok bool) (T, error) {
	if !ok {
		return v, ErrClosed
	}
	return v, nil
}

// Send sends v on an ordinary Go channel while only the calling fiber waits, so
// a full channel slows the sender down. If it returns an error, v was not sent.
// Like a send statement, it panics if ch is closed. Can wait.
func Send[T any](c *Context, ch chan<- T, v T) error {
	co, err := c.beginWaitingCall()
	if err != nil {
		return err
	}
	for attempt, retry := 1, true; retry; attempt++ {
		select {
		case ch <- v:
			return nil
		default:
			retry = c.yieldToChannelPeer(attempt)
		}
	}
	return sendOffLoop(co, ch, v)
}

func sendOffLoop[T any](co *coroutine, ch chan<- T, v T) error {
	_, err := offload(co, func(ctx context.Context) (none struct{}, _ error) {
		if ctx.Err() != nil {
			return none, ErrCanceled // as in Recv
		}
		select {
		case ch <- v:
			return none, nil
		case <-ctx.Done():
			return none, ErrCanceled
		}
	}, inSend)
	return err
}

// yieldToChannelPeer yields the thread after a failed channel operation, and reports
// whether to retry it. That is far cheaper than starting a goroutine to wait in.
func (c *Context) yieldToChannelPeer(attempt int) (retry bool) {
	if attempt > maxThreadYields || c.isDeterministic() {
		return false
	}
	c.yielder.Yield()
	return true
}
