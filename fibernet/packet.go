package fibernet

import (
	"cmp"
	"errors"
	"fmt"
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

// A PacketConn is a UDP socket, and implements net.PacketConn. A connected one, such as
// DialPacket returns, is also a net.Conn.
type PacketConn struct {
	sock   socket
	family int
	queue  packetQueue
}

// ListenPacket opens a socket as net.ListenPacket does, on "udp", "udp4" or "udp6". For a
// client, use port 0. It waits only in the cases in which Listen does.
func ListenPacket(c *bartender.Context, network, address string) (*PacketConn, error) {
	return ListenConfig{}.ListenPacket(c, network, address)
}

// ListenPacket is the function ListenPacket with lc's settings.
func (lc ListenConfig) ListenPacket(c *bartender.Context, network, address string) (*PacketConn, error) {
	opErr := net.OpError{Op: "listen", Net: network}
	if !isUDP(network) {
		return nil, wrapOpError(opErr, net.UnknownNetworkError(network))
	}
	p := new(PacketConn)
	fd, err := lc.bind(c, network, address)
	if err == nil {
		err = transferToLoop(c, fd, func(fd int) error { return p.takeOwnership(c, fd) })
	}
	if err != nil {
		return nil, wrapOpError(opErr, err)
	}
	return p, nil
}

// AdoptPacketConn returns a PacketConn for a duplicate of sc's descriptor, which
// must be a UDP socket, connected or not: one from net.ListenMulticastUDP, say, or
// an *os.File from socket activation. The caller still has to close sc. The socket
// is put in non-blocking mode, which sc shares.
func AdoptPacketConn(c *bartender.Context, sc syscall.Conn) (*PacketConn, error) {
	p := new(PacketConn)
	if err := adoptSocket(c, sc, unix.SOCK_DGRAM, func(fd int) error { return p.takeOwnership(c, fd) }); err != nil {
		return nil, wrapOpError(net.OpError{Op: "adopt"}, err)
	}
	return p, nil
}

// takeOwnership makes fd the descriptor of p, and closes fd on failure.
func (p *PacketConn) takeOwnership(loop *bartender.Context, fd int) error {
	kernel := config.Of(loop).Kernel
	addr, err := kernel.LocalAddr(fd)
	switch addr.(type) {
	case *syscall.SockaddrInet4:
		p.family = unix.AF_INET
	case *syscall.SockaddrInet6:
		p.family = unix.AF_INET6
	default:
		_ = kernel.Close(fd)
		return cmp.Or(os.NewSyscallError("getsockname", err), errors.New("not a UDP socket"))
	}
	p.sock.local = newEndpoint(loop, net.UDPAddrFromAddrPort(sys.AddrPortOf(addr)))
	if peer, err := kernel.PeerAddr(fd); err == nil {
		p.sock.local.peer = net.UDPAddrFromAddrPort(sys.AddrPortOf(peer))
	}
	p.queue.onTurnEnd = p.sendAtTurnEnd
	return p.sock.takeOwnership(fd, closeOnlyOwner(p.close))
}

// ReadFromAddrPort reads one datagram, and truncates it to len(b). It allocates nothing.
// An IPv4 sender has an IPv4 address, even on a dual-stack socket. Can wait.
func (p *PacketConn) ReadFromAddrPort(b []byte) (n int, from netip.AddrPort, err error) {
	s := &p.sock
	if !s.onLoop() {
		return p.readOffLoop(b)
	}
	if err := s.lock(dirRead); err != nil {
		return 0, from, s.wrapError("read", err)
	}
	defer s.unlock(dirRead)
	for retry := true; retry; {
		n, from, err = s.local.kernel.RecvFrom(s.fd.Number(), b)
		if err == nil && !from.IsValid() {
			err = unix.EAGAIN // no datagram: macOS returns this for a socket that has been shut down
		}
		retry, err = s.waitIfAgain(dirRead, s.recordSyscall(dirRead, "recvfrom", err))
	}
	return n, from, s.wrapError("read", err)
}

func (p *PacketConn) readOffLoop(b []byte) (n int, from netip.AddrPort, err error) {
	n, err = callOnLoop(&p.sock, "read", func() (n int, err error) {
		n, from, err = p.ReadFromAddrPort(b)
		return n, err
	})
	return n, from, err
}

// WriteToAddrPort sends b as one datagram. It allocates nothing. On a connected
// socket it fails with net.ErrWriteToConnected. Can wait.
func (p *PacketConn) WriteToAddrPort(b []byte, to netip.AddrPort) (int, error) {
	if !p.sock.onLoop() {
		return callOnLoop(&p.sock, "write", func() (int, error) { return p.WriteToAddrPort(b, to) })
	}
	err := p.checkDestination(to)
	if err == nil {
		err = p.send(b, to)
	}
	if err != nil {
		return 0, p.wrapWriteError(net.UDPAddrFromAddrPort(to), err)
	}
	return len(b), nil
}

func (p *PacketConn) checkDestination(to netip.AddrPort) error {
	switch {
	case p.RemoteAddr() != nil:
		return net.ErrWriteToConnected
	case !to.IsValid():
		return errMissingAddress
	case p.family == unix.AF_INET && !to.Addr().Unmap().Is4():
		return &net.AddrError{Err: "non-IPv4 address", Addr: to.Addr().String()}
	}
	return nil
}

func (p *PacketConn) wrapWriteError(to net.Addr, err error) error {
	return wrapOpError(net.OpError{Op: "write", Net: "udp", Source: p.LocalAddr(), Addr: to}, err)
}

// send flushes the queue, and then sends b to the address to, or to the connected peer if
// to is the zero AddrPort.
func (p *PacketConn) send(b []byte, to netip.AddrPort) (err error) {
	s := &p.sock
	if err := s.lock(dirWrite); err != nil {
		return err
	}
	defer s.unlock(dirWrite)
	if err := p.flushQueueLocked(); err != nil {
		return err
	}
	for retry := true; retry; {
		if to.IsValid() {
			err = s.local.kernel.SendTo(s.fd.Number(), p.family, b, to)
		} else {
			_, err = s.local.kernel.Send(s.fd.Number(), b)
		}
		retry, err = s.waitIfAgain(dirWrite, s.recordSyscall(dirWrite, "sendto", err))
	}
	return err
}

// Read is ReadFromAddrPort without the sender. On a connected socket, Read or Write fails
// once with ECONNREFUSED after a datagram was sent to a closed port. Can wait.
func (p *PacketConn) Read(b []byte) (int, error) {
	n, _, err := p.ReadFromAddrPort(b)
	return n, err
}

// Write sends b as one datagram to the peer of a connected socket. Can wait.
func (p *PacketConn) Write(b []byte) (int, error) {
	if !p.sock.onLoop() {
		return callOnLoop(&p.sock, "write", func() (int, error) { return p.Write(b) })
	}
	if err := p.send(b, netip.AddrPort{}); err != nil {
		return 0, p.sock.wrapError("write", err)
	}
	return len(b), nil
}

// ReadFrom is ReadFromAddrPort with a *net.UDPAddr. Can wait.
func (p *PacketConn) ReadFrom(b []byte) (int, net.Addr, error) {
	n, from, err := p.ReadFromAddrPort(b)
	if err != nil {
		return 0, nil, err
	}
	return n, net.UDPAddrFromAddrPort(from), nil
}

// WriteTo is WriteToAddrPort with a *net.UDPAddr, in which a missing IP means the local
// host. Can wait.
func (p *PacketConn) WriteTo(b []byte, to net.Addr) (int, error) {
	udp, ok := to.(*net.UDPAddr)
	if !ok {
		return 0, p.wrapWriteError(to, fmt.Errorf("address of type %T is not a *net.UDPAddr: %w", to, unix.EINVAL))
	}
	if udp == nil {
		return 0, p.wrapWriteError(nil, errMissingAddress)
	}
	addr, err := toAddrPort(p.family, udp)
	if err != nil {
		return 0, p.wrapWriteError(to, err)
	}
	return p.WriteToAddrPort(b, addr)
}

// Close sends the queued datagrams and closes the socket. Blocked and later calls fail
// with bartender.ErrClosed. It does not wait: if the send buffer is full, its error gives
// the number of dropped datagrams.
func (p *PacketConn) Close() error { return p.sock.doOnLoop("close", p.close) }

func (p *PacketConn) close() error {
	lossErr := p.closeQueue()
	p.sock.markClosed()
	return cmp.Or(p.sock.fd.Close(), lossErr)
}

// LocalAddr returns the local address.
func (p *PacketConn) LocalAddr() net.Addr { return p.sock.local.addr }

// RemoteAddr returns the peer's address, or nil unless the socket is connected.
func (p *PacketConn) RemoteAddr() net.Addr { return p.sock.local.peer }

// SetDeadline sets the read and the write deadline.
func (p *PacketConn) SetDeadline(t time.Time) error {
	return p.setDeadlines(t, dirRead, dirWrite)
}

// SetReadDeadline is as for a Conn.
func (p *PacketConn) SetReadDeadline(t time.Time) error {
	return p.setDeadlines(t, dirRead, dirRead)
}

// SetWriteDeadline is as for a Conn.
func (p *PacketConn) SetWriteDeadline(t time.Time) error {
	return p.setDeadlines(t, dirWrite, dirWrite)
}

func (p *PacketConn) setDeadlines(t time.Time, first, last direction) error {
	if !p.sock.onLoop() {
		return p.sock.doOnLoop("set", func() error { return p.setDeadlines(t, first, last) })
	}
	return p.sock.wrapError("set", p.sock.setDeadlines(t, first, last))
}

// SetOption is as for a Conn.
func (p *PacketConn) SetOption(level, name, value int) error {
	return p.sock.setOption(level, name, value)
}

// SyscallConn gives access to the descriptor, for socket options.
func (p *PacketConn) SyscallConn() (syscall.RawConn, error) { return rawConn{sock: &p.sock}, nil }
