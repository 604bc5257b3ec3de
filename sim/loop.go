package sim

import (
	"fmt"
	"math/rand/v2"
	"path"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/bartender/bartender/internal/clock"
	"github.com/bartender/bartender/internal/sim/sched"
	"github.com/bartender/bartender/internal/sim/trace"
)

// After a forced yield that takes the time d, those of the next yieldDelayCooldown*d take none.
// Otherwise frequent yields would reduce a loop to a few hundred calls per second.
const yieldDelayCooldown = 4

// selectYieldOdds returns the value of World.yieldOdds for seed.
func selectYieldOdds(seed uint64) int {
	choices := [...]int{0, 3, 10, 50}
	return choices[sched.NewRand(seed, yieldStream).IntN(len(choices))]
}

// A loopSimulator is the config.Simulator of one Context. Its methods acquire the lock themselves.
type loopSimulator struct {
	process     *process
	loop        *sched.Loop
	rng         *rand.Rand // only the loop's owner uses it
	cooldownEnd time.Duration
}

func newLoopSimulator(p *process, loop *sched.Loop, seed uint64) *loopSimulator {
	return &loopSimulator{process: p, loop: loop, rng: sched.NewRand(seed, yieldStream)}
}

func (s *loopSimulator) SetRunning(running bool) {
	s.process.host.world.scheduler.Lock()
	defer s.process.host.world.scheduler.Unlock()
	s.loop.SetRunning(running)
}

func (s *loopSimulator) RunBetweenTurns(fn func()) (ran bool) {
	s.process.host.world.scheduler.Lock()
	defer s.process.host.world.scheduler.Unlock()
	return s.loop.RunBetweenTurns(fn)
}

func (s *loopSimulator) IsYieldCandidate() bool {
	odds := s.process.host.world.yieldOdds
	return odds > 0 && s.rng.IntN(odds) == 0
}

func (s *loopSimulator) ShouldYield(untilAlarm time.Duration) bool {
	h, w := s.process.host, s.process.host.world
	waitForAlarm := s.rng.IntN(2) == 0
	w.scheduler.Lock()
	defer w.scheduler.Unlock()
	site := w.findYieldSite()
	if s.process.exited || !w.enabledFaults.allows(site) {
		return false
	}
	w.recordYield(h, site)

	// A real loop yields after a slow turn, during which input arrives and alarms fall due. So
	// the yield takes time, but only if that lets another fiber run.
	now := w.scheduler.Now()
	delay := min(h.network.LastArrivalTime-now, clock.TimeSliceLength)
	if waitForAlarm && untilAlarm <= clock.TimeSliceLength {
		delay = max(delay, untilAlarm)
	}
	if delay > 0 && now >= s.cooldownEnd {
		s.cooldownEnd = now + (1+yieldDelayCooldown)*delay
		s.loop.DelayNextTurn(delay)
	}
	return true
}

// recordYield adds a forced yield to the trace. All those at one site count as one fault.
func (w *World) recordYield(h *Host, site string) {
	now := w.scheduler.Now()
	w.traceLog.Add(trace.Event{At: now, Host: h.Name(), Verb: trace.VerbYields, Object: site})
	f := w.yieldFaults[site]
	if f == nil {
		f = w.traceLog.BeginFault(now, site, "forced yields at "+site, nil)
		w.yieldFaults[site] = f
	}
	if !slices.Contains(f.Hosts, h.Name()) {
		f.Hosts = append(f.Hosts, h.Name())
	}
	f.YieldCount++
	w.traceLog.EndFault(f, now)
}

// libraryYieldSite is the site of a yield in a fiber that is running no code of the user.
const libraryYieldSite = "(library)"

// findYieldSite returns the file name and line of the innermost caller that is user code.
func (w *World) findYieldSite() string {
	var callers [32]uintptr
	for _, pc := range callers[:runtime.Callers(3, callers[:])] {
		site, cached := w.yieldSites[pc]
		if !cached {
			if frame, _ := runtime.CallersFrames([]uintptr{pc}).Next(); isUserFile(frame.File) {
				site = fmt.Sprintf("%s:%d", path.Base(frame.File), frame.Line)
			}
			w.yieldSites[pc] = site
		}
		if site != "" {
			return site
		}
	}
	return libraryYieldSite
}

// The source directories of the standard library (which is "./" under -trimpath) and of this module.
var (
	standardLibraryDirectory = findParentOfPackage(strings.Cut)
	moduleDirectory          = findParentOfPackage(selectYieldOdds)
)

// findParentOfPackage returns the parent directory of the package that defines the function fn.
func findParentOfPackage[F any](fn F) string {
	pc := reflect.ValueOf(fn).Pointer()
	file, _ := runtime.FuncForPC(pc).FileLine(pc)
	return path.Dir(path.Dir(file)) + "/"
}

func isUserFile(file string) bool {
	if relative, inModule := strings.CutPrefix(file, moduleDirectory); inModule {
		return strings.HasSuffix(relative, "_test.go") || strings.HasPrefix(relative, "examples/") || strings.HasPrefix(relative, "bench/")
	}
	return !strings.HasPrefix(file, standardLibraryDirectory) && !strings.HasPrefix(file, "runtime/")
}
