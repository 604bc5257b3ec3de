package fibernet

import (
	"errors"
	"math"
	"net"
	"net/netip"
	"os"
	"strconv"
	"syscall"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/sys"
	"golang.org/x/sys/unix"
)

// toStreamAddr converts the address of a stream socket.
func toStreamAddr(sa syscall.Sockaddr) net.Addr {
	if _, isUnix := sa.(*syscall.SockaddrUnix); isUnix {
		return toUnixAddr(sa)
	}
	return net.TCPAddrFromAddrPort(sys.AddrPortOf(sa))
}

// toUnixAddr converts a Unix socket address. If sa is nil, the result has an empty Name.
func toUnixAddr(sa syscall.Sockaddr) net.Addr {
	addr := &net.UnixAddr{Net: "unix"}
	if sa, isUnix := sa.(*syscall.SockaddrUnix); isUnix {
		addr.Name = sa.Name
	}
	return addr
}

// getAdoptedAddrs returns the local endpoint and the peer address of fd, a duplicate of sc.
// The socket may have been reset or closed in both directions, with input left to read.
func getAdoptedAddrs(loop *bartender.Context, fd int, sc syscall.Conn) (*endpoint, netip.AddrPort, error) {
	peer, err := config.Of(loop).Kernel.PeerAddr(fd)
	disconnected := err == errDisconnected || err == unix.ENOTCONN && sys.IsDisconnected(fd)
	if err != nil && !disconnected {
		return nil, netip.AddrPort{}, os.NewSyscallError("getpeername", err)
	}
	local, err := newConnectedEndpoint(loop, fd, peer)
	if err != nil {
		return nil, netip.AddrPort{}, err
	}
	if disconnected && local.peer == nil {
		return local, getCachedTCPPeer(sc), nil
	}
	return local, sys.AddrPortOf(peer), nil
}

// getCachedTCPPeer returns the peer address that sc recorded while it was connected, or
// 0.0.0.0:0 if it has none, so that Conn.RemoteAddr is never nil.
func getCachedTCPPeer(sc syscall.Conn) netip.AddrPort {
	if conn, ok := sc.(net.Conn); ok {
		if addr, ok := conn.RemoteAddr().(*net.TCPAddr); ok && addr != nil {
			return netip.AddrPortFrom(addr.AddrPort().Addr().Unmap(), uint16(addr.Port))
		}
	}
	return netip.AddrPortFrom(netip.IPv4Unspecified(), 0)
}

// errDisconnected is the error of getpeername on macOS for a connection that is closed in
// both directions, as a Unix connection is after its peer closes. Unread input may remain.
const errDisconnected = unix.EINVAL

// newConnectedEndpoint returns the local endpoint of fd, which is connected to peer.
func newConnectedEndpoint(loop *bartender.Context, fd int, peer syscall.Sockaddr) (*endpoint, error) {
	addr, err := config.Of(loop).Kernel.LocalAddr(fd)
	if err != nil {
		return nil, os.NewSyscallError("getsockname", err)
	}
	local := newEndpoint(loop, toStreamAddr(addr))
	if _, isUnix := addr.(*syscall.SockaddrUnix); isUnix {
		local.peer = toUnixAddr(peer)
	}
	return local, nil
}

// toAddrPort converts a for a socket of the given family. As in package net, a missing IP
// or 0.0.0.0 means the family's unspecified address.
func toAddrPort(family int, a *net.UDPAddr) (netip.AddrPort, error) {
	ip, valid := netip.AddrFromSlice(a.IP)
	ip = ip.Unmap()
	unspecified := len(a.IP) == 0 || ip == netip.IPv4Unspecified()
	switch {
	case unspecified && family == unix.AF_INET:
		ip = netip.IPv4Unspecified()
	case unspecified:
		ip = netip.IPv6Unspecified()
	case family == unix.AF_INET && !ip.Is4():
		return netip.AddrPort{}, &net.AddrError{Err: "non-IPv4 address", Addr: a.IP.String()}
	case !valid:
		return netip.AddrPort{}, &net.AddrError{Err: "non-IPv6 address", Addr: a.IP.String()}
	}
	if a.Port < 0 || a.Port > math.MaxUint16 {
		return netip.AddrPort{}, &net.AddrError{Err: "invalid port", Addr: strconv.Itoa(a.Port)}
	}
	return netip.AddrPortFrom(ip.WithZone(a.Zone), uint16(a.Port)), nil
}

// adoptSocket passes a non-blocking duplicate of sc's descriptor to takeOwnership. It
// fails unless the socket's type is socketType.
func adoptSocket(loop *bartender.Context, sc syscall.Conn, socketType int, takeOwnership func(fd int) error) error {
	if sc == nil {
		return errors.New("nil syscall.Conn")
	}
	fd, err := config.Of(loop).Kernel.Adopt(sc, socketType)
	if err != nil {
		return err
	}
	return transferToLoop(loop, fd, takeOwnership)
}

// transferToLoop calls takeOwnership(fd) through loop.Do. If Do fails without calling it,
// transferToLoop closes fd.
func transferToLoop(loop *bartender.Context, fd int, takeOwnership func(fd int) error) error {
	called := false
	err := loop.Do(func() error {
		called = true
		return takeOwnership(fd)
	})
	if !called {
		_ = config.Of(loop).Kernel.Close(fd)
	}
	return err
}
