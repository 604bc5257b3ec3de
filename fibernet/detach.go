package fibernet

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/bartender/bartender"
)

// A Detached is a connection that belongs to no Context, with its buffered input. Any
// goroutine may use it. Once Attach has succeeded, or NetConn or Close has been called,
// all three return bartender.ErrClosed.
type Detached struct {
	// Value is the Conn's Value.
	Value any

	local       *endpoint
	peer        netip.AddrPort
	input       []byte
	readErr     error // follows input; the kernel reports a reset only once
	outputState outputState
	fdExposed   bool
	limits      limits
	deadlines   [2]time.Time

	mu sync.Mutex
	fd int // -1 after takeFD
}

// Detach flushes c and removes its socket from the Context, without losing data. Calls on
// c then fail with ErrDetached, which is also passed to Handler.Close. It waits for a read
// that is in progress. A TLS connection cannot be detached. If Detach fails, c is
// unchanged. Can wait.
func (c *Conn) Detach() (*Detached, error) {
	if !c.sock.onLoop() {
		return callOnLoop(&c.sock, "detach", c.Detach)
	}
	if err := c.lockInput(); err != nil {
		return nil, c.sock.wrapError("detach", err)
	}
	defer c.sock.unlock(dirRead)
	if err := c.prepareToDetach(); err != nil {
		return nil, c.sock.wrapError("detach", err)
	}
	d := c.disown()
	c.completeDetach()
	return d, nil
}

// disown removes c's descriptor from the Context, and returns it with a copy of c's state.
func (c *Conn) disown() *Detached {
	s := &c.sock
	d := &Detached{
		Value: c.Value, local: s.local, peer: s.peer(), input: c.in.cloneBytes(), outputState: c.out.state, fdExposed: s.fdExposed,
		readErr: s.firstError(dirRead), limits: *s.limits(), deadlines: [...]time.Time{s.deadline(dirRead), s.deadline(dirWrite)},
	}
	d.fd, _ = s.fd.Disown() // cannot fail, since c is open
	return d
}

// completeDetach closes c after disown.
func (c *Conn) completeDetach() {
	if !c.sock.isClosed() {
		c.in.consume(c.in.len())
		c.sock.ensureFailure().closeCause = ErrDetached
		c.markClosed()
	}
	c.releaseFD()
}

func (c *Conn) prepareToDetach() error {
	if c.tls() != nil {
		return errors.New("a connection under TLS cannot be detached")
	}
	c.receivePublished()
	for !c.out.isEmpty() { // other fibers may queue more during a Flush
		if err := c.Flush(); err != nil {
			return err
		}
	}
	c.flush() // sends a FIN that CloseWrite requested
	if c.sock.isClosed() {
		return c.sock.closedErr()
	}
	if err := c.sock.firstError(dirRead); err != nil && c.in.len() == 0 {
		return err
	}
	return c.sock.firstError(dirWrite)
}

func (d *Detached) takeFD() (fd int, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.fd < 0 {
		return -1, bartender.ErrClosed
	}
	fd, d.fd = d.fd, -1
	return fd, nil
}

// Attach returns the connection as a Conn of c. If it fails, d is unchanged.
func (d *Detached) Attach(c *bartender.Context) (conn *Conn, err error) {
	err = c.Do(func() error {
		conn, err = d.attach(d.local.cloneForLoop(c))
		return err
	})
	return conn, wrapOpError(net.OpError{Op: "attach"}, err)
}

func (e *endpoint) cloneForLoop(loop *bartender.Context) *endpoint {
	local := newEndpoint(loop, e.addr)
	local.peer = e.peer
	return local
}

func (d *Detached) attach(local *endpoint) (*Conn, error) {
	fd, err := d.takeFD()
	if err != nil {
		return nil, err
	}
	c := newUnownedConn(local, d.peer)
	if c.sock.fd, err = local.loop.Own(fd, (*connOwner)(c)); err != nil {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.fd = fd
		return nil, err
	}
	c.Value, c.out.state, c.sock.fdExposed = d.Value, d.outputState, d.fdExposed
	c.in.appendBytes(d.input)
	if d.readErr != nil {
		c.sock.endInput(d.readErr)
	}
	if d.limits != defaultLimits {
		c.sock.ensureOptional().limits = d.limits
	}
	for dir, deadline := range d.deadlines {
		_ = c.sock.setDeadlines(deadline, direction(dir), direction(dir)) // c is open
	}
	return c, nil
}

// NetConn converts the connection to one of package net, with no deadlines. Its first
// reads return the buffered input. It has a CloseWrite method.
func (d *Detached) NetConn() (net.Conn, error) {
	fd, err := d.takeFD()
	if err != nil {
		return nil, wrapOpError(net.OpError{Op: "file"}, err)
	}
	file := os.NewFile(uintptr(fd), "detached connection")
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil || len(d.input) == 0 && conn.RemoteAddr() != nil {
		return conn, err
	}
	remote := d.local.peer
	if d.peer.IsValid() {
		remote = net.TCPAddrFromAddrPort(d.peer)
	}
	return &prefixedConn{halfCloser: conn.(halfCloser), remote: remote, prefix: d.input, readErr: d.readErr}, nil
}

// Close closes the connection.
func (d *Detached) Close() error {
	fd, err := d.takeFD()
	if err == nil {
		err = os.NewSyscallError("close", d.local.kernel.Close(fd))
	}
	return wrapOpError(net.OpError{Op: "close"}, err)
}

type halfCloser interface {
	net.Conn
	CloseWrite() error
}

// A prefixedConn is a net.Conn whose reads return prefix first.
type prefixedConn struct {
	halfCloser
	remote  net.Addr // net.FileConn finds none once the connection is closed or reset
	readErr error    // if not nil, the result of every Read after prefix
	mu      sync.Mutex
	prefix  []byte
}

func (c *prefixedConn) RemoteAddr() net.Addr { return c.remote }

func (c *prefixedConn) Read(p []byte) (int, error) {
	c.mu.Lock()
	n := takePrefix(p, &c.prefix)
	c.mu.Unlock()
	if n > 0 {
		return n, nil
	}
	if c.readErr != nil {
		return 0, wrapOpError(net.OpError{Op: "read", Net: c.remote.Network(), Source: c.LocalAddr(), Addr: c.remote}, c.readErr)
	}
	return c.halfCloser.Read(p)
}
