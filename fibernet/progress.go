package fibernet

import (
	"cmp"
	"fmt"
	"math"
	"time"

	"github.com/bartender/bartender"
)

// A progressTimer periodically checks output that may have no blocked caller: that of a
// closed connection, or of a stalled one with an idle timeout or a Hub's backlog.
type progressTimer struct {
	alarm               bartender.Alarm // zero while the timer is stopped
	onAlarm             func()          // the method value checkProgress, allocated once
	lastProgress        time.Time
	unacknowledgedBytes int  // as of the last checkProgress
	receivedInput       bool // input was discarded since the last checkProgress
}

// startTimerIfStalled applies the idle timeout and Hub.StallTimeout to output that the peer is
// not accepting.
func (c *Conn) startTimerIfStalled() {
	if c.out.stalled && c.activeProgressTimer() == nil && (c.idleTimeout() > 0 || c.backlogHub() != nil) {
		c.startProgressTimer()
	}
}

func (c *Conn) activeProgressTimer() *progressTimer {
	if x := c.sock.optional; x != nil && x.progressTimer != nil && x.progressTimer.alarm != (bartender.Alarm{}) {
		return x.progressTimer
	}
	return nil
}

func (c *Conn) startProgressTimer() *progressTimer {
	x := c.sock.ensureOptional()
	if x.progressTimer == nil {
		x.progressTimer = &progressTimer{onAlarm: c.checkProgress}
	}
	x.progressTimer.lastProgress = c.sock.loop().Now()
	x.progressTimer.unacknowledgedBytes = c.unacknowledgedBytes()
	c.scheduleProgressCheck(x.progressTimer, 0)
	return x.progressTimer
}

func (c *Conn) stopProgressTimer() {
	if timer := c.activeProgressTimer(); timer != nil {
		c.sock.loop().DeleteAlarm(timer.alarm)
		timer.alarm = bartender.Alarm{}
	}
}

// scheduleProgressCheck sets the alarm for the next checkProgress. The interval grows with
// stallDuration.
func (c *Conn) scheduleProgressCheck(timer *progressTimer, stallDuration time.Duration) {
	minInterval := lingerCheckInterval
	if c.sock.isClosed() && c.isShared() {
		minInterval = time.Millisecond // a shared socket is not half-closed, so the peer sees EOF only after releaseFD
	}
	interval := min(max(stallDuration/4, minInterval), max(c.progressTimeout()-stallDuration, time.Millisecond))
	timer.alarm = c.sock.loop().After(interval, timer.onAlarm)
}

// progressTimeout returns how long the output may make no progress.
func (c *Conn) progressTimeout() time.Duration {
	idle := c.idleTimeout()
	if !c.sock.isClosed() {
		timeout := cmp.Or(idle, math.MaxInt64)
		if h := c.backlogHub(); h != nil && !h.SkipMessages {
			timeout = min(timeout, h.stallTimeout())
		}
		return timeout
	}
	timeout := lingerTimeout
	if s := c.server(); s != nil && s.state != serverRunning {
		timeout = s.grace
	}
	if idle > 0 {
		timeout = min(timeout, idle)
	}
	return timeout
}

func (c *Conn) checkProgress() {
	s, timer := &c.sock, c.sock.optional.progressTimer
	c.retryStalledWrite()
	if c.activeProgressTimer() == nil {
		return // flush completed the output and stopped the timer
	}
	now := s.loop().Now()
	unacknowledged := c.unacknowledgedBytes()
	if unacknowledged < timer.unacknowledgedBytes || c.isHandshaking() { // handshakeTimeout limits a handshake
		timer.lastProgress = now
	}
	timer.unacknowledgedBytes = unacknowledged
	stallDuration := now.Sub(timer.lastProgress)
	c.scheduleProgressCheck(timer, stallDuration)
	switch {
	case s.isClosed():
		c.checkLingerProgress(timer, stallDuration)
	case c.idleTimeout() == 0 && c.backlogHub() == nil:
		c.stopProgressTimer()
	case stallDuration < c.progressTimeout():
	case c.progressTimeout() != c.idleTimeout():
		c.abort(fmt.Errorf("%w: it accepted no output for Hub.StallTimeout, %v: %w", ErrSlowSubscriber, c.progressTimeout(), bartender.ErrTimeout))
	default:
		c.abort(fmt.Errorf("the peer accepted no output for the idle timeout of %v: %w", c.progressTimeout(), bartender.ErrTimeout))
	}
}

// unacknowledgedBytes returns the number of bytes in the kernel that a reset would
// discard, or -1 if the system does not report it. It is 0 for a Unix socket, which writes
// directly to the peer's buffer.
func (c *Conn) unacknowledgedBytes() int {
	if c.sock.local.peer != nil {
		return 0
	}
	return c.sock.local.kernel.Unacknowledged(c.sock.fd.Number())
}
