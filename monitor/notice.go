package monitor

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"
)

// Kind is the reason for a notice.
type Kind string

// A destination gets one Alarm for an incident, then any number of Change,
// Reminder and Remedied notices, then one Recovery.
const (
	Alarm    Kind = "alarm"
	Change   Kind = "change"   // between Warning and Critical, or between advisory and not
	Reminder Kind = "reminder" // still open, and not acknowledged
	Remedied Kind = "remedy"   // a remedy ran; Cause has its outcome
	Recovery Kind = "recovery"
)

// Test is the kind of notice that [SendTest] sends. It belongs to no incident.
const Test Kind = "test"

// Notice is one message about an incident.
type Notice struct {
	ID       string    `json:"id"`       // unique, and the same if the notice is sent again
	Incident string    `json:"incident"` // the same from Alarm to Recovery
	Kind     Kind      `json:"kind"`
	Instance string    `json:"instance"`
	Check    string    `json:"check"`
	Level    Level     `json:"level"`
	Previous Level     `json:"previous"` // the Level of this destination's previous notice
	Cause    string    `json:"cause"`    // one line of valid UTF-8, without secrets
	Opened   time.Time `json:"opened"`
	Time     time.Time `json:"time"`

	Began       time.Time `json:"began,omitzero"` // the first failure
	Group       string    `json:"group,omitempty"`
	Description string    `json:"description,omitempty"`
	Flapping    bool      `json:"flapping,omitempty"` // the Recovery will wait until the check stops flapping
	Removed     bool      `json:"removed,omitempty"`  // a Recovery because the check was removed, not because it passes
	Late        bool      `json:"late,omitempty"`     // sent more than a minute after Time
}

// Title is a headline without the cause, such as "CRITICAL: shop on web1". If
// n.Late is set, it includes n.Time.
func (n Notice) Title() string {
	label, suffix := strings.ToUpper(n.Level.String()), ""
	switch {
	case n.Removed:
		label, suffix = "REMOVED", " is no longer watched"
	case n.Kind == Recovery:
		label, suffix = "RECOVERED", " after "+Age(n.Time.Sub(cmp.Or(n.Began, n.Opened)))
	case n.Kind == Change:
		label = "NOW " + label
	case n.Kind == Reminder:
		label = "STILL " + label
	case n.Kind == Remedied:
		label = "REMEDY"
	case n.Kind == Test:
		label = "TEST"
	}
	if n.Flapping {
		suffix += ", flapping"
	}
	if n.Late {
		suffix += " (at " + n.Time.Local().Format(time.DateTime+" MST") + ")"
	}
	return fmt.Sprintf("%s: %s on %s%s", label, n.Check, n.Instance, suffix)
}

// An Action delivers a notice or applies a remedy. Do runs on its own
// goroutine, never concurrently for one destination or remedy, and should
// return when ctx ends. A panic counts as an error. If the Action also has a
// method Validate() error, an error from it makes the configuration invalid.
type Action interface {
	Do(ctx context.Context, n Notice) error
}

// ActionFunc adapts a function to an Action.
type ActionFunc func(ctx context.Context, n Notice) error

// Do calls f.
func (f ActionFunc) Do(ctx context.Context, n Notice) error { return f(ctx, n) }

// A Refresher is an Action whose receiver expires alerts that are not repeated.
// Refresh is called at start and once a minute, between deliveries, with a
// Reminder for each open incident that the destination has been notified of.
type Refresher interface {
	Action
	Refresh(ctx context.Context, open []Notice) error
}

// A Digester is an Action that can put many notices into one message.
type Digester interface {
	Action

	// Digest is Do for several notices. The first is for the most likely root
	// cause, and those of one check are adjacent and in order.
	Digest(ctx context.Context, notices []Notice) error

	// ForPeople reports whether people read the messages, which makes digests the default.
	ForPeople() bool
}

// A Divisible is an Action with several recipients, of whom some may accept a
// message while others cannot.
type Divisible interface {
	Action

	// Only returns the Action for one of a [DeliveryError]'s Deferred, or nil if
	// that is no longer a recipient. That of a [Digester] is a Digester too.
	Only(recipient string) Action
}

// DeliveryError is an error with which an Action controls retries. After any
// other error, the notice is retried until it is accepted, and those of other checks can overtake it.
type DeliveryError struct {
	Err error

	// Refused means that the receiver works, but will never accept this content.
	// The notice is retried without its Cause and Description, and then set aside.
	// While its incident is open, a new one is sent every 15 minutes and after a reload.
	Refused bool

	// RetryAfter is the delay that the receiver requested before the next attempt. It is capped at 15 minutes.
	RetryAfter time.Duration

	// Deferred lists the recipients who cannot accept the message now. The others
	// have it, and only these are retried. That needs a [Divisible]; with any
	// other Action, the notices are set aside for them.
	Deferred []string

	// Undeliverable lists the recipients whom the receiver refuses permanently. The
	// others have the message, and its notices are set aside for these.
	Undeliverable []string

	// MaybeRefused means that either the content or the destination is at fault, as with
	// HTTP status 403. The notice is retried without its Cause and Description, and then
	// after those of other checks. It is set aside only once the receiver accepts another.
	MaybeRefused bool

	// Misconfigured means that the receiver penalizes repeats of a request that fails as this
	// one did. The next attempt is after 15 minutes, or after a reload.
	Misconfigured bool
}

// Error returns the text of Err.
func (e *DeliveryError) Error() string { return e.Err.Error() }

// Unwrap returns Err.
func (e *DeliveryError) Unwrap() error { return e.Err }

// SetAside is a notice that the Monitor no longer retries, for all of a
// destination's recipients or for those that Reason names.
type SetAside struct {
	Notice Notice    `json:"notice"`
	Time   time.Time `json:"time"`
	Reason string    `json:"reason"` // the receiver's error
}

// Destination is a receiver of notices. Each has its own queue, in which the
// notices of one check stay in order.
type Destination struct {
	// Name identifies the queue in the state file. The default is the
	// Action's type in lower case, numbered from the second: webhook, webhook-2.
	Name     string
	Action   Action
	MinLevel Level         // Critical filters out warnings; all
	Checks   []string      // names, or prefixes that end in *; all, unless there are Groups
	Groups   []string      // of checks
	Timeout  time.Duration // for one delivery; 30 s

	// Digest batches a burst of notices into one message, which delays them by a
	// few seconds. It needs a [Digester], and is the default for one that people read.
	Digest *bool
}
