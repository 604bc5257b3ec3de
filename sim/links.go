package sim

import (
	"fmt"
	"time"

	"github.com/bartender/bartender/internal/sim/network"
)

// A Link specifies the latency, loss and duplication of packets between two hosts.
type Link struct {
	// The latency of each packet is uniformly random in [MinLatency, MaxLatency]. Datagrams can
	// therefore be reordered; the bytes of a connection cannot.
	MinLatency, MaxLatency time.Duration
	// Loss and Duplication are the probabilities, from 0 to 1, that a datagram is dropped and
	// that it is delivered twice.
	Loss, Duplication float64
}

// DefaultLink is the initial setting of every link in a World.
var DefaultLink = Link{MinLatency: 500 * time.Microsecond, MaxLatency: 5 * time.Millisecond}

func (w *World) validateLink(l Link) *network.Conditions {
	w.t.Helper()
	w.checkUsage(0 <= l.MinLatency && l.MinLatency <= l.MaxLatency && l.MaxLatency <= 24*time.Hour,
		"invalid Link: MinLatency=%v, MaxLatency=%v; expected 0 <= MinLatency <= MaxLatency <= 24h", l.MinLatency, l.MaxLatency)
	w.checkUsage(0 <= l.Loss && l.Loss <= 1 && 0 <= l.Duplication && l.Duplication <= 1,
		"invalid Link: Loss=%v, Duplication=%v; each must be from 0 to 1", l.Loss, l.Duplication)
	return (*network.Conditions)(&l)
}

// SetLinks sets the default for every link that SetLink has not set, including the links of
// hosts that are added later.
func (w *World) SetLinks(l Link) {
	w.t.Helper()
	conditions := w.validateLink(l)
	w.scheduler.Lock()
	defer w.scheduler.Unlock()
	w.recordEvent(testHostName, "sets all links to", fmt.Sprintf("%+v", l))
	w.network.Conditions = *conditions
}

// SetLink sets the link between a and b, in both directions.
func (w *World) SetLink(a, b *Host, l Link) {
	w.t.Helper()
	conditions := w.validateLink(l)
	w.updateHostPair(fmt.Sprintf("sets %+v between", l), a, b, func() {
		updateLinks(a, b, func(link *network.Link) { link.Conditions = conditions })
	})
}

// Partition drops all packets between a and b until Heal. Neither host is notified: TCP
// retransmits each second, and times out as on Linux, after 127 s for a dial, 150 s for an idle
// connection and 924 s for one with unacknowledged output.
func (w *World) Partition(a, b *Host) {
	w.t.Helper()
	w.updateHostPair("partitions", a, b, func() {
		w.beginManualFault(Partitions, formatLinkFault("partition", a, b), a, b)
		updateLinks(a, b, func(l *network.Link) { l.SetPartitioned(network.CauseManual, true) })
	})
}

// PartitionOneWay is Partition for one direction only. The dropped packets include the
// acknowledgements of data sent in the opposite direction.
func (w *World) PartitionOneWay(from, to *Host) {
	w.t.Helper()
	w.updateHostPair("partitions, one way,", from, to, func() {
		w.beginManualFault(Partitions, formatOneWayPartition(from, to), from, to)
		from.network.LinkTo(to.network).SetPartitioned(network.CauseManual, true)
	})
}

// Heal ends any partition between a and b.
func (w *World) Heal(a, b *Host) {
	w.t.Helper()
	w.updateHostPair("heals", a, b, func() {
		w.endManualFaults(Partitions, a, b)
		updateLinks(a, b, func(l *network.Link) { l.SetPartitioned(anyCause, false) })
	})
}

// Isolate partitions h from every other host that exists at the time of the call.
func (w *World) Isolate(h *Host) { w.forEachOtherHost(h, w.Partition) }

// Rejoin heals every partition of h.
func (w *World) Rejoin(h *Host) { w.forEachOtherHost(h, w.Heal) }

// Hold queues the packets between a and b until Release. None is lost, but connections time out
// as in a Partition.
func (w *World) Hold(a, b *Host) {
	w.t.Helper()
	w.updateHostPair("holds", a, b, func() {
		w.beginManualFault(Holds, formatLinkFault("hold", a, b), a, b)
		updateLinks(a, b, func(l *network.Link) { l.SetSuspended(network.CauseManual, true) })
	})
}

// Release delivers the packets that Hold has queued, immediately and in order.
func (w *World) Release(a, b *Host) {
	w.t.Helper()
	w.updateHostPair("releases", a, b, func() {
		w.endManualFaults(Holds, a, b)
		updateLinks(a, b, func(l *network.Link) { l.SetSuspended(anyCause, false) })
	})
}

// Reset resets both ends of every connection between a and b, as a firewall might.
func (w *World) Reset(a, b *Host) {
	w.t.Helper()
	w.updateHostPair("resets", a, b, func() {
		w.beginManualFault(Resets, formatLinkFault("reset", a, b), a, b)
		resetConnections(a, b)
		w.endManualFaults(Resets, a, b)
	})
}

func resetConnections(a, b *Host) {
	a.network.ResetConnections(b.network)
	b.network.ResetConnections(a.network)
}

func formatLinkFault(noun string, a, b *Host) string {
	return noun + " between " + a.Name() + " and " + b.Name()
}

func formatOneWayPartition(from, to *Host) string {
	return "one-way partition from " + from.Name() + " to " + to.Name()
}

const anyCause = network.CauseManual | network.CauseRandom

func (w *World) allHosts() []*Host {
	w.scheduler.Lock()
	defer w.scheduler.Unlock()
	return w.hosts
}

func (w *World) forEachOtherHost(h *Host, update func(a, b *Host)) {
	for _, other := range w.allHosts() {
		if other != h {
			update(h, other)
		}
	}
}

// updateLinks calls update for both directions between a and b.
func updateLinks(a, b *Host, update func(*network.Link)) {
	update(a.network.LinkTo(b.network))
	update(b.network.LinkTo(a.network))
}

func (w *World) updateHostPair(verb string, a, b *Host, update func()) {
	w.t.Helper()
	w.checkUsage(a != nil && b != nil && a.world == w && b.world == w && a != b,
		"the endpoints of a link must be two different, non-nil hosts of this World")
	w.scheduler.Lock()
	defer w.scheduler.Unlock()
	w.recordEvent(testHostName, verb, a.Name()+" and "+b.Name())
	update()
}
