package fibernet

import (
	"cmp"
	"os"
	"slices"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/misuse"
	"github.com/bartender/bartender/internal/sys"
	"golang.org/x/sys/unix"
)

const (
	// directWriteThreshold is the size from which copying data costs more than a separate
	// write system call.
	directWriteThreshold = 16 << 10
	// maxBatchBytes is the queue size above which deferring the write to the end of the turn
	// gains nothing.
	maxBatchBytes = 64 << 10
)

// Write returns once the kernel has accepted all of p, and therefore all previously queued
// data. The bytes of other calls are never interleaved with p. On failure it returns the
// number of bytes of p that are sent, and after a timeout or cancellation the connection
// stays usable. That number is len(p) if p was partly sent and other calls' bytes are
// queued behind it. Can wait.
func (c *Conn) Write(p []byte) (n int, err error) {
	if !c.sock.onLoop() {
		return callOnLoop(&c.sock, "write", func() (int, error) { return c.Write(p) })
	}
	if !c.sock.fd.SkipCheckpoint() {
		// The checkpoint runs last, so that the output of a later call cannot precede p.
		defer c.sock.fd.Checkpoint()
		err = c.sock.loop().Err()
	}
	if err == nil {
		err = c.checkWrite()
	}
	if err != nil {
		return 0, c.sock.wrapError("write", err)
	}
	if len(p) > 0 && c.canWriteDirectly() {
		n = c.send(p)
		if n == len(p) {
			return n, nil
		}
	}
	remainder := borrowBuffer(p)
	remainder.offset = n
	return c.sendBorrowed(remainder)
}

// canWriteDirectly reports whether output may bypass the write queue.
func (c *Conn) canWriteDirectly() bool { return c.out.isEmpty() && c.tls() == nil && !c.out.stalled }

// checkWrite returns the error of checkUsable or checkOutputOpen, for a write that can
// wait.
func (c *Conn) checkWrite() error {
	if err := c.sock.checkUsable(dirWrite); err != nil {
		return err
	}
	return c.checkOutputOpen()
}

var errOutputEnded = os.NewSyscallError("write", unix.EPIPE)

// checkOutputOpen returns an error if c is closed, a write has failed, or CloseWrite was
// called.
func (c *Conn) checkOutputOpen() error {
	err := c.sock.firstError(dirWrite)
	switch {
	case c.sock.isClosed():
		return c.sock.closedErr()
	case err == nil && c.out.state >= finRequested:
		return errOutputEnded
	case c.isMoving():
		return ErrDetached
	}
	return err
}

// sendBorrowed queues the borrowed buffer b, waits until the kernel has accepted it, and
// returns the number of bytes sent.
func (c *Conn) sendBorrowed(b *buffer) (n int, err error) {
	c.out.push(b)
	c.flush()
	for b.link.Linked() && err == nil {
		b.waker = c.sock.loop().Waker()
		err = c.sock.waitForStateChange(dirWrite)
	}
	c.out.removeBorrowed(b)
	switch {
	case b.sent:
		err = nil
	case err == nil:
		err = c.checkOutputOpen()
	default: // b may have been the only unsent data, so reevaluate stalled
		c.sock.fd.Interrupt(bartender.Writable)
		c.out.stalled = false
		c.scheduleFlush()
	}
	n = b.offset
	b.recycle()
	return n, c.sock.wrapError("write", err)
}

// Flush returns once the kernel has accepted all previously queued data. Can wait.
func (c *Conn) Flush() error {
	if !c.sock.onLoop() {
		return c.sock.callOnLoopErr("write", c.Flush)
	}
	defer c.sock.fd.Checkpoint() // runs last, so that Flush does not wait for the output of a later call
	err := c.checkQueue()
	if err == nil {
		_, err = c.sendBorrowed(borrowBuffer(nil))
	}
	return c.sock.wrapError("write", err)
}

// Queue copies the slices into the write queue, which is sent by the end of the turn, or
// sooner once it has enough data for a large write. It copies them all before any other
// fiber runs, and then waits while the queue is above its high-water mark, or above as little
// as 16 KiB if the server is short of buffer memory. If it fails before copying, nothing is
// queued; if the wait fails, the bytes stay queued. Can wait.
func (c *Conn) Queue(p ...[]byte) error {
	if !c.sock.onLoop() {
		joined := concatParts(p)
		return c.sock.callOnLoopErr("write", func() error { return c.Queue(joined) })
	}
	if !c.sock.canUseFastPath(dirWrite) {
		// The checkpoint runs last, because a fiber switch before enqueue could invalidate
		// a view in p. The next call reports a cancellation that occurs during it.
		defer c.sock.fd.Checkpoint()
		if err := c.checkQueue(); err != nil {
			return c.sock.wrapError("write", err)
		}
	}
	if err := c.checkOutputOpen(); err != nil {
		return c.sock.wrapError("write", err)
	}
	c.enqueue(p, totalLen(p))
	if c.mayExceedAllowance() {
		return c.sock.wrapError("write", c.waitForAllowance())
	}
	return nil
}

// checkQueue is socket.beginCall without the checkpoint's yield. It is not inlined, to
// keep Queue's stack frame small.
//
//go:noinline
func (c *Conn) checkQueue() error { return cmp.Or(c.sock.loop().Err(), c.sock.checkUsable(dirWrite)) }

// TryQueue is Queue for broadcasts and callbacks. It never waits: if the slices would
// raise the queue above its high-water mark, it queues none of them and returns ErrFull. One
// message that is larger than the mark is not counted. While the server exceeds its buffer
// limit, it also returns ErrFull for a peer that is not keeping up, or for over 128 KiB.
func (c *Conn) TryQueue(p ...[]byte) error {
	if !c.sock.onLoop() {
		return c.tryQueueOffLoop(concatParts(p))
	}
	n := totalLen(p)
	full := c.mayBeFull(n) && c.isFull(n)
	if err := c.checkOutputOpen(); err != nil {
		return c.sock.wrapError("write", err)
	}
	if full {
		return ErrFull
	}
	c.enqueue(p, n)
	return nil
}

func (c *Conn) tryQueueOffLoop(p []byte) error {
	err := c.sock.doOnLoop("write", func() error { return c.TryQueue(p) })
	misuse.LogWrongLoop(c.sock.loop(), "fibernet.Conn.TryQueue", err)
	return err
}

// concatParts returns a copy of p as one slice, for a call from another goroutine. It
// keeps p from escaping to the heap for callers on the loop.
func concatParts(p [][]byte) []byte {
	joined := make([]byte, 0, totalLen(p))
	for _, part := range p {
		joined = append(joined, part...)
	}
	return joined
}

func totalLen(p [][]byte) (n int) {
	for _, part := range p {
		n += len(part)
	}
	return n
}

// enqueue adds p, whose total length is n, to the output. From directWriteThreshold bytes
// it tries a direct write first. It flushes before the queue would exceed maxBatchBytes.
func (c *Conn) enqueue(p [][]byte, n int) {
	if n >= directWriteThreshold && c.canWriteDirectly() && (len(p) == 1 || sys.AllowsNoEscapeBuffers && len(p) <= sys.MaxSendBuffers) {
		c.sendOrCopy(p, n)
		return
	}
	if c.out.queuedBytes+n > maxBatchBytes && !c.out.stalled {
		c.flush()
	}
	switch {
	case n == 0 || c.sock.firstError(dirWrite) != nil:
	case c.out.stalled || n > min(maxBatchBytes, c.sock.limits().highWater):
		c.copyUnsent(p, n, 0)
	default:
		c.out.appendParts(p, n)
		c.scheduleFlush()
	}
}

// sendOrCopy makes one write system call for p, and queues the unsent remainder.
func (c *Conn) sendOrCopy(p [][]byte, n int) {
	var sent int
	if len(p) == 1 {
		sent = c.send(sys.NoEscape(p[0]))
	} else {
		sent = c.sendParts(p)
	}
	if sent < n && c.sock.firstError(dirWrite) == nil {
		c.copyUnsent(p, n, sent)
	}
}

// copyUnsent queues all but the first sent bytes of p, whose total length is n, and counts them
// against the buffer limit at once. The largest part of a message above the high-water mark goes
// in a sharedBlock, and wouldExceedHighWater does not count it.
func (c *Conn) copyUnsent(p [][]byte, n, sent int) {
	oversizeIndex := -1
	if highWater := c.sock.limits().highWater; n > highWater {
		oversizeIndex = slices.IndexFunc(p, func(part []byte) bool { return n-len(part) <= highWater/2 })
		if oversizeIndex < 0 {
			p, oversizeIndex = [][]byte{concatParts(p)}, 0
		}
	}
	for i, part := range p {
		start := min(sent, len(part))
		sent -= start
		switch unsent := part[start:]; {
		case len(unsent) == 0:
		case i == oversizeIndex:
			c.appendShared(c.findOrMakeCopy(part), start, len(part)).oversize = true
		default:
			c.out.appendParts([][]byte{unsent}, len(unsent))
		}
	}
	c.scheduleFlush()
	c.updateMemoryUsage()
}

// Unsent returns the number of output bytes that the peer has not acknowledged: those in
// the queue and, if the system reports them, those in the kernel.
func (c *Conn) Unsent() (n int) {
	c.sock.mustDoOnLoop(func() {
		if c.sock.fd.Number() >= 0 {
			n = c.pendingBytes() + max(c.unacknowledgedBytes(), 0)
		}
	})
	return n
}
