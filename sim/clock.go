package sim

import (
	"fmt"
	"time"
)

// The limits of the arguments of SetClock, within which no Instant overflows.
const (
	maxClockOffset = 100 * 365 * 24 * time.Hour
	minClockRate   = 0.001
	maxClockRate   = 1000
)

// SetClock sets the clock of h to time.Now plus offset, from where it advances by rate seconds in
// each simulated second. The setting survives a restart.
//
// Context.Now reads that clock. The host's timers follow the rate, but as on a real machine a
// step of the offset does not move them. time.Now, the timers of package time and the deadlines
// of package context are not affected.
func (h *Host) SetClock(offset time.Duration, rate float64) {
	w := h.world
	w.t.Helper()
	w.checkUsage(offset.Abs() <= maxClockOffset && minClockRate <= rate && rate <= maxClockRate,
		"SetClock: offset=%v, rate=%v; expected an offset of at most 100 years, and a rate from %v to %v (1 is normal)",
		offset, rate, minClockRate, maxClockRate)
	w.scheduler.Lock()
	defer w.scheduler.Unlock()
	w.recordEvent(h.Name(), "sets its clock:", formatSkew(offset, rate))
	w.endManualFaults(ClockSkew, h, nil)
	if offset != 0 || rate != 1 {
		w.beginManualFault(ClockSkew, formatClockFault(h, offset, rate), h, nil)
	}
	h.manualClock.Set(offset, rate)
	h.applySkew(0, 1)
}

// applySkew sets the clock of h to that of SetClock, with an additional offset and factor of rate.
func (h *Host) applySkew(extraOffset time.Duration, rateFactor float64) {
	offset, rate := h.manualClock.Get()
	h.clock.Set(offset+extraOffset, rate*rateFactor)
	h.process.WakeLoops()
}

func formatSkew(offset time.Duration, rate float64) string {
	return fmt.Sprintf("offset %v, rate %.6g", offset, rate)
}

func formatClockFault(h *Host, offset time.Duration, rate float64) string {
	return "clock skew of " + h.Name() + ": " + formatSkew(offset, rate)
}
