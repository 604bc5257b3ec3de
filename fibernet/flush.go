package fibernet

import (
	"cmp"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/list"
	"github.com/bartender/bartender/internal/sys"
	"golang.org/x/sys/unix"
)

// maxWritesPerFlush is the number of writes after which flush defers the remainder to a
// later turn.
const maxWritesPerFlush = 32

// A dirtyList lists the connections to flush at the end of the turn.
type dirtyList struct {
	conns     []*Conn
	flushFunc func() // the method value d.flush, allocated once
}

// scheduleFlush schedules a call of flush for the end of the turn.
func (c *Conn) scheduleFlush() {
	if !c.out.dirty {
		c.markDirty()
	}
}

func (c *Conn) markDirty() {
	d := &c.sock.local.dirtyConns
	if d.flushFunc == nil {
		d.flushFunc = d.flush
	}
	if len(d.conns) == 0 {
		c.sock.loop().AtTurnEnd(d.flushFunc)
	}
	c.out.dirty = true
	d.conns = append(d.conns, c)
}

func (d *dirtyList) flush() {
	// With TLS, c.flush can call scheduleFlush. dirty is cleared afterwards, so that d.conns
	// does not grow here.
	for _, c := range d.conns {
		c.flush()
		c.out.dirty = false
	}
	clear(d.conns)
	if list.IsSparse(len(d.conns), cap(d.conns)) {
		d.conns = nil
	}
	d.conns = d.conns[:0]
}

// flush sends as much queued output as the socket accepts, and never waits. No other code
// sends queued output: blocked writers wait for flush to send theirs.
func (c *Conn) flush() {
	if c.sock.firstError(dirWrite) != nil {
		c.dropOutput()
	}
	for writeCount, more := 0, true; more && !c.out.stalled && c.sock.fd.Number() >= 0; writeCount++ {
		more = c.sendNext()
		if writeCount >= maxWritesPerFlush && c.pendingBytes() > 0 {
			c.markStalled()
		}
	}
	c.wakeBlockedQueueCalls()
	c.updateMemoryUsage()
	switch {
	case c.sock.isClosed():
		c.advanceLinger()
	case !c.out.stalled:
		c.stopProgressTimer()
		if s := c.subscriber(); s != nil {
			s.backlogHub = nil
		}
	}
}

// retryStalledWrite is flush without waiting for the poller. A socket becomes writable only
// when much of its send buffer is free, so a trial write detects a slow peer's progress sooner.
func (c *Conn) retryStalledWrite() {
	if c.out.stalled {
		c.sock.fd.Interrupt(bartender.Writable)
		c.out.stalled = false
		c.flush()
	}
}

// pendingBytes returns the number of copied and encrypted bytes not yet passed to the
// kernel. It excludes borrowed buffers.
func (c *Conn) pendingBytes() int {
	if t := c.tls(); t != nil {
		return c.out.queuedBytes + t.pendingRecords.len()
	}
	return c.out.queuedBytes
}

// sendNext performs one write, encryption or shutdown, and reports whether more work may
// remain.
func (c *Conn) sendNext() bool {
	t := c.tls()
	if t != nil && t.pendingRecords != nil {
		t.markSent(c.send(t.pendingRecords.bytes()))
		return true
	}
	if t != nil && t.state != tlsEstablished {
		return false
	}
	c.out.popSent()
	first := c.out.buffers.Front()
	switch {
	case first == nil:
		return c.out.state >= finRequested && c.sendFin()
	case t != nil:
		c.encryptQueued(t)
		return true // no popSent: the buffer counts as sent only once pendingRecords is empty
	case first.Value.pipeByteCount > 0:
		c.sendPiped(first.Value)
	case first == c.out.buffers.Back():
		c.out.markSent(c.send(first.Value.bytes()))
	default:
		c.sendGathered()
	}
	c.out.popSent()
	return true
}

// encryptQueued encrypts buffers from the front of the queue, until there is enough for one write.
func (c *Conn) encryptQueued(t *tlsSession) {
	for b := range c.out.buffers.All {
		if b.len() == 0 || t.pendingRecords.len() >= directWriteThreshold {
			return
		}
		c.out.markSent(t.encrypt(b.bytes()))
		if c.out.isEmpty() || b.borrowed { // a failure empties the queue
			return
		}
	}
}

// send makes one write system call, and returns the number of bytes sent.
func (c *Conn) send(p []byte) int {
	n, err := c.sock.local.kernel.Send(c.sock.fd.Number(), p)
	c.recordSend(n, len(p), err)
	return n
}

func (c *Conn) sendGathered() {
	parts := c.out.gatherParts(make([][]byte, 0, sys.MaxSendBuffers))
	c.out.markSent(c.sendParts(parts))
}

// sendParts is send for up to sys.MaxSendBuffers slices.
func (c *Conn) sendParts(parts [][]byte) int {
	n, err := c.sock.local.kernel.SendBuffers(c.sock.fd.Number(), sys.NoEscape(parts))
	c.recordSend(n, totalLen(parts), err)
	return n
}

func (c *Conn) sendPiped(b *buffer) {
	requested := b.pipeByteCount
	n, err := c.sock.local.kernel.SpliceOut(b.pipeFD, c.sock.fd.Number(), requested)
	b.pipeByteCount -= n
	b.offset += n
	c.recordSend(n, requested, err)
}

// recordSend updates c after a write of requested bytes returned n and err.
func (c *Conn) recordSend(n, requested int, err error) {
	c.out.advanceState(outputWritten)
	if err != nil {
		err = c.sock.recordSyscall(dirWrite, "write", err)
	} else {
		c.sock.fd.Tried(bartender.Writable, true)
		c.recordProgress(dirWrite)
	}
	switch {
	case err != nil && err != unix.EAGAIN:
		c.failWrites(err)
	case n < requested:
		c.markStalled()
	}
}

// markStalled schedules a call of flush for when the socket is writable.
func (c *Conn) markStalled() {
	if err := c.sock.fd.Notify(bartender.Writable); err != nil {
		c.failWrites(err)
		return
	}
	c.out.stalled = true
	c.startTimerIfStalled()
}

// sendFin queues the TLS close_notify alert if one is due, and returns true. Otherwise it
// shuts down the sending side and returns false.
func (c *Conn) sendFin() bool {
	if t := c.tls(); t != nil && c.out.state == finRequested {
		c.out.state = closeNotifyQueued
		_ = t.conn.CloseWrite() // fails only if the session has failed before
		return true
	}
	if c.out.state != finSent {
		c.out.state = finSent
		_ = c.sock.local.kernel.CloseWrite(c.sock.fd.Number()) // fails only if the peer has disconnected
	}
	return false
}

// failWrites discards the queue, and makes every later write fail with the connection's
// first error.
func (c *Conn) failWrites(err error) {
	x := c.sock.ensureFailure()
	x.firstErr[dirWrite] = cmp.Or(x.firstErr[dirWrite], x.firstErr[dirRead], err)
	if c.sock.isClosed() {
		c.logDroppedOutput(x.firstErr[dirWrite])
	}
	c.dropOutput()
	c.sock.wakeWaiters(dirWrite)
}

func (c *Conn) dropOutput() {
	c.out.discardAll()
	if t := c.tls(); t != nil {
		t.markSent(t.pendingRecords.len())
	}
}
