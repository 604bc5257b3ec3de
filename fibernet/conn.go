package fibernet

import (
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/config"
	"golang.org/x/sys/unix"
)

// A Conn is a stream connection, with or without TLS. Concurrent reads run one at a time,
// and concurrent writes are sent in the order of their calls.
type Conn struct {
	// Value is for the application's state.
	Value any

	sock      socket
	in        inputBuffer // received and not yet consumed
	out       outputQueue // written, and not yet sent
	lifecycle lifecycle   // its state in a server
}

// newConn takes ownership of fd, and closes it on failure.
func newConn(local *endpoint, fd int, peer netip.AddrPort) (*Conn, error) {
	c := newUnownedConn(local, peer)
	if err := c.sock.takeOwnership(fd, (*connOwner)(c)); err != nil {
		return nil, err
	}
	return c, nil
}

// newUnownedConn returns a Conn whose sock.fd the caller has to set.
func newUnownedConn(local *endpoint, peer netip.AddrPort) *Conn {
	c := &Conn{sock: socket{local: local}, in: inputBuffer{readSizeClass: sizeClass(initialReadSize)}}
	c.sock.setPeer(peer)
	return c
}

// Adopt returns a Conn for a duplicate of sc's descriptor, which must be a
// connected stream socket. The caller still has to close sc. The socket is put
// in non-blocking mode, which sc shares; its other options stay as they are.
// Closing the Conn leaves sc usable.
//
// The connection may already have been closed or reset: its unread input is still
// delivered. The kernel then no longer reports a TCP peer, so RemoteAddr is that of
// sc, or 0.0.0.0:0 if sc is not a net.Conn.
func Adopt(c *bartender.Context, sc syscall.Conn) (conn *Conn, err error) {
	err = adoptSocket(c, sc, unix.SOCK_STREAM, func(fd int) error {
		local, peer, err := getAdoptedAddrs(c, fd, sc)
		if err != nil {
			_ = config.Of(c).Kernel.Close(fd)
			return err
		}
		conn, err = newConn(local, fd, peer)
		if err == nil {
			conn.sock.fdExposed, conn.out.state = true, outputWritten
		}
		return err
	})
	return conn, wrapOpError(net.OpError{Op: "adopt"}, err)
}

// A connOwner implements bartender.Owner for a Conn, so that Conn does not export those
// methods.
type connOwner Conn

func (o *connOwner) Ready(ev bartender.Event) {
	switch c := (*Conn)(o); {
	case ev == bartender.Writable:
		c.out.stalled = false
		c.flush()
	case c.sock.isClosed():
		c.discardInput()
		c.advanceLinger()
	case c.lifecycle.state >= stateIdle:
		c.resumeFromIdle()
	default:
		c.checkHangUp()
	}
}

func (o *connOwner) Release(now bool) {
	c := (*Conn)(o)
	_ = c.close()
	if now {
		c.forceClose()
	}
}

// Context returns the Context that c belongs to.
func (c *Conn) Context() *bartender.Context { return c.sock.loop() }

// LocalAddr returns the local address.
func (c *Conn) LocalAddr() net.Addr { return c.sock.local.addr }

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() net.Addr { return c.sock.remoteAddr() }

// SetDeadline sets the read and the write deadline.
func (c *Conn) SetDeadline(t time.Time) error { return c.setDeadlines(t, dirRead, dirWrite) }

// SetReadDeadline makes blocked and later reads fail with bartender.ErrTimeout from time
// t. The zero time means no deadline. The connection stays usable, except that
// ServeRequests closes one that is between requests at t.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadlines(t, dirRead, dirRead) }

// SetWriteDeadline is SetReadDeadline for Write, Queue and Flush. Bytes that are already
// queued are still sent. ServeRequests closes a connection that is between requests at t
// only if it has output that the peer is not accepting.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadlines(t, dirWrite, dirWrite) }

func (c *Conn) setDeadlines(t time.Time, first, last direction) error {
	if !c.sock.onLoop() {
		return c.sock.doOnLoop("set", func() error { return c.setDeadlines(t, first, last) })
	}
	err := c.sock.setDeadlines(t, first, last)
	c.updateIdleAlarm()
	return c.sock.wrapError("set", err)
}

// SetIdleTimeout limits how long c waits for its peer, and overrides Handler.IdleTimeout.
// Zero means no timeout. A read that receives nothing for d fails with
// bartender.ErrTimeout. If the peer accepts no output for d, c is aborted with that error.
// It panics if d is negative.
func (c *Conn) SetIdleTimeout(d time.Duration) {
	if d < 0 {
		panic(fmt.Errorf("fibernet: negative idle timeout %v", d))
	}
	if !c.sock.onLoop() {
		c.sock.mustDoOnLoop(func() { c.SetIdleTimeout(d) })
		return
	}
	c.sock.ensureOptional().idleTimeout = d
	c.sock.interruptPoll(dirRead)
	c.resumeFromIdle() // the worker makes c idle again, with the new timeout
	if !c.sock.isClosed() {
		c.stopProgressTimer()
		c.startTimerIfStalled()
	}
}

// idleTimeout returns c's own idle timeout or else its server's. Zero means none.
func (c *Conn) idleTimeout() time.Duration {
	if timeout := c.sock.limits().idleTimeout; timeout != inheritIdleTimeout {
		return timeout
	}
	if s := c.server(); s != nil {
		return s.handler.IdleTimeout
	}
	return 0
}

// SetOption sets an integer socket option, such as unix.SO_SNDBUF.
func (c *Conn) SetOption(level, name, value int) error { return c.sock.setOption(level, name, value) }

// SyscallConn gives access to the descriptor. Reads and writes through it bypass the
// Conn's buffers and TLS. Once it has been used, the socket may have been passed to
// another process, so Close does not shut the connection down. SetOption sets an option
// without that effect.
func (c *Conn) SyscallConn() (syscall.RawConn, error) { return rawConn{&c.sock, c}, nil }
