package sim

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/clock"
	"github.com/bartender/bartender/internal/sim/network"
)

// restartDelay lets the fibers of a crashed process unwind before the next process starts.
const restartDelay = time.Microsecond

var (
	// ErrCrashed is the error that Wait returns for a host that has crashed or been killed.
	ErrCrashed = errors.New("sim: the host has crashed")
	// ErrStuck is wrapped by the error that Wait returns when the World's wait limit expires.
	ErrStuck = errors.New("sim: wait limit exceeded")
)

// A Host is a machine with a name and an address, which runs one main function.
type Host struct {
	world         *World
	network       *network.Host
	main          func(*bartender.Context) error
	disk          Disk
	storeValues   map[string][]byte
	process       *process   // the most recently started process
	clock         clock.Skew // what the host's Contexts read
	manualClock   clock.Skew // what SetClock has set
	hasClockFault bool
}

// Host adds a host that runs main as bartender.Run does, starting when the simulation next runs.
// Other hosts can dial it by name. It also has its own loopback addresses and Unix sockets.
//
// A panic in a host ends the test, even one that a server would only log, and so does
// a call of T.FailNow. When the test ends, the hosts that are still running crash.
func (w *World) Host(name string, main func(*bartender.Context) error) *Host {
	w.t.Helper()
	_, parseErr := netip.ParseAddr(name)
	isIP := parseErr == nil
	w.checkUsage(name != "" && !isIP && !strings.ContainsAny(name, ":[] "),
		"invalid host name %q: it must not be empty, be an IP address, or contain a colon, bracket or space", name)
	w.checkUsage(main != nil, "host %q has a nil main function", name)
	h := &Host{world: w, main: main, storeValues: map[string][]byte{}}
	h.disk = newDisk(h)
	w.scheduler.Lock()
	h.network = w.network.AddHost(name)
	if h.network != nil {
		w.hosts = append(w.hosts, h)
		h.startProcess(0)
	}
	w.scheduler.Unlock()
	w.checkUsage(h.network != nil, "host name %q is already in use", name)
	return h
}

// Name returns the host's name.
func (h *Host) Name() string { return h.network.Name }

// Addr returns the host's IPv4 address, which a restart does not change.
func (h *Host) Addr() netip.Addr { return h.network.Addr }

// Option returns an option that runs an additional Context in the current process of h. Later
// options can override its logger.
func (h *Host) Option() bartender.Option {
	h.world.scheduler.Lock()
	defer h.world.scheduler.Unlock()
	return h.process.configureContext
}

func (h *Host) startProcess(delay time.Duration) {
	w := h.world
	ctx, cancel := context.WithCancel(context.Background())
	p := &process{Process: w.scheduler.NewProcess(), host: h, cancel: cancel}
	p.kernel = h.network.NewKernel(p.Process)
	p.label = fmt.Sprintf("%s#%d", h.Name(), len(w.processes))
	p.OnBlockedLoop = p.failBlockedLoop
	h.process = p
	w.processes = append(w.processes, p)
	w.runningProcesses = append(w.runningProcesses, p)
	w.recordEvent(h.Name(), "starts", "")
	w.endManualFaults(Crashes, h, nil)
	p.Go(delay, func() { p.runMain(ctx) })
	if w.state != worldRunning {
		h.crashLocked()
	}
}

// Wait runs the simulation until main has returned and its Context has closed, and returns the
// result of bartender.Run, or ErrCrashed. If the World's wait limit expires first, it returns an
// error that wraps ErrStuck and lists what each fiber waits for.
func (h *Host) Wait() error {
	w := h.world
	w.scheduler.Lock()
	p, timeout := h.process, w.waitLimit
	w.scheduler.Unlock()
	w.runUntil(timeout, func() bool { return p.exited })
	w.scheduler.Lock()
	exited, result := p.exited, p.result
	w.scheduler.Unlock()
	if exited {
		return result
	}
	return fmt.Errorf("%w: host %s has not returned after %v\n%s", ErrStuck, h.Name(), timeout, w.formatFiberStates())
}

// applyIfRunning records verb in the trace and calls fn under the lock, unless the process of h
// has exited. It reports whether it did.
func (h *Host) applyIfRunning(verb string, fn func()) (applied bool) {
	h.world.scheduler.Lock()
	defer h.world.scheduler.Unlock()
	if h.process.exited {
		return false
	}
	h.world.recordEvent(h.Name(), verb, "")
	fn()
	return true
}

// injectManualFault is applyIfRunning that also adds the fault to the report.
func (h *Host) injectManualFault(kind Faults, verb string, fn func()) {
	h.applyIfRunning(verb, func() {
		h.world.beginManualFault(kind, h.Name()+" "+verb, h, nil)
		fn()
	})
}

// Stop cancels main, as a signal would, so that the host shuts down gracefully.
func (h *Host) Stop() { h.applyIfRunning("is cancelled", func() { h.process.cancel() }) }

// Pause suspends the loops and tasks of h until Resume, as SIGSTOP would. Its kernel continues
// to accept connections and to buffer input.
func (h *Host) Pause() { h.injectManualFault(Pauses, "pauses", func() { h.process.Pause() }) }

// Resume ends a Pause.
func (h *Host) Resume() {
	h.applyIfRunning("resumes", func() {
		h.world.endManualFaults(Pauses, h, nil)
		h.process.Resume()
	})
}

// Crash terminates h immediately. Unsent output is lost, its connections are reset, and new ones
// are refused. Its fibers are cancelled and unwind, but it starts no task, fires no alarm, and
// cannot affect the network, the disk or the Store.
// To simulate a machine that stops responding without a reset, call World.Isolate first.
// Its Disk loses power, even if main has ended.
func (h *Host) Crash() {
	h.injectManualFault(Crashes, "crashes", h.crashLocked)
	h.world.withLock(h.disk.state.CutPower)
}

func (h *Host) cutPowerLocked() {
	h.crashLocked()
	h.disk.state.CutPower()
}

func (h *Host) crashLocked() {
	if !h.process.exited {
		h.network.ResetAll()
		h.process.terminate(ErrCrashed)
	}
}

// Kill is Crash for the process only, as by SIGKILL. The kernel closes its sockets, so peers
// receive what was written and then EOF, or a reset if the socket had unread input.
func (h *Host) Kill() { h.injectManualFault(Crashes, "is killed", h.killLocked) }

func (h *Host) killLocked() { h.process.terminate(ErrCrashed) }

// Restart runs main again, in a new Context. If h is running, it crashes first.
func (h *Host) Restart() {
	h.injectManualFault(Crashes, "crashes", h.cutPowerLocked)
	h.world.scheduler.Lock()
	defer h.world.scheduler.Unlock()
	h.startProcess(restartDelay)
}
