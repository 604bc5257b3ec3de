package sys

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"syscall"
	"unsafe"

	"github.com/bartender/bartender/internal/race"
	"golang.org/x/sys/unix"
)

// The most frequent calls use RawSyscall, which does not notify the Go scheduler. That is safe
// because their flags make them non-blocking. The race detector does not observe them either,
// so they are annotated through package race.

// InheritsOptions is true if an accepted socket inherits the TCP options of its listener.
var InheritsOptions = !OnGVisor

// AllowsNoEscapeBuffers is true if SendBuffers accepts slices that were passed through
// NoEscape.
const AllowsNoEscapeBuffers = true

func sendFlags() int { return unix.MSG_DONTWAIT | unix.MSG_NOSIGNAL }

func convertSyscallResult(n, _ uintptr, errno unix.Errno) (int, error) {
	switch errno {
	case 0:
		return int(n), nil
	case unix.EAGAIN:
		return 0, unix.EAGAIN // a constant, which needs no conversion at run time
	}
	return 0, errno
}

// Recv implements Kernel.
func (*System) Recv(fd int, p []byte) (int, error) {
	n, err := convertSyscallResult(syscall.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd),
		uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)), unix.MSG_DONTWAIT, 0, 0))
	if err == nil {
		race.AnnotateReceive(fd, p[:n])
	}
	return n, err
}

// Send implements Kernel.
func (k *System) Send(fd int, p []byte) (int, error) {
	if OnGVisor && needsChunking(fd, p) {
		return k.sendChunks(fd, p)
	}
	race.AnnotateSend(p)
	return convertSyscallResult(syscall.RawSyscall6(unix.SYS_SENDTO, uintptr(fd),
		uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)), uintptr(sendFlags()), 0, 0))
}

// SendBuffers implements Kernel.
func (k *System) SendBuffers(fd int, parts [][]byte) (int, error) {
	if OnGVisor && needsChunking(fd, parts...) {
		return k.sendChunks(fd, parts...)
	}
	var vectors [MaxSendBuffers]unix.Iovec
	for i, part := range parts {
		vectors[i] = newIovec(part)
		race.AnnotateSend(part)
	}
	header := unix.Msghdr{Iov: &vectors[0]}
	header.SetIovlen(len(parts))
	return convertSyscallResult(syscall.RawSyscall(unix.SYS_SENDMSG, uintptr(fd), uintptr(unsafe.Pointer(&header)), uintptr(sendFlags())))
}

// A rawSockaddr stores a sockaddr_in or a sockaddr_in6.
type rawSockaddr struct {
	family uint16
	port   [2]byte
	ip4    [4]byte // the flow label, for IPv6
	ip6    [16]byte
	zone   uint32
}

func newRawSockaddr(a netip.AddrPort, family int) rawSockaddr {
	raw := rawSockaddr{family: uint16(family)}
	binary.BigEndian.PutUint16(raw.port[:], a.Port())
	if family == unix.AF_INET {
		raw.ip4 = a.Addr().As4()
	} else {
		raw.ip6, raw.zone = a.Addr().As16(), lookupZoneIndex(a.Addr().Zone())
	}
	return raw
}

func (r *rawSockaddr) addrPort() netip.AddrPort {
	port := binary.BigEndian.Uint16(r.port[:])
	switch r.family {
	case unix.AF_INET:
		return netip.AddrPortFrom(netip.AddrFrom4(r.ip4), port)
	case unix.AF_INET6:
		return newAddrPort6(r.ip6, r.zone, port)
	}
	return netip.AddrPort{}
}

// Accept implements Kernel.
func (*System) Accept(listener int) (int, netip.AddrPort, error) {
	ensureNonblocking(listener)
	peer, size := rawSockaddr{}, uint32(unix.SizeofSockaddrInet6)
	fd, err := convertSyscallResult(syscall.Syscall6(unix.SYS_ACCEPT4, uintptr(listener), uintptr(unsafe.Pointer(&peer)),
		uintptr(unsafe.Pointer(&size)), unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0, 0))
	return fd, peer.addrPort(), err
}

// RecvFrom implements Kernel.
func (*System) RecvFrom(fd int, p []byte) (int, netip.AddrPort, error) {
	from, size := rawSockaddr{}, uint32(unix.SizeofSockaddrInet6)
	n, err := convertSyscallResult(syscall.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd),
		uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)), unix.MSG_DONTWAIT,
		uintptr(unsafe.Pointer(&from)), uintptr(unsafe.Pointer(&size))))
	if err == nil {
		race.AnnotateReceive(fd, p[:n])
	}
	return n, from.addrPort(), err
}

// SendTo implements Kernel.
func (*System) SendTo(fd, family int, p []byte, to netip.AddrPort) error {
	raw := newRawSockaddr(to, family)
	race.AnnotateSend(p)
	_, err := convertSyscallResult(syscall.RawSyscall6(unix.SYS_SENDTO, uintptr(fd),
		uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)), uintptr(sendFlags()),
		uintptr(unsafe.Pointer(&raw)), unix.SizeofSockaddrInet6))
	return err
}

// Socket implements Kernel.
func (*System) Socket(family, socketType int) (int, error) {
	return unix.Socket(family, socketType|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
}

func keepAliveOptions() []int {
	return []int{unix.TCP_KEEPIDLE, unix.TCP_KEEPINTVL, unix.TCP_KEEPCNT}
}

// Unacknowledged implements Kernel.
func (k *System) Unacknowledged(fd int) int {
	if OnGVisor {
		return k.estimateUnacknowledged(fd)
	}
	n, err := unix.IoctlGetUint32(fd, unix.SIOCOUTQ)
	if err != nil {
		return -1
	}
	return int(n)
}

// SplicePipe implements Kernel.
func (*System) SplicePipe(size int) (r, w int, err error) {
	if OnGVisor { // its splice can corrupt a stream
		return -1, -1, errors.ErrUnsupported
	}
	r, w, err = Pipe()
	if err == nil {
		_, _ = unix.FcntlInt(uintptr(w), unix.F_SETPIPE_SZ, size) // the default capacity also works
	}
	return r, w, err
}

// SpliceIn implements Kernel.
func (*System) SpliceIn(socket, pipe, n int) (int, error) { return splice(socket, pipe, n) }

// SpliceOut implements Kernel.
func (*System) SpliceOut(pipe, socket, n int) (int, error) { return splice(pipe, socket, n) }

// splice does not block as long as the socket is in non-blocking mode.
func splice(from, to, n int) (int, error) {
	return convertSyscallResult(syscall.RawSyscall6(unix.SYS_SPLICE, uintptr(from), 0, uintptr(to), 0, uintptr(n), unix.SPLICE_F_NONBLOCK))
}

// Kqueue implements Kernel.
func (*System) Kqueue() (Kqueue, error) { return nil, errors.ErrUnsupported }
