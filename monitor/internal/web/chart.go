package web

import (
	"fmt"
	"slices"
	"time"

	"github.com/bartender/bartender/monitor/internal/timefmt"
)

// MaxSamples is the number of runs that fit in a latency sparkline.
const MaxSamples = 30

// dayChartWidth is the width of the viewBox of the 24-hour chart in check.html.
const dayChartWidth = 1000

// chartSegment is one rectangle of the 24-hour chart.
type chartSegment struct {
	Class    string
	X, Width float64 // in viewBox units
}

// DayChartSegments returns the rectangles of a check's 24-hour chart, in paint order.
func (p pageData) DayChartSegments() []chartSegment {
	h := p.History
	timeToX := func(t time.Time) float64 {
		return dayChartWidth * max(1-float64(h.Time.Sub(t))/float64(timefmt.Day), 0)
	}
	// The unknown time that is in no gap precedes the check's first run.
	unknown := h.UnknownLastDay
	var segments []chartSegment
	for _, row := range slices.Backward(p.HistoryRows()) {
		left, right := timeToX(row.From), timeToX(row.To)
		if right == 0 {
			continue
		}
		class := "pending"
		if row.Incident != nil {
			class = row.Incident.Level
		} else {
			unknown -= time.Duration((right - left) / dayChartWidth * float64(timefmt.Day))
		}
		width := max(right-left, 2) // The minimum keeps short incidents visible.
		segments = append(segments, chartSegment{class, min(left, dayChartWidth-width), width})
	}
	firstRunX := dayChartWidth * float64(max(unknown, 0)) / float64(timefmt.Day)
	return append([]chartSegment{{"pending", 0, firstRunX}, {"ok", firstRunX, dayChartWidth - firstRunX}}, segments...)
}

// buildSparkline returns one SVG path for each level in samples. The bars are
// 4 units apart and up to 20 high, with the newest on the right.
func buildSparkline(samples []Sample) map[string]string {
	maxSeconds := float32(0.001)
	for _, s := range samples {
		maxSeconds = max(maxSeconds, s.Seconds)
	}
	paths := map[string]string{}
	for i, s := range samples {
		minHeight := 2 + 4*float32(s.LevelRank) // The minimum keeps fast failures visible.
		paths[s.Level] += fmt.Sprintf("M%d 20v-%.0f", 4*(MaxSamples-len(samples)+i)+2, max(20*s.Seconds/maxSeconds, minHeight))
	}
	return paths
}
