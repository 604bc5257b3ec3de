package clock

import (
	"math"
	"sync/atomic"
	"time"
)

// A Skew is the clock of a simulated host, as a function of time.Now. Like a real machine, it has
// a monotonic clock for timers, which drifts, and a wall clock, which also steps. The zero Skew
// equals time.Now. Any goroutine may read it; calls of Set must not be concurrent.
type Skew struct{ setting atomic.Pointer[skewSetting] }

type skewSetting struct {
	since time.Time     // time.Now at the call of Set
	drift time.Duration // the monotonic clock minus time.Now, at since
	step  time.Duration // the wall clock minus the monotonic clock
	rate  float64
}

var noSkew = skewSetting{rate: 1}

func (s *Skew) load() *skewSetting {
	if setting := s.setting.Load(); setting != nil {
		return setting
	}
	return &noSkew
}

// Set steps the wall clock to time.Now plus offset, and makes both clocks advance at rate.
func (s *Skew) Set(offset time.Duration, rate float64) {
	now := time.Now()
	drift := s.load().driftAt(now)
	s.setting.Store(&skewSetting{since: now, drift: drift, step: offset - drift, rate: rate})
}

// Get returns the wall clock's current offset from time.Now, and its rate.
func (s *Skew) Get() (offset time.Duration, rate float64) {
	setting := s.load()
	return setting.driftAt(time.Now()) + setting.step, setting.rate
}

func (s *skewSetting) driftAt(now time.Time) time.Duration {
	if s.rate == 1 {
		return s.drift
	}
	return s.drift + time.Duration(float64(now.Sub(s.since))*(s.rate-1))
}

// monotonicSince returns the reading of the monotonic clock minus epoch.
func (s *Skew) monotonicSince(epoch time.Time) time.Duration {
	now := time.Now()
	return time.Duration(now.UnixNano()-epoch.UnixNano()) + s.load().driftAt(now)
}

// toRealDuration returns the time in which the monotonic clock advances by at least d.
func (s *Skew) toRealDuration(d time.Duration) time.Duration {
	rate := s.load().rate
	if rate == 1 {
		return d
	}
	return scaleDuration(d, 1/rate) + scaleDuration(1, 1/rate) // driftAt truncates by up to 1 ns
}

// scaleDuration returns d*factor, rounded up and limited to ±Forever/2.
func scaleDuration(d time.Duration, factor float64) time.Duration {
	const limit = float64(Forever / 2)
	return time.Duration(max(min(math.Ceil(float64(d)*factor), limit), -limit))
}
