package monitor

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/bartender/bartender/monitor/internal/maintenance"
	"github.com/bartender/bartender/monitor/internal/threshold"
	"github.com/bartender/bartender/monitor/internal/timefmt"
)

// notifier decides which notices an incident causes, and which of them are
// suppressed (the API and the manual say "held"). It enqueues the rest for delivery.
type notifier struct {
	*environment
	outboxes []*outbox // in the order of Config.Notify
}

// notifiedState describes the last notice of an incident that was enqueued for one destination.
type notifiedState struct {
	Level    Level     `json:"level"`
	Time     time.Time `json:"time"`
	Advisory bool      `json:"advisory,omitempty"`

	// These are set if the notice was dead-lettered.
	Refused       bool  `json:"refused,omitempty"`
	ReceivedLevel Level `json:"received,omitzero"` // of the last notice that the receiver accepted; OK if there is none
	reconfigured  bool  // the destination has been configured since, which may have corrected it
}

// resendInterval is the time after which a dead-lettered notice of an open incident is replaced by a new one.
const resendInterval = 15 * time.Minute

// getResendKind returns the kind of notice that tells a destination of level, after s was refused.
func (s notifiedState) getResendKind(level Level) Kind {
	switch s.ReceivedLevel {
	case OK:
		return Alarm
	case level:
		return Reminder
	}
	return Change
}

// findOutbox returns the outbox of the named destination, or nil.
func (n *notifier) findOutbox(name string) *outbox {
	if i := slices.IndexFunc(n.outboxes, func(o *outbox) bool { return o.Name == name }); i >= 0 {
		return n.outboxes[i]
	}
	return nil
}

// ensureOutbox returns the outbox of the named destination, and adds an unconfigured one if there is none.
func (n *notifier) ensureOutbox(name string) *outbox {
	o := n.findOutbox(name)
	if o == nil {
		o = newOutbox(n.environment, name)
		n.outboxes = append(n.outboxes, o)
	}
	return o
}

// configureOutboxes replaces n.outboxes, keeping queues by name, and discards those of removed destinations.
func (n *notifier) configureOutboxes(destinations []Destination) {
	configured := make([]*outbox, len(destinations))
	for i := range destinations {
		configured[i] = n.ensureOutbox(destinations[i].Name)
		configured[i].setDestination(&destinations[i])
	}
	for _, o := range n.outboxes {
		if !slices.Contains(configured, o) {
			o.queue.Discard()
		}
	}
	n.outboxes = configured
}

// reconfigureNotifiedStates deletes the entries of removed destinations from i.Notified, and makes refused notices due.
func (n *notifier) reconfigureNotifiedStates(i *incidentState) {
	maps.DeleteFunc(i.Notified, func(name string, _ notifiedState) bool { return n.findOutbox(name) == nil })
	for name, last := range i.Notified {
		last.reconfigured = last.Refused
		i.Notified[name] = last
	}
}

// isSending reports whether any queue has pending notices and is not failing.
func (n *notifier) isSending() bool {
	return slices.ContainsFunc(n.outboxes, func(o *outbox) bool { return o.queue.IsSending() })
}

// notifyIncident enqueues each notice that is due for c's incident and not
// suppressed. It compares the incident with each notifiedState, so it also
// handles an alarm whose suppression has ended, and a destination that was added.
func (n *notifier) notifyIncident(c *checkState) {
	now := n.c.Now()
	for _, o := range n.outboxes {
		if kind := n.getDueKind(c, o, now); kind != "" && n.getSuppressionReason(c, o, now) == "" {
			n.enqueueNotice(c, o, n.newNotice(c, kind, c.Incident.Level, c.Incident.Cause))
		}
	}
}

// notifyRecovery enqueues a Recovery for exactly the destinations that were notified of c's incident.
// If the alarm was refused, it is enqueued once more, so that the Recovery does not arrive alone.
func (n *notifier) notifyRecovery(c *checkState, cause string, removed bool) {
	for _, o := range n.outboxes {
		if last, notified := c.Incident.Notified[o.Name]; notified {
			if last.Refused && last.ReceivedLevel == OK {
				alarm := n.newNotice(c, Alarm, last.Level, c.Incident.Cause)
				alarm.Time = c.Incident.Opened
				n.enqueueNotice(c, o, alarm)
			}
			notice := n.newNotice(c, Recovery, OK, cause)
			notice.Removed, notice.Flapping = removed, false
			n.enqueueNotice(c, o, notice)
		}
	}
}

// notifyRemedy enqueues a Remedied notice for each destination that was notified of c's incident, unless its queue is full.
func (n *notifier) notifyRemedy(c *checkState, cause string) {
	for _, o := range n.outboxes {
		if last, notified := c.Incident.Notified[o.Name]; notified && !o.queue.IsFull() {
			n.enqueueNotice(c, o, n.newNotice(c, Remedied, last.Level, cause))
		}
	}
}

// newNotice returns a notice for c's incident, without ID and Previous.
func (e *environment) newNotice(c *checkState, kind Kind, level Level, cause string) Notice {
	i := c.Incident
	return Notice{Incident: i.ID, Kind: kind, Instance: e.config().Instance, Check: c.Name, Group: c.Group, Description: c.Description,
		Level: level, Cause: cause, Flapping: i.Flapping, Began: i.Began, Opened: i.Opened, Time: e.c.Now()}
}

// enqueueNotice sets notice's ID and Previous, updates o's notifiedState in c's incident, and enqueues notice in o.
func (n *notifier) enqueueNotice(c *checkState, o *outbox, notice Notice) {
	i := c.Incident
	i.NoticeCount++
	last := i.Notified[o.Name]
	notice.ID, notice.Previous = fmt.Sprint(i.ID, "-", i.NoticeCount), last.Level
	next := notifiedState{Level: notice.Level, Time: notice.Time, Advisory: i.Advisory}
	if notice.Kind == Remedied { // This kind does not report a change of severity.
		next = last
		if !last.Refused {
			next.Time = notice.Time
		}
	} else if last.Refused {
		notice.Previous = last.ReceivedLevel
		o.queue.RemoveDeadLetters(func(old queuedNotice) bool { return old.Incident == i.ID && old.Kind != Remedied })
	}
	if i.Notified == nil {
		i.Notified = map[string]notifiedState{}
	}
	i.Notified[o.Name] = next
	o.queue.Enqueue(queuedNotice{notice, n.saver.MarkDirty()})
}

// isRouted reports whether o's Checks and Groups select c. It ignores o.MinLevel.
func (n *notifier) isRouted(c *checkState, o *outbox) bool {
	return n.config().routes.ContainsFunc(c.Name, func(name string) bool { return name == o.Name })
}

// getDueKind returns the kind of notice that is due to o for c's incident, or "". It ignores suppression.
func (n *notifier) getDueKind(c *checkState, o *outbox, now time.Time) Kind {
	i := c.Incident
	last, notified := i.Notified[o.Name]
	meetsMinLevel := i.Level >= o.MinLevel
	switch {
	case o.queue.IsFull():
		return ""
	case !notified && meetsMinLevel && n.isRouted(c, o):
		return Alarm
	case !notified:
		return ""
	}
	severityChanged := toSeverity(last.Level, last.Advisory) != i.severity()
	reminderDue := meetsMinLevel && c.Remind > 0 && i.Ack == nil && now.Sub(last.Time) >= c.Remind
	resendDue := last.Refused && (last.reconfigured || now.Sub(last.Time) >= resendInterval)
	switch {
	case !severityChanged && (!reminderDue && !resendDue || o.queue.IsStalled(c.Name)): // Repeats must not accumulate in a failing queue.
		return ""
	case last.Refused:
		return last.getResendKind(i.Level)
	case severityChanged:
		return Change
	}
	return Reminder
}

// hasDueNotice reports whether a notice for c's incident is due to any destination.
func (n *notifier) hasDueNotice(c *checkState) bool {
	return slices.ContainsFunc(n.outboxes, func(o *outbox) bool { return n.getDueKind(c, o, n.c.Now()) != "" })
}

// getMuteReason describes the silence or maintenance window that applies to c, or returns "".
func (n *notifier) getMuteReason(c *checkState, now time.Time) string {
	if c.isSilenced(now) {
		return "silenced until " + timefmt.FormatTime(c.Silence.Until, now)
	}
	if n.config().windows.ContainsFunc(c.Name, func(w *maintenance.Window) bool { return w.Contains(now) }) {
		return "in maintenance"
	}
	return ""
}

// getSuppressionReason returns why c's notices to o are suppressed, or "". If o
// is nil, the result applies to c's remedy, which does not depend on routing.
func (n *notifier) getSuppressionReason(c *checkState, o *outbox, now time.Time) string {
	if reason := n.getMuteReason(c, now); reason != "" {
		return reason
	}
	canSuppress := func(parent *checkState) bool { return n.canSuppressChildren(parent, o, now) }
	for _, parent := range c.parents {
		if (parent.isDown() || parent.hasUnconfirmedOutage()) && canSuppress(parent) {
			return parent.Name + " is down"
		}
	}
	if c.suppressedRuns > 0 && c.Incident != nil && slices.ContainsFunc(c.suppressedBy, canSuppress) {
		return "a check that it depends on has just recovered"
	}
	return ""
}

// getGlobalSuppressionReason returns why c's notices are suppressed, or "" if any destination would get them.
func (n *notifier) getGlobalSuppressionReason(c *checkState, now time.Time) string {
	reason := n.getSuppressionReason(c, nil, now)
	if reason != "" && slices.ContainsFunc(n.outboxes, func(o *outbox) bool { return n.isRouted(c, o) && n.getSuppressionReason(c, o, now) == "" }) {
		return ""
	}
	return reason
}

// canSuppressChildren reports whether an outage of parent may suppress its children's
// notices to o. It may if o is nil, or if parent, or an ancestor that is reachable
// through checks that are down, is muted, or is routed to o and was not refused by it.
func (n *notifier) canSuppressChildren(parent *checkState, o *outbox, now time.Time) bool {
	if o == nil {
		return true
	}
	visited := map[*checkState]bool{parent: true}
	for queue := []*checkState{parent}; len(queue) > 0; queue = queue[1:] {
		c := queue[0]
		refused := c.Incident != nil && c.Incident.Notified[o.Name].Refused || o.queue.IsSuspect(c.Name)
		if n.isRouted(c, o) && !refused || n.getMuteReason(c, now) != "" {
			return true
		}
		for _, ancestor := range c.parents {
			if ancestor.isDown() && !visited[ancestor] {
				visited[ancestor] = true
				queue = append(queue, ancestor)
			}
		}
	}
	return false
}

// hasStaleParentResult reports whether a parent of c must run again before c's suppression can be decided.
func (n *notifier) hasStaleParentResult(c *checkState) bool {
	return slices.ContainsFunc(c.parents, func(parent *checkState) bool {
		stale := c.lastResultTime.Sub(parent.lastResultTime) > c.lastRunDuration+time.Second
		return parent.hasUnconfirmedOutage() || parent.isFlapping() && !parent.isDown() && stale && n.hasDueNotice(c)
	})
}

// hasUnmutedDueNotice reports whether c has a due notice, and no silence or maintenance window applies to it.
func (n *notifier) hasUnmutedDueNotice(c *checkState) bool {
	return c.Incident != nil && n.hasDueNotice(c) && n.getMuteReason(c, n.c.Now()) == ""
}

// suppressesOnStaleResult reports whether c suppresses a child's notice, and its last result is at least c.Retry old.
func (n *notifier) suppressesOnStaleResult(c *checkState, now time.Time) bool {
	return c.isDown() && now.Sub(c.lastResultTime) >= c.Retry && slices.ContainsFunc(c.children, n.hasUnmutedDueNotice)
}

// needsRunToNotify reports whether c has a due notice that waits only for further runs of c.
// Only runs end the suppression by a parent's unconfirmed outage, and by c.suppressedRuns.
func (n *notifier) needsRunToNotify(c *checkState, now time.Time) bool {
	if c.Incident == nil || n.getMuteReason(c, now) != "" {
		return false
	}
	return slices.ContainsFunc(n.outboxes, func(o *outbox) bool {
		suppressed := slices.ContainsFunc(c.findDownParents(), func(parent *checkState) bool { return n.canSuppressChildren(parent, o, now) })
		return !suppressed && n.getDueKind(c, o, now) != ""
	})
}

// isSilenced reports whether c has a Silence that has not expired.
func (c *checkState) isSilenced(now time.Time) bool {
	return c.Silence != nil && now.Before(c.Silence.Until)
}

// isDown reports whether c's incident is an outage, except while c is flapping and its last result was not one.
func (c *checkState) isDown() bool {
	return c.Incident.isOutage() && !(c.isFlapping() && c.FailureState.Thresholds.At(threshold.Outage).Streak < 0)
}

// isFlapping reports whether c's outage threshold is flapping.
func (c *checkState) isFlapping() bool {
	return c.FailureState != nil && c.FailureState.Thresholds.At(threshold.Outage).Flapping
}

// hasUnconfirmedOutage reports whether c.lastResult is an outage that has not yet crossed its threshold.
func (c *checkState) hasUnconfirmedOutage() bool { return c.lastResult.isOutage() && !c.isDown() }

// findDownParents returns the parents that are down and not flapping. A flapping
// parent would reset c.suppressedRuns indefinitely.
func (c *checkState) findDownParents() (down []*checkState) {
	for _, parent := range c.parents {
		if parent.isDown() && !parent.isFlapping() {
			down = append(down, parent)
		}
	}
	return down
}

// updateSuppressionCount decrements c.suppressedRuns, or resets it to c.RaiseAfter if downParents is not empty.
func (c *checkState) updateSuppressionCount(downParents []*checkState) {
	c.suppressedRuns = max(c.suppressedRuns-1, 0)
	if len(downParents) > 0 {
		c.suppressedRuns, c.suppressedBy = c.RaiseAfter, downParents
	}
}
