package fibernet

import (
	"errors"

	"github.com/bartender/bartender"
)

// MoveTo detaches c and passes it to l, which is on another Context, as a new connection
// with the same Value, limits and unread input. l's Handler.Open is called for it. Under
// ServeCores, Listener.Cores returns the possible targets, which accept connections during the
// grace period of their shutdown too.
//
// If MoveTo fails, as it does when l is no longer being served, c stays usable. Writes that
// other fibers make while it waits for l's loop fail with ErrDetached. Can wait.
func (c *Conn) MoveTo(l *Listener) error {
	if !c.sock.onLoop() {
		return c.sock.callOnLoopErr("move", func() error { return c.MoveTo(l) })
	}
	return c.sock.wrapError("move", c.moveTo(l))
}

func (c *Conn) moveTo(l *Listener) error {
	loop := c.sock.loop()
	switch {
	case l == nil:
		return errors.New("nil Listener")
	case !inFiber(loop):
		return bartender.ErrNotInFiber
	}
	if err := c.lockInput(); err != nil {
		return err
	}
	defer c.sock.unlock(dirRead)
	if err := c.prepareToDetach(); err != nil {
		return err
	}
	d, x := c.disown(), c.sock.ensureOptional()
	x.isMoving = true
	err := loop.Shield(func() error { return loop.CallOn(l.Context(), func() error { return l.addMovedConn(d) }) })
	x.isMoving = false
	if err == nil {
		c.completeDetach()
	} else {
		c.reclaim(d)
	}
	return err
}

func (c *Conn) isMoving() bool { return c.sock.optional != nil && c.sock.optional.isMoving }

// reclaim gives c its descriptor back after a failed move.
func (c *Conn) reclaim(d *Detached) {
	loop := c.sock.loop()
	if c.sock.isClosed() { // by another fiber, during the move
		if reattached, err := d.Attach(loop); err == nil {
			_ = reattached.close() // a lingering close, so that output already sent is delivered
		}
	} else if fd, err := loop.Own(d.fd, (*connOwner)(c)); err == nil {
		c.sock.fd, c.out.stalled = fd, false
		c.scheduleFlush() // a Hub may have queued messages
		return
	}
	_ = d.Close()
	c.completeDetach()
}

func (l *Listener) addMovedConn(d *Detached) error {
	s := l.server
	switch {
	case s != nil && s.state != serverGraceExpired && (!l.sock.isClosed() || s.handlerCount > 0 || s.drainCallCount > 0):
		conn, err := l.newAcceptedConn(pendingConn{detached: d})
		if err == nil {
			s.addConn(conn)
		}
		return err
	case l.core != nil && !l.sock.isClosed(): // its core has not called Serve yet, or calls Accept directly
		l.core.pendingCount.Add(1)
		l.enqueuePendingConn(pendingConn{detached: d})
		return nil
	}
	return errors.New("the Listener is not being served")
}
