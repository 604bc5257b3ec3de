package network

import (
	"bytes"
	"net/netip"
	"syscall"

	"github.com/bartender/bartender/internal/sim/trace"
)

const (
	maxDatagramSizeIPv4 = 65507
	maxDatagramSizeIPv6 = 65527
	// datagramOverhead is the receive buffer space that a datagram uses in addition to its data.
	datagramOverhead = 768
)

type datagram struct {
	sender *socket
	from   netip.AddrPort
	data   []byte
	flowID int // for the trace
}

// bufferSize returns the number of bytes that d occupies in a receive buffer.
func (d datagram) bufferSize() int { return len(d.data) + datagramOverhead }

// connectUDP sets the remote address of s, which then receives datagrams only from that address.
func (s *socket) connectUDP(to netip.AddrPort) error {
	_, from, to, err := s.resolveRoute(to)
	if err == nil && !s.localAddr.IsValid() {
		err = s.bindTo(from)
	}
	if err != nil {
		return err
	}
	s.localAddr, s.remoteAddr = netip.AddrPortFrom(from.Addr(), s.localAddr.Port()), to
	s.name = "udp " + s.kernel.host.network.formatAddr(s.localAddr)
	return nil
}

// takePendingError returns ECONNREFUSED if it is pending, and clears it.
func (s *socket) takePendingError() error {
	if !s.portUnreachable {
		return nil
	}
	s.portUnreachable = false
	return syscall.ECONNREFUSED
}

func (s *socket) sendTo(p []byte, to netip.AddrPort) error {
	h := s.kernel.host
	target, from, to, err := s.resolveRoute(to)
	switch {
	case err != nil:
		return err
	case len(p) > maxDatagramSizeIPv6 || to.Addr().Is4() && len(p) > maxDatagramSizeIPv4:
		return syscall.EMSGSIZE
	case to.Port() == 0:
		return syscall.EINVAL
	case s.portUnreachable:
		return s.takePendingError()
	}
	d := datagram{s, from, bytes.Clone(p), h.network.allocateFlowID()}
	name := h.network.formatAddr(to)
	h.recordTransfer("sends to", name, trace.Transfer{FlowID: d.flowID, Peer: target.Name}, d.data, d.data)
	link, copyCount := h.LinkTo(target), 1
	if target != h {
		copyCount = link.randomCopyCount()
	}
	if copyCount == 0 || link.partitionCauses != 0 {
		h.recordEvent("loses a datagram to", name)
	}
	for range copyCount {
		link.sendPacket(func() { target.receiveDatagram(d, to) })
	}
	return nil
}

// randomCopyCount returns how many copies of a datagram are delivered: 0, 1 or 2.
func (l *Link) randomCopyCount() int {
	c, rng := l.effectiveConditions(), l.from.network.scheduler.Rand
	switch {
	case rng.Float64() < c.Loss:
		return 0
	case rng.Float64() < c.Duplication:
		return 2
	}
	return 1
}

func (h *Host) receiveDatagram(d datagram, to netip.AddrPort) {
	s := h.findBoundSocket(syscall.SOCK_DGRAM, to)
	switch {
	case s == nil || s.remoteAddr.IsValid() && s.remoteAddr != d.from:
		h.LinkTo(d.sender.kernel.host).sendPacket(d.sender.receivePortUnreachable)
	case s.receiveQueueBytes >= s.receiveBufferSize:
		h.recordEvent("drops a datagram at", s.name+": the receive buffer is full")
	default:
		s.receiveQueue.Push(d)
		s.receiveQueueBytes += d.bufferSize()
		s.notifyPollers()
	}
}

// receivePortUnreachable handles ICMP "port unreachable", which only a connected socket reports.
func (s *socket) receivePortUnreachable() {
	s.portUnreachable = s.remoteAddr.IsValid()
	s.notifyPollers()
}

func (s *socket) receiveFrom(p []byte) (int, netip.AddrPort, error) {
	if s.portUnreachable {
		return 0, netip.AddrPort{}, s.takePendingError()
	}
	if s.receiveQueue.Len() == 0 {
		return 0, netip.AddrPort{}, syscall.EAGAIN
	}
	d := s.receiveQueue.Pop()
	s.receiveQueueBytes -= d.bufferSize()
	h := s.kernel.host
	h.recordTransfer("receives from", h.network.formatAddr(d.from), trace.Transfer{FlowID: d.flowID, Received: true}, d.data, d.data)
	return copy(p, d.data), d.from, nil
}
