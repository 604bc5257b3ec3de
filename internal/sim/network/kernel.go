package network

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"syscall"

	"github.com/bartender/bartender/internal/sim/sched"
	"github.com/bartender/bartender/internal/sys"
)

// firstFD is above the descriptors that a test has open, so a real descriptor is not mistaken
// for a simulated one, and a real system call on a simulated one fails.
const firstFD = 2000

var errRealDescriptor = fmt.Errorf("package sim does not support real file descriptors: %w", syscall.EBADF)

// A Kernel is the descriptor table of one process.
type Kernel struct {
	host            *Host
	process         *sched.Process
	sockets         []*socket // indexed by fd-firstFD
	lowestFreeIndex int
}

// NewKernel returns the Kernel of the process p on h. After p is killed, its calls fail and have
// no effect.
func (h *Host) NewKernel(p *sched.Process) *Kernel { return &Kernel{host: h, process: p} }

// CloseAll closes every descriptor, as process exit does.
func (k *Kernel) CloseAll() {
	for _, s := range k.sockets {
		if s != nil {
			s.close()
		}
	}
	k.host.network.flushLoopback()
}

// ResetAll resets every connection of h, and drops the output that they have not sent.
func (h *Host) ResetAll() { h.forEachStreamTo(nil, (*stream).abort) }

// SocketName returns the name of the socket fd as the trace shows it, or "" if fd is not open.
func (k *Kernel) SocketName(fd int) string {
	s, err := k.lookupSocket(fd)
	if err != nil {
		return ""
	}
	return s.name
}

func (k *Kernel) lock() { k.host.network.scheduler.Lock() }

func (k *Kernel) unlock() {
	k.host.network.flushLoopback()
	k.host.network.scheduler.Unlock()
}

func (k *Kernel) lookupSocket(fd int) (*socket, error) {
	switch i := fd - firstFD; {
	case k.process.Killed():
		return nil, sched.ErrKilled
	case fd >= 0 && i < 0:
		return nil, errRealDescriptor
	case i < 0 || i >= len(k.sockets) || k.sockets[i] == nil:
		return nil, syscall.EBADF
	default:
		return k.sockets[i], nil
	}
}

func (k *Kernel) openSocket(family, socketType int) *socket {
	for k.lowestFreeIndex < len(k.sockets) && k.sockets[k.lowestFreeIndex] != nil {
		k.lowestFreeIndex++
	}
	if k.lowestFreeIndex == len(k.sockets) {
		k.sockets = append(k.sockets, nil)
	}
	s := &socket{kernel: k, fd: firstFD + k.lowestFreeIndex, family: family, socketType: socketType, options: map[optionKey]int{}}
	s.sendBufferSize, s.receiveBufferSize = defaultBufferSize, defaultBufferSize
	k.sockets[k.lowestFreeIndex] = s
	return s
}

// withSocket calls fn with the socket of fd, under the lock.
func (k *Kernel) withSocket(fd int, fn func(*socket) error) error {
	k.lock()
	defer k.unlock()
	s, err := k.lookupSocket(fd)
	if err != nil {
		return err
	}
	return fn(s)
}

// withStream is withSocket for a connected stream socket. Otherwise it returns ENOTCONN.
func (k *Kernel) withStream(fd int, fn func(*stream) (int, error)) (n int, err error) {
	err = k.withSocket(fd, func(s *socket) error {
		if s.stream == nil {
			return syscall.ENOTCONN
		}
		n, err = fn(s.stream)
		return err
	})
	return n, err
}

// Check implements sys.Kernel.
func (k *Kernel) Check(fd int) error { return k.withSocket(fd, func(*socket) error { return nil }) }

// Ready implements sys.Kernel.
func (k *Kernel) Ready(fd int, ev sys.Events) bool {
	var ready sys.Events
	err := k.withSocket(fd, func(s *socket) error {
		ready = s.readiness()
		return nil
	})
	return err != nil || ready&ev != 0
}

// Read implements sys.Kernel.
func (k *Kernel) Read(fd int, p []byte, _ *sys.FileHint) (int, error) {
	n, err := k.Recv(fd, p)
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	return n, err
}

// Write implements sys.Kernel.
func (k *Kernel) Write(fd int, p []byte, _ *sys.FileHint) (int, error) { return k.Send(fd, p) }

// Close implements sys.Kernel.
func (k *Kernel) Close(fd int) error {
	return k.withSocket(fd, func(s *socket) error {
		k.host.recordEvent("closes", s.name)
		s.close()
		return nil
	})
}

// Socket implements sys.Kernel.
func (k *Kernel) Socket(family, socketType int) (int, error) {
	k.lock()
	defer k.unlock()
	if k.process.Killed() {
		return -1, sched.ErrKilled
	}
	return k.openSocket(family, socketType).fd, nil
}

// Accept implements sys.Kernel.
func (k *Kernel) Accept(listener int) (fd int, peer netip.AddrPort, err error) {
	err = k.withSocket(listener, func(l *socket) error {
		if !l.listening {
			return syscall.EINVAL
		}
		if len(l.acceptQueue) == 0 {
			return syscall.EAGAIN
		}
		s := k.openSocket(l.family, l.socketType)
		maps.Copy(s.options, l.options)
		s.attachStream(l.acceptQueue[0])
		s.unixPath = l.unixPath
		l.acceptQueue[0] = nil
		l.acceptQueue = l.acceptQueue[1:]
		k.host.recordEvent("accepts", s.name)
		fd, peer = s.fd, s.stream.remoteAddr
		return nil
	})
	return fd, peer, err
}

// Connect implements sys.Kernel.
func (k *Kernel) Connect(fd int, to syscall.Sockaddr) error {
	return k.withSocket(fd, func(s *socket) error {
		if s.stream != nil || s.listening {
			return syscall.EISCONN
		}
		if path, ok := to.(*syscall.SockaddrUnix); ok {
			return s.connectUnix(path.Name)
		}
		if s.socketType == syscall.SOCK_DGRAM {
			return s.connectUDP(sys.AddrPortOf(to))
		}
		return s.connectTCP(sys.AddrPortOf(to))
	})
}

// LocalAddr implements sys.Kernel.
func (k *Kernel) LocalAddr(fd int) (addr syscall.Sockaddr, err error) {
	err = k.withSocket(fd, func(s *socket) error {
		addr = s.toSockaddr(s.localAddr, s.unixPath)
		return nil
	})
	return addr, err
}

// PeerAddr implements sys.Kernel.
func (k *Kernel) PeerAddr(fd int) (addr syscall.Sockaddr, err error) {
	err = k.withSocket(fd, func(s *socket) error {
		switch c := s.stream; {
		case s.remoteAddr.IsValid():
			addr = s.toSockaddr(s.remoteAddr, "")
		case c != nil && (c.state == established || c.isUnix):
			addr = s.toSockaddr(c.remoteAddr, c.peerUnixPath)
		default:
			return syscall.ENOTCONN
		}
		return nil
	})
	return addr, err
}

func (s *socket) toSockaddr(a netip.AddrPort, path string) syscall.Sockaddr {
	switch {
	case s.family == syscall.AF_UNIX && path == "":
		return &syscall.SockaddrUnix{Name: "@"} // package syscall's name for an unbound socket
	case s.family == syscall.AF_UNIX:
		return &syscall.SockaddrUnix{Name: path}
	case !a.IsValid() && s.family == syscall.AF_INET:
		return new(syscall.SockaddrInet4)
	}
	return sys.SockaddrOf(a, s.family)
}

// Option implements sys.Kernel.
func (k *Kernel) Option(fd, level, name int) (value int, err error) {
	err = k.withSocket(fd, func(s *socket) error {
		value = s.getOption(level, name)
		return nil
	})
	return value, err
}

// SetOption implements sys.Kernel.
func (k *Kernel) SetOption(fd, level, name, value int) error {
	return k.withSocket(fd, func(s *socket) error { return s.setOption(level, name, value) })
}

// Recv implements sys.Kernel.
func (k *Kernel) Recv(fd int, p []byte) (int, error) {
	return k.withStream(fd, func(c *stream) (int, error) { return c.read(p) })
}

// Send implements sys.Kernel.
func (k *Kernel) Send(fd int, p []byte) (n int, err error) {
	err = k.withSocket(fd, func(s *socket) error {
		switch {
		case s.stream != nil:
			n, err = s.stream.write(p)
			return err
		case !s.remoteAddr.IsValid():
			return syscall.EDESTADDRREQ
		}
		err = s.sendTo(p, s.remoteAddr)
		if err == nil {
			n = len(p)
		}
		return err
	})
	return n, err
}

// SendBuffers implements sys.Kernel.
func (k *Kernel) SendBuffers(fd int, parts [][]byte) (int, error) {
	return k.withStream(fd, func(c *stream) (int, error) { return c.write(parts...) })
}

// RecvFrom implements sys.Kernel.
func (k *Kernel) RecvFrom(fd int, p []byte) (n int, from netip.AddrPort, err error) {
	err = k.withSocket(fd, func(s *socket) error {
		n, from, err = s.receiveFrom(p)
		return err
	})
	return n, from, err
}

// SendTo implements sys.Kernel.
func (k *Kernel) SendTo(fd, _ int, p []byte, to netip.AddrPort) error {
	return k.withSocket(fd, func(s *socket) error { return s.sendTo(p, to) })
}

// RecvBatch implements sys.Kernel.
func (k *Kernel) RecvBatch(fd int, batch []sys.Datagram) (int, error) {
	return sys.RecvFirst(k, fd, batch)
}

// SendBatch implements sys.Kernel.
func (k *Kernel) SendBatch(fd, family int, batch []sys.Datagram) (int, error) {
	return sys.SendFirst(k, fd, family, batch)
}

// CloseWrite implements sys.Kernel.
func (k *Kernel) CloseWrite(fd int) error {
	_, err := k.withStream(fd, func(c *stream) (int, error) {
		switch {
		case c.state == established:
			k.host.recordEvent("half-closes", c.name)
			c.closeWrite()
		case !c.isUnix:
			return 0, syscall.ENOTCONN
		}
		return 0, nil
	})
	return err
}

// ResetOnClose implements sys.Kernel.
func (k *Kernel) ResetOnClose(fd int) error {
	return k.withSocket(fd, func(s *socket) error {
		s.activeSettings().resetOnClose = true
		return nil
	})
}

// Unacknowledged implements sys.Kernel.
func (k *Kernel) Unacknowledged(fd int) int {
	n, err := k.withStream(fd, func(c *stream) (int, error) { return int(c.writtenSeq - c.ackedSeq), nil })
	if err != nil {
		return -1
	}
	return n
}

// Kqueue implements sys.Kernel.
func (*Kernel) Kqueue() (sys.Kqueue, error) { return nil, errors.ErrUnsupported }

// SplicePipe implements sys.Kernel. There are no pipes, as on the BSDs.
func (*Kernel) SplicePipe(int) (r, w int, err error) { return -1, -1, errors.ErrUnsupported }

// SpliceIn implements sys.Kernel.
func (*Kernel) SpliceIn(_, _, _ int) (int, error) { return 0, syscall.EBADF }

// SpliceOut implements sys.Kernel.
func (*Kernel) SpliceOut(_, _, _ int) (int, error) { return 0, syscall.EBADF }
