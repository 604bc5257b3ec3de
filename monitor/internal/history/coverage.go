package history

import (
	"cmp"
	"slices"
	"sort"
)

// Coverage is the set of intervals in which the monitor was running. Times are Unix seconds.
type Coverage struct {
	now        int64
	spans      []Span  // sorted and disjoint
	prefixSums []int64 // prefixSums[i] is the total length of spans[:i]
}

// NewCoverage returns the union of spans, truncated at now. It sorts spans.
func NewCoverage(spans []Span, now int64) Coverage {
	c := Coverage{now: now, prefixSums: []int64{0}}
	slices.SortFunc(spans, func(a, b Span) int { return cmp.Compare(a.From, b.From) })
	for _, s := range spans {
		s.To = min(s.To, now)
		last := len(c.spans) - 1
		if last >= 0 && s.From <= c.spans[last].To {
			c.spans[last].To = max(c.spans[last].To, s.To)
		} else if s.From <= s.To {
			c.spans = append(c.spans, s)
		}
	}
	for i, s := range c.spans {
		c.prefixSums = append(c.prefixSums, c.prefixSums[i]+s.To-s.From)
	}
	return c
}

// countSecondsBefore returns the number of covered seconds before t.
func (c Coverage) countSecondsBefore(t int64) int64 {
	i := sort.Search(len(c.spans), func(i int) bool { return c.spans[i].To > t })
	if i == len(c.spans) {
		return c.prefixSums[i]
	}
	return c.prefixSums[i] + max(t-c.spans[i].From, 0)
}

// findStartOfLast returns the time after which the given number of seconds are covered, or zero if fewer are covered in all.
func (c Coverage) findStartOfLast(seconds int64) int64 {
	for _, s := range slices.Backward(c.spans) {
		if s.To-s.From >= seconds {
			return s.To - seconds
		}
		seconds -= s.To - s.From
	}
	return 0
}

// FindGaps returns up to limit uncovered intervals that overlap period, the
// latest first. The time before the first covered interval is not a gap.
func (c Coverage) FindGaps(period Span, limit int) (gaps []Span) {
	gapEnd := c.now
	for _, s := range slices.Backward(c.spans) {
		if s.To < gapEnd && s.To <= period.To && gapEnd >= period.From && len(gaps) < limit {
			gaps = append(gaps, Span{From: s.To, To: gapEnd})
		}
		gapEnd = s.From
	}
	return gaps
}

// ComputeUptime returns for how many of the last windowSeconds a check was up and
// down, given the intervals in which it was configured and its downtime.
func (c Coverage) ComputeUptime(windowSeconds int64, configured, downtime []Span) (up, down int64) {
	from := c.now - windowSeconds
	var covered int64
	for _, s := range configured {
		covered += max(c.countSecondsBefore(s.To)-c.countSecondsBefore(max(s.From, from)), 0)
	}
	for _, s := range downtime {
		if s.To <= from {
			continue
		}
		// A span that is partly outside the window counts in proportion to its overlap.
		overlap, length := min(s.To, c.now)-max(s.From, from), s.To-s.From
		if overlap >= length {
			down += s.Down
		} else if overlap > 0 {
			down += s.Down * overlap / length
		}
	}
	down = min(down, covered)
	return covered - down, down
}
