package fiberws

import (
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/gobwas/ws"
	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
)

const (
	// closeTimeout is how long the peer has to reply to a close frame. Output that it is still
	// reading then continues to be sent, as after fibernet.Conn.Close.
	closeTimeout = 5 * time.Second
	// maxCloseReasonBytes is the payload limit of a control frame minus the 2-byte code.
	maxCloseReasonBytes = ws.MaxControlFramePayloadSize - 2
)

// errClosed is the error of a Conn after Close, Abort or a server shutdown.
var errClosed = fmt.Errorf("fiberws: %w", bartender.ErrClosed)

// Close queues a close frame behind the messages that have been sent, and returns immediately.
// Later sends fail with bartender.ErrClosed, and later messages from the peer are discarded.
// The connection ends when the peer replies, or after 5 s.
//
// The reason is truncated to 123 bytes of valid UTF-8. For a code that may not be sent, Close
// sends CloseInternalError and returns an error. If c is not open, it returns
// bartender.ErrClosed.
func (c *Conn) Close(code int, reason string) error {
	return c.loop.Do(func() error {
		if c.state != stateOpen {
			return errClosed
		}
		if code < 0 || code > math.MaxUint16 || ws.CheckCloseFrameData(ws.StatusCode(code), "") != nil {
			err := fmt.Errorf("fiberws: %d is not a close code that may be sent", code)
			c.closeWithHandlerError(err)
			return err
		}
		c.beginClose(code, reason, errClosed)
		return nil
	})
}

// Abort discards the write queue and resets the connection. Use it for a slow client, whose
// close frame would wait behind its queue. It also interrupts an earlier Close.
func (c *Conn) Abort() error {
	return c.loop.Do(func() error { return c.abortWithCause(errClosed) })
}

// Err returns nil while c is open. After that it returns why c ended: a
// *CloseError if the peer ended it, an error that matches bartender.ErrClosed
// after Close, Abort or a shutdown, and otherwise the failure.
//
// If the peer has disconnected while its messages are unread, Err matches bartender.ErrTimeout
// until they have been read, and then reports how the peer closed.
func (c *Conn) Err() error {
	return c.loop.Do(func() error { return c.err })
}

// WhileConnected runs fn in the calling fiber, and cancels its waits once c is no longer open. It
// then returns the error of Err, unless fn succeeded or failed for another reason. Use it to end a
// send-only loop when the peer disconnects. Call it in a fiber. Can wait.
func (c *Conn) WhileConnected(fn func() error) error {
	var result error
	err := c.loop.Group(func(g *bartender.Group) error {
		x := c.ensureOptional()
		x.cancelScopes = append(x.cancelScopes, g)
		defer func() {
			x.cancelScopes = slices.DeleteFunc(x.cancelScopes, func(other *bartender.Group) bool { return other == g })
		}()
		if c.err != nil {
			g.Cancel()
		}
		result = fn()
		return nil
	})
	switch {
	case err != nil:
		return err
	case c.err != nil && errors.Is(result, bartender.ErrCanceled) && c.loop.Err() == nil:
		return c.err
	}
	return result
}

func (c *Conn) abortWithCause(cause error) error {
	err := c.netConn.Abort()
	_ = c.disconnect(cause)
	return err
}

// beginClose starts the closing handshake, if c is open.
func (c *Conn) beginClose(code int, reason string, cause error) {
	if c.state != stateOpen {
		return
	}
	c.sendClose(code, reason)
	c.setState(stateClosing, cause)
	c.alarm = c.loop.After(closeTimeout, func() { _ = c.disconnect(cause) })
	c.startControlReader()
}

// closeWithHandlerError starts the closing handshake with CloseInternalError. The text of err
// is not sent to the peer.
func (c *Conn) closeWithHandlerError(err error) {
	if c.state == stateOpen {
		c.handlerFailed = true
		c.beginClose(CloseInternalError, "", err)
	}
}

// closeNow sends a close frame if none has been sent, and disconnects without waiting for the
// reply. It returns c.err.
func (c *Conn) closeNow(code int, reason string, cause error) error {
	if c.state == stateOpen {
		c.sendClose(code, reason)
	}
	return c.disconnect(cause)
}

// closeWithProtocolError closes c because the peer violated RFC 6455.
func (c *Conn) closeWithProtocolError(code int, violation error) error {
	return c.closeNow(code, violation.Error(), fmt.Errorf("%w: %w", ErrProtocol, violation))
}

// closeWithTooLong closes c because a message exceeds maxMessageBytes.
func (c *Conn) closeWithTooLong() error {
	reason := fmt.Sprintf("the limit is %d bytes", c.maxMessageBytes)
	return c.closeNow(CloseTooBig, reason, fmt.Errorf("fiberws: %w: %s", fibernet.ErrTooLong, reason))
}

// handleShutdown runs in its own fiber when the server begins to shut down. A running
// Handler.Message may still reply: endMessage then closes c, unless the grace period expires
// first and cancels this wait.
func (c *Conn) handleShutdown() {
	if c.inMessage {
		_ = c.WhileConnected(c.loop.Park)
	}
	c.closeForShutdown()
}

func (c *Conn) closeForShutdown() { _ = c.closeNow(CloseGoingAway, "", errClosed) }

// handleCloseFrame validates the peer's close frame and completes the closing handshake.
func (c *Conn) handleCloseFrame(payload []byte) error {
	if len(payload) == 0 {
		return c.completeClose(CloseNoStatus, "")
	}
	code, reason := ws.ParseCloseFrameData(payload)
	err := ws.CheckCloseFrameData(code, reason)
	switch {
	case err == ws.ErrProtocolInvalidUTF8:
		return c.closeWithProtocolError(CloseInvalidData, err)
	case err != nil:
		return c.closeWithProtocolError(CloseProtocolError, err)
	}
	return c.completeClose(int(code), reason)
}

// completeClose completes the closing handshake. The reply repeats the peer's reason, because
// a browser gives its page the reason that it received, not the one that it sent.
func (c *Conn) completeClose(code int, reason string) error {
	if c.state == stateOpen {
		c.sendClose(code, reason)
	}
	cause := &CloseError{Code: code, Reason: reason}
	if !c.isClient {
		return c.disconnect(cause)
	}
	c.markClosed(cause)
	c.loop.Go(c.closeAfterServer).SetName("fiberws close")
	return c.err
}

// closeAfterServer lets the server close TCP first, so that TIME_WAIT does not
// use up the client's ports (RFC 6455, section 7.1.1).
func (c *Conn) closeAfterServer() {
	_ = c.loop.Timeout(closeTimeout, func() error { // the connection is closed whatever the result
		_, err := c.netConn.Discard(math.MaxInt)
		return err
	})
	_ = c.netConn.Close()
}

func (c *Conn) sendClose(code int, reason string) {
	var payload []byte
	if code != CloseNoStatus {
		reason = strings.ToValidUTF8(reason[:min(len(reason), maxCloseReasonBytes)], "")
		payload = ws.NewCloseFrameBody(ws.StatusCode(code), reason)
	}
	c.netConn.UnsubscribeAll()                         // no message may follow the close frame
	c.netConn.SetHighWater(math.MaxInt)                // queue the close frame even above the high-water mark
	_ = c.queueFrame(byte(ws.OpClose), payload, false) // fails only if the connection has failed
}

// setState performs every state transition. Only the transition from stateOpen records cause.
func (c *Conn) setState(state connState, cause error) {
	if c.state == stateOpen {
		c.err = cause
	}
	c.state = state
	c.cancelAlarmAndScopes()
}

// cancelAlarmAndScopes deletes c.alarm and cancels the active calls of WhileConnected.
func (c *Conn) cancelAlarmAndScopes() {
	c.loop.DeleteAlarm(c.alarm)
	if c.optional != nil {
		for _, g := range c.optional.cancelScopes {
			g.Cancel()
		}
	}
}

// disconnect closes the fibernet.Conn, which still sends its queued output. It returns c.err.
func (c *Conn) disconnect(cause error) error {
	c.markClosed(cause)
	_ = c.netConn.Close() // it may be closed already, or fail with the same cause
	return c.err
}

func (c *Conn) markClosed(cause error) {
	c.setState(stateClosed, cause)
	c.discardMessage()
	if c.pull != nil {
		c.pull.clearAlarm(c.loop)
	}
}

// ignoreNormalClose returns nil if err only reports a normal close of c, and otherwise err.
func (c *Conn) ignoreNormalClose(err error) error {
	isNormalClose := !c.handlerFailed && (c.err == errClosed || errors.Is(c.err, io.EOF))
	if isNormalClose && errors.Is(err, c.err) {
		return nil
	}
	return err
}
