package fibernet

import (
	"errors"

	"github.com/bartender/bartender"
	"golang.org/x/sys/unix"
)

// WhileConnected runs fn, which waits for something other than c, in the calling fiber. It cancels
// the waits of fn if the peer disconnects or half-closes, or if the read deadline or the idle
// timeout expires. It then returns io.EOF or that error, unless fn succeeded anyway. Input that
// arrives meanwhile is buffered for later reads, up to SetReadAhead; a hang-up after
// more input than that is detected once the input has been read. fn must not read from c.
// Views stay valid. Call it in a fiber. Can wait.
func (c *Conn) WhileConnected(fn func() error) error {
	if fn == nil {
		return errNilFunc
	}
	loop := c.sock.loop()
	var result, hangUpErr error
	err := loop.Group(func(g *bartender.Group) error {
		if err := c.lockInput(); err != nil {
			return c.sock.wrapError("read", err)
		}
		defer c.sock.unlock(dirRead)
		// The watcher has High priority, so that a hang-up cancels fn before another fiber can
		// pass it a value in the same turn.
		watcher := loop.GoPriority(bartender.High, func() {
			err := c.readAhead()
			if err != bartender.ErrCanceled {
				hangUpErr = err
				g.Cancel()
			}
		})
		defer func() {
			watcher.Cancel()
			_ = loop.Shield(watcher.Wait)
			c.lifecycle.idleSince = notIdle // time spent in fn does not count towards the idle timeout
		}()
		result = fn()
		return nil
	})
	if err != nil {
		return err
	}
	if hangUpErr != nil && errors.Is(result, bartender.ErrCanceled) && loop.Err() == nil {
		return c.sock.wrapError("read", hangUpErr)
	}
	return result
}

// DefaultReadAhead is the default of Conn.SetReadAhead.
const DefaultReadAhead = 16 << 10

// SetReadAhead sets the amount of buffered input at which WhileConnected and WatchHangUp stop
// reading. Further input stays in the kernel, where TCP flow control limits it, and hides a
// hang-up. The read limit also applies. It panics unless n is positive.
func (c *Conn) SetReadAhead(n int) {
	panicIfNotPositive("SetReadAhead", n)
	c.sock.mustDoOnLoop(func() {
		c.sock.ensureOptional().readAhead = n
		c.sock.armHangUp()
		c.sock.wakeWaiters(dirRead)
	})
}

func (c *Conn) canReadAhead() bool { return c.in.len() < min(c.sock.limits().readAhead, c.readLimit()) }

// readAhead buffers input while canReadAhead, until a read or a wait fails.
func (c *Conn) readAhead() error {
	err := c.sock.beginCall(dirRead)
	for err == nil {
		switch {
		case c.canReadAhead():
			err = c.fill()
		case c.idleTimeout() > 0:
			err = c.sock.loop().Timeout(c.remainingIdleTime(), func() error { return c.sock.waitForStateChange(dirRead) })
		default:
			err = c.sock.waitForStateChange(dirRead)
		}
	}
	return err
}

// WatchHangUp makes the loop call fn once if the peer disconnects or half-closes before
// stop is called. fn receives io.EOF or the connection's error, and must not wait. Unlike
// WhileConnected it uses no fiber, ignores timeouts, and allows concurrent reads; input is
// buffered in the same way. A Conn has at most one such function: a new one replaces the
// previous one, and stop removes the current one. Call both on the loop. It is for
// protocol packages.
func (c *Conn) WatchHangUp(fn func(error)) (stop func()) {
	if fn == nil {
		panic(errNilFunc)
	}
	if !c.sock.onLoop() {
		panic(bartender.ErrWrongGoroutine)
	}
	x := c.sock.ensureOptional()
	if x.stopHangUpWatch == nil {
		x.stopHangUpWatch = c.stopWatchingHangUp
	}
	x.onHangUp = fn
	c.sock.armHangUp()
	return x.stopHangUpWatch
}

func (c *Conn) stopWatchingHangUp() {
	if !c.sock.isClosed() && c.lifecycle.state < stateIdle {
		c.sock.disarmHangUp()
	}
	c.sock.optional.onHangUp = nil
}

// armHangUp requests a readability notification for WatchHangUp, unless a read is in
// progress.
func (s *socket) armHangUp() {
	if s.optional.onHangUp != nil && !s.isLocked(dirRead) && !s.isClosed() {
		_ = s.fd.Notify(bartender.Readable) // on failure, the next read reports the hang-up
	}
}

func (s *socket) disarmHangUp() {
	if s.optional.onHangUp != nil && !s.isPolling(dirRead) {
		s.fd.Interrupt(bartender.Readable)
	}
}

// checkHangUp handles the notification that armHangUp requested.
func (c *Conn) checkHangUp() {
	s := &c.sock
	if s.optional == nil || s.optional.onHangUp == nil || s.isLocked(dirRead) || !c.canReadAhead() {
		return
	}
	s.expectInput()
	err := c.tryFill()
	for err == nil && c.tls() != nil && s.inputState != inputPossible {
		err = c.tryFill() // crypto/tls may have buffered more records, including close_notify
	}
	c.updateMemoryUsage()
	if err == nil || err == unix.EAGAIN {
		s.armHangUp()
		return
	}
	c.notifyHangUp(err)
}

func (c *Conn) notifyHangUp(err error) {
	x := c.sock.optional
	if x == nil || x.onHangUp == nil {
		return
	}
	fn := x.onHangUp
	x.onHangUp = nil
	c.callContained(func() { fn(c.sock.wrapError("read", err)) })
}
