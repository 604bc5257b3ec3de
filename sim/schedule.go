package sim

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/bartender/bartender/internal/sim/network"
	"github.com/bartender/bartender/internal/sim/sched"
)

// faultKinds has each kind of fault, its relative frequency, and the function that chooses its
// parameters. The kinds with the most variants are the most frequent.
var faultKinds = []struct {
	kind     Faults
	weight   int
	generate func(g *faultGenerator, victim *Host) scheduledFault
}{
	{Partitions, 4, (*faultGenerator).generatePartition},
	{Holds, 1, (*faultGenerator).generateHold},
	{Delays, 1, (*faultGenerator).generateDelay},
	{Resets, 1, (*faultGenerator).generateReset},
	{Pauses, 1, (*faultGenerator).generatePause},
	{Crashes, 4, (*faultGenerator).generateCrash},
	{DiskErrors, 1, (*faultGenerator).generateDiskError},
	{ClockSkew, 3, (*faultGenerator).generateClockSkew},
}

// A swarm is the mix and rate of faults of one seed. If every seed had every kind at the same
// rate, a fault would rarely last, or recur, without another one masking its effect.
type swarm struct {
	kindIndexes []int // into faultKinds; each is repeated by its weight
	faultCount  int   // for each call of Disturb; 1 means a single long fault
	// The maximum duration of a fault is half of Disturb's, halved again up to maxHalvings times.
	maxHalvings int
}

func newSwarm(seed uint64, kinds Faults) swarm {
	rng := sched.NewRand(seed, swarmStream)
	s := swarm{faultCount: selectRandom(rng, []int{1, 3, 8, 16}), maxHalvings: selectRandom(rng, []int{0, 2, 5})}
	for len(s.kindIndexes) == 0 {
		for index, k := range faultKinds {
			if included := rng.IntN(3) > 0; included && kinds&k.kind != 0 {
				s.kindIndexes = append(s.kindIndexes, slices.Repeat([]int{index}, k.weight)...)
			}
		}
	}
	return s
}

func selectRandom[T any](rng *rand.Rand, choices []T) T { return choices[rng.IntN(len(choices))] }

// A faultGenerator chooses the faults of one call of Disturb.
type faultGenerator struct {
	world          *World
	rng            *rand.Rand
	duration       time.Duration
	victims, hosts []*Host
}

// generateSchedule returns the faults for a call of Disturb, in the order of their start.
func (w *World) generateSchedule(d time.Duration, kinds Faults, victims, hosts []*Host) []scheduledFault {
	s := newSwarm(w.seed, kinds)
	g := &faultGenerator{w, sched.NewRand(w.seed, firstScheduleStream+uint64(w.faultCount)), d, victims, hosts}
	// Each fault starts in its own interval, so that they cover the whole duration.
	interval := d / time.Duration(s.faultCount)
	schedule := make([]scheduledFault, s.faultCount)
	for i := range schedule {
		k := faultKinds[selectRandom(g.rng, s.kindIndexes)]
		f := k.generate(g, selectRandom(g.rng, victims))
		var length time.Duration
		if s.faultCount == 1 {
			f.start, length = g.randomDuration(d/3), d/2+g.randomDuration(d/2)
		} else {
			f.start = time.Duration(i)*interval + g.randomDuration(interval)
			length = d/1000 + g.randomDuration(d/2>>g.rng.IntN(s.maxHalvings+1))
		}
		if k.kind == Resets {
			length = 0
		}
		f.id, f.end = w.getNextFaultID(), f.start+min(length, d-f.start)
		w.faultCount++
		schedule[i] = f
	}
	// Skew matters only together with another fault, so in most seeds it is present throughout.
	if kinds&ClockSkew != 0 && g.rng.IntN(8) > 0 {
		for _, victim := range victims {
			f := g.generateClockSkewUpTo(victim, d/5)
			f.id, f.end = w.getNextFaultID(), d
			w.faultCount++
			schedule = slices.Insert(schedule, 0, f)
		}
	}
	return schedule
}

func (w *World) getNextFaultID() string { return strconv.Itoa(w.faultCount + 1) }

// randomDuration returns a uniformly random duration in [0, limit].
func (g *faultGenerator) randomDuration(limit time.Duration) time.Duration {
	return time.Duration(g.rng.Uint64N(uint64(limit) + 1))
}

func removeHosts(hosts []*Host, removed ...*Host) []*Host {
	return slices.DeleteFunc(slices.Clone(hosts), func(h *Host) bool { return slices.Contains(removed, h) })
}

// selectPeer returns a host other than victim. At least half of the time it is another victim, so
// that many clients do not dilute the faults between the servers.
func (g *faultGenerator) selectPeer(victim *Host) *Host {
	peers := removeHosts(g.victims, victim)
	if len(peers) == 0 || g.rng.IntN(2) == 0 {
		peers = removeHosts(g.hosts, victim)
	}
	return selectRandom(g.rng, peers)
}

// listRoutes returns both directions between each of left and each of right.
func listRoutes(left []*Host, right ...*Host) (routes []route) {
	for _, a := range left {
		for _, b := range right {
			routes = append(routes, route{a, b}, route{b, a})
		}
	}
	return routes
}

func (g *faultGenerator) newLinkFault(kind Faults, description string, hosts []*Host, routes []route, update func(*network.Link, bool)) scheduledFault {
	return scheduledFault{description: description, hosts: hosts, inject: func() func() { return g.world.injectLinkFault(kind, routes, update) }}
}

func (g *faultGenerator) generatePartition(victim *Host) scheduledFault {
	newPartition := func(description string, hosts []*Host, routes ...route) scheduledFault {
		return g.newLinkFault(Partitions, description, hosts, routes, func(l *network.Link, active bool) { l.SetPartitioned(network.CauseRandom, active) })
	}
	side, otherVictims := []*Host{victim}, removeHosts(g.victims, victim)
	if len(otherVictims) > 0 && g.rng.IntN(2) == 0 {
		// A minority of the victims loses the others, and every client still reaches both sides.
		for range g.rng.IntN((len(otherVictims) + 1) / 2) {
			side = append(side, selectRandom(g.rng, otherVictims))
			otherVictims = removeHosts(otherVictims, side...)
		}
		description := fmt.Sprintf("partition of %s from %s", strings.Join(getHostNames(side), ", "), strings.Join(getHostNames(otherVictims), ", "))
		return newPartition(description, side, listRoutes(side, otherVictims...)...)
	}
	peer := g.selectPeer(victim)
	pair := []*Host{victim, peer}
	switch g.rng.IntN(4) {
	case 0:
		return newPartition("partition of "+victim.Name()+" from all hosts", side, listRoutes(side, removeHosts(g.hosts, victim)...)...)
	case 1:
		return newPartition(formatOneWayPartition(victim, peer), pair, route{victim, peer})
	case 2:
		return newPartition(formatOneWayPartition(peer, victim), pair, route{peer, victim})
	}
	return newPartition(formatLinkFault("partition", victim, peer), pair, listRoutes(side, peer)...)
}

// newPairFault returns a fault of both directions between victim and a random peer.
func (g *faultGenerator) newPairFault(kind Faults, noun string, victim *Host, update func(*network.Link, bool)) scheduledFault {
	peer := g.selectPeer(victim)
	return g.newLinkFault(kind, formatLinkFault(noun, victim, peer), []*Host{victim, peer}, listRoutes([]*Host{victim}, peer), update)
}

func (g *faultGenerator) generateHold(victim *Host) scheduledFault {
	return g.newPairFault(Holds, "hold", victim, func(l *network.Link, active bool) { l.SetSuspended(network.CauseRandom, active) })
}

func (g *faultGenerator) generateDelay(victim *Host) scheduledFault {
	degraded := &network.Conditions{MaxLatency: g.randomDuration(200 * DefaultLink.MaxLatency).Round(time.Millisecond), Loss: 0.2, Duplication: 0.1}
	return g.newPairFault(Delays, fmt.Sprint("latency of up to ", degraded.MaxLatency), victim, func(l *network.Link, active bool) {
		l.Override = nil
		if active {
			l.Override = degraded
		}
	})
}

func (g *faultGenerator) generateReset(victim *Host) scheduledFault {
	peer := g.selectPeer(victim)
	return scheduledFault{description: formatLinkFault("reset", victim, peer), hosts: []*Host{victim, peer}, inject: func() func() {
		g.world.withLock(func() { resetConnections(victim, peer) })
		return func() {}
	}}
}

func (g *faultGenerator) generatePause(victim *Host) scheduledFault {
	return scheduledFault{description: victim.Name() + " pauses", hosts: []*Host{victim}, inject: victim.injectPause}
}

func (g *faultGenerator) generateCrash(victim *Host) scheduledFault {
	verb, terminate := " crashes", victim.cutPowerLocked
	if g.rng.IntN(3) == 0 {
		verb, terminate = " is killed", victim.killLocked
	}
	return scheduledFault{description: victim.Name() + verb, hosts: []*Host{victim}, inject: victim.disk.generateCrashInjector(terminate)}
}

func (g *faultGenerator) generateDiskError(victim *Host) scheduledFault {
	errno, name := syscall.ENOSPC, "ENOSPC"
	if g.rng.IntN(2) == 0 {
		errno, name = syscall.EIO, "EIO"
	}
	description := "the disk of " + victim.Name() + " fails with " + name
	return scheduledFault{description: description, hosts: []*Host{victim}, inject: func() func() { return victim.disk.injectError(errno) }}
}

func (g *faultGenerator) generateClockSkew(victim *Host) scheduledFault {
	// Half of the offsets are uniform up to the limit, and the others are up to 1,024 times smaller.
	limit := g.duration / 5
	if g.rng.IntN(2) == 0 {
		limit >>= g.rng.IntN(11)
	}
	return g.generateClockSkewUpTo(victim, limit)
}

func (g *faultGenerator) generateClockSkewUpTo(victim *Host, limit time.Duration) scheduledFault {
	offset := min(time.Millisecond+g.randomDuration(limit).Truncate(time.Millisecond), g.duration/5)
	if g.rng.IntN(2) == 0 {
		offset = -offset
	}
	rate := 1 + math.Ldexp(selectRandom(g.rng, []float64{-0.01, 0.01}), -g.rng.IntN(8))
	return scheduledFault{description: formatClockFault(victim, offset, rate), hosts: []*Host{victim}, inject: func() func() { return victim.injectClockSkew(offset, rate) }}
}
