package clock

import (
	"sync/atomic"
	"time"
)

const (
	// TimeSliceLength is the duration of a TimeSlice.
	TimeSliceLength = 5 * time.Millisecond

	// If sampleStride steps take less than sampleWindow, the clock is read once for
	// the next sampleStride steps, because a reading costs as much as a fiber switch.
	sampleStride = 64
	sampleWindow = time.Millisecond
)

// A TimeSlice limits the duration of a sequence of steps. While steps are slow, each
// one reads the clock. While they are fast the clock is sampled, and a timer
// forces a reading after TimeSliceLength in case one step is suddenly slow.
type TimeSlice struct {
	clock       *Clock
	start       Instant
	lastReading Instant

	stepCount   int // since windowStart
	windowStart Instant

	sampling atomic.Bool // cleared by timer
	timer    *time.Timer
}

// Init makes s measure time on c.
func (s *TimeSlice) Init(c *Clock) { s.clock = c }

// Begin starts a new slice. recent is a reading of the clock, which serves as
// the start time while the clock is sampled.
func (s *TimeSlice) Begin(recent Instant) {
	if !s.sampling.Load() && s.clock.skew == nil {
		s.lastReading = s.clock.Now()
	}
	s.start = max(recent, s.lastReading)
}

// CountStep counts one step, and reports whether the caller must call Expired.
func (s *TimeSlice) CountStep() bool {
	s.stepCount++
	return s.stepCount >= sampleStride || !s.sampling.Load()
}

// Expired reads the clock, and reports whether TimeSliceLength has passed since Begin.
func (s *TimeSlice) Expired() bool {
	if s.clock.skew != nil {
		return false // a simulated turn takes no time; sampling stays off, so that any step can yield
	}
	now := s.clock.Now()
	s.lastReading = now
	if s.stepCount >= sampleStride {
		s.setSampling(now-s.windowStart < sampleWindow)
		s.stepCount, s.windowStart = 0, now
	}
	return now-s.start > TimeSliceLength
}

func (s *TimeSlice) setSampling(sampling bool) {
	// On a clock that computation does not advance, no timer is needed, and one
	// would be an event in a simulation.
	if s.sampling.Swap(sampling) || !sampling || s.clock.Virtual() || s.clock.inBubble {
		return
	}
	if s.timer == nil {
		s.timer = time.AfterFunc(TimeSliceLength, func() { s.sampling.Store(false) })
	} else {
		s.timer.Reset(TimeSliceLength)
	}
}

// Stop stops the timer.
func (s *TimeSlice) Stop() {
	if s.timer != nil {
		s.timer.Stop()
	}
}
