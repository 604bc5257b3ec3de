package delivery

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/bartender/bartender/monitor/internal/wait"
)

const (
	// The delay after a failed attempt starts at initialBackoff, and doubles up to MaxBackoff.
	initialBackoff = time.Second
	MaxBackoff     = time.Minute

	// MaxRetryAfter is the upper bound applied to Outcome.RetryAfter.
	MaxRetryAfter = 15 * time.Minute

	// A digest is sent when no notice has been enqueued for initialDebounceInterval, or for
	// repeatDebounceInterval if a message was sent in the last minute, or else after maxBatchDelay.
	initialDebounceInterval = 2 * time.Second
	repeatDebounceInterval  = 5 * time.Second
	maxBatchDelay           = 30 * time.Second

	maxDigestSize = 1000 // notices in one message
)

// runSendLoop sends notices until its fiber is cancelled, with exponential backoff after a failure.
func (q *Queue[N]) runSendLoop() {
	backoff := initialBackoff
	for wait.Until(q.wakeup, func() bool { return len(q.state.Pending) > 0 || q.refreshDue }) == nil && q.c.Err() == nil {
		q.waitForBatch()
		q.sendDeferred() // Deferred notices are older than all pending ones.
		generation, send := q.generation, q.sendRefresh
		if len(q.state.Pending) > 0 {
			send = q.sendPending
		}
		done, outcome := send()
		if q.c.Err() != nil {
			return
		}
		if done && outcome.Refused { // The queue is not failing, but a wrong URL must not make it flood the receiver.
			q.setLastError("")
			q.options.OnAttempt()
			q.c.Sleep(max(initialBackoff, min(outcome.RetryAfter, MaxRetryAfter)))
			continue
		}
		q.setLastError(outcome.Error)
		q.options.OnAttempt()
		if outcome.Error == "" {
			backoff = initialBackoff
			continue
		}
		q.stats.Failures++
		if outcome.MaybeRefused && q.refreshDue { // A suspect must not let the receiver's other alerts expire.
			q.sendRefresh()
		}
		if backoff >= canaryBackoff && outcome.isUnclassified() && q.generation == generation {
			outcome.RetryAfter = q.sendCanary().RetryAfter
			outcome.MaybeRefused = q.isolating
		}
		q.waitForRetry(outcome, backoff, generation)
		backoff = min(2*backoff, MaxBackoff)
	}
}

// waitForRetry waits for backoff after a failed attempt, or for as long as outcome requires. A call
// of Configure after generation ends all but outcome.RetryAfter, because it may have corrected the address.
func (q *Queue[N]) waitForRetry(outcome Outcome, backoff time.Duration, generation uint64) {
	minDelay := min(max(outcome.RetryAfter, 0), MaxRetryAfter)
	if outcome.MaybeRefused {
		minDelay = max(minDelay, initialBackoff)
	}
	if outcome.Misconfigured {
		backoff = MaxRetryAfter
	}
	if minDelay > 0 && q.c.Sleep(minDelay) != nil {
		return
	}
	wait.UntilOrTimeout(q.c, q.wakeup, backoff-minDelay, func() bool {
		return q.generation != generation || outcome.MaybeRefused && q.hasUnsuspectedNotice()
	})
}

// setLastError sets Stats.LastError, and logs a change of it.
func (q *Queue[N]) setLastError(message string) {
	switch message {
	case q.stats.LastError:
	case "":
		q.options.Logger.Info("notices are delivered again", "destination", q.options.Name)
	default:
		q.options.Logger.Error("cannot deliver notices; retrying", "destination", q.options.Name, "error", message)
	}
	q.stats.LastError = message
}

// waitForBatch waits until the next digest is full or its debounce interval has elapsed.
func (q *Queue[N]) waitForBatch() {
	for len(q.state.Pending) > 0 && len(q.state.Pending) < q.batchSize() && !q.draining && q.c.Err() == nil {
		interval := initialDebounceInterval
		if q.batchStartTime.Sub(q.lastSendTime) < time.Minute {
			interval = repeatDebounceInterval
		}
		now := q.c.Now()
		delay := min(interval-now.Sub(q.lastEnqueueTime), maxBatchDelay-now.Sub(q.batchStartTime))
		if delay <= 0 || q.lastEnqueueTime.IsZero() {
			return
		}
		wait.UntilOrTimeout(q.c, q.wakeup, delay, func() bool { return q.draining })
	}
}

// batchSize returns the maximum number of notices in the next message.
func (q *Queue[N]) batchSize() int {
	if !q.digest {
		return 1
	}
	return cmp.Or(q.batchSizeLimit, maxDigestSize)
}

func (q *Queue[N]) sendRefresh() (done bool, _ Outcome) {
	q.refreshDue = false
	outcome := q.sender.Refresh(false)
	if outcome.mayBeAboutContent() {
		outcome = q.sender.Refresh(true)
	}
	q.refreshDue = q.refreshDue || outcome.Error != ""
	return outcome.Error == "", outcome
}

// sendPending sends the next batch. Its results are those of sendRange.
func (q *Queue[N]) sendPending() (done bool, _ Outcome) {
	q.sortPending()
	batch := q.state.Pending[:min(len(q.state.Pending), q.batchSize())]
	if i := slices.IndexFunc(batch, q.isSuspectNotice); i > 0 {
		batch = batch[:i]
	}
	done, outcome := q.sendRange(0, len(batch))
	if !done && q.isolating && outcome.isUnclassified() {
		q.isolateBatch(batch)
		outcome.MaybeRefused = true
	}
	return done, outcome
}

// sendRange sends q.state.Pending[start:end] after it has been saved, and dequeues it after
// it has been sent. So a crash can duplicate a notice, with the same ID, but cannot lose one.
// If done is true, the Outcome is zero unless the batch was dead-lettered.
func (q *Queue[N]) sendRange(start, end int) (done bool, _ Outcome) {
	batch := q.state.Pending[start:end]
	newest := slices.MaxFunc(batch, func(a, b N) int { return cmp.Compare(a.Metadata().Revision, b.Metadata().Revision) }).Metadata()
	sender := q.sender // Configure may install one that takes no digests during WaitForSave.
	q.options.Saver.WaitForSave(newest.Revision, newest.Time)
	done, outcome := q.sendBatch(sender, batch)
	if !done {
		return false, outcome
	}
	for _, recipient := range outcome.Deferred {
		q.state.Deferred[recipient] = append(q.state.Deferred[recipient], batch...)
		q.deferralReasons[recipient] = outcome.Error
	}
	if start == 0 {
		q.state.Pending = q.state.Pending[end:]
	} else {
		q.state.Pending = slices.Concat(q.state.Pending[:start], q.state.Pending[end:])
	}
	if len(q.state.Pending) == 0 {
		q.state.Pending, q.batchSizeLimit, q.isolating = nil, 0, false
	}
	q.lastSendTime = q.c.Now()
	q.batchStartTime = q.lastSendTime
	q.options.Saver.MarkDirty()
	if outcome.Refused {
		return true, outcome
	}
	return true, Outcome{}
}

// sortPending groups the pending notices by check, in descending Priority and
// with suspects last. The notices of one check keep their order.
func (q *Queue[N]) sortPending() {
	if !q.needsSort {
		return
	}
	q.needsSort = false
	type group struct {
		Priority
		suspect
		indexes []int // into q.state.Pending
	}
	var groups []*group
	groupsByCheck := map[string]*group{}
	for i, n := range q.state.Pending {
		check := n.Metadata().Check
		g := groupsByCheck[check]
		if g == nil {
			g = &group{Priority: q.options.Priority(check), suspect: q.suspects[check]}
			groupsByCheck[check] = g
			groups = append(groups, g)
		}
		g.indexes = append(g.indexes, i)
	}
	slices.SortStableFunc(groups, func(a, b *group) int {
		return cmp.Or(cmp.Compare(a.failureCount, b.failureCount), b.Severity-a.Severity, b.Height-a.Height)
	})
	sorted := make([]N, 0, len(q.state.Pending))
	for _, g := range groups {
		for _, i := range g.indexes {
			sorted = append(sorted, q.state.Pending[i])
		}
	}
	q.state.Pending = sorted
}

// messageKey identifies a message across attempts.
type messageKey struct {
	firstNoticeID string
	noticeCount   int
}

// sendBatch sends batch as one message, and again in minimal form if its content may have been
// refused. done is true if batch was delivered to at least one recipient, or dead-lettered.
func (q *Queue[N]) sendBatch(sender Sender[N], batch []N) (done bool, _ Outcome) {
	key, generation := messageKey{batch[0].Metadata().ID, len(batch)}, q.generation
	minimal := q.refusedMessage == key
	outcome := sender.Send(batch, minimal)
	if outcome.mayBeAboutContent() && !minimal && q.generation == generation {
		q.refusedMessage, q.refusalReason = key, outcome.Error
		if outcome.Error != q.stats.LastError {
			q.options.Logger.Warn("the receiver refused a message; retrying without causes and descriptions", "destination", q.options.Name, "reason", outcome.Error)
		}
		if outcome.RetryAfter > 0 {
			return false, outcome
		}
		q.stats.Failures++
		outcome = sender.Send(batch, true)
	} else if outcome.isUnclassified() && q.isolating && len(batch) == 1 && q.isSuspectNotice(batch[0]) {
		q.stats.Failures++
		q.refusalReason = outcome.Error
		outcome = sender.Send(batch, true)
	}
	switch {
	case outcome.Error == "" || outcome.IsPartial():
		q.stats.Delivered += uint64(len(batch))
		q.batchSizeLimit = min(2*q.batchSizeLimit, maxDigestSize)
		if len(outcome.Undeliverable) > 0 {
			q.addRecipientDeadLetters(strings.Join(outcome.Undeliverable, ", "), batch, outcome.Error)
		}
		q.clearSuspects(batch)
		outcome.Refused = false
		return true, outcome
	case !outcome.mayBeAboutContent() || q.generation != generation: // A new Sender gets its own attempt.
		return false, outcome
	}
	q.refusedMessage = messageKey{}
	switch {
	case len(batch) > 1:
		q.batchSizeLimit = len(batch) / 2
		if outcome.Refused && outcome.RetryAfter <= 0 {
			return false, Outcome{}
		}
		return false, outcome
	case outcome.MaybeRefused && !q.recordSuspect(batch[0]):
		return false, outcome
	}
	q.clearSuspects(batch)
	q.addDeadLetter(batch[0], q.refusalReason)
	q.options.OnRefused(batch[0])
	outcome.Refused = true
	return true, outcome
}
