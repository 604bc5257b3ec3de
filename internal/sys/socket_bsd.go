//go:build !linux

package sys

import (
	"errors"
	"net/netip"
	"runtime"
	"syscall"

	"github.com/bartender/bartender/internal/race"
	"golang.org/x/sys/unix"
)

// InheritsOptions is true if an accepted socket inherits the TCP options of its listener.
const InheritsOptions = false

// AllowsNoEscapeBuffers is true if SendBuffers accepts slices that were passed through
// NoEscape.
const AllowsNoEscapeBuffers = false

// sendFlags returns the flags that make a send non-blocking. SIGPIPE needs no flag, because Go
// ignores it except on standard output and standard error.
func sendFlags() int {
	if runtime.GOOS == "darwin" {
		const msgNBIO = 0x20000 // MSG_NBIO: send on macOS ignores MSG_DONTWAIT
		return unix.MSG_DONTWAIT | msgNBIO
	}
	return unix.MSG_DONTWAIT
}

// raceAnnotationFD is the target of the zero-length read in race.AnnotateReceive. On these
// systems, that read could discard a datagram if it used the socket. It is open only if
// race.Enabled.
var raceAnnotationFD = func() (fd int) {
	if race.Enabled {
		fd, _ = unix.Open("/dev/null", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	}
	return fd
}()

// Recv implements Kernel. It uses recvfrom with MSG_DONTWAIT instead of read, so it does not
// block even if O_NONBLOCK was cleared through another descriptor of the socket.
func (*System) Recv(fd int, p []byte) (int, error) {
	n, _, err := syscall.Recvfrom(fd, p[:min(len(p), maxTransferSize)], unix.MSG_DONTWAIT)
	if err != nil {
		return 0, err
	}
	race.AnnotateReceive(raceAnnotationFD, p[:n])
	return n, nil
}

// Send implements Kernel.
func (*System) Send(fd int, p []byte) (int, error) {
	race.AnnotateSend(p)
	return clampCount(syscall.SendmsgN(fd, p[:min(len(p), maxTransferSize)], nil, nil, sendFlags()))
}

// SendBuffers implements Kernel.
func (*System) SendBuffers(fd int, parts [][]byte) (int, error) {
	return clampCount(unix.SendmsgBuffers(fd, parts, nil, nil, sendFlags()))
}

// Accept implements Kernel.
func (*System) Accept(listener int) (int, netip.AddrPort, error) {
	ensureNonblocking(listener)
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fd, sa, err := syscall.Accept(listener)
	if err == nil {
		setNonblockCloseOnExec(fd)
	}
	return fd, AddrPortOf(sa), err
}

// RecvFrom implements Kernel.
func (*System) RecvFrom(fd int, p []byte) (int, netip.AddrPort, error) {
	n, sa, err := syscall.Recvfrom(fd, p, unix.MSG_DONTWAIT)
	return max(n, 0), AddrPortOf(sa), err
}

// SendTo implements Kernel.
func (*System) SendTo(fd, family int, p []byte, to netip.AddrPort) error {
	return syscall.Sendto(fd, p, sendFlags(), SockaddrOf(to, family))
}

// RecvBatch implements Kernel.
func (k *System) RecvBatch(fd int, batch []Datagram) (int, error) { return RecvFirst(k, fd, batch) }

// SendBatch implements Kernel.
func (k *System) SendBatch(fd, family int, batch []Datagram) (int, error) {
	return SendFirst(k, fd, family, batch)
}

// Socket implements Kernel.
func (*System) Socket(family, socketType int) (int, error) {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fd, err := unix.Socket(family, socketType, 0)
	if err == nil {
		setNonblockCloseOnExec(fd)
	}
	return fd, err
}

// keepAliveOptions returns TCP_KEEPIDLE (TCP_KEEPALIVE on macOS), TCP_KEEPINTVL and
// TCP_KEEPCNT. It returns nil on OpenBSD, which lacks them, and on DragonFly, which uses other
// units.
func keepAliveOptions() []int {
	switch runtime.GOOS {
	case "darwin":
		return []int{0x10, 0x101, 0x102}
	case "freebsd":
		return []int{0x100, 0x200, 0x400}
	case "netbsd":
		return []int{3, 5, 6}
	}
	return nil
}

// Unacknowledged implements Kernel. TCP keeps output in the send buffer until it is
// acknowledged, and each system has a different call that returns the buffer's usage.
func (*System) Unacknowledged(fd int) int {
	const (
		soNWrite         = 0x1024
		fioNWriteFreeBSD = 0x40046677 // _IOR('f', 119, int)
		fioNWriteNetBSD  = 0x40046679 // _IOR('f', 121, int)
	)
	var n int
	var err error
	switch runtime.GOOS {
	case "darwin":
		n, err = unix.GetsockoptInt(fd, unix.SOL_SOCKET, soNWrite)
	case "freebsd":
		n, err = unix.IoctlGetInt(fd, fioNWriteFreeBSD)
	case "netbsd":
		n, err = unix.IoctlGetInt(fd, fioNWriteNetBSD)
	default:
		n, err = getSendBufferUsage(fd)
	}
	if err != nil {
		return -1
	}
	return n
}

// getSendBufferUsage returns SO_SNDBUF minus the free space that EVFILT_WRITE reports. The
// filter generates no event while the buffer is nearly full, which counts as no free space.
func getSendBufferUsage(fd int) (int, error) {
	size, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF)
	if err != nil {
		return 0, err
	}
	queue, err := unix.Kqueue()
	if err != nil {
		return 0, err
	}
	defer unix.Close(queue)
	var change, event [1]unix.Kevent_t
	unix.SetKevent(&change[0], fd, unix.EVFILT_WRITE, unix.EV_ADD)
	_, err = unix.Kevent(queue, change[:], event[:], new(unix.Timespec))
	if event[0].Flags&unix.EV_ERROR != 0 {
		err = unix.Errno(event[0].Data)
	}
	return max(size-int(event[0].Data), 0), err
}

// SplicePipe implements Kernel. Only Linux can splice.
func (*System) SplicePipe(int) (r, w int, err error) { return -1, -1, errors.ErrUnsupported }

// SpliceIn implements Kernel.
func (*System) SpliceIn(_, _, _ int) (int, error) { return 0, errors.ErrUnsupported }

// SpliceOut implements Kernel.
func (*System) SpliceOut(_, _, _ int) (int, error) { return 0, errors.ErrUnsupported }
