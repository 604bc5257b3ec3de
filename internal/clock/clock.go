// Package clock provides the real or virtual time of one loop.
package clock

import (
	"math"
	"sync/atomic"
	"time"

	"github.com/bartender/bartender/internal/bubble"
)

// An Instant is the time elapsed since a Clock was created.
type Instant = time.Duration

// Forever is the maximum duration. As an Instant, it is never reached.
const Forever time.Duration = math.MaxInt64

var virtualEpoch = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)

// A Clock follows the monotonic clock or, if it is virtual, advances only in AdvanceTo. Any
// goroutine may read it. Only the goroutine that owns the loop may call the other methods.
type Clock struct {
	epoch           time.Time     // the real time of New
	wallClockOffset time.Duration // the sum of the wall clock's adjustments since epoch

	skew         *Skew // nil unless the loop runs on a simulated host
	inBubble     bool  // the Clock was created inside testing/synctest
	virtual      bool
	virtualNow   atomic.Int64
	lastActivity time.Duration // the real time of the latest RecordActivity
}

// New returns a Clock whose current Instant is zero.
func New(virtual bool) *Clock {
	return &Clock{epoch: time.Now(), virtual: virtual, inBubble: bubble.IsInside()}
}

// SetSkew makes a new Clock follow skew. It has no effect if skew is nil or c is virtual.
func (c *Clock) SetSkew(skew *Skew) {
	if skew != nil && !c.virtual {
		c.skew, c.epoch = skew, c.epoch.Add(skew.monotonicSince(c.epoch))
	}
}

// Virtual reports whether c is virtual.
func (c *Clock) Virtual() bool { return c.virtual }

// Now returns the current Instant.
func (c *Clock) Now() Instant {
	if c.virtual {
		return Instant(c.virtualNow.Load())
	}
	if c.skew != nil {
		return c.skew.monotonicSince(c.epoch)
	}
	return time.Since(c.epoch)
}

// Time is Now as a time.Time.
func (c *Clock) Time() time.Time {
	if c.virtual || c.skew != nil {
		return c.TimeOf(c.Now())
	}
	return time.Now()
}

// FromNow returns Now plus max(d, 0), or Forever if the sum overflows.
func (c *Clock) FromNow(d time.Duration) Instant {
	now := c.Now()
	return now + min(max(d, 0), Forever-now)
}

// TimeOf converts when to a time.Time.
func (c *Clock) TimeOf(when Instant) time.Time {
	if c.virtual {
		return virtualEpoch.Add(when)
	}
	if c.skew != nil {
		return c.epoch.Add(c.skew.load().step).Add(when)
	}
	return c.epoch.Add(when)
}

// DeadlineOf converts when to a deadline of package context, which is compared with time.Now
// even on a simulated host. c must not be virtual.
func (c *Clock) DeadlineOf(when Instant) time.Time {
	if c.skew != nil {
		return time.Now().Add(c.skew.toRealDuration(when - c.Now()))
	}
	return c.TimeOf(when)
}

// InstantOfDeadline is the inverse of DeadlineOf.
func (c *Clock) InstantOfDeadline(deadline time.Time) Instant {
	if c.skew == nil {
		return c.InstantOf(deadline)
	}
	remaining := time.Until(deadline)
	if rate := c.skew.load().rate; rate != 1 {
		remaining = scaleDuration(remaining, rate)
	}
	return min(remaining, 0) + c.FromNow(remaining)
}

// InstantOf converts t to an Instant.
func (c *Clock) InstantOf(t time.Time) Instant {
	if c.virtual {
		return t.Sub(virtualEpoch)
	}
	if c.skew != nil {
		return t.Sub(c.TimeOf(0))
	}
	if t == t.Round(0) {
		// t has no monotonic reading, so compensate for adjustments of the wall clock. Changes
		// of up to 1 ms are ignored as jitter, so that equal times give equal Instants.
		now := time.Now()
		offset := now.Round(0).Sub(c.epoch) - now.Sub(c.epoch)
		if (offset - c.wallClockOffset).Abs() > time.Millisecond {
			c.wallClockOffset = offset
		}
		t = t.Add(-c.wallClockOffset)
	}
	return t.Sub(c.epoch)
}

// RealTimeUntil returns the real time that must elapse before c can reach when. A virtual
// Clock may advance to when once idleThreshold has elapsed since the last RecordActivity.
func (c *Clock) RealTimeUntil(when Instant, idleThreshold time.Duration) time.Duration {
	now := c.Now()
	switch {
	case when <= now:
		return 0
	case c.skew != nil:
		return c.skew.toRealDuration(when - now)
	case !c.virtual:
		return when - now
	}
	idleDuration := time.Since(c.epoch) - c.lastActivity
	return max(idleThreshold-idleDuration, 0)
}

// RecordActivity restarts the idle period that RealTimeUntil measures.
func (c *Clock) RecordActivity() {
	if c.virtual {
		c.lastActivity = time.Since(c.epoch)
	}
}

// AdvanceTo moves a virtual Clock forward to when.
func (c *Clock) AdvanceTo(when Instant) { c.virtualNow.Store(int64(max(when, c.Now()))) }
