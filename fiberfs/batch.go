package fiberfs

import (
	"cmp"
	"errors"
	"os"
	"sync"
	"syscall"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/config"
)

// highWater is the number of queued bytes above which Queue waits.
const highWater = 1 << 20

var errDropped = errors.New("queued data was dropped, because the grace period of Context.Close expired")

// A batch is the operation for consecutive calls of Queue, Flush, Sync and Close. It makes at
// most one write, one fsync and one close, in that order. Calls join it until it starts.
type batch struct {
	operation
	data       *[]byte // from bufferPool
	syncsFile  bool
	closesFile bool
	started    bool
	finished   *bartender.Cond
	writeErr   error // File.writeErr when the batch finished
	closeErr   error
}

var bufferPool = sync.Pool{New: func() any { return new([]byte) }}

// Queue copies the slices, which are written soon, as by one Write. It copies them before any
// other fiber runs, and then waits only if more than 1 MiB is queued. If it fails before
// copying, nothing is queued; if the wait fails, as it does in a callback, the bytes stay
// queued. A later call returns the error of the write. Can wait; in a callback it works if it
// need not.
func (f *File) Queue(p ...[]byte) error {
	switch {
	case !f.loop.OnLoop() || f.loop.Err() != nil:
		return f.checkCall("write")
	case f.closed:
		return f.wrapError("write", os.ErrClosed)
	case f.writeErr != nil:
		return f.returnWriteError()
	case !f.isWritable():
		return f.wrapError("write", syscall.EBADF)
	}
	b := f.getPendingBatch()
	for _, part := range p {
		*b.data = append(*b.data, part...)
		f.queuedBytes += len(part)
	}
	if f.queuedBytes > highWater {
		return f.waitForBatch("write", b)
	}
	return nil
}

// Flush returns once the kernel has all that was queued before the call. That data then survives
// the end of the process, but not a power failure. Can wait.
func (f *File) Flush() error {
	if err := f.checkCall("write"); err != nil {
		return err
	}
	if f.queuedBytes == 0 {
		return f.returnWriteError()
	}
	return f.waitForBatch("write", f.getPendingBatch())
}

// Sync returns nil once all that was written or queued before the call is durable. The calls that
// are made while one fsync runs share the next. Can wait.
func (f *File) Sync() error {
	if err := f.checkCall("sync"); err != nil {
		return err
	}
	b := f.getPendingBatch()
	b.syncsFile = true
	return f.waitForBatch("sync", b)
}

// getPendingBatch returns the batch at the end of the queue, and adds one if that cannot be
// joined.
func (f *File) getPendingBatch() *batch {
	if last := f.operations.Back(); last != nil && last.Value.batch != nil && !last.Value.batch.started {
		return last.Value.batch
	}
	b := &batch{data: bufferPool.Get().(*[]byte), finished: bartender.NewCond(f.loop)}
	b.batch = b
	if f.operations.Front() == nil {
		f.startBatch(b)
	}
	f.pushOperation(&b.operation)
	return b
}

func (f *File) waitForBatch(opName string, b *batch) error {
	if err := b.finished.Wait(); err != nil {
		return f.wrapError(opName, err)
	}
	f.errReturned = f.errReturned || b.writeErr != nil
	return b.writeErr
}

// startBatch runs b in a new fiber. The fibers that are ready run first, and can still join b.
// The Shield lets b run while the Context closes.
func (f *File) startBatch(b *batch) {
	f.loop.GoPriority(bartender.Normal, func() {
		_ = f.loop.Shield(func() error {
			f.runBatch(b)
			return nil
		})
	}).SetName("fiberfs writer")
}

func (f *File) runBatch(b *batch) {
	b.started = true
	earlierErr := f.writeErr
	closesDirectory := f.directory != nil && (b.syncsFile || b.closesFile)
	closeErr, err, startErr := offload(f.loop, func() (closeErr, err error) {
		if earlierErr == nil {
			err = f.writeAndSync(b)
		}
		if closesDirectory {
			_ = f.directory.Close()
		}
		if b.closesFile {
			closeErr = f.file.Close()
		}
		return closeErr, err
	})
	switch {
	case startErr != nil && (len(*b.data) > 0 || b.syncsFile):
		err = f.wrapError("write", errDropped)
	case startErr == nil && b.closesFile:
		config.Of(f.loop).OpenFiles.Remove(&f.release)
	}
	if startErr == nil && closesDirectory {
		f.directory = nil
	}
	f.writeErr = cmp.Or(earlierErr, err) //bartendervet:ignore the batches of a File run one at a time
	b.writeErr, b.closeErr = f.writeErr, closeErr

	f.queuedBytes -= len(*b.data)
	*b.data = (*b.data)[:0]
	if cap(*b.data) <= 2*highWater {
		bufferPool.Put(b.data)
	}
	b.finished.Broadcast()
	f.endOperation(&b.operation)
}

// writeAndSync runs in a task.
func (f *File) writeAndSync(b *batch) error {
	if len(*b.data) > 0 {
		if _, err := f.file.Write(*b.data); err != nil {
			return err
		}
	}
	if !b.syncsFile {
		return nil
	}
	if err := f.file.Sync(); err != nil || f.directory == nil {
		return err
	}
	return ignoreUnsyncable(f.directory.Sync())
}
