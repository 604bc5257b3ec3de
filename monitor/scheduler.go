package monitor

import (
	"cmp"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/monitor/internal/web"
)

const (
	maxRecentSamples       = web.MaxSamples  // the maximum length of CheckStatus.Recent
	inconclusiveRetryDelay = 2 * time.Second // before the run that follows an inconclusive result
	inconclusiveTimeout    = 2 * time.Minute // after which consecutive inconclusive results count as failures
)

// checkState is the run-time state of a Check. The loop owns it.
type checkState struct {
	*Check
	persistentCheckState
	kind      string
	index     int       // in Config.Checks
	addedTime time.Time // when this Monitor first configured the check
	removed   bool      // by a reload

	silenceSeenTime time.Time // when Silence was set or last saved, by the same clock as its Until

	periodAlarm       bartender.Alarm
	retryAlarm        bartender.Alarm      // for a run before periodAlarm
	queued            bool                 // an eventRunCheck is pending
	runLock           *bartender.Semaphore // serializes runs
	probeInvoker      invoker
	lastRunSequence   uint64 // environment.runCount at the start of the last completed run
	lastRunDuration   time.Duration
	lastRunHung       bool      // the last run failed after at least hangThreshold
	inconclusiveSince time.Time // zero unless the last result was inconclusive

	lastResult     Result
	lastResultTime time.Time
	recentSamples  []Sample
	Counters

	parents            []*checkState // replaced, never modified, because a reload can occur while a fiber iterates over it
	children           []*checkState
	suppressedRuns     int           // the number of further results that the outage of suppressedBy suppresses
	suppressedBy       []*checkState // the parents that were last down
	parentRecheckCount int           // calls of recheckParents in progress

	remedyInvoker     invoker
	remedyInProgress  bool
	remedyEndSequence uint64 // environment.runCount at the end of the last remedy
}

// recordResult stores r as c's last result, and updates c's counters and samples.
func (c *checkState) recordResult(r Result, duration time.Duration, now time.Time) {
	c.lastResult, c.lastResultTime = r, now
	c.Runs++
	if r.Level != OK {
		c.Failures++
	}
	if len(c.recentSamples) == maxRecentSamples {
		c.recentSamples = slices.Delete(c.recentSamples, 0, 1)
	}
	c.recentSamples = append(c.recentSamples, Sample{float32(duration.Seconds()), r.Level})
}

// scheduler decides when each check runs, and passes each result down the
// pipeline: to tracker, then notifier, then remedies.
type scheduler struct {
	*environment
	probes   *probeRunner
	tracker  *incidentTracker
	notifier *notifier
	remedies *remedyRunner

	stopped               bool
	lastInconclusiveTime  time.Time // of any check
	lastInconclusiveCause string
}

// configureChecks replaces s.checks, keeping state by name. It returns the removed checks, sorted by name.
func (s *scheduler) configureChecks(specs []Check) (removed []*checkState) {
	previous := s.checksByName
	s.checks, s.checksByName = make([]*checkState, len(specs)), make(map[string]*checkState, len(specs))
	for i := range specs {
		spec := &specs[i]
		c := previous[spec.Name]
		delete(previous, spec.Name)
		if c == nil {
			c = &checkState{Check: &Check{}}
		}
		c.index, c.parents, c.children = i, nil, nil
		periodChanged := c.Every != spec.Every
		s.checks[i], s.checksByName[spec.Name] = c, c
		s.configureCheck(c, spec)
		if periodChanged {
			stagger := min(spec.Every/time.Duration(len(specs)), time.Second)
			s.schedulePeriodicRuns(c, s.c.Now().Add(time.Duration(i)*stagger))
			s.scheduleConfirmation(c)
		}
	}
	for _, c := range s.checks {
		for _, name := range c.DependsOn {
			parent := s.checksByName[name]
			c.parents = append(c.parents, parent)
			parent.children = append(parent.children, c)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(previous)) {
		c := previous[name]
		c.removed = true
		s.unscheduleCheck(c)
		removed = append(removed, c)
	}
	return removed
}

// configureCheck applies spec to c, at start or on a reload.
func (s *scheduler) configureCheck(c *checkState, spec *Check) {
	if c.runLock == nil {
		c.runLock, c.addedTime = bartender.NewSemaphore(s.c, 1), s.c.Now()
	} else if c.kind != getKindName(spec.Probe) {
		c.LastSignal = nil
	}
	c.Check, c.kind = spec, getKindName(spec.Probe)
	if p, ok := spec.Probe.(passiveProbe); ok {
		p.attachToCheck(s, c)
	} else {
		c.LastSignal = nil // The state file may be from when the check had another kind.
	}
	if c.Incident != nil {
		s.notifier.reconfigureNotifiedStates(c.Incident)
	}
}

// stop cancels the periodic runs and retries of all checks.
func (s *scheduler) stop() {
	s.stopped = true
	for _, c := range s.checks {
		s.unscheduleCheck(c)
	}
}

// schedulePeriodicRuns enqueues a run of c at next, and then at a fixed rate of c.Every.
func (s *scheduler) schedulePeriodicRuns(c *checkState, next time.Time) {
	var onTick func()
	onTick = func() {
		skippedPeriods := s.c.Now().Sub(next) / c.Every
		c.Missed += uint64(skippedPeriods)
		queued := s.enqueueRun(c)
		if !queued {
			c.Missed++
		}
		next = next.Add((skippedPeriods + 1) * c.Every)
		c.periodAlarm = s.c.Alarm(next, onTick)
	}
	s.c.DeleteAlarm(c.periodAlarm)
	c.periodAlarm = s.c.Alarm(next, onTick)
}

func (s *scheduler) unscheduleCheck(c *checkState) {
	s.c.DeleteAlarm(c.periodAlarm)
	s.c.DeleteAlarm(c.retryAlarm)
}

// scheduleRetry enqueues an extra run of c after delay, if delay is less than c.Every.
func (s *scheduler) scheduleRetry(c *checkState, delay time.Duration) {
	if delay < c.Every && !s.stopped {
		s.c.DeleteAlarm(c.retryAlarm)
		c.retryAlarm = s.c.After(delay, func() { s.enqueueRun(c) })
	}
}

// scheduleConfirmation schedules a retry of c if a failure or a recovery is not yet confirmed.
func (s *scheduler) scheduleConfirmation(c *checkState) {
	if c.FailureState != nil && c.FailureState.Thresholds.NeedsConfirmation(c.thresholdPolicy()) {
		s.scheduleRetry(c, c.Retry)
	}
}

// reviewSuppressions deletes expired silences, and enqueues each check whose long period would prolong a suppression.
func (s *scheduler) reviewSuppressions() {
	now := s.c.Now()
	for _, c := range s.checks {
		if c.Silence != nil && !c.isSilenced(now) {
			if c.Incident != nil && c.Silence.Until.After(c.Incident.Opened) {
				c.Incident.addEvent(now, "silence ended", "")
			}
			c.Silence = nil
		}
		if c.Every > housekeepingInterval && (s.notifier.needsRunToNotify(c, now) || s.notifier.suppressesOnStaleResult(c, now)) {
			s.enqueueRun(c)
		}
	}
}

// enqueueRun emits an eventRunCheck for c. It returns false if one is already pending, or if Emit fails.
func (s *scheduler) enqueueRun(c *checkState) bool {
	if c.queued {
		return false
	}
	c.queued = s.events.Emit(eventRunCheck, c) == nil
	return c.queued
}

// runQueued handles an eventRunCheck.
func (s *scheduler) runQueued(c *checkState) {
	s.runPipeline(c, false, func() bool {
		c.queued = false
		return true
	})
}

// ensureRunAfter runs c, unless a run with a sequence number above sequence has
// completed. So concurrent callers share one run. Can wait.
func (s *scheduler) ensureRunAfter(c *checkState, sequence uint64) error {
	return s.runPipeline(c, true, func() bool { return c.lastRunSequence <= sequence })
}

// runUnlessOutage runs c immediately, unless its incident is already an outage. Can wait.
func (s *scheduler) runUnlessOutage(c *checkState) {
	s.runPipeline(c, true, func() bool { return !c.Incident.isOutage() })
}

// runOutcome is the effect of a run on notices and remedies.
type runOutcome int

const (
	outcomeNoFailure runOutcome = iota // the result was OK, or was discarded
	outcomeFailed
	outcomeEscalated // the failure opened an incident or raised its severity
)

// runPipeline acquires c.runLock and, if shouldRun then returns true, runs c,
// updates its incident, enqueues its notices and starts its remedy. Can wait.
func (s *scheduler) runPipeline(c *checkState, urgent bool, shouldRun func() bool) error {
	outcome := outcomeNoFailure
	err := c.runLock.Do(func() error {
		if shouldRun() && !c.removed {
			outcome = s.runCheck(c, urgent)
		}
		return s.c.Err()
	})
	isActionable := func() bool { return err == nil && outcome != outcomeNoFailure && c.Incident != nil && !c.removed }
	if isActionable() && (outcome == outcomeEscalated || s.notifier.hasStaleParentResult(c)) {
		err = s.recheckParents(c)
	}
	if isActionable() && c.parentRecheckCount == 0 {
		s.notifier.notifyIncident(c)
		s.remedies.startRemedyIfDue(c)
	}
	return err
}

// runCheck runs c's probe once, and passes the result to s.tracker.
func (s *scheduler) runCheck(c *checkState, urgent bool) runOutcome {
	s.c.DeleteAlarm(c.retryAlarm)
	s.runCount++
	sequence, parentsDownAtStart := s.runCount, c.findDownParents()
	result, duration := s.probes.runProbe(c, urgent)
	if s.c.Err() != nil || c.removed {
		return outcomeNoFailure
	}
	c.lastRunSequence = sequence
	result, accepted := s.filterInconclusive(c, result)
	if !accepted {
		s.scheduleRetry(c, inconclusiveRetryDelay+rand.N(inconclusiveRetryDelay))
		return outcomeNoFailure
	}
	c.recordResult(result, duration, s.c.Now())
	c.updateSuppressionCount(append(parentsDownAtStart, c.findDownParents()...))
	wasDown := c.isDown()
	escalated := s.tracker.processLastResult(c)
	if wasDown && c.isFlapping() && !c.isDown() {
		s.enqueueSuppressedChildren(c)
	}
	s.scheduleConfirmation(c)
	switch {
	case result.Level == OK:
		return outcomeNoFailure
	case escalated:
		return outcomeEscalated
	}
	return outcomeFailed
}

// filterInconclusive rejects an inconclusive r, so that the monitor's own resource
// exhaustion does not count against the service. After inconclusiveTimeout it
// accepts an advisory failure instead, because the service is not being checked.
func (s *scheduler) filterInconclusive(c *checkState, r Result) (_ Result, accepted bool) {
	now := s.c.Now()
	if !r.Inconclusive {
		c.inconclusiveSince = time.Time{}
		return r, true
	}
	if now.Sub(s.lastInconclusiveTime) > housekeepingInterval {
		s.log.Error("the monitor is short of resources", "check", c.Name, "error", r.Cause)
	}
	s.lastInconclusiveTime, s.lastInconclusiveCause = now, r.Cause
	c.inconclusiveSince = cmp.Or(c.inconclusiveSince, now)
	return s.newNotCheckedResult(r.Cause), now.Sub(c.inconclusiveSince) >= inconclusiveTimeout && !c.Incident.isOutage()
}

// newNotCheckedResult returns the advisory failure that replaces an inconclusive result with the given cause.
func (s *scheduler) newNotCheckedResult(cause string) Result {
	return Result{Level: Critical, Cause: s.config().sanitize("not checked, because the monitor is short of resources: " + cause), Advisory: true}
}

// recheckParents runs each parent of c that is not down. A child can detect an outage
// before its parent does, and an unconfirmed outage must not suppress its alarm for long.
func (s *scheduler) recheckParents(c *checkState) error {
	c.parentRecheckCount++
	defer func() { c.parentRecheckCount-- }()
	sequence := s.runCount
	for _, parent := range c.parents {
		if !parent.isDown() {
			s.ensureRunAfter(parent, sequence)
		}
	}
	return s.c.Err()
}

// enqueueSuppressedChildren runs the children with unsent notices when the flapping
// check c passes. Their periodic runs might always coincide with its failures.
func (s *scheduler) enqueueSuppressedChildren(c *checkState) {
	for _, child := range c.children {
		if s.notifier.hasUnmutedDueNotice(child) {
			s.enqueueRun(child)
		}
	}
}
