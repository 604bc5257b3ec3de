package clock

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestVirtualClockMovesOnlyForwardAndOnlyInAdvanceTo(t *testing.T) {
	c := New(true)
	assert.Equal(t, virtualEpoch, c.Time())
	c.AdvanceTo(time.Hour)
	c.AdvanceTo(time.Minute)
	assert.Equal(t, time.Hour, c.Now())
	assert.Equal(t, Forever, c.FromNow(Forever))
	assert.Equal(t, time.Hour, c.FromNow(-time.Second))
}

func TestTimesAndInstantsConvertBothWays(t *testing.T) {
	for _, virtual := range []bool{false, true} {
		c := New(virtual)
		assert.Equal(t, time.Hour, c.InstantOf(c.TimeOf(time.Hour)))
	}
}

func TestRealTimeUntilIsIdleThresholdIfVirtualAndDelayIfReal(t *testing.T) {
	virtual := New(true)
	virtual.RecordActivity()
	assert.Zero(t, virtual.RealTimeUntil(24*time.Hour, 0))
	assert.InDelta(t, time.Hour, virtual.RealTimeUntil(24*time.Hour, time.Hour), float64(time.Minute))
	assert.InDelta(t, 24*time.Hour, New(false).RealTimeUntil(24*time.Hour, time.Hour), float64(time.Minute))
}

func TestSliceExpiresAtMostOneWindowLate(t *testing.T) {
	for _, step := range []time.Duration{100 * time.Nanosecond, 10 * time.Microsecond, 500 * time.Microsecond, 20 * time.Millisecond} {
		c := New(true)
		var s TimeSlice
		s.Init(c)
		s.Begin(0)
		for !s.CountStep() || !s.Expired() {
			c.AdvanceTo(c.Now() + step)
		}
		assert.Greater(t, c.Now(), TimeSliceLength, step)
		assert.LessOrEqual(t, c.Now(), TimeSliceLength+max(step, sampleWindow), step)
	}
}

func TestSliceReadsTheClockAfterASlowStepThatFollowsFastOnes(t *testing.T) {
	var s TimeSlice
	s.Init(New(false))
	defer s.Stop()
	s.Begin(0)
	for s.CountStep() { // until the clock is sampled
		s.Expired()
	}
	assert.Eventually(t, func() bool { return !s.sampling.Load() }, time.Minute, TimeSliceLength)
	assert.True(t, s.CountStep() && s.Expired())
}
