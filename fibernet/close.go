package fibernet

import (
	"fmt"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/sys"
)

// Lingering close.
//
// The kernel resets a connection that is closed with unread input, or that receives input
// after the close. The reset discards output that the peer has not yet received. So a
// connection that has sent anything lingers: it sends its queue, half-closes, and discards
// input. It closes the descriptor when the peer closes, or when the peer has acknowledged
// all output and then either sent nothing for one check interval or kept sending for
// Context.Grace.
//
// Half-closing and discarding would affect another process that shares the socket. So if
// isShared is true, the socket is not half-closed, and is closed as soon as its output is
// acknowledged. Its input is never read.
const (
	// lingerTimeout is how long a closed connection's output may make no progress. A shorter
	// idle timeout, or the grace period of a shutdown, replaces it.
	lingerTimeout = 2 * time.Minute
	// lingerCheckInterval is the initial interval between calls of checkLingerProgress.
	lingerCheckInterval = 200 * time.Millisecond
	// outputBacklogThreshold exceeds what TCP sends before it waits for an acknowledgement.
	outputBacklogThreshold = 16 << 10
)

// Close makes blocked and later calls fail with bartender.ErrClosed. It returns
// immediately, with the error of a failed background write if there was one. Queued output
// is still sent, unless the peer accepts none of it for two minutes, for the idle timeout,
// or during a shutdown for the grace period.
//
// After Adopt or a use of SyscallConn, another descriptor of the socket may be in use.
// Close then neither shuts the connection down nor consumes its input: it only closes c's
// descriptor, once that cannot discard c's output.
func (c *Conn) Close() error {
	if !c.sock.onLoop() {
		return c.sock.doOnLoop("close", c.close)
	}
	return c.sock.wrapError("close", c.close())
}

func (c *Conn) close() error {
	c.receivePublished()
	if c.sock.isClosed() {
		return c.sock.closedErr()
	}
	c.flush()
	c.markClosed()
	err := c.sock.firstError(dirWrite)
	if err != nil || !c.mustLinger() {
		c.releaseFD()
		return err
	}
	c.stopProgressTimer()
	c.startProgressTimer()
	if !c.isShared() {
		c.out.advanceState(finRequested)
	}
	c.flush()
	return nil
}

// markClosed makes blocked and later calls fail, and releases the input and all borrowed
// buffers. It leaves the descriptor open.
func (c *Conn) markClosed() {
	c.sock.markClosed()
	c.removeSubscriptions()
	c.in.releaseBuffer()
	c.out.removeAllBorrowed()
	c.resumeFromIdle()
}

// isShared reports whether another process may continue to use the connection.
func (c *Conn) isShared() bool { return c.sock.fdExposed && c.tls() == nil }

func (c *Conn) mustLinger() bool {
	s := &c.sock
	switch {
	case c.isMoving():
		return false
	case c.out.queuedBytes > 0:
		return true
	case c.tls() != nil:
		return !c.isHandshaking()
	case s.inputState == inputEnded || c.out.state == outputUnused:
		return false
	case c.isShared():
		unacknowledged := c.unacknowledgedBytes()
		return unacknowledged > outputBacklogThreshold || unacknowledged > 0 && s.local.kernel.Ready(s.fd.Number(), sys.Readable) ||
			c.mayResetHiddenOutput()
	}
	return true
}

// CloseWrite shuts down the sending side after the queued output has been sent, and leaves
// the receiving side open. It returns immediately.
func (c *Conn) CloseWrite() error {
	return c.sock.doOnLoop("close", func() error {
		c.UnsubscribeAll()
		if c.sock.isClosed() {
			return c.sock.closedErr()
		}
		c.out.advanceState(finRequested)
		c.flush()
		return c.sock.firstError(dirWrite)
	})
}

// Abort discards the queued output and resets the connection. It also stops the background
// sending of an earlier Close.
func (c *Conn) Abort() error {
	return c.sock.doOnLoop("close", func() error {
		if c.sock.fd.Number() < 0 {
			return bartender.ErrClosed
		}
		c.abort(nil)
		return nil
	})
}

// abort resets the connection. If cause is not nil, calls on c fail with it instead of
// bartender.ErrClosed.
func (c *Conn) abort(cause error) {
	s := &c.sock
	if s.fd.Number() < 0 {
		return
	}
	_ = s.local.kernel.ResetOnClose(s.fd.Number()) // fails only if the peer has disconnected, so no reset is needed
	c.dropOutput()
	if !s.isClosed() {
		s.ensureFailure().closeCause = cause
		c.markClosed()
	}
	c.releaseFD()
}

// advanceLinger closes the descriptor of a closed connection if lingering is complete, and
// otherwise requests the next readiness notification.
func (c *Conn) advanceLinger() {
	s := &c.sock
	if s.fd.Number() < 0 || c.isHandshaking() {
		return
	}
	if c.lifecycle.state == stateFlushing && c.pendingBytes() == 0 {
		c.server().setConnState(c, stateLingering)
		c.server().notifyDrainWaiters()
	}
	switch {
	case s.firstError(dirRead) != nil:
		c.logDroppedOutput(s.firstError(dirRead))
		c.releaseFD()
	case s.firstError(dirWrite) != nil, s.inputState == inputEnded && c.out.state == finSent, c.isShared() && c.isOutputDelivered() && !c.mayResetHiddenOutput():
		c.releaseFD()
	case s.isPolling(dirRead):
		s.loop().AtTurnEnd(c.advanceLinger) // a reader that Close woke has not yet left FD.Wait
	case s.inputState != inputEnded && !c.isShared():
		_ = s.fd.Notify(bartender.Readable) // on failure, checkLingerProgress polls instead
	}
}

// isOutputDelivered reports whether no output is queued or known to be unacknowledged.
func (c *Conn) isOutputDelivered() bool { return c.pendingBytes() == 0 && c.unacknowledgedBytes() <= 0 }

// mayResetHiddenOutput reports whether closing a shared socket would reset it, because it has
// unread input, on a kernel that hides the last 4 KiB of unacknowledged output. Such a socket
// stays open until the input is gone, or for Context.Grace after its last progress.
func (c *Conn) mayResetHiddenOutput() bool {
	s := &c.sock
	return sys.OnGVisor && s.peerIP.IsValid() && s.inputState != inputEnded && s.local.kernel.Ready(s.fd.Number(), sys.Readable)
}

// isConnected detects a reset without consuming the input or the error of a shared socket.
func (c *Conn) isConnected() bool {
	_, err := c.sock.local.kernel.PeerAddr(c.sock.fd.Number())
	return err == nil
}

func (c *Conn) discardInput() {
	if c.isShared() {
		return
	}
	timer := c.sock.optional.progressTimer
	b := getBuffer(maxReadSize)
	defer b.recycle()
	c.sock.expectInput()
	n, _ := c.recv(b.freeSpace()) // advanceLinger handles EOF and errors through inputState
	timer.receivedInput = timer.receivedInput || n > 0
}

func (c *Conn) checkLingerProgress(timer *progressTimer, stallDuration time.Duration) {
	if c.isHandshaking() {
		return
	}
	c.discardInput()
	c.advanceLinger()
	sent := c.out.state == finSent
	switch {
	case sent && timer.unacknowledgedBytes == 0 && !timer.receivedInput:
		c.releaseFD()
	case sent && timer.unacknowledgedBytes <= 0 && stallDuration >= c.sock.loop().Grace():
		c.releaseFD()
	case c.isShared() && c.sock.fd.Number() >= 0 && c.isOutputDelivered() && stallDuration >= c.sock.loop().Grace():
		c.releaseFD()
	case stallDuration >= c.progressTimeout():
		c.forceClose()
	case c.isShared() && c.sock.fd.Number() >= 0 && c.pendingBytes() == 0 && !c.isConnected():
		c.releaseFD()
	}
	timer.receivedInput = false
}

// forceClose stops lingering and closes the descriptor. If output is unsent it resets the
// connection, so that the peer cannot mistake a truncated stream for a complete one.
func (c *Conn) forceClose() {
	if c.pendingBytes() > 0 {
		c.sock.loop().ReportLoss(c.newDataLossError(fmt.Errorf("the peer accepted no output: %w", bartender.ErrTimeout)))
		c.abort(nil)
	}
	c.releaseFD()
}

// logDroppedOutput logs queued output that was lost because the peer reset the connection.
// The peer caused that, so it is not passed to Context.ReportLoss.
func (c *Conn) logDroppedOutput(cause error) {
	if c.out.queuedBytes > 0 {
		c.sock.loop().Logger().Info("fibernet: the peer disconnected before all queued output was sent", "error", c.newDataLossError(cause))
	}
}

func (c *Conn) newDataLossError(cause error) error {
	return c.sock.wrapError("close", fmt.Errorf("dropped %d queued bytes: %w", c.pendingBytes(), cause))
}

// releaseFD closes the descriptor if it is still open, and frees the output buffers.
func (c *Conn) releaseFD() {
	c.stopProgressTimer()
	c.dropOutput()
	_ = c.sock.fd.Close() // close(2) reports no useful error for a socket
	c.updateMemoryUsage()
	if c.lifecycle.state == stateFlushing || c.lifecycle.state == stateLingering {
		c.server().removeConn(c)
	}
}
