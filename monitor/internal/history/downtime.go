package history

import (
	"cmp"
	"slices"
	"time"
)

// maxDowntimeSpans is the maximum length of Downtime.Spans.
const maxDowntimeSpans = 32

// Downtime accumulates the intervals of one incident in which the results showed an outage.
type Downtime struct {
	Spans []Span    `json:"spans,omitempty"` // copy-on-write, because snapshots share it
	Since time.Time `json:"since,omitzero"`  // the start of the open interval; zero if there is none
}

// SetDown opens an interval at now if down is true and none is open. If down is false, it closes the open one.
func (d *Downtime) SetDown(down bool, now time.Time) {
	if down {
		d.Since = cmp.Or(d.Since, now)
		return
	}
	d.Spans = d.SpansUntil(now)
	d.Since = time.Time{}
}

// SpansUntil returns d.Spans, followed by the open interval truncated at now.
func (d Downtime) SpansUntil(now time.Time) []Span {
	from, to := d.Since.Unix(), now.Unix()
	if d.Since.IsZero() || to <= from {
		return d.Spans
	}
	spans := append(slices.Clone(d.Spans), Span{From: from, To: to, Down: to - from})
	if len(spans) <= maxDowntimeSpans {
		return spans
	}
	// Merge the adjacent pair that gives the shortest span. The sum of Down stays exact.
	shortest := 0
	for i := range len(spans) - 1 {
		if spans[i+1].To-spans[i].From < spans[shortest+1].To-spans[shortest].From {
			shortest = i
		}
	}
	spans[shortest].To = spans[shortest+1].To
	spans[shortest].Down += spans[shortest+1].Down
	return slices.Delete(spans, shortest+1, shortest+2)
}
