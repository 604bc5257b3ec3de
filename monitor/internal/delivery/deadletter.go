package delivery

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/bartender/bartender/monitor/internal/timefmt"
)

const (
	maxDeadLetters   = 100  // per Queue; older ones remain only in the log
	maxDeferredCount = 1000 // per recipient

	// MaxDeferredAge is the age at which a deferred notice is dead-lettered.
	MaxDeferredAge = 3 * timefmt.Day
)

// DeadLetter is a notice that is no longer retried, for all recipients or for
// those that Reason names. The API and the manual call it "set aside".
type DeadLetter[N Notice] struct {
	Notice N         `json:"notice"`
	Time   time.Time `json:"time"`
	Reason string    `json:"reason"`
}

func (q *Queue[N]) addDeadLetter(n N, reason string) {
	q.options.Logger.Error("notice set aside", "destination", q.options.Name, "notice", n.Title(), "cause", n.Metadata().Cause, "reason", reason)
	deadLetters := append(q.state.DeadLetters, DeadLetter[N]{n, q.c.Now(), reason})
	q.state.DeadLetters = deadLetters[max(len(deadLetters)-maxDeadLetters, 0):]
	q.options.Saver.MarkDirty()
}

// RemoveDeadLetters removes those for which isSuperseded returns true, unless they apply only to some recipients.
func (q *Queue[N]) RemoveDeadLetters(isSuperseded func(N) bool) {
	q.state.DeadLetters = slices.DeleteFunc(slices.Clone(q.state.DeadLetters), func(d DeadLetter[N]) bool {
		return isSuperseded(d.Notice) && !strings.HasPrefix(d.Reason, recipientReasonPrefix)
	})
}

// recipientReasonPrefix begins the Reason of a DeadLetter that applies only to some recipients.
const recipientReasonPrefix = "not delivered to "

// addRecipientDeadLetters dead-letters notices for recipients only, a comma-separated list.
func (q *Queue[N]) addRecipientDeadLetters(recipients string, notices []N, reason string) {
	for _, n := range notices {
		q.addDeadLetter(n, q.options.Sanitize(recipientReasonPrefix+recipients+": "+reason))
	}
}

// sendDeferred retries the deferred notices of each recipient. It dead-letters those
// that exceed maxDeferredCount or MaxDeferredAge, or whose recipient has no Sender.
func (q *Queue[N]) sendDeferred() {
	for _, recipient := range slices.Sorted(maps.Keys(q.state.Deferred)) {
		sender, remaining := q.sender.ForRecipient(recipient), q.state.Deferred[recipient]
		for len(remaining) > 0 && sender != nil {
			batch := remaining[:min(len(remaining), q.batchSize())]
			done, outcome := q.sendBatch(sender, batch)
			if !done || len(outcome.Deferred) > 0 {
				q.deferralReasons[recipient] = cmp.Or(outcome.Error, q.deferralReasons[recipient])
				break
			}
			remaining = remaining[len(batch):]
			q.options.Saver.MarkDirty()
		}
		for len(remaining) > 0 && (sender == nil || len(remaining) > maxDeferredCount || q.c.Now().Sub(remaining[0].Metadata().Time) > MaxDeferredAge) {
			q.clearSuspects(remaining[:1])
			q.addRecipientDeadLetters(recipient, remaining[:1], cmp.Or(q.deferralReasons[recipient], "it is no longer a recipient"))
			remaining = remaining[1:]
		}
		q.state.Deferred[recipient] = remaining
		if len(remaining) == 0 {
			delete(q.state.Deferred, recipient)
			delete(q.deferralReasons, recipient)
		}
	}
}
