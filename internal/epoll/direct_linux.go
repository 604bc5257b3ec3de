package epoll

import "time"

const (
	// directPeriod is how long direct waits continue before the Instance parks again.
	directPeriod = time.Millisecond
	// minDirectWaits is how many waits a period needs to offset the cost of its timer.
	minDirectWaits = 4
	// directCooldown disables direct waits after a period with fewer waits, or after a Wake.
	directCooldown = 100 * time.Millisecond
)

// A directPolicy decides when to wait directly: in epoll_wait, without telling Go's
// scheduler. That costs far less than parking, but other goroutines cannot use the
// thread, as if the loop were busy. So it is used only while descriptors, and not
// goroutines, repeatedly wake the loop after a short time, and for one directPeriod at a time.
// It serves 15% more echo requests per CPU-second on one connection.
//
// Times are since the Instance's epoch.
type directPolicy struct {
	notBefore      time.Duration // no period begins until then
	periodEnd      time.Duration // the end of the period, or zero between periods
	waitCount      int           // in this period
	shortParkCount int           // consecutive short parks that a descriptor ended
}

// beginDirectWait reports whether the sleep that begins now may be direct, up to p.periodEnd.
func (p *directPolicy) beginDirectWait(now time.Duration) bool {
	switch {
	case p.periodEnd == 0 && p.shortParkCount == minDirectWaits && now >= p.notBefore:
		p.periodEnd, p.waitCount = now+directPeriod, 0
	case p.periodEnd != 0 && now >= p.periodEnd:
		p.periodEnd = 0
		p.shortParkCount = minDirectWaits - 1 // park once before the next period
		if p.waitCount < minDirectWaits {
			p.startCooldown(now)
		}
	}
	if p.periodEnd == 0 {
		return false
	}
	p.waitCount++
	return true
}

// recordPark records a park that a descriptor ended.
func (p *directPolicy) recordPark(length time.Duration) {
	p.shortParkCount = min(p.shortParkCount+1, minDirectWaits)
	if length > directPeriod/minDirectWaits {
		p.shortParkCount = 0
	}
}

// startCooldown ends the period, and delays the next one by directCooldown.
func (p *directPolicy) startCooldown(now time.Duration) {
	*p = directPolicy{notBefore: now + directCooldown}
}
