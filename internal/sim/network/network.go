// Package network is a simulated network, with a sys.Kernel and a sys.Poller for each process on
// it. Its sockets return the same results as Linux sockets.
//
// The methods that implement sys.Kernel and sys.Poller acquire the Scheduler's lock. Everything
// else is called with it locked.
package network

import (
	"cmp"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/bartender/bartender/internal/list"
	"github.com/bartender/bartender/internal/sim/sched"
	"github.com/bartender/bartender/internal/sim/trace"
)

// Conditions are the latency, loss and duplication of a link. Only datagrams are lost or
// duplicated.
type Conditions struct {
	MinLatency, MaxLatency time.Duration
	Loss, Duplication      float64
}

// A Network is the hosts of one simulation and the links between them.
type Network struct {
	// Conditions apply to every Link whose own Conditions and Override are nil.
	Conditions Conditions

	scheduler   *sched.Scheduler
	traceLog    *trace.Log
	hostsByName map[string]*Host
	hostsByAddr map[netip.Addr]*Host
	lastAddr    netip.Addr
	lastFlowID  int

	// loopbackQueue has the packets from a host to itself. They are delivered before the call
	// that sent them returns, as on a real loopback device.
	loopbackQueue list.Ring[func()]
}

// New returns a Network with no hosts.
func New(s *sched.Scheduler, log *trace.Log, conditions Conditions) *Network {
	return &Network{
		Conditions: conditions, scheduler: s, traceLog: log,
		hostsByName: map[string]*Host{}, hostsByAddr: map[netip.Addr]*Host{},
		// 198.18.0.0/15 is reserved for tests, so an address that leaks to the real network
		// reaches no machine.
		lastAddr: netip.AddrFrom4([4]byte{198, 18, 0, 0}),
	}
}

// A Host is a machine. Its connections can outlive the process that made them.
type Host struct {
	Name string
	Addr netip.Addr
	// LastArrivalTime is the latest arrival time of the packets that have been sent to the host.
	LastArrivalTime time.Duration

	network           *Network
	links             map[*Host]*Link
	streams           list.List[*stream]
	socketsByPort     map[portKey][]*socket
	socketsByPath     map[string]*socket // Unix listeners
	outgoingPorts     map[uint16]bool    // the ephemeral ports of outgoing connections
	lastAllocatedPort uint16
}

// AddHost returns a new Host, or nil if name is already in use.
func (n *Network) AddHost(name string) *Host {
	key := canonicalizeName(name)
	if n.hostsByName[key] != nil || key == "localhost" {
		return nil
	}
	n.lastAddr = n.lastAddr.Next()
	h := &Host{
		Name: name, Addr: n.lastAddr, network: n, lastAllocatedPort: maxEphemeralPort,
		links: map[*Host]*Link{}, outgoingPorts: map[uint16]bool{},
		socketsByPort: map[portKey][]*socket{}, socketsByPath: map[string]*socket{},
	}
	n.hostsByName[key], n.hostsByAddr[h.Addr] = h, h
	return h
}

func canonicalizeName(name string) string { return strings.ToLower(strings.TrimSuffix(name, ".")) }

// lookupRoute returns the destination host of h's packets to ip, or nil.
func (h *Host) lookupRoute(ip netip.Addr) *Host {
	if ip.IsLoopback() {
		return h
	}
	return h.network.hostsByAddr[ip]
}

// selectSourceAddr returns the source address of h's packets to ip.
func (h *Host) selectSourceAddr(ip netip.Addr) netip.Addr {
	if ip.IsLoopback() {
		return loopbackForFamily(ip)
	}
	return h.Addr
}

func loopbackForFamily(ip netip.Addr) netip.Addr {
	if ip.Is4() {
		return loopbackIPv4
	}
	return netip.IPv6Loopback()
}

var loopbackIPv4 = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// formatAddr formats a for the trace, with the host's name instead of its IP address.
func (n *Network) formatAddr(a netip.AddrPort) string {
	if h := n.hostsByAddr[a.Addr()]; h != nil {
		return h.Name + ":" + strconv.Itoa(int(a.Port()))
	}
	return a.String()
}

func (h *Host) recordEvent(verb, object string) {
	h.network.traceLog.Add(trace.Event{At: h.network.scheduler.Now(), Host: h.Name, Verb: verb, Object: object})
}

// recordTransfer is recordEvent for sending or receiving data, which the trace displays as text.
func (h *Host) recordTransfer(verb, object string, transfer trace.Transfer, data, text []byte) {
	h.network.traceLog.AddData(trace.Event{At: h.network.scheduler.Now(), Host: h.Name, Verb: verb, Object: object, Transfer: transfer}, data, text)
}

func (n *Network) allocateFlowID() int {
	n.lastFlowID++
	return n.lastFlowID
}

// Causes is a bit set of the origins of a fault. Each bit is cleared independently, so that
// World.Disturb does not undo a fault that the test has injected.
type Causes uint8

// The origins of a fault.
const (
	CauseManual Causes = 1 << iota // the test injected it
	CauseRandom                    // World.Disturb injected it
)

func (c *Causes) setCause(cause Causes, enabled bool) {
	*c &^= cause
	if enabled {
		*c |= cause
	}
}

// A Link carries packets one way.
type Link struct {
	// Conditions, if not nil, replace the Network's, and Override replaces both.
	Conditions, Override *Conditions

	from, to        *Host
	partitionCauses Causes
	suspendCauses   Causes
	queuedPackets   []*packet // packets that arrived while the link was suspended
}

// A packet is a segment or a datagram in flight.
type packet struct {
	timer   sched.Timer
	deliver func()
}

// LinkTo returns the Link from h to another host.
func (h *Host) LinkTo(to *Host) *Link {
	l := h.links[to]
	if l == nil {
		l = &Link{from: h, to: to}
		h.links[to] = l
	}
	return l
}

// SetPartitioned sets or clears a partition for cause. A partitioned link drops every packet,
// including those in flight.
func (l *Link) SetPartitioned(cause Causes, partitioned bool) {
	l.partitionCauses.setCause(cause, partitioned)
	l.armRetransmitTimers()
}

// SetSuspended sets or clears a suspension for cause. A suspended link queues its packets, and
// delivers them when no cause remains.
func (l *Link) SetSuspended(cause Causes, suspended bool) {
	l.suspendCauses.setCause(cause, suspended)
	queuedPackets := l.queuedPackets
	l.queuedPackets = nil
	for _, p := range queuedPackets {
		l.handleArrival(p)
	}
	l.armRetransmitTimers()
}

func (l *Link) armRetransmitTimers() {
	if l.hasFault() {
		l.from.forEachStreamTo(l.to, (*stream).armRetransmitTimer)
		l.to.forEachStreamTo(l.from, (*stream).armRetransmitTimer)
	}
}

func (l *Link) hasFault() bool { return l.partitionCauses != 0 || l.suspendCauses != 0 }

func (l *Link) effectiveConditions() *Conditions {
	return cmp.Or(l.Override, l.Conditions, &l.from.network.Conditions)
}

func (l *Link) randomLatency() time.Duration {
	c := l.effectiveConditions()
	return l.from.network.scheduler.RandomDuration(c.MinLatency, c.MaxLatency)
}

// sendPacket is sendAfter with a random latency.
func (l *Link) sendPacket(deliver func()) { l.sendAfter(l.randomLatency(), deliver) }

// sendAfter calls deliver after delay, unless a partition drops the packet.
func (l *Link) sendAfter(delay time.Duration, deliver func()) {
	n := l.from.network
	switch {
	case l.from == l.to:
		n.loopbackQueue.Push(deliver)
	case l.partitionCauses == 0:
		p := &packet{deliver: deliver}
		p.timer.Fire = func() { l.handleArrival(p) }
		n.scheduler.SetTimer(&p.timer, delay)
		l.to.LastArrivalTime = max(l.to.LastArrivalTime, n.scheduler.Now()+delay)
	}
}

func (l *Link) handleArrival(p *packet) {
	switch {
	case l.partitionCauses != 0:
	case l.suspendCauses != 0:
		l.queuedPackets = append(l.queuedPackets, p)
	default:
		p.deliver()
	}
}

func (n *Network) flushLoopback() {
	for n.loopbackQueue.Len() > 0 {
		n.loopbackQueue.Pop()()
	}
}

// ResetConnections resets h's end of each connection to another host.
func (h *Host) ResetConnections(to *Host) { h.forEachStreamTo(to, (*stream).receiveReset) }

// forEachStreamTo calls fn for each stream from h to the host to, or to any host if to is nil.
// fn may terminate the stream.
func (h *Host) forEachStreamTo(to *Host, fn func(*stream)) {
	var streams []*stream
	for c := range h.streams.All {
		if to == nil || c.link.to == to {
			streams = append(streams, c)
		}
	}
	for _, c := range streams {
		fn(c)
	}
}
