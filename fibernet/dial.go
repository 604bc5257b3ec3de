package fibernet

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/sys"
	"golang.org/x/sys/unix"
)

// connectionAttemptDelay is how long connectAny waits for one address before it also tries
// the next.
const connectionAttemptDelay = 250 * time.Millisecond

// A Dialer has options for connecting. Dial uses the zero Dialer.
type Dialer struct {
	// Resolver resolves host and service names. Nil means net.DefaultResolver.
	Resolver *net.Resolver
	// LocalAddr, if not nil, is the source address: a *net.TCPAddr, *net.UDPAddr or
	// *net.UnixAddr, to match the network.
	LocalAddr net.Addr
	// Control, if not nil, is called on the loop for each socket before it is bound and
	// connected, like net.Dialer.Control. It can set options such as SO_MARK. TCP_NODELAY and
	// keep-alive are set after it.
	Control func(network, address string, c syscall.RawConn) error
}

// Dial connects to address on "tcp", "tcp4", "tcp6" or "unix", written as for net.Dial.
// Names are resolved off the loop. A name's addresses are tried in order, alternating
// between IPv6 and IPv4. Each attempt starts 250 ms after the previous one or as soon as
// that fails, and the first connection made is returned. Use Context.Timeout to limit the
// total time. Can wait.
func Dial(c *bartender.Context, network, address string) (*Conn, error) {
	return Dialer{}.Dial(c, network, address)
}

// Dial is the function Dial with d's settings. Can wait.
func (d Dialer) Dial(c *bartender.Context, network, address string) (*Conn, error) {
	return d.dialContext(context.Background(), c, network, address)
}

func (d Dialer) dialContext(ctx context.Context, c *bartender.Context, network, address string) (conn *Conn, err error) {
	err = dialOnLoop(ctx, c, network, func() (*socket, error) {
		conn, err = d.dial(c, network, address)
		if err != nil {
			return nil, err
		}
		return &conn.sock, nil
	})
	return conn, err
}

// DialPacket returns a socket on "udp", "udp4" or "udp6" that is connected to address,
// written as for net.Dial. It receives datagrams only from that peer. Can wait.
func DialPacket(c *bartender.Context, network, address string) (*PacketConn, error) {
	return Dialer{}.DialPacket(c, network, address)
}

// DialPacket is the function DialPacket with d's settings. Can wait.
func (d Dialer) DialPacket(c *bartender.Context, network, address string) (*PacketConn, error) {
	return d.dialPacketContext(context.Background(), c, network, address)
}

func (d Dialer) dialPacketContext(ctx context.Context, c *bartender.Context, network, address string) (*PacketConn, error) {
	p := new(PacketConn)
	err := dialOnLoop(ctx, c, network, func() (*socket, error) { return &p.sock, d.dialPacket(c, p, network, address) })
	if err != nil {
		return nil, err
	}
	return p, nil
}

// dialOnLoop runs dial in a fiber. If the caller is not on the loop, the new socket keeps
// the loop running until it is closed.
func dialOnLoop(ctx context.Context, c *bartender.Context, network string, dial func() (*socket, error)) error {
	offLoop := !c.OnLoop()
	err := c.Call(ctx, func() error {
		if err := c.Checkpoint(); err != nil {
			return err
		}
		s, err := dial()
		if err == nil && offLoop {
			s.holdLoop()
		}
		return err
	})
	return wrapOpError(net.OpError{Op: "dial", Net: network}, err)
}

func (d Dialer) dial(c *bartender.Context, network, address string) (*Conn, error) {
	if network == "unix" {
		return d.connectUnix(c, address)
	}
	if !isTCP(network) {
		return nil, net.UnknownNetworkError(network)
	}
	addrs, err := d.resolveAddrs(c, network, address)
	if err != nil {
		return nil, err
	}
	if len(addrs) == 1 {
		return d.connectTCP(c, network, addrs[0])
	}
	return d.connectAny(c, network, addrs)
}

// dialPacket connects p to the first resolved address for which connect succeeds.
func (d Dialer) dialPacket(c *bartender.Context, p *PacketConn, network, address string) error {
	if !isUDP(network) {
		return net.UnknownNetworkError(network)
	}
	addrs, err := d.resolveAddrs(c, network, address)
	if err != nil {
		return err
	}
	var firstErr error
	for _, addr := range addrs {
		fd, err := d.connectUDP(config.Of(c).Kernel, network, addr)
		if err == nil {
			return p.takeOwnership(c, fd)
		}
		firstErr = cmp.Or(firstErr, d.wrapError(network, net.UDPAddrFromAddrPort(addr), err))
	}
	return firstErr
}

func (d Dialer) wrapError(network string, to net.Addr, err error) error {
	return wrapOpError(net.OpError{Op: "dial", Net: network, Source: d.LocalAddr, Addr: to}, err)
}

// connectAny returns the first connection made, or else the first address's error.
func (d Dialer) connectAny(c *bartender.Context, network string, addrs []netip.AddrPort) (firstConn *Conn, err error) {
	errs := make([]error, len(addrs))
	_ = c.Group(func(g *bartender.Group) error {
		for i, addr := range addrs {
			attemptDone := bartender.NewChan[struct{}](c, 0)
			g.Go(func() error {
				defer attemptDone.Close()
				conn, err := d.connectTCP(c, network, addr)
				errs[i] = err
				if err == nil && firstConn != nil {
					conn.abort(nil)
				} else if err == nil {
					firstConn = conn
					g.Cancel()
				}
				return nil
			})
			err := c.Timeout(connectionAttemptDelay, func() error {
				_, err := attemptDone.Recv()
				return err
			})
			if err == bartender.ErrCanceled {
				break
			}
		}
		return nil
	})
	if firstConn != nil {
		return firstConn, nil
	}
	if err := c.Err(); err != nil {
		return nil, err
	}
	return nil, errs[0]
}

func (d Dialer) connectUDP(kernel sys.Kernel, network string, addr netip.AddrPort) (int, error) {
	r, err := d.newIPParams(network, addr)
	if err != nil {
		return -1, err
	}
	fd, err := d.openSocket(kernel, r)
	if err != nil {
		return -1, err
	}
	if err := kernel.Connect(fd, r.remoteAddr); err != nil {
		_ = kernel.Close(fd)
		return -1, os.NewSyscallError("connect", err)
	}
	return fd, nil
}

func (d Dialer) connectUnix(c *bartender.Context, path string) (*Conn, error) {
	r, err := d.newUnixParams(path)
	if err != nil {
		return nil, err
	}
	conn, err := d.connect(c, r)
	return conn, d.wrapError("unix", toUnixAddr(r.remoteAddr), err)
}

func (d Dialer) connectTCP(c *bartender.Context, network string, addr netip.AddrPort) (conn *Conn, err error) {
	r, err := d.newIPParams(network, addr)
	if err == nil {
		conn, err = d.connect(c, r)
	}
	if err == nil && sys.AddrPortOf(r.localAddr).Port() == 0 && conn.LocalAddr().(*net.TCPAddr).AddrPort() == conn.sock.peer() {
		conn.abort(nil) // TCP self-connect: with no listener, the ephemeral port can equal the target port
		err = os.NewSyscallError("connect", unix.ECONNREFUSED)
	}
	if err != nil {
		return nil, d.wrapError(network, net.TCPAddrFromAddrPort(addr), err)
	}
	return conn, nil
}

// connect makes a stream connection.
func (d Dialer) connect(c *bartender.Context, r dialParams) (*Conn, error) {
	fd, err := d.openSocket(config.Of(c).Kernel, r)
	if err != nil {
		return nil, err
	}
	conn, err := newConn(newEndpoint(c, nil), fd, netip.AddrPort{})
	if err != nil {
		return nil, err
	}
	if err := conn.sock.connect(r.remoteAddr); err != nil {
		_ = conn.close()
		return nil, err
	}
	if r.family != unix.AF_UNIX {
		sys.TuneTCP(config.Of(c).Kernel, fd)
	}
	return conn, nil
}

// openSocket returns a new socket with its options set, bound to any local address in r.
func (d Dialer) openSocket(kernel sys.Kernel, r dialParams) (int, error) {
	fd, err := kernel.Socket(r.family, r.socketType)
	if err != nil {
		return -1, os.NewSyscallError("socket", err)
	}
	ready := false
	defer func() {
		if !ready { // Control may also panic
			_ = kernel.Close(fd)
		}
	}()
	r.setDefaultOptions(kernel, fd)
	if d.Control != nil {
		network, address := r.controlArgs()
		if err := d.Control(network, address, unconnectedRawConn(fd)); err != nil {
			return -1, err
		}
	}
	if r.localAddr != nil {
		if err := kernel.Bind(fd, r.localAddr); err != nil {
			return -1, os.NewSyscallError("bind", err)
		}
	}
	ready = true
	return fd, nil
}

// An unconnectedRawConn is the syscall.RawConn that is passed to Dialer.Control.
type unconnectedRawConn int

func (s unconnectedRawConn) Control(fn func(fd uintptr)) error {
	fn(uintptr(s))
	return nil
}

func (unconnectedRawConn) Read(func(fd uintptr) bool) error  { return unix.ENOTCONN }
func (unconnectedRawConn) Write(func(fd uintptr) bool) error { return unix.ENOTCONN }

func (s *socket) connect(to syscall.Sockaddr) error {
	err := s.local.kernel.Connect(s.fd.Number(), to)
	if err != nil && err != unix.EINPROGRESS && err != unix.EINTR {
		return os.NewSyscallError("connect", err)
	}
	connectedImmediately := err == nil
	defer s.unlock(dirWrite)
	for retry := true; retry; {
		retry, err = s.waitIfAgain(dirWrite, s.checkConnected(to, connectedImmediately))
	}
	return err
}

// checkConnected returns EAGAIN while the connect is in progress. Writability can be
// spurious, so success means that getpeername returns an address or errDisconnected.
func (s *socket) checkConnected(to syscall.Sockaddr, connectedImmediately bool) error {
	fd, kernel := s.fd.Number(), s.local.kernel
	peer, peerErr := kernel.PeerAddr(fd)
	s.fd.Tried(bartender.Writable, peerErr == nil)
	if peerErr != nil {
		errno, err := kernel.Option(fd, unix.SOL_SOCKET, unix.SO_ERROR)
		switch {
		case err != nil:
			return os.NewSyscallError("getsockopt", err)
		case errno != 0:
			return os.NewSyscallError("connect", unix.Errno(errno))
		case !connectedImmediately && peerErr != errDisconnected:
			return unix.EAGAIN
		}
		peer = to
	}
	local, err := newConnectedEndpoint(s.loop(), fd, peer)
	if err != nil {
		return err
	}
	s.local, s.inputState = local, inputLikelyEmpty
	s.setPeer(sys.AddrPortOf(peer))
	return nil
}
