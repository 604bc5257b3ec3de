package sim

import (
	"context"
	"slices"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/sim/network"
	"github.com/bartender/bartender/internal/sim/sched"
)

// A process is one run of a host's main function.
type process struct {
	*sched.Process
	host   *Host
	kernel *network.Kernel
	loop   *bartender.Context // nil until main starts
	cancel context.CancelFunc
	exited bool
	result error

	label       string // the value of the profiler label processLabelKey
	refusedTask bool   // a task was not started because the process was dead
}

func (p *process) configureContext(c *config.Config) {
	s := p.host.world.scheduler
	s.Lock()
	defer s.Unlock()
	poller := p.kernel.NewPoller()
	c.Kernel, c.Poller, c.Seed = p.kernel, poller, s.Rand.Uint64()
	c.Skew, c.Simulator = &p.host.clock, newLoopSimulator(p, poller.Loop(), c.Seed)
	c.Launch, c.ReserveOrder, c.Crashed = p.launchTask, p.ReserveOrder, p.isKilled
	c.FileSystem = p.host.disk.state.NewFileSystem(p.Process)
	c.Logger = p.newLogger()
	c.StallLimit = 0 // otherwise Host.Pause would be reported as a stalled loop
}

func (p *process) isKilled() bool {
	p.host.world.scheduler.Lock()
	defer p.host.world.scheduler.Unlock()
	return p.Killed()
}

// launchTask starts a task unless p has died by the time that it is scheduled. At the end of the
// test, tasks start regardless, so that clean-up code can stop the goroutines of libraries.
func (p *process) launchTask(task func(mayStart bool)) {
	p.Launch(func() {
		w := p.host.world
		w.scheduler.Lock()
		refused := p.exited && w.state == worldRunning
		p.refusedTask = p.refusedTask || refused
		w.scheduler.Unlock()
		task(!refused)
	})
}

func (p *process) runMain(ctx context.Context) {
	p.host.world.labelGoroutine(p)
	var result error
	returned := false
	defer func() {
		if v := recover(); v != nil {
			p.host.world.t.Errorf("sim: host %s panicked: %v", p.host.Name(), v)
		}
		p.handleExit(result, returned)
	}()
	if !p.isKilled() {
		result = bartender.Run(ctx, p.callMain, p.configureContext)
	}
	returned = true
}

func (p *process) callMain(c *bartender.Context) error {
	s := p.host.world.scheduler
	s.Lock()
	p.loop = c
	killed := p.Killed()
	s.Unlock()
	if killed {
		return nil
	}
	return p.host.main(c)
}

func (p *process) handleExit(result error, returned bool) {
	w := p.host.world
	w.scheduler.Lock()
	defer w.scheduler.Unlock()
	w.runningProcesses = slices.DeleteFunc(w.runningProcesses, func(other *process) bool { return other == p })
	p.cancel()
	if !returned {
		w.abortTest(p.host)
	}
	if !p.exited {
		p.host.recordExit(result)
		p.terminate(result)
		p.host.disk.restartHostAfterError()
	}
	w.wakeWaiters()
}

// terminate marks p as exited and closes its sockets. Its fibers may not have unwound yet.
func (p *process) terminate(result error) {
	p.exited = true
	p.result = result
	p.host.world.endManualFaults(Pauses, p.host, nil)
	p.kernel.CloseAll()
	p.Kill()
	p.host.world.wakeWaiters()
}

func (h *Host) recordExit(result error) {
	if result != nil {
		h.world.recordDetail(h.Name(), "fails:", result.Error())
	} else {
		h.world.recordEvent(h.Name(), "returns", "")
	}
}
