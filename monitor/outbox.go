package monitor

import (
	"context"
	"time"

	"github.com/bartender/bartender/monitor/internal/delivery"
)

// lateNoticeAge is the age above which a notice is sent with Late set.
const lateNoticeAge = time.Minute

// queuedNotice is a Notice in a delivery queue. Its JSON form is that of the Notice.
type queuedNotice struct {
	Notice
	revision uint64 // of storage.Saver; zero if the notice was read from the state file
}

func (n queuedNotice) Metadata() delivery.Metadata {
	return delivery.Metadata{ID: n.ID, Check: n.Check, Cause: n.Cause, Time: n.Time, Revision: n.revision}
}

// outbox connects a Destination to its delivery queue. The loop owns it.
type outbox struct {
	*Destination
	env     *environment
	queue   *delivery.Queue[queuedNotice]
	invoker invoker // shared by all actionSenders, so that calls do not overlap across a reload
}

// newOutbox returns an outbox that sends nothing until setDestination is called.
func newOutbox(env *environment, name string) *outbox {
	o := &outbox{Destination: &Destination{Name: name}, env: env}
	o.queue = delivery.NewQueue(env.c, delivery.Options[queuedNotice]{
		Name: name, Logger: env.log, Saver: env.saver,
		Sanitize: func(s string) string { return env.config().sanitize(s) },
		Priority: o.getPriority, OnRefused: o.markRefused, OnAttempt: env.drainProgress.Broadcast,
	})
	return o
}

func (o *outbox) setDestination(d *Destination) {
	o.Destination = d
	o.queue.Configure(actionSender{o, d.Action}, *d.Digest)
}

// getPriority ranks the named check by its incident's severity, and then by its height in the dependency graph.
func (o *outbox) getPriority(checkName string) delivery.Priority {
	c := o.env.checksByName[checkName]
	if c == nil {
		return delivery.Priority{}
	}
	return delivery.Priority{Severity: int(c.Incident.severity()), Height: o.env.config().dependencyHeights[c.index]}
}

// markRefused sets notifiedState.Refused in n's incident, if that is still open. This is the only
// change that delivery makes to an incident: an undelivered alarm must not suppress those of children.
func (o *outbox) markRefused(n queuedNotice) {
	c := o.env.checksByName[n.Check]
	if c == nil || c.Incident == nil || c.Incident.ID != n.Incident || n.Kind == Remedied {
		return
	}
	if last, notified := c.Incident.Notified[o.Name]; notified && !last.Refused {
		last.Refused, last.ReceivedLevel = true, n.Previous
		c.Incident.Notified[o.Name] = last
	}
}

// removeFreeText converts n to the minimal form, which is sent after a receiver has refused the content.
func (n *Notice) removeFreeText() {
	n.Cause, n.Description = "the cause is left out, because the receiver refused it", ""
}

// actionSender implements delivery.Sender with an Action.
type actionSender struct {
	outbox *outbox
	action Action
}

func (s actionSender) Send(batch []queuedNotice, minimal bool) delivery.Outcome {
	o := s.outbox
	notices, now := make([]Notice, len(batch)), o.env.c.Now()
	for i := range batch {
		n := batch[i].Notice
		n.Late = now.Sub(n.Time) > lateNoticeAge
		if minimal {
			n.removeFreeText()
		}
		notices[i] = n
	}
	return o.invoker.invokeAction(o.env, o.Timeout, func(ctx context.Context) error {
		if len(notices) == 1 {
			return s.action.Do(ctx, notices[0])
		}
		return s.action.(Digester).Digest(ctx, notices)
	})
}

// Refresh sends a Reminder for each open incident that the destination was notified of, if the action is a [Refresher].
func (s actionSender) Refresh(minimal bool) delivery.Outcome {
	refresher, ok := s.action.(Refresher)
	if !ok {
		return delivery.Outcome{}
	}
	o := s.outbox
	var reminders []Notice
	for _, c := range o.env.checks {
		if i := c.Incident; i != nil && i.Notified[o.Name].Level != OK && !i.Notified[o.Name].Refused && !o.queue.IsSuspect(c.Name) {
			n := o.env.newNotice(c, Reminder, i.Notified[o.Name].Level, i.Cause)
			n.ID, n.Previous = i.ID+"-refresh", n.Level
			if minimal {
				n.removeFreeText()
			}
			reminders = append(reminders, n)
		}
	}
	if len(reminders) == 0 {
		return delivery.Outcome{}
	}
	return o.invoker.invokeAction(o.env, o.Timeout, func(ctx context.Context) error { return refresher.Refresh(ctx, reminders) })
}

func (s actionSender) ForRecipient(recipient string) delivery.Sender[queuedNotice] {
	if divisible, ok := s.action.(Divisible); ok {
		if action := divisible.Only(recipient); action != nil {
			return actionSender{s.outbox, action}
		}
	}
	return nil
}
