package sim

import (
	"cmp"
	"slices"
	"time"

	"github.com/bartender/bartender/internal/sim/network"
	"github.com/bartender/bartender/internal/sim/trace"
)

// Faults is a set of kinds of failure.
type Faults uint

// The kinds of fault that Disturb can inject.
const (
	Partitions Faults = 1 << iota // of one link, of a host from all others, or among the victims only
	Holds                         // World.Hold
	Delays                        // latency up to 200 times the default, with lost and duplicated datagrams
	Resets                        // World.Reset
	Pauses                        // Host.Pause
	Crashes                       // Host.Crash or Host.Kill, and a restart
	DiskErrors                    // Disk.SetError with ENOSPC or EIO, and a restart if main returns that error
	ClockSkew                     // a step of a host's clock by up to a fifth of Disturb's duration, and drift of up to 1%

	NetworkFaults = Partitions | Holds | Delays | Resets
	AllFaults     = NetworkFaults | Pauses | Crashes | DiskErrors // all but ClockSkew
)

// Disturb runs the simulation for d, and injects and repairs faults of the given kinds. Each seed
// selects its own subset of kinds and its own rate, from one long fault to about 16 that may
// overlap. Each fault affects one of victims (any host, if victims is empty) or its links. All are
// repaired before Disturb returns. Partitions, holds, pauses and clocks that the test has set are
// unchanged, except that a crash ends a pause.
func (w *World) Disturb(d time.Duration, kinds Faults, victims ...*Host) {
	w.t.Helper()
	hosts := w.allHosts()
	if len(victims) == 0 {
		victims = hosts
	}
	kinds &= AllFaults | ClockSkew
	if len(hosts) < 2 {
		kinds &^= NetworkFaults
	}
	w.checkUsage(d > 0 && len(hosts) > 0 && kinds != 0,
		"Disturb needs d > 0, a host and an applicable kind of fault (NetworkFaults need two hosts): d=%v, hosts=%d, applicable kinds=%#b",
		d, len(hosts), kinds)
	w.checkUsage(!slices.ContainsFunc(victims, func(h *Host) bool { return h == nil || h.world != w }),
		"Disturb: each of victims must be a non-nil host of this World")
	w.runSchedule(d, w.generateSchedule(d, kinds, victims, hosts))
}

// A scheduledFault is one entry of a schedule. All of its parameters are chosen in advance, so
// that omitting it does not change the other entries.
type scheduledFault struct {
	id          string
	description string
	start, end  time.Duration // relative to the call of Disturb
	hosts       []*Host       // the hosts that it affects
	// inject is called without the lock. It returns nil if the fault does not apply, as for a
	// crash of a host that is down.
	inject func() (repair func())
}

// A faultFilter is the IDs of the faults that a run injects. The nil faultFilter allows all.
type faultFilter map[string]bool

func (f faultFilter) allows(id string) bool { return f == nil || f[id] }

// runSchedule runs the simulation for d, with the faults of schedule that are enabled.
func (w *World) runSchedule(d time.Duration, schedule []scheduledFault) {
	type action struct {
		at  time.Duration
		run func()
	}
	var actions []action
	for _, f := range schedule {
		if w.enabledFaults.allows(f.id) {
			var endFault func()
			actions = append(actions, action{f.start, func() { endFault = w.beginFault(f) }}, action{f.end, func() { endFault() }})
		}
	}
	slices.SortStableFunc(actions, func(a, b action) int { return cmp.Compare(a.at, b.at) })
	var elapsed time.Duration
	for _, a := range actions {
		w.Sleep(a.at - elapsed)
		elapsed = a.at
		a.run()
	}
	w.Sleep(d - elapsed)
}

// beginFault injects f, and returns the function that repairs it.
func (w *World) beginFault(f scheduledFault) (endFault func()) {
	repair := f.inject()
	if repair == nil {
		return func() {}
	}
	var record *trace.Fault
	w.withLock(func() {
		record = w.traceLog.BeginFault(w.scheduler.Now(), f.id, f.description, getHostNames(f.hosts))
		w.recordEvent(testHostName, "begins fault "+f.id+":", f.description)
	})
	return func() {
		w.withLock(func() {
			w.traceLog.EndFault(record, w.scheduler.Now())
			w.recordEvent(testHostName, "ends fault "+f.id+":", f.description)
		})
		repair()
	}
}

func (w *World) withLock(fn func()) {
	w.scheduler.Lock()
	defer w.scheduler.Unlock()
	fn()
}

func getHostNames(hosts []*Host) (names []string) {
	for _, h := range hosts {
		if h != nil {
			names = append(names, h.Name())
		}
	}
	return names
}

// A route is one direction of the link between two hosts.
type route struct{ from, to *Host }

type linkFaultKey struct {
	route
	kind Faults
}

// injectLinkFault calls update for each of routes, and again at the repair unless another fault
// of the same kind is still active there.
func (w *World) injectLinkFault(kind Faults, routes []route, update func(l *network.Link, active bool)) (repair func()) {
	addToCounts := func(delta int) {
		w.scheduler.Lock()
		defer w.scheduler.Unlock()
		for _, r := range routes {
			key := linkFaultKey{r, kind}
			w.linkFaultCounts[key] += delta
			if delta > 0 || w.linkFaultCounts[key] == 0 {
				update(r.from.network.LinkTo(r.to.network), delta > 0)
			}
		}
	}
	addToCounts(+1)
	return func() { addToCounts(-1) }
}

func (h *Host) injectPause() (repair func()) {
	h.world.scheduler.Lock()
	defer h.world.scheduler.Unlock()
	p := h.process
	if p.exited || p.Paused() {
		return nil
	}
	p.Pause()
	return func() { h.world.withLock(p.Resume) }
}

// injectCrash calls terminate, which is h.cutPowerLocked or h.killLocked, unless h is down.
func (h *Host) injectCrash(terminate func()) (repair func()) {
	h.world.scheduler.Lock()
	defer h.world.scheduler.Unlock()
	if h.process.exited {
		return nil
	}
	terminate()
	return h.Restart
}

func (h *Host) injectClockSkew(offset time.Duration, rate float64) (repair func()) {
	h.world.scheduler.Lock()
	defer h.world.scheduler.Unlock()
	if h.hasClockFault {
		return nil
	}
	h.hasClockFault = true
	h.applySkew(offset, rate)
	return func() {
		h.world.withLock(func() {
			h.hasClockFault = false
			h.applySkew(0, 1)
		})
	}
}

// A manualFault is a fault that the test has injected. b is nil unless it is a fault of a link.
type manualFault struct {
	kind   Faults
	a, b   *Host
	record *trace.Fault
}

// beginManualFault adds a fault of the test to the report.
func (w *World) beginManualFault(kind Faults, description string, a, b *Host) {
	record := w.traceLog.BeginFault(w.scheduler.Now(), "", description, getHostNames([]*Host{a, b}))
	w.manualFaults = append(w.manualFaults, manualFault{kind, a, b, record})
}

// endManualFaults records the end of the test's faults of kind that affect a and b.
func (w *World) endManualFaults(kind Faults, a, b *Host) {
	w.manualFaults = slices.DeleteFunc(w.manualFaults, func(f manualFault) bool {
		matches := f.kind == kind && (f.a == a && f.b == b || f.a == b && f.b == a)
		if matches {
			w.traceLog.EndFault(f.record, w.scheduler.Now())
		}
		return matches
	})
}
