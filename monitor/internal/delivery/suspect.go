package delivery

import "slices"

// suspect is a check whose first pending notice failed with Outcome.MaybeRefused, alone and in minimal
// form. Its notices are sent after all others. If the receiver accepts one of those, the content
// was at fault, and the notice is dead-lettered when it fails again. Otherwise none is lost.
// isolateBatch also makes suspects.
type suspect struct {
	failureCount   uint64 // Stats.Failures after its last attempt, by which suspects take turns
	deliveredCount uint64 // Stats.Delivered at its last attempt
}

// IsSuspect reports whether the receiver may be refusing the content of check's pending notices.
func (q *Queue[N]) IsSuspect(check string) bool {
	_, ok := q.suspects[check]
	return ok
}

func (q *Queue[N]) isSuspectNotice(n N) bool { return q.IsSuspect(n.Metadata().Check) }

// hasUnsuspectedNotice reports whether a notice is pending whose check is not a suspect.
func (q *Queue[N]) hasUnsuspectedNotice() bool {
	if len(q.state.Pending) == 0 {
		return false
	}
	// Enqueue appends, and sortPending moves suspects to the end.
	return !q.isSuspectNotice(q.state.Pending[0]) || q.needsSort && slices.ContainsFunc(q.state.Pending, func(n N) bool { return !q.isSuspectNotice(n) })
}

// recordSuspect makes n's check a suspect. It returns true if it already was one, and the receiver has accepted a notice since.
func (q *Queue[N]) recordSuspect(n N) (confirmed bool) {
	check := n.Metadata().Check
	previous, wasSuspect := q.suspects[check]
	q.suspects[check], q.needsSort = suspect{q.stats.Failures, q.stats.Delivered}, true
	return wasSuspect && q.stats.Delivered > previous.deliveredCount
}

func (q *Queue[N]) clearSuspects(batch []N) {
	for _, n := range batch {
		if q.isSuspectNotice(n) {
			delete(q.suspects, n.Metadata().Check)
			q.needsSort = true
		}
	}
}
