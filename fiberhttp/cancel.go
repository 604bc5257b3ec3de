package fiberhttp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/bartender/bartender"
)

// cancelWatchDelay is how long a request runs before its Cancel channel is watched, which takes
// a goroutine. Client.Timeout sets that channel on every request, and most end sooner.
const cancelWatchDelay = 20 * time.Millisecond

var errRequestCanceled = fmt.Errorf("fiberhttp: Request.Cancel was closed: %w", context.Canceled)

// A cancelWatch implements Request.Cancel. It belongs to the loop.
type cancelWatch struct {
	loop     *bartender.Context
	ctx      context.Context
	channel  <-chan struct{}
	alarm    bartender.Alarm  // starts fiber
	fiber    *bartender.Fiber // waits for channel; nil for the first cancelWatchDelay
	onCancel func()           // interrupts the round trip, or later the response's Body
	canceled bool
}

// newCancelWatch returns nil if req has no Cancel channel.
func newCancelWatch(loop *bartender.Context, req *http.Request) *cancelWatch {
	//lint:ignore SA1019 http.Transport still honours it.
	channel := req.Cancel
	if channel == nil {
		return nil
	}
	return &cancelWatch{loop: loop, ctx: req.Context(), channel: channel}
}

// runRoundTrip starts the watch and calls roundTrip, which fails if the channel is closed.
func (w *cancelWatch) runRoundTrip(roundTrip func() error) (err error) {
	select {
	case <-w.channel:
		if !w.hasExpired() {
			return errRequestCanceled
		}
	default:
	}
	w.alarm = w.loop.After(cancelWatchDelay, func() { w.fiber = w.loop.Go(w.waitForChannel) })
	scopeErr := w.loop.Group(func(scope *bartender.Group) error {
		w.onCancel = scope.Cancel
		err = roundTrip()
		return nil
	})
	if w.canceled {
		return errRequestCanceled
	}
	return cmp.Or(err, scopeErr)
}

func (w *cancelWatch) waitForChannel() {
	_, _ = bartender.Recv(w.loop, w.channel)
	if w.loop.Err() == nil && !w.hasExpired() {
		w.canceled = true
		w.onCancel()
	}
}

// hasExpired reports whether the deadline has passed. Client.Timeout closes the channel then, and
// the request must fail with the context's error.
func (w *cancelWatch) hasExpired() bool {
	deadline, ok := w.ctx.Deadline()
	return ok && time.Until(deadline) <= 0
}

// stop ends the watch. w may be nil.
func (w *cancelWatch) stop() {
	if w == nil {
		return
	}
	w.loop.DeleteAlarm(w.alarm)
	if w.fiber != nil {
		w.fiber.Cancel()
	}
}

// addCancelCause adds context.Cause(ctx) to an error that the end of ctx has caused.
func addCancelCause(ctx context.Context, err error) error {
	if err == nil || ctx.Err() == nil || !errors.Is(err, ctx.Err()) {
		return err
	}
	if cause := context.Cause(ctx); !errors.Is(err, cause) {
		return fmt.Errorf("%w: %w", err, cause)
	}
	return err
}
