package bartender

import "github.com/bartender/bartender/internal/goid"

// This file has the hooks of package sim. They do nothing outside a simulation.

func (c *Context) initSimulation() {
	c.clock.SetSkew(c.config.Skew)
	if c.config.Simulator != nil {
		c.config.DoAtomically = c.doBetweenTurns
	}
}

func (c *Context) notifySimulator(running bool) {
	if c.config.Simulator != nil {
		c.config.Simulator.SetRunning(running)
	}
}

// hasCrashed reports whether a simulation has killed the process of c.
func (c *Context) hasCrashed() bool { return c.config.Crashed != nil && c.config.Crashed() }

// reserveSimulationOrder returns a function that blocks until the simulator schedules
// the calling goroutine. If config.ReserveOrder is nil, that function does nothing.
func (c *Context) reserveSimulationOrder() (waitForScheduler func()) {
	if c.config.ReserveOrder == nil {
		return func() {}
	}
	return c.config.ReserveOrder()
}

// simulatesSliceExpiry reports whether the simulator forces the running fiber to yield.
func (c *Context) simulatesSliceExpiry() bool {
	if c.clock.Virtual() || !c.config.Simulator.IsYieldCandidate() {
		return false
	}
	untilAlarm := forever
	if when, ok := c.alarms.Next(); ok {
		untilAlarm = c.clock.RealTimeUntil(when, 0)
	}
	return c.config.Simulator.ShouldYield(untilAlarm)
}

// doBetweenTurns implements config.DoAtomically: the caller owns the loop while the
// loop's goroutine is blocked in the simulated poller.
func (c *Context) doBetweenTurns(fn func() error) (err error) {
	if c.OnLoop() || goid.InCoroutine() {
		return c.Do(fn)
	}
	ran := c.config.Simulator.RunBetweenTurns(func() {
		defer c.mailbox.send(nil) // fn may have created work
		defer c.ownership.goroutine.Store(c.ownership.goroutine.Swap(goid.Current()))
		err = fn()
	})
	if !ran {
		return c.Do(fn)
	}
	return err
}
