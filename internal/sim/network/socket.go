package network

import (
	"net/netip"
	"slices"
	"syscall"

	"github.com/bartender/bartender/internal/list"
	"github.com/bartender/bartender/internal/sys"
)

// The range of ephemeral ports, which a host allocates in round-robin order.
const (
	minEphemeralPort = 32768
	maxEphemeralPort = 60999
)

// A portKey identifies a TCP or UDP port.
type portKey struct {
	socketType int
	number     uint16
}

// An optionKey identifies a socket option, as the arguments of setsockopt do.
type optionKey struct{ level, name int }

// A socket is the state of a descriptor: a connection, a listener, a UDP socket, or an
// unconnected stream socket.
type socket struct {
	kernel             *Kernel
	fd                 int
	family, socketType int
	name               string // for the trace
	options            map[optionKey]int
	pollers            []*Poller
	socketSettings

	localAddr                netip.AddrPort
	acceptsIPv4, acceptsIPv6 bool // the address families that a bound socket accepts
	unixPath                 string

	stream *stream

	listening     bool
	halfOpenCount int
	acceptQueue   []*stream

	receiveQueue      list.Ring[datagram]
	receiveQueueBytes int
	remoteAddr        netip.AddrPort // of a connected UDP socket
	portUnreachable   bool           // ECONNREFUSED is pending: a datagram was sent to a closed port
}

func (s *socket) attachStream(c *stream) {
	s.stream, s.localAddr, s.name = c, c.localAddr, c.name
	c.socket, c.listener = s, nil
}

func (s *socket) notifyPollers() {
	for _, p := range s.pollers {
		p.checkReadiness(s)
	}
}

func (s *socket) readiness() sys.Events {
	switch {
	case s.stream != nil:
		return s.stream.readiness()
	case s.listening && len(s.acceptQueue) > 0:
		return sys.Readable
	case s.listening:
		return 0
	case s.socketType == syscall.SOCK_DGRAM && s.receiveQueue.Len() == 0 && !s.portUnreachable:
		return sys.Writable
	}
	return sys.ReadWrite
}

// acceptsAddr reports whether s, which is bound, receives packets addressed to ip.
func (s *socket) acceptsAddr(ip netip.Addr) bool {
	if localIP := s.localAddr.Addr(); !localIP.IsUnspecified() {
		return localIP == ip
	}
	return ip.Is4() && s.acceptsIPv4 || ip.Is6() && s.acceptsIPv6
}

func (s *socket) conflictsWith(other *socket) bool {
	a, b := s.localAddr.Addr(), other.localAddr.Addr()
	sameFamily := s.acceptsIPv4 && other.acceptsIPv4 || s.acceptsIPv6 && other.acceptsIPv6
	return sameFamily && (a == b || a.IsUnspecified() || b.IsUnspecified())
}

// bindTo binds s to a, before s is connected.
func (s *socket) bindTo(a netip.AddrPort) error {
	s.localAddr = a
	s.acceptsIPv4, s.acceptsIPv6 = a.Addr().Is4() || a.Addr().IsUnspecified(), a.Addr().Is6()
	return s.bindLocalAddr()
}

// resolveRoute returns the host that has the address a, and the source and destination addresses
// of packets from s to a. The source port is zero unless s is bound.
func (s *socket) resolveRoute(a netip.AddrPort) (target *Host, from, to netip.AddrPort, err error) {
	h, ip := s.kernel.host, a.Addr().Unmap().WithZone("")
	if ip.IsUnspecified() {
		ip = loopbackForFamily(ip)
	}
	target, source := h.lookupRoute(ip), s.localAddr.Addr()
	switch {
	case target == nil:
		err = syscall.ENETUNREACH
	case !source.IsValid() || source.IsUnspecified():
		source = h.selectSourceAddr(ip)
	case source.IsLoopback() && target != h:
		err = syscall.EINVAL
	}
	if err == nil && s.localAddr.IsValid() && !s.acceptsAddr(source) || source.Is4() != ip.Is4() {
		err = syscall.ENETUNREACH
	}
	return target, netip.AddrPortFrom(source, s.localAddr.Port()), netip.AddrPortFrom(ip, a.Port()), err
}

// bindLocalAddr binds s to s.local, and allocates an ephemeral port if its port is zero.
func (s *socket) bindLocalAddr() error {
	h, ip := s.kernel.host, s.localAddr.Addr()
	if !ip.IsUnspecified() && h.lookupRoute(ip) != h {
		return syscall.EADDRNOTAVAIL
	}
	if s.localAddr.Port() == 0 {
		number, ok := h.allocatePort(s.socketType)
		if !ok {
			return syscall.EADDRINUSE
		}
		s.localAddr = netip.AddrPortFrom(ip, number)
	}
	p := portKey{s.socketType, s.localAddr.Port()}
	if slices.ContainsFunc(h.socketsByPort[p], s.conflictsWith) {
		return syscall.EADDRINUSE
	}
	h.socketsByPort[p] = append(h.socketsByPort[p], s)
	return nil
}

func (h *Host) findBoundSocket(socketType int, a netip.AddrPort) *socket {
	for _, s := range h.socketsByPort[portKey{socketType, a.Port()}] {
		if s.acceptsAddr(a.Addr()) && (s.listening || socketType == syscall.SOCK_DGRAM) {
			return s
		}
	}
	return nil
}

func (h *Host) allocatePort(socketType int) (number uint16, ok bool) {
	for range maxEphemeralPort - minEphemeralPort + 1 {
		h.lastAllocatedPort++
		if h.lastAllocatedPort > maxEphemeralPort {
			h.lastAllocatedPort = minEphemeralPort
		}
		if !h.outgoingPorts[h.lastAllocatedPort] && len(h.socketsByPort[portKey{socketType, h.lastAllocatedPort}]) == 0 {
			return h.lastAllocatedPort, true
		}
	}
	return 0, false
}

func (s *socket) close() {
	k, h := s.kernel, s.kernel.host
	k.sockets[s.fd-firstFD] = nil
	k.lowestFreeIndex = min(k.lowestFreeIndex, s.fd-firstFD)
	for _, p := range s.pollers {
		delete(p.watches, s)
	}
	if h.socketsByPath[s.unixPath] == s {
		delete(h.socketsByPath, s.unixPath)
	}
	p := portKey{s.socketType, s.localAddr.Port()}
	if i := slices.Index(h.socketsByPort[p], s); i >= 0 {
		h.socketsByPort[p] = slices.Delete(h.socketsByPort[p], i, i+1)
	}
	if s.stream != nil {
		s.stream.close()
	}
	if s.listening {
		s.stopListening()
	}
}

// activeSettings returns the settings of s.stream if s is connected, and otherwise those of s.
func (s *socket) activeSettings() *socketSettings {
	if s.stream != nil {
		return &s.stream.socketSettings
	}
	return &s.socketSettings
}

func (s *socket) getOption(level, name int) int {
	key := optionKey{level, name}
	switch key {
	case optionKey{syscall.SOL_SOCKET, syscall.SO_TYPE}:
		return s.socketType
	case optionKey{syscall.SOL_SOCKET, syscall.SO_SNDBUF}:
		return s.activeSettings().sendBufferSize
	case optionKey{syscall.SOL_SOCKET, syscall.SO_RCVBUF}:
		return s.activeSettings().receiveBufferSize
	case optionKey{syscall.SOL_SOCKET, syscall.SO_ACCEPTCONN}:
		if s.listening {
			return 1
		}
	case optionKey{syscall.SOL_SOCKET, syscall.SO_ERROR}:
		if s.stream != nil {
			return int(s.stream.takePendingError())
		}
	}
	return s.options[key]
}

func (s *socket) setOption(level, name, value int) error {
	const minBufferSize = 2 << 10
	if level < 0 || name < 0 {
		return syscall.ENOPROTOOPT
	}
	key := optionKey{level, name}
	switch key {
	case optionKey{syscall.SOL_SOCKET, syscall.SO_SNDBUF}:
		s.activeSettings().sendBufferSize = max(value, minBufferSize)
	case optionKey{syscall.SOL_SOCKET, syscall.SO_RCVBUF}:
		s.activeSettings().receiveBufferSize = max(value, minBufferSize)
	case optionKey{syscall.SOL_SOCKET, syscall.SO_KEEPALIVE}:
		s.activeSettings().keepAlive = value != 0
	}
	s.options[key] = value
	s.notifyPollers()
	return nil
}
