package bartender

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime/debug"
	"strings"
)

var (
	// ErrTimeout reports that a time limit passed. It matches both
	// os.ErrDeadlineExceeded and context.DeadlineExceeded, and is a net.Error.
	ErrTimeout error = timeoutError{}
	// ErrCanceled reports a cancelled fiber. It is context.Canceled.
	ErrCanceled = context.Canceled
	// ErrClosed reports a closed Context, descriptor or channel. It is net.ErrClosed.
	ErrClosed = net.ErrClosed
	// ErrBusy reports a second claim on something that has one user at a time.
	ErrBusy = errors.New("bartender: already in use")
	// ErrDeadlock reports parked fibers that nothing could wake.
	ErrDeadlock = errors.New("bartender: deadlock")
	// ErrNotInFiber reports a wait in a callback, or outside a run.
	ErrNotInFiber = errors.New("bartender: wait outside a fiber")
	// ErrWrongGoroutine reports a call that belongs on the loop, made elsewhere during a run.
	ErrWrongGoroutine = errors.New("bartender: call from the wrong goroutine (use Post or Call)")

	errNilFunc      = errors.New("bartender: nil function")
	errNilContext   = errors.New("bartender: nil Context")
	errSelfWait     = fmt.Errorf("%w: a fiber waits for itself", ErrDeadlock)
	errThreadLocked = fmt.Errorf("%w: cannot wait under runtime.LockOSThread or in a cgo callback, if Run was called on a locked thread or the build tag is bartender_portable", errors.ErrUnsupported)
	errGoexit       = errors.New("bartender: the function called runtime.Goexit")
)

type timeoutError struct{}

func (timeoutError) Error() string   { return "i/o timeout" }
func (timeoutError) Timeout() bool   { return true }
func (timeoutError) Temporary() bool { return true }
func (timeoutError) Is(target error) bool {
	return target == os.ErrDeadlineExceeded || target == context.DeadlineExceeded
}

// A PanicError is the value with which Run, Group, Call, CallOn, Offload and
// Task.Value panic when the code that they ran did.
type PanicError struct {
	Value any    // the argument of panic
	Stack []byte // the stack at the panic
}

// Error returns the value and the stack.
func (p *PanicError) Error() string { return fmt.Sprintf("%v\n\n%s", p.Value, p.Stack) }

// Unwrap returns the value if it is an error.
func (p *PanicError) Unwrap() error {
	err, _ := p.Value.(error)
	return err
}

// newPanicError wraps a value just recovered, while its frames are still on the stack.
func newPanicError(v any) *PanicError {
	if p, ok := v.(*PanicError); ok {
		return p
	}
	return &PanicError{Value: v, Stack: debug.Stack()}
}

// logPanic reports a panic that cannot be propagated to a caller.
func (c *Context) logPanic(message string, p *PanicError) {
	c.Logger().Error(message, "panic", p.Value, "stack", string(p.Stack))
}

func panicIfNil(fn func()) {
	if fn == nil {
		panic(errNilFunc)
	}
}

// A funcResult is the error or the panic of a function, for a caller on another goroutine.
type funcResult struct {
	err      error
	panicked *PanicError
}

// recoverPanic is deferred around the function.
func (o *funcResult) recoverPanic() {
	if v := recover(); v != nil {
		o.panicked = newPanicError(v)
	}
}

// returnOrPanic returns or panics as the function did.
func (o *funcResult) returnOrPanic() error {
	if o.panicked != nil {
		panic(o.panicked)
	}
	return o.err
}

// replaceCancel replaces a cancellation in err by its cause, and keeps what is
// wrapped around it. A nil cause means that the cancellation is not a failure, and removes it.
func replaceCancel(err, cause error) error {
	switch {
	case cause == ErrCanceled || !errors.Is(err, ErrCanceled):
		return err
	case cause == nil:
		return stripCancel(err)
	case err == ErrCanceled:
		return cause
	}
	if op, ok := err.(*net.OpError); ok { // which callers find by a type assertion
		replaced := *op
		replaced.Err = replaceCancel(op.Err, cause)
		return &replaced
	}
	return &replacedCancelError{wrapped: err, cause: cause}
}

// A replacedCancelError is wrapped with cause substituted for ErrCanceled, in its
// text and in errors.Is, because callers discard errors that match ErrCanceled.
type replacedCancelError struct{ wrapped, cause error }

func (e *replacedCancelError) Error() string {
	return strings.ReplaceAll(e.wrapped.Error(), ErrCanceled.Error(), e.cause.Error())
}

func (e *replacedCancelError) Unwrap() error { return e.cause }

func (e *replacedCancelError) Is(target error) bool {
	return target != ErrCanceled && errors.Is(e.wrapped, target)
}

func (e *replacedCancelError) As(target any) bool { return errors.As(e.wrapped, target) }
func (e *replacedCancelError) Timeout() bool      { return errors.Is(e, context.DeadlineExceeded) }
func (e *replacedCancelError) Temporary() bool    { return e.Timeout() }

// stripCancel returns the errors that were joined to a cancellation in err.
func stripCancel(err error) error {
	if !errors.Is(err, ErrCanceled) {
		return err
	}
	if inner := errors.Unwrap(err); errors.Is(inner, ErrCanceled) {
		return stripCancel(inner)
	}
	joined, ok := err.(interface{ Unwrap() []error })
	if !ok {
		return nil
	}
	var parts []error
	for _, part := range joined.Unwrap() {
		parts = append(parts, stripCancel(part))
	}
	return joinErrors(parts...)
}

// joinErrors is errors.Join, except that a single error is returned unwrapped.
func joinErrors(errs ...error) (only error) {
	for _, err := range errs {
		if err != nil && only != nil {
			return errors.Join(errs...)
		}
		if err != nil {
			only = err
		}
	}
	return only
}
