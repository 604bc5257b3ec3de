package monitor

import (
	"context"
	"fmt"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/events"
)

// descriptorsPerRemedy is the share of the process's descriptor limit that allows one concurrent remedy.
const descriptorsPerRemedy = 64

// remedyRunner runs the remedies of checks that are down.
type remedyRunner struct {
	*environment
	notifier  *notifier
	semaphore *bartender.Semaphore // limits concurrent remedies
}

func newRemedyRunner(env *environment, notifier *notifier, descriptorLimit int) *remedyRunner {
	return &remedyRunner{env, notifier, bartender.NewSemaphore(env.c, max(descriptorLimit/descriptorsPerRemedy, 1))}
}

// isRemedyDue reports whether c meets the conditions that [Remedy] documents.
func (r *remedyRunner) isRemedyDue(c *checkState) bool {
	remedy, i, now := c.Remedy, c.Incident, r.c.Now()
	if remedy == nil || !i.isOutage() || !c.lastResult.isOutage() || i.Ack != nil {
		return false
	}
	cooldownElapsed := c.lastRunSequence > c.remedyEndSequence && now.Sub(c.LastRemedyTime) >= remedy.Cooldown
	return cooldownElapsed && i.Attempts < remedy.Attempts && r.notifier.getSuppressionReason(c, nil, now) == ""
}

// startRemedyIfDue runs c's remedy in a new fiber, if it is due and not in progress.
func (r *remedyRunner) startRemedyIfDue(c *checkState) {
	if c.remedyInProgress || !r.isRemedyDue(c) {
		return
	}
	c.remedyInProgress = true
	r.inFlightCount.Add(1)
	r.c.GoPriority(events.Exception, func() {
		defer r.endInFlight()
		r.semaphore.Do(func() error {
			// c may have recovered, or been acknowledged, during the wait for the semaphore.
			if !c.removed && r.isRemedyDue(c) {
				r.runRemedy(c)
			}
			return nil
		})
		c.remedyInProgress = false
	}).SetName("monitor: remedy for " + c.Name)
}

func (r *remedyRunner) runRemedy(c *checkState) {
	remedy, i := c.Remedy, c.Incident
	i.Attempts++
	c.LastRemedyTime = r.c.Now()
	attemptLabel := fmt.Sprintf("attempt %d of %d", i.Attempts, remedy.Attempts)
	n := r.newNotice(c, Remedied, i.Level, i.Cause)
	n.ID = fmt.Sprint(i.ID, "-remedy-", i.Attempts)
	r.saver.WaitForSave(r.saver.MarkDirty(), c.LastRemedyTime) // Save first, so that a crash cannot reset i.Attempts.

	outcome := c.remedyInvoker.invokeAction(r.environment, remedy.Timeout, func(ctx context.Context) error { return remedy.Action.Do(ctx, n) })
	if r.c.Err() != nil {
		return
	}
	summary := attemptLabel + " ran"
	if outcome.Error != "" {
		summary = r.config().sanitize(attemptLabel + " failed: " + outcome.Error)
	}
	c.remedyEndSequence, c.LastRemedyTime = r.runCount, r.c.Now()
	r.saver.MarkDirty()
	r.log.Warn("remedy", "check", c.Name, "incident", i.ID, "outcome", summary)
	if c.Incident == i {
		i.addEvent(c.LastRemedyTime, "remedy", summary)
		r.notifier.notifyRemedy(c, summary)
	}
}
