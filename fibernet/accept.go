package fibernet

import (
	"net"
	"net/netip"
	"time"

	"github.com/bartender/bartender/internal/sys"
	"golang.org/x/sys/unix"
)

// The bounds of the exponential backoff after accept fails for lack of descriptors or
// memory.
const (
	minAcceptBackoff = 5 * time.Millisecond
	maxAcceptBackoff = 500 * time.Millisecond
)

// acceptFailuresBeforeBackoff is the number of consecutive per-connection errors after
// which accepting sleeps. A security policy can fail every accept and leave the listener
// readable.
const acceptFailuresBeforeBackoff = 128

// A pendingConn is either a newly accepted descriptor and its peer address, or a
// connection that was detached from another core.
type pendingConn struct {
	fd       int
	peer     netip.AddrPort
	detached *Detached
}

// Accept is AcceptConn with the signature of net.Listener. Can wait.
func (l *Listener) Accept() (net.Conn, error) {
	conn, err := l.AcceptConn()
	if err != nil {
		return nil, err
	}
	return conn, nil
}

// AcceptConn returns the next connection. If the process is out of descriptors, it logs a
// warning, backs off and retries. With TLS the handshake continues in the background, and
// reads and writes wait for it. Can wait.
func (l *Listener) AcceptConn() (*Conn, error) {
	if !l.sock.onLoop() {
		return callOnLoop(&l.sock, "accept", l.acceptAndHold)
	}
	for {
		a, err := l.acceptNext()
		if err != nil {
			return nil, l.sock.wrapError("accept", err)
		}
		conn, err := l.newAcceptedConn(a)
		if err == nil { // an error means that the peer has already disconnected
			return conn, nil
		}
		if a.detached != nil {
			_ = a.detached.Close()
		}
	}
}

func (l *Listener) acceptAndHold() (*Conn, error) {
	conn, err := l.AcceptConn()
	if err == nil {
		conn.sock.holdLoop()
	}
	return conn, err
}

func (l *Listener) acceptNext() (a pendingConn, err error) {
	if l.core != nil {
		return l.core.receiveConn()
	}
	s := &l.sock
	if err := s.lock(dirRead); err != nil {
		return a, err
	}
	defer s.unlock(dirRead)
	backoff, failureCount := minAcceptBackoff, 0
	for retry := true; retry; {
		a, err = l.tryAccept()
		switch err {
		case unix.ECONNABORTED, unix.ECONNRESET, unix.EPROTO, unix.EPERM, unix.ETIMEDOUT, unix.ENETDOWN,
			unix.ENETUNREACH, unix.EHOSTDOWN, unix.EHOSTUNREACH, unix.ENOPROTOOPT, unix.EINTR:
			// These errors concern one connection, so back off only if they repeat.
			failureCount++
			if failureCount%acceptFailuresBeforeBackoff == 0 {
				l.logThrottled("fibernet: accept failed repeatedly; retrying", err)
				err = s.sleep(dirRead, 10*minAcceptBackoff)
			} else {
				err = s.beginCall(dirRead)
			}
			retry = err == nil
		case unix.EMFILE, unix.ENFILE, unix.ENOBUFS, unix.ENOMEM:
			l.logThrottled("fibernet: accept failed for lack of descriptors or memory; retrying", err)
			err = s.sleep(dirRead, backoff)
			retry = err == nil
			backoff = min(2*backoff, maxAcceptBackoff)
		default:
			retry, err = s.waitIfAgain(dirRead, s.recordSyscall(dirRead, "accept", err))
		}
	}
	return a, err
}

func (l *Listener) tryAccept() (a pendingConn, err error) {
	s := &l.sock
	// An accept that returns EAGAIN makes the kernel allocate and free a socket. So call poll
	// first, unless the poller has just reported the listener readable.
	if s.inputState != inputPossible && !s.local.kernel.Ready(s.fd.Number(), sys.Readable) {
		s.inputState = inputEmpty
		return a, unix.EAGAIN
	}
	s.inputState = inputEmpty
	a.fd, a.peer, err = s.local.kernel.Accept(s.fd.Number())
	return a, err
}

// logThrottled logs a warning, unless it was also called within the last minute.
func (l *Listener) logThrottled(message string, cause error) {
	now := l.sock.loop().Now()
	if l.lastWarningTime.IsZero() || now.Sub(l.lastWarningTime) > time.Minute {
		l.sock.loop().Logger().Warn(message, "addr", l.Addr(), "error", cause)
	}
	l.lastWarningTime = now
}

// newAcceptedConn returns a Conn for a. On failure it closes a.fd, but not a.detached.
func (l *Listener) newAcceptedConn(a pendingConn) (*Conn, error) {
	if a.detached != nil {
		return a.detached.attach(l.getMovedEndpoint(a.detached.local))
	}
	kernel := l.sock.local.kernel
	local, err := l.getAcceptedEndpoint(a.fd)
	if err != nil {
		_ = kernel.Close(a.fd)
		return nil, err
	}
	if local.peer == nil && !sys.InheritsOptions {
		sys.TuneTCP(kernel, a.fd)
	}
	conn, err := newConn(local, a.fd, a.peer)
	if err == nil && l.tls != nil {
		conn.startHandshake(serverRole, l.tls)
	}
	return conn, err
}

// getAcceptedEndpoint returns the local endpoint of the accepted socket fd.
func (l *Listener) getAcceptedEndpoint(fd int) (*endpoint, error) {
	addr, isTCPAddr := l.Addr().(*net.TCPAddr)
	if !isTCPAddr {
		peer, _ := l.sock.local.kernel.PeerAddr(fd) // fails on the BSDs if the peer has closed, although its input remains
		local := newEndpoint(l.sock.loop(), l.Addr())
		local.peer = toUnixAddr(peer)
		return local, nil
	}
	if !addr.IP.IsUnspecified() {
		return l.getTCPEndpoint(addr.AddrPort()), nil
	}
	localAddr, err := l.sock.local.kernel.LocalAddr(fd)
	if err != nil {
		return nil, err
	}
	return l.getTCPEndpoint(sys.AddrPortOf(localAddr)), nil
}

// getMovedEndpoint returns an endpoint on l's loop with the addresses of other.
func (l *Listener) getMovedEndpoint(other *endpoint) *endpoint {
	if addr, isTCPAddr := other.addr.(*net.TCPAddr); isTCPAddr {
		return l.getTCPEndpoint(addr.AddrPort())
	}
	return other.cloneForLoop(l.sock.loop())
}

// getTCPEndpoint returns the endpoint that all connections to the local address addr
// share.
func (l *Listener) getTCPEndpoint(addr netip.AddrPort) *endpoint {
	const maxCachedEndpoints = 64 // a host can have a whole subnet of local addresses
	local := l.endpoints[addr]
	if local != nil {
		return local
	}
	if l.endpoints == nil || len(l.endpoints) == maxCachedEndpoints {
		l.endpoints = map[netip.AddrPort]*endpoint{}
	}
	local = newEndpoint(l.sock.loop(), net.TCPAddrFromAddrPort(addr))
	l.endpoints[addr] = local
	return local
}
