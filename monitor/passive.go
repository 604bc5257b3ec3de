package monitor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"
)

// passiveProbe is a Probe that evaluates data pushed to it, and does no I/O.
type passiveProbe interface {
	attachToCheck(*scheduler, *checkState) // called on the loop, at start and on each reload
}

// signal is the last heartbeat or exception that a check received.
type signal struct {
	Time  time.Time `json:"time"`
	Count int       `json:"count"` // zero before the first heartbeat, when Time is the start of the wait
	Cause string    `json:"cause,omitempty"`

	UnwatchedSeconds int64 `json:"unwatched,omitempty"` // since Time, in which the monitor was not running
}

// recordUnwatchedTime adds the interval from..to, in which the monitor was not running, to each check's last signal.
func (s *scheduler) recordUnwatchedTime(from, to time.Time) {
	for _, c := range s.checksByName {
		if c.LastSignal != nil && !from.IsZero() {
			c.LastSignal = new(*c.LastSignal) // Snapshots share the old value.
			c.LastSignal.UnwatchedSeconds += max(to.Unix()-max(from.Unix(), c.LastSignal.Time.Unix()), 0)
		}
	}
}

// correctSignalTime applies correctPastTime to c.LastSignal. The age of a signal in the future
// is unknown, so it gets one with which the check neither opens nor closes an incident.
func (c *checkState) correctSignalTime(now time.Time) {
	if c.LastSignal == nil {
		return
	}
	corrected := correctPastTime(c.LastSignal.Time, now)
	if corrected.Unix() == c.LastSignal.Time.Unix() {
		return
	}
	if c.LastSignal.Time.After(now) {
		if p, ok := c.Probe.(interface{ evaluationWindow() time.Duration }); ok && c.Incident != nil {
			corrected = now.Add(-p.evaluationWindow() - time.Second)
		} else if p, ok := c.Probe.(interface{ quietPeriod() time.Duration }); ok && c.Incident == nil {
			corrected = now.Add(-p.quietPeriod())
		}
	}
	c.LastSignal = new(*c.LastSignal) // Snapshots share the old value.
	c.LastSignal.Time = corrected
}

// signalSnapshot is the input of a passive probe. It is the context value for signalKey.
type signalSnapshot struct {
	now  time.Time
	last *signal
}

type signalKey struct{}

// getLastSignal returns the last signal of the check that ctx belongs to, and its age.
func getLastSignal(ctx context.Context) (signal, time.Duration) {
	if s, _ := ctx.Value(signalKey{}).(signalSnapshot); s.last != nil {
		return *s.last, s.now.Sub(s.last.Time)
	}
	return signal{}, 0
}

// emitSignal runs fn on the loop as an Exception event, which Close waits for. Any goroutine.
func (e *environment) emitSignal(fn func()) error {
	e.inFlightCount.Add(1)
	err := e.events.Emit(eventSignal, func() {
		defer e.endInFlight()
		fn()
	})
	if err != nil && e.inFlightCount.Add(-1) == 0 {
		e.c.Post(e.drainProgress.Broadcast) // Monitor.drain may have seen the increment. Post fails only once that has returned.
	}
	return err
}

// Heartbeat is a Probe for jobs that report their own completion: it is Critical
// when the Monitor's handler has had no request for heartbeat/NAME for longer
// than Within. The time of the last heartbeat survives a restart.
type Heartbeat struct {
	Within time.Duration // the maximum interval between heartbeats; required
	Token  string        // sent as "Authorization: Bearer TOKEN" or ?token=TOKEN; required
}

// Validate requires both fields, and a Token that is valid in an HTTP header.
func (h Heartbeat) Validate() error {
	if h.Within <= 0 {
		return fmt.Errorf("within is required: the maximum interval between heartbeats must be positive, not %v", h.Within)
	}
	if h.Token == "" {
		return errors.New("token is required")
	}
	if h.Token != toSingleLine(h.Token) {
		return errors.New("token has a line break, a control character, or leading or trailing space, which an HTTP header cannot contain")
	}
	return nil
}

// Check evaluates the age of the last heartbeat. It works only if h is a Check's Probe, not wrapped in another.
func (h Heartbeat) Check(ctx context.Context) Result {
	last, age := getLastSignal(ctx)
	var caveat string
	if unwatched := min(time.Duration(last.UnwatchedSeconds)*time.Second, age); unwatched > 0 {
		caveat = "; the monitor was stopped for " + Age(unwatched) + " of that time, and may have missed one"
	}
	switch {
	case age > h.Within && last.Count == 0:
		return Critical.Resultf("no heartbeat has ever come, in %s; the limit is %s%s", Age(age), Age(h.Within), caveat)
	case age > h.Within:
		return Critical.Resultf("no heartbeat for %s; the limit is %s%s", Age(age), Age(h.Within), caveat)
	case last.Count == 0:
		return Result{Level: OK, Cause: "waiting for the first heartbeat"}
	default:
		return OK.Resultf("last heartbeat %s ago", Age(age))
	}
}

func (h Heartbeat) evaluationWindow() time.Duration { return h.Within }

func (h Heartbeat) heartbeatToken() string { return h.Token }

func (Heartbeat) attachToCheck(s *scheduler, c *checkState) {
	if c.LastSignal == nil {
		c.LastSignal = &signal{Time: s.c.Now()}
	}
}

// isAwaitingFirstHeartbeat reports whether c's probe is a Heartbeat that has never received one.
func (c *checkState) isAwaitingFirstHeartbeat() bool {
	return c.LastSignal != nil && c.LastSignal.Count == 0
}

// handleHeartbeat records a heartbeat for the named check, and runs the check if that can change its State.
func (s *scheduler) handleHeartbeat(name string) {
	if c := s.checksByName[name]; c != nil && c.LastSignal != nil {
		c.LastSignal = &signal{Time: s.c.Now(), Count: c.LastSignal.Count + 1}
		s.saver.MarkDirtyThrottled()
		s.runPipeline(c, true, func() bool { return c.Incident != nil || c.LastSignal.Count == 1 })
	}
}

// Exceptions is a Probe that is Critical from a call of [Monitor.Report] until
// there has been none for Quiet. So a burst of exceptions makes one incident.
type Exceptions struct {
	Quiet time.Duration // the time without a report after which it is OK; 5 min
}

func (e Exceptions) quietPeriod() time.Duration { return cmp.Or(max(e.Quiet, 0), 5*time.Minute) }

// Check evaluates the age of the last exception. It works only if e is a Check's Probe, not wrapped in another.
func (e Exceptions) Check(ctx context.Context) Result {
	last, age := getLastSignal(ctx)
	switch {
	case last.Count == 0:
		return Result{Level: OK, Cause: "none reported"}
	case age >= e.quietPeriod():
		return OK.Resultf("none for %s", Age(age))
	case last.Count == 1:
		return Result{Level: Critical, Cause: last.Cause}
	default:
		return Critical.Resultf("%d exceptions; the last: %s", last.Count, last.Cause)
	}
}

func (Exceptions) attachToCheck(*scheduler, *checkState) {}

// Report passes err to the named check, whose Probe must be [Exceptions]; nil
// is ignored. It never blocks. If the report cannot be queued, because there
// is no such check, the Monitor is closed or its queue is full, it logs err and
// returns the reason.
func (m *Monitor) Report(name string, err error) error {
	if err == nil {
		return nil
	}
	config := m.env.config()
	cause, reportErr := config.sanitize(err.Error()), ErrNoCheck
	if quietPeriod, ok := config.quietPeriods[name]; ok {
		reportErr = m.env.emitSignal(func() { m.scheduler.handleException(name, cause, quietPeriod) })
	}
	if reportErr != nil {
		m.env.log.Error("exception not reported", "check", name, "exception", cause, "reason", reportErr)
	}
	return reportErr
}

// handleException records an exception for the named check, and runs the check.
// The count restarts if the previous exception is at least quietPeriod old.
func (s *scheduler) handleException(name, cause string, quietPeriod time.Duration) {
	c := s.checksByName[name]
	if c == nil {
		return
	}
	next := &signal{Time: s.c.Now(), Count: 1, Cause: cause}
	if c.LastSignal != nil && next.Time.Sub(c.LastSignal.Time) < quietPeriod {
		next.Count += c.LastSignal.Count
	}
	c.LastSignal = next
	s.saver.MarkDirtyThrottled()
	s.runUnlessOutage(c)
}
