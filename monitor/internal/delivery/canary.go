package delivery

// An unclassified failure usually means an outage, after which the backlog must be sent whole and
// in order of priority. But it can also mean that the receiver fails on one message. To distinguish
// the two, a failed attempt is followed by a canary: a single notice of another check.

// canaryBackoff is the backoff at the third consecutive failure, from which canaries are sent.
const canaryBackoff = 4 * initialBackoff

// sendCanary sends the first pending notice of one check, and sets q.isolating if the receiver
// accepts it. It selects the checks in round-robin order, and never repeats the message that just failed.
func (q *Queue[N]) sendCanary() Outcome {
	var indexes []int
	seenChecks := map[string]bool{}
	for i, n := range q.state.Pending {
		if check := n.Metadata().Check; !seenChecks[check] {
			seenChecks[check] = true
			indexes = append(indexes, i)
		}
	}
	if len(indexes) < 2 {
		return Outcome{}
	}
	if q.batchSize() == 1 {
		indexes = indexes[1:]
	}
	index := indexes[len(indexes)-1-q.canaryCount%len(indexes)]
	q.canaryCount++
	_, outcome := q.sendRange(index, index+1)
	if outcome.Error == "" {
		q.isolating = true
	} else {
		q.stats.Failures++
	}
	return outcome
}

// isolateBatch halves the next digest, or makes a suspect of a notice that failed alone. It
// dead-letters nothing, because an unreliable receiver also fails some messages and accepts others.
func (q *Queue[N]) isolateBatch(batch []N) {
	if len(batch) > 1 {
		q.batchSizeLimit = len(batch) / 2
	} else {
		q.recordSuspect(batch[0])
	}
}
