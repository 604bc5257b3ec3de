package network

import (
	"net/netip"
	"syscall"
	"time"
)

// listenBacklog is the maximum number of connections that wait to be accepted, as on Linux.
const listenBacklog = 4096

// These are Linux's values, with the keep-alive options that fibernet sets. Only
// retransmitInterval differs: Linux doubles it, up to two minutes.
const (
	initialRetransmitTimeout = 200 * time.Millisecond
	retransmitInterval       = time.Second
	keepAliveInterval        = 15 * time.Second

	connectTimeout     = 127 * time.Second
	unackedDataTimeout = 924 * time.Second
	keepAliveTimeout   = 150 * time.Second
)

// connectTCP starts the handshake of a TCP connection.
func (s *socket) connectTCP(to netip.AddrPort) error {
	h := s.kernel.host
	target, from, to, err := s.resolveRoute(to)
	if err != nil {
		return err
	}
	if from.Port() == 0 {
		portNumber, ok := h.allocatePort(syscall.SOCK_STREAM)
		if !ok {
			return syscall.EADDRNOTAVAIL
		}
		h.outgoingPorts[portNumber] = true
		from = netip.AddrPortFrom(from.Addr(), portNumber)
	}
	s.attachStream(h.newStream(target, from, to, s.socketSettings))
	h.recordEvent("dials", s.name)
	s.stream.sendSYN()
	s.stream.armRetransmitTimer()
	return syscall.EINPROGRESS
}

func (c *stream) sendSYN() { c.sendInOrder(func() { c.link.to.receiveSYN(c) }) }

func (h *Host) receiveSYN(client *stream) {
	l := h.findBoundSocket(syscall.SOCK_STREAM, client.remoteAddr)
	switch {
	case client.peer != nil:
		client.peer.sendSYNACK()
	case l == nil:
		h.LinkTo(client.host()).sendPacket(client.receiveReset)
	case l.isBacklogFull():
		h.recordEvent("ignores", client.name+": the backlog is full")
	default:
		c := h.newStream(client.host(), client.remoteAddr, client.localAddr, l.socketSettings)
		c.state, c.listener, c.peer, client.peer = synReceived, l, client, c
		l.halfOpenCount++
		c.sendSYNACK()
		c.armRetransmitTimer()
	}
}

func (c *stream) sendSYNACK() {
	if c.state == closed {
		c.sendReset()
	} else {
		c.sendSegment(segment{ackRequested: true})
	}
}

// connectUnix connects s to the listener at path, synchronously.
func (s *socket) connectUnix(path string) error {
	h := s.kernel.host
	l := h.socketsByPath[path]
	switch {
	case l == nil:
		return syscall.ENOENT
	case !l.listening:
		return syscall.ECONNREFUSED
	case l.isBacklogFull():
		return syscall.EAGAIN
	}
	var noAddr netip.AddrPort
	client, server := h.newStream(h, noAddr, noAddr, s.socketSettings), h.newStream(h, noAddr, noAddr, l.socketSettings)
	for c, peer := range map[*stream]*stream{client: server, server: client} {
		c.peer, c.isUnix, c.state, c.name = peer, true, established, l.name
		c.windowEnd = c.receiveWindowEnd()
	}
	s.attachStream(client)
	client.peerUnixPath, server.peerUnixPath = path, s.unixPath
	l.acceptQueue = append(l.acceptQueue, server)
	l.notifyPollers()
	return nil
}

func (c *stream) markEstablished() {
	c.state = established
	if !c.hasFault() {
		c.scheduler().StopTimer(&c.retransmitTimer)
	}
}

func (s *socket) isBacklogFull() bool { return s.halfOpenCount+len(s.acceptQueue) >= listenBacklog }

func (s *socket) enqueueForAccept(c *stream) {
	s.halfOpenCount--
	s.acceptQueue = append(s.acceptQueue, c)
	s.notifyPollers()
}

// stopListening resets the connections that have not been accepted.
func (s *socket) stopListening() {
	s.kernel.host.forEachStreamTo(nil, func(c *stream) {
		if c.listener == s {
			c.abort()
		}
	})
	for _, c := range s.acceptQueue {
		c.abort()
	}
}

func (c *stream) hasFault() bool {
	return c.link.hasFault() || c.link.to.LinkTo(c.host()).hasFault()
}

// armRetransmitTimer starts c.retransmitTimer, unless it is pending. It is called when packets
// of c may be lost.
func (c *stream) armRetransmitTimer() {
	if !c.retransmitTimer.Pending() {
		c.lastProgressTime = c.scheduler().Now()
		interval, _ := c.retransmitLimits()
		c.scheduler().SetTimer(&c.retransmitTimer, interval)
	}
}

// retransmitLimits returns the retransmission interval of c, and the time without progress after
// which c fails. A timeout of zero means none.
func (c *stream) retransmitLimits() (interval, timeout time.Duration) {
	switch {
	case c.state != established:
		return retransmitInterval, connectTimeout
	case c.ackedSeq < c.writtenSeq:
		return retransmitInterval, unackedDataTimeout
	case c.keepAlive || c.orphaned:
		return keepAliveInterval, keepAliveTimeout
	}
	return keepAliveInterval, 0
}

// retransmit resends everything that is unacknowledged. If the link has no fault, those packets
// and their acknowledgements will arrive, so the timer is not rearmed.
func (c *stream) retransmit() {
	defer c.host().network.flushLoopback()
	interval, timeout := c.retransmitLimits()
	if timeout > 0 && c.scheduler().Now()-c.lastProgressTime >= timeout {
		c.sendReset()
		c.terminate(syscall.ETIMEDOUT)
		return
	}
	if c.hasFault() || c.state != established {
		c.scheduler().SetTimer(&c.retransmitTimer, interval)
	}
	switch {
	case c.link.suspendCauses != 0: // a suspended link drops nothing
	case c.state == synSent:
		c.sendSYN()
	case timeout > 0:
		c.sentSeq = c.ackedSeq
		c.sendPendingData()
		c.sendSegment(segment{ackRequested: true})
	}
}
