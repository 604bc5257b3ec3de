package fiberfs

import (
	"context"
	"io/fs"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/list"
	"github.com/bartender/bartender/internal/sys"
)

// An operation is an entry in the queue of a File, and runs when it is the first. It is either a
// batch, which runs in a fiber of its own, or a call that its caller's fiber runs.
//
// A call joins the queue before anything that can yield, so the queue is in call order.
type operation struct {
	link  list.Link[*operation]
	batch *batch
	waker bartender.Waker // of the caller, if batch is nil
}

// pushOperation appends op to the queue.
func (f *File) pushOperation(op *operation) {
	op.link.Value = op
	f.operations.Push(&op.link)
}

// beginOperation waits for the earlier operations. If it succeeds, the caller must call
// endOperation.
func (f *File) beginOperation(opName string) (*operation, error) {
	if err := f.checkCall(opName); err != nil {
		return nil, err
	}
	if f.operations.Front() == nil {
		f.pushOperation(&f.uncontended)
		return &f.uncontended, nil
	}
	op := &operation{waker: f.loop.Waker()}
	f.pushOperation(op)
	if err := f.loop.Park(); err != nil {
		f.endOperation(op)
		return nil, f.wrapError(opName, err)
	}
	return op, nil
}

// endOperation removes op from the queue. If op was the first, it starts the next.
func (f *File) endOperation(op *operation) {
	wasFirst := f.operations.Front() == &op.link
	f.operations.Remove(&op.link)
	switch next := f.operations.Front(); {
	case !wasFirst || next == nil:
	case next.Value.batch != nil:
		f.startBatch(next.Value.batch)
	default:
		next.Value.waker.Wake() // a cancelled caller is already runnable, and calls endOperation
	}
}

// runOperation calls fn in a task, after the earlier operations on f.
func runOperation[T any](f *File, opName string, fn func() (T, error)) (v T, err error) {
	op, err := f.beginOperation(opName)
	if err != nil {
		return v, err
	}
	defer f.endOperation(op)
	return offloadOnPath(f.loop, opName, f.name, fn)
}

// offload calls fn in a task and returns its results, even if the fiber is cancelled meanwhile.
// If fn is not called, startErr is the reason.
func offload[T any](c *bartender.Context, fn func() (T, error)) (v T, err, startErr error) {
	type result struct {
		value T
		err   error // not returned as an error, which Offload would join with ErrCanceled
	}
	r, startErr := bartender.Offload(c, func(context.Context) (r result, _ error) {
		r.value, r.err = fn()
		return r, nil
	})
	return r.value, r.err, startErr
}

// offloadOnPath is offload that returns startErr in a PathError.
func offloadOnPath[T any](c *bartender.Context, opName, name string, fn func() (T, error)) (T, error) {
	v, err, startErr := offload(c, fn)
	if startErr != nil {
		err = &fs.PathError{Op: opName, Path: name, Err: startErr}
	}
	return v, err
}

// callOnPath is offloadOnPath for a function that takes the file system of c.
func callOnPath(c *bartender.Context, opName, name string, fn func(sys.FileSystem) error) error {
	_, err := offloadOnPath(c, opName, name, func() (struct{}, error) { return struct{}{}, fn(config.Of(c).FileSystem) })
	return err
}
