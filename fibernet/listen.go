package fibernet

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/sys"
	"golang.org/x/sys/unix"
)

// A Listener accepts stream connections. It keeps the loop running until it is closed.
type Listener struct {
	sock            socket
	file            *socketFile // of a Unix socket that Listen created
	tls             *tls.Config
	core            *core                        // under ServeCores, the source of connections instead of a descriptor
	endpoints       map[netip.AddrPort]*endpoint // by local address
	server          *server
	limiter         *memoryLimiter
	maxConns        int
	lastWarningTime time.Time // of the last call of logThrottled
	shutdownCalled  bool      // by Shutdown
}

// A ListenConfig has options for listening. Listen and ListenPacket use the zero
// ListenConfig.
type ListenConfig struct {
	// Control, if not nil, is called before the socket is bound, like
	// net.ListenConfig.Control. It can set options such as SO_REUSEPORT. If the host is a
	// name, it may run off the loop. TCP_NODELAY and keep-alive are set after it.
	Control func(network, address string, c syscall.RawConn) error
}

// Listen listens as net.Listen does, on "tcp", "tcp4", "tcp6" or "unix". Its TCP
// connections have TCP_NODELAY and keep-alive enabled. If the caller is a fiber, a host
// name is resolved off the loop, and only then can Listen wait.
func Listen(c *bartender.Context, network, address string) (*Listener, error) {
	return ListenConfig{}.Listen(c, network, address)
}

// Listen is the function Listen with lc's settings. For TLS, call UseTLS next.
func (lc ListenConfig) Listen(c *bartender.Context, network, address string) (*Listener, error) {
	opErr := net.OpError{Op: "listen", Net: network}
	if !isTCP(network) && network != "unix" {
		return nil, wrapOpError(opErr, net.UnknownNetworkError(network))
	}
	fd, err := lc.bind(c, network, address)
	if err != nil {
		return nil, wrapOpError(opErr, err)
	}
	l := &Listener{limiter: newMemoryLimiter()}
	if network == "unix" {
		l.file = findSocketFile(config.Of(c).Kernel, address)
	}
	if err := transferToLoop(c, fd, func(fd int) error { return l.takeOwnership(c, fd) }); err != nil {
		l.file.remove()
		return nil, wrapOpError(opErr, err)
	}
	return l, nil
}

// bind opens a listening or UDP socket. It does so off the loop if a fiber calls it with a
// host name.
func (lc ListenConfig) bind(c *bartender.Context, network, address string) (fd int, err error) {
	netConfig := net.ListenConfig{Control: lc.Control}
	open := func(ctx context.Context) (int, error) {
		return config.Of(c).Kernel.Listen(ctx, netConfig, network, address)
	}
	host, _, _ := net.SplitHostPort(address) // open reports a malformed address
	_, parseErr := netip.ParseAddr(host)
	if parseErr != nil && host != "" && network != "unix" && c.OnLoop() && inFiber(c) {
		return bartender.Offload(c, open)
	}
	return open(context.Background())
}

// inFiber reports whether the caller, which is on the loop, is a fiber and not a callback.
func inFiber(loop *bartender.Context) bool { return loop.Waker() != bartender.Waker{} }

// AdoptListener returns a Listener for a duplicate of sc's descriptor, which
// must be a listening stream socket: a *net.TCPListener, say, or an *os.File
// from socket activation. The caller still has to close sc. The socket is kept
// in non-blocking mode, which sc shares.
func AdoptListener(c *bartender.Context, sc syscall.Conn) (*Listener, error) {
	l := &Listener{limiter: newMemoryLimiter()}
	if err := adoptSocket(c, sc, unix.SOCK_STREAM, func(fd int) error { return l.takeOwnership(c, fd) }); err != nil {
		return nil, wrapOpError(net.OpError{Op: "listen"}, err)
	}
	return l, nil
}

// takeOwnership makes fd the descriptor of l, and closes fd on failure.
func (l *Listener) takeOwnership(loop *bartender.Context, fd int) error {
	kernel := config.Of(loop).Kernel
	addr, err := getListeningAddr(kernel, fd)
	if err != nil {
		_ = kernel.Close(fd)
		return err
	}
	if addr.Network() == "tcp" {
		sys.TuneTCP(kernel, fd)
	}
	l.sock.local = newEndpoint(loop, addr)
	if err := l.sock.takeOwnership(fd, closeOnlyOwner(l.close)); err != nil {
		return err
	}
	l.sock.holdLoop()
	return nil
}

func getListeningAddr(kernel sys.Kernel, fd int) (net.Addr, error) {
	addr, err := kernel.LocalAddr(fd)
	if err != nil {
		return nil, os.NewSyscallError("getsockname", err)
	}
	if cannotAccept(kernel, fd, addr) {
		return nil, errors.New("the socket is not listening")
	}
	return toStreamAddr(addr), nil
}

// cannotAccept reports whether fd is known not to be listening. Otherwise the first accept
// detects it: macOS cannot be queried for SO_ACCEPTCONN, and gVisor reports 0 for every
// Unix socket.
func cannotAccept(kernel sys.Kernel, fd int, addr syscall.Sockaddr) bool {
	if _, isUnix := addr.(*syscall.SockaddrUnix); isUnix {
		_, err := kernel.PeerAddr(fd)
		return err == nil
	}
	listening, err := kernel.Option(fd, unix.SOL_SOCKET, unix.SO_ACCEPTCONN)
	return err == nil && listening == 0
}

// Context returns the Context that l belongs to.
func (l *Listener) Context() *bartender.Context { return l.sock.loop() }

// Addr returns the address that l listens on.
func (l *Listener) Addr() net.Addr { return l.sock.local.addr }

// SyscallConn gives access to the descriptor, for socket options.
func (l *Listener) SyscallConn() (syscall.RawConn, error) {
	if l.core != nil {
		return nil, l.sock.wrapError("raw", errors.New("a Listener of ServeCores has no descriptor"))
	}
	return rawConn{sock: &l.sock}, nil
}

// Close stops listening, and makes blocked and later accepts fail with
// bartender.ErrClosed. Accepted connections stay open; Shutdown also closes those. The
// file that Listen created for a Unix socket is removed, unless another process has
// replaced it or has been given the socket.
func (l *Listener) Close() error { return l.sock.doOnLoop("close", l.close) }

func (l *Listener) close() error {
	if l.sock.isClosed() {
		return bartender.ErrClosed
	}
	l.sock.markClosed()
	if l.core != nil {
		l.closeCore()
		return nil
	}
	if !l.sock.fdExposed {
		l.file.remove() // before closing, while the socket prevents reuse of the inode number
		return l.sock.fd.Close()
	}
	err := l.sock.fd.Close()
	if l.file != nil && !l.file.hasListener() {
		l.file.remove()
	}
	return err
}

// A socketFile identifies the file of a Unix socket, as it was at its creation.
type socketFile struct {
	kernel sys.Kernel
	path   string
	info   os.FileInfo
}

// findSocketFile returns nil if the address names no file.
func findSocketFile(kernel sys.Kernel, address string) *socketFile {
	path, err := filepath.Abs(address) // the working directory may change
	if err != nil || strings.HasPrefix(address, "@") {
		return nil
	}
	info, err := kernel.Lstat(path)
	if err != nil || info.Mode().Type() != os.ModeSocket {
		return nil
	}
	return &socketFile{kernel, path, info}
}

// remove removes the file, unless path now names a different one. f may be nil.
func (f *socketFile) remove() {
	if f == nil {
		return
	}
	if current, err := f.kernel.Lstat(f.path); err == nil && os.SameFile(current, f.info) {
		_ = f.kernel.Remove(f.path) // another process may have removed it already
	}
}

// hasListener reports whether any process still listens on the socket file.
func (f *socketFile) hasListener() bool {
	fd, err := f.kernel.Socket(unix.AF_UNIX, unix.SOCK_STREAM)
	if err != nil {
		return false
	}
	defer f.kernel.Close(fd)
	err = f.kernel.Connect(fd, &syscall.SockaddrUnix{Name: f.path})
	return err == nil || err == unix.EAGAIN
}
