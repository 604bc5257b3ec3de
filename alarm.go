package bartender

import (
	"fmt"
	"time"

	"github.com/bartender/bartender/internal/alarm"
	"github.com/bartender/bartender/internal/clock"
)

// An Alarm identifies a callback set by Context.Alarm, After or Every. It stays
// safe to delete after it has fired. The zero Alarm identifies none.
type Alarm struct{ id alarm.ID }

// Now returns the Context's time: time.Now, unless it is virtual. Any goroutine.
func (c *Context) Now() time.Time { return c.clock.Time() }

// Alarm calls fn once on the loop, no earlier than at. Alarms fire in time
// order, and equal ones in the order they were set. They follow the monotonic
// clock, so setting the system's time does not move them.
func (c *Context) Alarm(at time.Time, fn func()) Alarm {
	panicIfNil(fn)
	defer c.mustLock().unlock()
	return Alarm{c.alarms.Add(c.clock.InstantOf(at), 0, fn)}
}

// After calls fn once on the loop, when d has passed.
func (c *Context) After(d time.Duration, fn func()) Alarm { return c.setAlarm(d, 0, fn) }

// Every calls fn on the loop at each multiple of d from now, until the Alarm is
// deleted. It does not drift, and skips ticks that it missed. It panics unless
// d is positive.
func (c *Context) Every(d time.Duration, fn func()) Alarm {
	if d <= 0 {
		panic(fmt.Errorf("bartender: Every interval must be positive, got %v", d))
	}
	return c.setAlarm(d, d, fn)
}

func (c *Context) setAlarm(delay, period time.Duration, fn func()) Alarm {
	panicIfNil(fn)
	defer c.mustLock().unlock()
	return Alarm{c.alarms.Add(c.clock.FromNow(delay), period, fn)}
}

// DeleteAlarm stops a from firing, and reports whether it still would have.
func (c *Context) DeleteAlarm(a Alarm) (deleted bool) {
	defer c.mustLock().unlock()
	return c.alarms.Delete(a.id)
}

// fireAlarms is the alarm phase of a turn.
func (c *Context) fireAlarms(now clock.Instant) {
	if !c.clock.Virtual() {
		c.alarms.TrimEvery(idleTrimInterval, now)
	}
	c.alarms.CollectDue(now, maxPhaseSteps)
	if !c.alarms.HasDue() {
		return
	}
	c.slice.Begin(now)
	for c.alarms.HasDue() {
		c.alarms.FireNext(c.clock.Now)
		if c.slice.CountStep() && c.slice.Expired() {
			break
		}
	}
}

// realTimeUntil returns the real time that must pass before the clock reaches when.
// A virtual clock waits for config.Quiet only if an external event is possible.
func (c *Context) realTimeUntil(when clock.Instant) time.Duration {
	var quiet time.Duration
	if c.hasExternalEventSource() {
		quiet = c.config.Quiet
	}
	if c.shutdown.hasBegun() && c.tasks.Front() != nil {
		quiet = max(quiet, when-c.clock.Now()) // a cancelled task needs real time to end
	}
	return c.clock.RealTimeUntil(when, quiet)
}

// jumpToNextAlarm advances virtual time if realTimeUntil allows it, and reports whether it did.
func (c *Context) jumpToNextAlarm() bool {
	when, ok := c.alarms.Next()
	if !ok || c.realTimeUntil(when) > 0 {
		return false
	}
	c.clock.AdvanceTo(when)
	return true
}
