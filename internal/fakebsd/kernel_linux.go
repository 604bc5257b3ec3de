package fakebsd

import (
	"net/netip"
	"sync"
	"syscall"

	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/sys"
	"golang.org/x/sys/unix"
)

// Option wraps a Context's kernel to provide a Kqueue and these behaviours of macOS:
//
//   - Once a connection is closed in both directions, as a Unix socket is when its
//     peer closes, getpeername and setsockopt fail with EINVAL.
//   - A write after a reset fails with EPIPE, and leaves ECONNRESET for a read.
//   - A UDP socket that has been shut down returns 0 bytes and no address from every read.
func Option(c *config.Config) { c.Kernel = &bsdKernel{Kernel: c.Kernel} }

type bsdKernel struct {
	sys.Kernel
	pendingResets sync.Map // descriptors whose ECONNRESET a write consumed, for Recv to return
}

func (*bsdKernel) Kqueue() (sys.Kqueue, error) { return OpenKqueue() }

// isDisconnected reports whether fd was connected and is now closed in both directions.
// POLLHUP is not sufficient, because Linux also sets it for a socket that was never connected.
func isDisconnected(fd int) bool {
	const disconnected = unix.POLLHUP | unix.POLLRDHUP
	return pollFD(fd, unix.POLLRDHUP)&disconnected == disconnected
}

func (k *bsdKernel) PeerAddr(fd int) (syscall.Sockaddr, error) {
	if isDisconnected(fd) {
		return nil, unix.EINVAL
	}
	return k.Kernel.PeerAddr(fd)
}

func (k *bsdKernel) SetOption(fd, level, name, value int) error {
	if isDisconnected(fd) {
		return unix.EINVAL
	}
	return k.Kernel.SetOption(fd, level, name, value)
}

func (k *bsdKernel) Send(fd int, p []byte) (int, error) {
	n, err := k.Kernel.Send(fd, p)
	return n, k.translateWriteError(fd, err)
}

func (k *bsdKernel) SendBuffers(fd int, parts [][]byte) (int, error) {
	n, err := k.Kernel.SendBuffers(fd, parts)
	return n, k.translateWriteError(fd, err)
}

func (k *bsdKernel) translateWriteError(fd int, err error) error {
	if err != unix.ECONNRESET {
		return err
	}
	k.pendingResets.Store(fd, true)
	return unix.EPIPE
}

func (k *bsdKernel) Recv(fd int, p []byte) (int, error) {
	n, err := k.Kernel.Recv(fd, p)
	if n > 0 || err != nil {
		return n, err
	}
	if _, reset := k.pendingResets.LoadAndDelete(fd); reset {
		return 0, unix.ECONNRESET
	}
	return 0, nil
}

func (k *bsdKernel) RecvFrom(fd int, p []byte) (int, netip.AddrPort, error) {
	n, from, err := k.Kernel.RecvFrom(fd, p)
	if err == unix.EAGAIN && pollFD(fd, unix.POLLRDHUP)&unix.POLLRDHUP != 0 {
		return 0, netip.AddrPort{}, nil
	}
	return n, from, err
}

func (k *bsdKernel) RecvBatch(fd int, batch []sys.Datagram) (int, error) {
	return sys.RecvFirst(k, fd, batch)
}

func (k *bsdKernel) SendBatch(fd, family int, batch []sys.Datagram) (int, error) {
	return sys.SendFirst(k, fd, family, batch)
}

func (k *bsdKernel) Close(fd int) error {
	k.pendingResets.Delete(fd)
	return k.Kernel.Close(fd)
}
