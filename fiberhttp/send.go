package fiberhttp

import (
	"bytes"
	"errors"
	"fmt"
	"unsafe"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
)

const (
	// maxBytesBeforeYield is how much a handler may send in one turn before it yields, even if the
	// write queue never fills.
	maxBytesBeforeYield = 1 << 20
	// maxBacklogBytes is how much of earlier responses may be queued when a handler starts.
	maxBacklogBytes = 64 << 10
	// highWater lets every handler send maxBytesBeforeYield without waiting.
	highWater = maxBacklogBytes + maxBytesBeforeYield
	// maxWaitFreeBytes is how much of a response a handler sends without waiting even if the
	// server is short of buffer memory, so that it may hold a mutex across those writes.
	maxWaitFreeBytes = 64 << 10
	// minBorrowedSize is the size from which a write that has to wait is not copied.
	minBorrowedSize = 16 << 10
)

// waitForRoom waits until at most maxBacklogBytes are queued on conn. A client that pipelines
// requests without reading thus waits between handlers, and the first writes of each one fit.
func (info *connInfo) waitForRoom(conn *fibernet.Conn) error {
	if info.unflushedBytes <= maxBacklogBytes {
		return nil
	}
	info.unflushedBytes = 0
	return conn.Flush()
}

// queueOutput queues parts on the connection. Unlike Conn.Queue, it yields only if the queue
// is full, the connection is congested, or the handler has sent maxBytesBeforeYield in this turn,
// and never within maxWaitFreeBytes.
func (x *exchange) queueOutput(parts ...[]byte) error {
	if x.writeErr != nil {
		return x.writeErr
	}
	if x.writeBlocked {
		return errConcurrentWrite
	}
	size, err := sumLengths(parts), fibernet.ErrFull
	x.queuedBytes += int64(size)
	mayWait := x.queuedBytes > maxWaitFreeBytes || x.state != stateHandling
	if !mayWait || !x.conn.IsCongested(size) || x.server.loop.Waker() == (bartender.Waker{}) { // a callback cannot wait
		err = x.tryQueue(parts)
	}
	if err == fibernet.ErrFull && mayWait {
		err = x.waitInWrite(func() error { return x.writeParts(parts) })
	}
	if err == nil {
		x.info.unflushedBytes += int64(size)
		err = x.yieldIfDue(size)
	}
	if err != nil {
		x.writeErr = err
		x.handleDisconnect(err)
	}
	return err
}

func (x *exchange) tryQueue(parts [][]byte) error {
	if !x.writeDeadline.IsZero() && !x.server.loop.Now().Before(x.writeDeadline) {
		return fmt.Errorf("fiberhttp: writing the response: %w", bartender.ErrTimeout)
	}
	return x.conn.TryQueue(parts...)
}

// writeParts waits until the kernel has accepted the earlier output. A large part of the body is
// then sent from the handler's own slice, and the other parts are queued. x.buffers is never
// borrowed, because it returns to its pool if the handler ends while another fiber is writing.
func (x *exchange) writeParts(parts [][]byte) error {
	state := x.state
	if sumLengths(parts) < minBorrowedSize {
		if err := x.writeAll(nil); err != nil || x.state != state {
			return err
		}
		return x.tryQueue(parts)
	}
	for i, part := range parts {
		var err error
		if len(part) >= minBorrowedSize {
			if &part[0] == unsafe.SliceData(x.buffers.head) {
				part = bytes.Clone(part)
			}
			err = x.writeAll(part)
		} else if err = x.tryQueue(parts[i : i+1]); err == fibernet.ErrFull {
			err = x.writeParts(parts[i : i+1])
		}
		if err != nil || x.state != state {
			return err
		}
	}
	return nil
}

// discardBody accounts for n body bytes of a response to HEAD. They are not sent, so they get
// neither backpressure nor write errors. To stop an infinite body, it yields, and after
// maxBytesBeforeYield it returns the error of the request's context.
func (x *exchange) discardBody(n int) error {
	if n == 0 || x.state != stateHandling {
		return nil
	}
	if err := x.yieldIfDue(n); err != nil || x.writtenBytes <= maxBytesBeforeYield {
		return err
	}
	return x.ctx.Err()
}

// yieldIfDue counts n more bytes, and yields if more than maxBytesBeforeYield have been sent
// in this turn.
func (x *exchange) yieldIfDue(n int) error {
	x.bytesSinceYieldCheck += n
	if x.bytesSinceYieldCheck <= maxBytesBeforeYield {
		return nil
	}
	previousTurn := x.yieldCheckTurn
	x.bytesSinceYieldCheck = 0
	x.yieldCheckTurn = x.server.loop.Stats().Turns
	if x.yieldCheckTurn != previousTurn {
		return nil
	}
	return x.waitInWrite(x.yieldShielded)
}

func sumLengths(parts [][]byte) (n int) {
	for _, part := range parts {
		n += len(part)
	}
	return n
}

// waitInWrite calls wait with x.writeBlocked set. It returns errHandlerReturned if x.state
// changed meanwhile, which is possible if the writer is not the handler's fiber.
func (x *exchange) waitInWrite(wait func() error) error {
	previousState := x.state
	x.writeBlocked = true
	err := wait()
	x.writeBlocked = false
	if x.state != previousState {
		return errHandlerReturned
	}
	return err
}

// writeAll waits until the kernel has accepted all queued output, and p.
func (x *exchange) writeAll(p []byte) error {
	write := func() error {
		n, err := x.conn.Write(p)
		p = p[n:]
		return err
	}
	err := write()
	if x.clientDisconnected && errors.Is(err, bartender.ErrCanceled) {
		return x.server.loop.Shield(write) // the client may only have half-closed
	}
	return err
}

// yieldShielded yields even if the fiber is cancelled, and always returns nil.
func (x *exchange) yieldShielded() error {
	loop := x.server.loop
	_ = loop.Shield(loop.Yield) // fails in a callback, where the write has still succeeded
	return nil
}
