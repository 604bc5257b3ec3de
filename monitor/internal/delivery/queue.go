// Package delivery queues the notices for one destination, and sends them with
// batching, retries and a dead-letter list. It does not know about checks or
// incidents: the caller supplies the notice type, and a [Sender] for it.
package delivery

import (
	"cmp"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/events"
	"github.com/bartender/bartender/monitor/internal/timefmt"
)

// MaxPending is the number of pending notices at which [Queue.IsFull] becomes true.
const MaxPending = 20_000

// Notice is the element type of a Queue.
type Notice interface {
	Metadata() Metadata
	Title() string
}

// Metadata has the fields of a Notice that a Queue reads.
type Metadata struct {
	ID       string
	Check    string // notices with the same Check are sent in order
	Cause    string
	Time     time.Time
	Revision uint64 // the Saver's revision that contains the notice
}

// A Sender makes delivery attempts to one receiver.
type Sender[N Notice] interface {
	// Send sends notices as one message, without free text if minimal is true. Can wait.
	Send(notices []N, minimal bool) Outcome

	// Refresh repeats the open incidents, if the receiver requires that. Can wait.
	Refresh(minimal bool) Outcome

	// ForRecipient returns a Sender for one of Outcome.Deferred, or nil if there is none.
	ForRecipient(recipient string) Sender[N]
}

// Outcome is the result of one attempt. Error is empty on success. The other
// fields are those of monitor.DeliveryError.
type Outcome struct {
	Error                   string
	Refused, MaybeRefused   bool
	Misconfigured           bool
	RetryAfter              time.Duration
	Deferred, Undeliverable []string
}

// mayBeAboutContent reports whether a different message might have been accepted.
func (o Outcome) mayBeAboutContent() bool { return o.Refused || o.MaybeRefused }

// isUnclassified reports whether the attempt failed with no indication of the reason, as after HTTP status 500 or a timeout.
func (o Outcome) isUnclassified() bool {
	return o.Error != "" && !o.mayBeAboutContent() && !o.Misconfigured && !o.IsPartial() && o.RetryAfter <= 0
}

// IsPartial reports whether the message reached only some of its recipients.
func (o Outcome) IsPartial() bool { return len(o.Deferred)+len(o.Undeliverable) > 0 }

// Saver persists a Queue's [State]. storage.Saver implements and documents it.
type Saver interface {
	MarkDirty() (revision uint64)
	WaitForSave(revision uint64, changeTime time.Time) bool
}

// Priority orders the checks in a backlog: by descending Severity, then by descending Height.
type Priority struct{ Severity, Height int }

// Options has the dependencies of a Queue. All are required. The functions are called on the loop.
type Options[N Notice] struct {
	Name      string // of the destination
	Logger    *slog.Logger
	Saver     Saver
	Sanitize  func(string) string         // redacts and truncates a dead letter's reason
	Priority  func(check string) Priority // the current priority of a check's notices
	OnRefused func(N)                     // called when the receiver has permanently refused a notice
	OnAttempt func()                      // called after each attempt, when IsSending may have changed
}

// State is the persistent part of a Queue. Snapshots share its slices, so they
// are appended to and resliced, but their elements are never overwritten.
type State[N Notice] struct {
	Pending     []N
	Deferred    map[string][]N  // by recipient: notices that the other recipients already have
	DeadLetters []DeadLetter[N] // the last maxDeadLetters, oldest first
}

// Stats has the counters of a Queue.
type Stats struct {
	Delivered uint64 // notices
	Failures  uint64 // attempts
	LastError string // empty if the last attempt succeeded
}

// Queue is the delivery queue of one destination. Only its loop may use it.
type Queue[N Notice] struct {
	c       *bartender.Context
	options Options[N]
	state   State[N]
	stats   Stats
	fiber   *bartender.Fiber // runs runSendLoop; nil before the first Configure
	wakeup  *bartender.Cond  // broadcast when a condition that fiber waits for may have changed

	sender     Sender[N]
	digest     bool   // whether several notices may share a message
	generation uint64 // incremented by Configure

	needsSort  bool // state.Pending or suspects has changed since sortPending
	refreshDue bool // the next iteration must retry deferred notices and call Sender.Refresh
	draining   bool // digests are sent without the debounce delay

	batchStartTime  time.Time // when the next digest began to accumulate
	lastEnqueueTime time.Time
	lastSendTime    time.Time
	batchSizeLimit  int // half the size of the last refused digest, doubled by each delivery; zero if there is none

	// The last refused message is retried only in minimal form. Otherwise the
	// full form could exhaust the receiver's rate limit at every attempt.
	refusedMessage messageKey
	refusalReason  string

	canaryCount int  // the calls of sendCanary that sent a notice
	isolating   bool // a canary has been accepted since state.Pending was last empty

	suspects        map[string]suspect // by check
	deferralReasons map[string]string  // the last error, by recipient
}

// NewQueue returns an empty Queue. It sends nothing until [Queue.Configure] is called.
func NewQueue[N Notice](c *bartender.Context, options Options[N]) *Queue[N] {
	return &Queue[N]{c: c, options: options, wakeup: bartender.NewCond(c),
		state: State[N]{Deferred: map[string][]N{}}, suspects: map[string]suspect{}, deferralReasons: map[string]string{}}
}

// Configure sets the Sender, and whether notices are batched into digests. It
// starts delivery, and ends a retry backoff early.
func (q *Queue[N]) Configure(sender Sender[N], digest bool) {
	q.sender, q.digest = sender, digest
	q.generation++
	// The receiver may have changed.
	q.refusedMessage, q.batchSizeLimit, q.isolating, q.needsSort = messageKey{}, 0, false, true
	clear(q.suspects)
	if q.fiber == nil {
		q.fiber = q.c.GoPriority(events.Exception, q.runSendLoop)
		q.fiber.SetName("monitor: notices to " + q.options.Name)
	}
	q.RequestRefresh()
}

// Discard stops delivery, and logs the notices that were not delivered.
func (q *Queue[N]) Discard() {
	if q.fiber != nil {
		q.fiber.Cancel()
	}
	for _, notices := range append(slices.Collect(maps.Values(q.state.Deferred)), q.state.Pending) {
		for _, n := range notices {
			q.options.Logger.Warn("notice not delivered: its destination was removed", "destination", q.options.Name, "notice", n.Title(), "cause", n.Metadata().Cause)
		}
	}
}

// Enqueue appends n to the pending notices, even if q is full.
func (q *Queue[N]) Enqueue(n N) {
	q.lastEnqueueTime, q.needsSort = n.Metadata().Time, true
	if len(q.state.Pending) == 0 {
		q.batchStartTime = q.lastEnqueueTime
	}
	q.state.Pending = append(q.state.Pending, n)
	if len(q.state.Pending) == MaxPending {
		q.options.Logger.Error("delivery queue is full: new alarms are postponed", "destination", q.options.Name, "limit", MaxPending)
	}
	q.wakeup.Broadcast()
}

// RequestRefresh schedules a retry of the deferred notices, and a call of Sender.Refresh.
func (q *Queue[N]) RequestRefresh() {
	q.refreshDue = true
	q.wakeup.Broadcast()
}

// BeginDrain disables the debounce delay, so that pending digests are sent at once.
func (q *Queue[N]) BeginDrain() {
	q.draining = true
	q.wakeup.Broadcast()
}

// IsFull reports whether at least MaxPending notices are pending.
func (q *Queue[N]) IsFull() bool { return len(q.state.Pending) >= MaxPending }

// IsSending reports whether notices are pending, and either the last attempt succeeded or only suspects failed.
func (q *Queue[N]) IsSending() bool {
	return len(q.state.Pending) > 0 && q.stats.LastError == "" || len(q.suspects) > 0 && q.hasUnsuspectedNotice()
}

// IsStalled reports whether a new notice for check would wait behind one whose last attempt failed.
func (q *Queue[N]) IsStalled(check string) bool {
	return q.IsSuspect(check) || q.stats.LastError != "" && q.hasUnsuspectedNotice()
}

// Stats returns q's counters.
func (q *Queue[N]) Stats() Stats { return q.stats }

// Snapshot returns q's State. Any goroutine may read the result, and none may modify it.
func (q *Queue[N]) Snapshot() State[N] {
	s := q.state
	s.Deferred = maps.Clone(s.Deferred)
	return s
}

// Restore replaces q's State.
func (q *Queue[N]) Restore(s State[N]) {
	q.state, q.needsSort = s, true
	q.state.Deferred = map[string][]N{}
	maps.Copy(q.state.Deferred, s.Deferred)
}

// ListFaults describes q's delivery problems. The caller must sanitize the messages.
func (q *Queue[N]) ListFaults() (faults []string) {
	name, now := q.options.Name, q.c.Now()
	if q.stats.LastError != "" {
		faults = append(faults, fmt.Sprintf("cannot deliver to %s (%d waiting): %s", name, len(q.state.Pending), q.stats.LastError))
	}
	for _, recipient := range slices.Sorted(maps.Keys(q.state.Deferred)) {
		faults = append(faults, fmt.Sprintf("cannot deliver to %s of %s (%d waiting): %s",
			recipient, name, len(q.state.Deferred[recipient]), cmp.Or(q.deferralReasons[recipient], "not tried yet")))
	}
	deadLetters := q.state.DeadLetters
	if firstRecent := slices.IndexFunc(deadLetters, func(d DeadLetter[N]) bool { return now.Sub(d.Time).Abs() < timefmt.Day }); firstRecent >= 0 {
		last := deadLetters[len(deadLetters)-1]
		faults = append(faults, fmt.Sprintf("notices to %s were set aside (%d in the last day). The last was %q, at %s: %s",
			name, len(deadLetters)-firstRecent, last.Notice.Title(), timefmt.FormatTime(last.Time, now), last.Reason))
	}
	return faults
}
