package bartender

import (
	"cmp"
	"sync/atomic"
	"time"

	"github.com/bartender/bartender/internal/clock"
	"github.com/bartender/bartender/internal/stall"
)

// Stats are a Context's counters as of the end of its latest turn. To publish
// them: expvar.Publish("loop", expvar.Func(func() any { return c.Stats() })).
type Stats struct {
	Turns   int64         // turns begun so far
	Fibers  int64         // fibers that have not ended
	Watches int64         // (event, descriptor) pairs that something waits for
	Alarms  int64         // pending alarms, including those of sleeps and timeouts
	Lag     time.Duration // how long the latest turn worked: the longest that an event can have waited for a poll
	MaxLag  time.Duration // the greatest Lag so far
}

// Stats returns the counters. Any goroutine.
func (c *Context) Stats() Stats {
	h := &c.metrics
	return Stats{h.turns.Load(), h.fibers.Load(), h.watches.Load(), h.alarms.Load(),
		time.Duration(h.lag.Load()), time.Duration(h.maxLag.Load())}
}

// loopMetrics has the counters of Stats, and reports a blocked loop.
type loopMetrics struct {
	turns, fibers, watches, alarms, lag, maxLag atomic.Int64 // for other goroutines

	turnHasWork bool // under virtual time: this turn has work
	watchdog    stall.Watchdog
	slowTurns   stall.SlowTurnTracker
	timedFiber  *Fiber // the running fiber, while h.slowTurns requests timing
	timedSince  clock.Instant
}

func (h *loopMetrics) init(c *Context) {
	h.watchdog.Limit = c.config.StallLimit
	h.watchdog.Observe = func() (int64, bool) { return h.turns.Load(), c.mailbox.sleeping.Load() }
	h.watchdog.Report = c.reportStall
}

func (h *loopMetrics) beginTurn() {
	h.turns.Add(1)
	h.watchdog.Arm()
}

func (h *loopMetrics) endTurn(c *Context, now clock.Instant, lag time.Duration) {
	storeIfChanged(&h.lag, int64(lag))
	storeIfChanged(&h.maxLag, max(int64(lag), h.maxLag.Load()))
	h.publish(c)
	if h.watchdog.Limit <= 0 {
		return
	}
	repeated := h.slowTurns.EndTurn(now, lag)
	if repeated {
		name, elapsed := h.slowTurns.SlowestFiber()
		c.Logger().Warn("bartender: the loop is repeatedly blocked; move blocking work to Offload",
			"fiber", cmp.Or(name, "none: a callback, or several fibers together"), "for", max(elapsed, lag))
	}
}

func (h *loopMetrics) publish(c *Context) {
	storeIfChanged(&h.fibers, int64(c.sched.fiberCount))
	storeIfChanged(&h.watches, int64(c.fds.claimCount))
	storeIfChanged(&h.alarms, int64(c.alarms.Len()))
}

// storeIfChanged loads first, because an atomic store costs far more.
func storeIfChanged(gauge *atomic.Int64, v int64) {
	if gauge.Load() != v {
		gauge.Store(v)
	}
}

func (h *loopMetrics) startTiming(f *Fiber, now clock.Instant) { h.timedFiber, h.timedSince = f, now }

func (h *loopMetrics) stopTiming(now clock.Instant) {
	if elapsed := now - h.timedSince; elapsed >= stall.SlowTurnThreshold/2 {
		h.slowTurns.RecordDuration(h.timedFiber.displayName(h.timedFiber.co), elapsed)
	}
	h.timedFiber = nil
}

// reportStall runs on the watchdog's goroutine.
func (c *Context) reportStall() {
	name := "none: a callback"
	infos, inFiber := c.collectDebugInfo()
	if inFiber {
		name = infos[0].Name
	}
	stack := findOwnerStack(inFiber)
	c.Logger().Error("bartender: the loop is blocked; move blocking work to Offload",
		"for", c.config.StallLimit, "fiber", name, "at", stack.SourceLocation(), "stack", stack.String())
}
