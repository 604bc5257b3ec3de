package sim

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/bartender/bartender/internal/goid"
	"github.com/bartender/bartender/internal/labels"
	"github.com/bartender/bartender/internal/sim/network"
	"github.com/bartender/bartender/internal/sim/sched"
	"github.com/bartender/bartender/internal/sim/trace"
)

const defaultWaitLimit = 48 * time.Hour

// The streams of random numbers of a seed. The scheduler has stream 0. They are independent, so
// that omitting one fault does not change the others.
const (
	userStream = 1 + iota
	yieldStream
	swarmStream
	firstScheduleStream = 1 << 32 // plus World.faultCount, for each call of Disturb
)

// A World is the hosts of one test, the network between them, and their clock.
//
// Its methods, and those of a Host, may be called by the test or from a host, except that only
// the test may call those that advance the simulation: Sleep, Disturb and Host.Wait.
type World struct {
	t               *testing.T
	seed            uint64
	rng             *rand.Rand
	testGoroutineID uintptr
	bubbleLabel     string // identifies the bubble in the header of a goroutine's stack
	enabledFaults   faultFilter
	yieldOdds       int // a call that can wait yields with probability 1/yieldOdds; 0 means never
	faultCount      int // the faults that Disturb has scheduled; only the test accesses it

	// The Scheduler's lock guards the remaining fields.
	scheduler         *sched.Scheduler
	network           *network.Network
	traceLog          *trace.Log
	hosts             []*Host
	processes         []*process              // in the order of their start
	processesByLabels map[labels.Set]*process // the value is nil for the labels of the test
	manualFaults      []manualFault           // those that have not ended
	linkFaultCounts   map[linkFaultKey]int    // the active faults of Disturb
	yieldSites        map[uintptr]string      // the cache of findYieldSite
	yieldFaults       map[string]*trace.Fault // by source location
	runningProcesses  []*process              // processes whose main goroutine has not returned
	waiters           []waiter
	waitLimit         time.Duration
	watchdog          sched.Timer // fires if the test is blocked outside runUntil for waitLimit
	state             worldState
	failureMessage    string // a failure that the blocked test goroutine could not report
}

// A worldState is the lifecycle state of a World. It only increases.
type worldState uint8

const (
	worldRunning worldState = iota
	worldAborted            // a host has aborted the test, and every host has crashed
	worldClosed             // the test has also finished
)

// A waiter is a goroutine that is blocked in waitLocked while the simulation runs.
type waiter struct {
	latch *sched.Latch
	done  func() bool
}

func newWorld(t *testing.T, seed uint64, log *trace.Log, enabledFaults faultFilter) *World {
	s := sched.New(seed)
	w := &World{
		t: t, seed: seed, rng: sched.NewRand(seed, userStream), testGoroutineID: goid.Current(),
		scheduler: s, traceLog: log, waitLimit: defaultWaitLimit,
		bubbleLabel: readBubbleLabel(), enabledFaults: enabledFaults, yieldOdds: selectYieldOdds(seed),
		processesByLabels: map[labels.Set]*process{}, linkFaultCounts: map[linkFaultKey]int{},
		yieldSites: map[uintptr]string{}, yieldFaults: map[string]*trace.Fault{},
	}
	w.network = network.New(s, log, network.Conditions(DefaultLink))
	w.watchdog.Fire = func() { go w.failBlockedTest() }
	s.SetTimer(&w.watchdog, w.waitLimit)
	go s.Run()
	w.labelGoroutine(nil)
	return w
}

// Seed returns the seed of this run.
func (w *World) Seed() uint64 { return w.seed }

// Rand returns a random number generator derived from the seed, for the test and for the code
// under test.
func (w *World) Rand() *rand.Rand { return w.rng }

// AllowNondeterminism stops Explore from comparing two runs of this seed. Call it in a test of
// goroutine-based libraries, whose goroutines Go schedules. A failure may then not replay.
//
// It also empties every sync.Pool, now and when the World ends. Libraries such as go-redis pool
// timers, and the runtime ends the process if a timer is used outside the World that made it.
func (w *World) AllowNondeterminism() {
	clearSyncPools()
	w.scheduler.Lock()
	defer w.scheduler.Unlock()
	w.traceLog.Nondeterministic = true
	w.traceLog.Detailed = true // no replay can supply the timeline
}

// clearSyncPools needs two collections: the first moves pooled objects to a victim cache.
func clearSyncPools() {
	runtime.GC()
	runtime.GC()
}

// Logf adds a line to the trace, which also has the records that hosts log through
// Context.Logger.
func (w *World) Logf(format string, args ...any) {
	text := fmt.Sprintf(format, args...)
	w.scheduler.Lock()
	defer w.scheduler.Unlock()
	w.recordEvent(testHostName, trace.VerbLogs, text)
}

// testHostName is the host name in the trace for events that the test causes.
const testHostName = "(test)"

func (w *World) recordEvent(host, verb, object string) {
	w.traceLog.AddKeyEvent(trace.Event{At: w.scheduler.Now(), Host: host, Verb: verb, Object: object})
}

// recordDetail is recordEvent for text that the determinism check does not compare.
func (w *World) recordDetail(host, verb, detail string) {
	w.traceLog.AddKeyEvent(trace.Event{At: w.scheduler.Now(), Host: host, Verb: verb, Detail: detail})
}

// SetWaitLimit sets the timeout, in simulated time, of Host.Wait and of a test that is blocked
// outside the methods of World and Host. The default is 48 hours.
func (w *World) SetWaitLimit(d time.Duration) {
	w.checkUsage(d > 0, "SetWaitLimit: d must be positive, not %v", d)
	w.scheduler.Lock()
	defer w.scheduler.Unlock()
	w.waitLimit = d
	if w.watchdog.Pending() {
		w.scheduler.SetTimer(&w.watchdog, d)
	}
}

// checkUsage fails the test with the formatted message if ok is false. The caller must not have
// the lock.
func (w *World) checkUsage(ok bool, format string, args ...any) {
	if !ok {
		w.t.Helper()
		w.t.Fatalf("sim: "+format, args...)
	}
}

// Sleep runs the simulation for d. Every event that is due by then has happened when it returns.
func (w *World) Sleep(d time.Duration) { w.runUntil(d, alwaysFalse) }

func alwaysFalse() bool { return false }

// runUntil runs the simulation until done returns true or timeout expires. done is called under
// the lock whenever a process exits. If a host has aborted the test, runUntil does not return.
func (w *World) runUntil(timeout time.Duration, done func() bool) {
	w.checkUsage(!goid.InCoroutine(), "only the test may call World.Sleep, World.Disturb or Host.Wait; in a fiber, use Context.Sleep")
	w.scheduler.Lock()
	w.waitLocked(timeout, func() bool { return w.state != worldRunning || done() })
	stopped := w.state != worldRunning
	w.scheduler.Unlock()
	switch {
	case stopped && w.t.Skipped():
		w.t.SkipNow()
	case stopped:
		w.t.FailNow()
	}
}

// waitLocked blocks while the simulation runs, until done returns true or timeout expires. The
// caller has the lock.
func (w *World) waitLocked(timeout time.Duration, done func() bool) {
	if done() {
		return
	}
	latch := w.scheduler.NewLatch()
	latch.OpenAfter(timeout)
	w.waiters = append(w.waiters, waiter{latch, done})
	w.scheduler.StopTimer(&w.watchdog)
	latch.Wait()
	w.waiters = slices.DeleteFunc(w.waiters, func(other waiter) bool { return other.latch == latch })
	if len(w.waiters) == 0 && w.state != worldClosed {
		w.scheduler.SetTimer(&w.watchdog, w.waitLimit)
	}
}

func (w *World) wakeWaiters() {
	for _, entry := range w.waiters {
		if entry.done() {
			entry.latch.OpenAfter(0)
		}
	}
}

// crashAllHosts closes the trace and then crashes every host.
func (w *World) crashAllHosts() {
	w.state = max(w.state, worldAborted)
	w.traceLog.Close()
	for _, h := range w.hosts {
		h.crashLocked()
	}
	w.wakeWaiters()
}

// abortTest records that h has aborted the test, and crashes every host.
func (w *World) abortTest(h *Host) {
	w.recordEvent(h.Name(), "aborts the test", "")
	w.crashAllHosts()
}

// failTest is abortTest for a failure that the simulator has detected.
func (w *World) failTest(h *Host, message string) {
	w.failureMessage = cmp.Or(w.failureMessage, message)
	w.abortTest(h)
}

// shutdown waits for the fibers and tasks of every host to unwind, and stops the scheduler.
func (w *World) shutdown() {
	w.scheduler.Lock()
	defer w.scheduler.Unlock()
	if w.state == worldClosed {
		return
	}
	w.state = worldClosed
	w.recordEvent(testHostName, "ends", "")
	w.crashAllHosts()
	w.waitLocked(0, alwaysFalse)
	w.waitLocked(w.waitLimit, func() bool { return len(w.runningProcesses) == 0 })
	w.scheduler.Stop()
}

// failBlockedTest records a failure and shuts w down. It runs when w.watchdog fires.
func (w *World) failBlockedTest() {
	fiberStates := w.formatFiberStates()
	w.scheduler.Lock()
	w.failureMessage = fmt.Sprintf("the test has been blocked for %v, and not in World.Sleep or Host.Wait\n%s", w.waitLimit, fiberStates)
	w.scheduler.Unlock()
	w.shutdown()
}
