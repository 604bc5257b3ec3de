package table

import (
	"fmt"
	"html"
	"math"
	"slices"
	"strings"
)

// A Headline picks one comparison out of a run.
type Headline struct {
	Label, Row, Side string
	Peer             string // if empty, the best
}

// rowResults holds the results of a row, and the column that ranks them.
type rowResults struct {
	column  Column
	results []*result
}

// A bar is a Headline with its outcome.
type bar struct {
	label, peer string
	ratio       float64
}

// Chart prints a table of those headlines that Run has measured, and returns them as an SVG picture.
func (r *Runner) Chart(headlines []Headline) string {
	r.printHeading("Headlines", []string{"Work", "Row", "Figure", "Bartender", "Peer", "Ratio"})
	var bars []bar
	for _, h := range headlines {
		row := r.measured[h.Row]
		findSide := func(name string) int {
			return slices.IndexFunc(row.results, func(res *result) bool { return res.Name == name })
		}
		if findSide(h.Side) < 0 {
			continue
		}
		subject := row.results[findSide(h.Side)]
		peers := slices.DeleteFunc(slices.Clone(row.results), func(res *result) bool { return h.Peer != "" && res.Name != h.Peer })
		ratio, peer := subject.compareWithBest(row.column, peers, Peer)
		if peer == nil {
			continue
		}
		r.printLine([]string{h.Label, h.Row, row.column.Name, formatNumber(subject.figures[row.column]), peer.Name + " " + formatNumber(peer.figures[row.column]), formatRatio(ratio)})
		bars = append(bars, bar{h.Label, peer.Name, ratio})
	}
	return drawChart(bars)
}

// drawChart lays the bars out from the line of 1×, on a logarithmic scale from 0.5× to 64×.
func drawChart(bars []bar) string {
	const width, top, lineHeight, parityX, perDoubling = 860, 56, 28, 400, 54
	x := func(ratio float64) float64 { return parityX + perDoubling*math.Log2(min(max(ratio, 0.5), 64)) }
	bottom := top + lineHeight*len(bars)
	var svg strings.Builder
	line := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	line(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13">`, width, bottom+12)
	line(`<rect width="100%%" height="100%%" fill="white"/>`)
	line(`<text x="12" y="22" font-weight="bold">Bartender against its peers, on one core. Bars to the right are in its favour.</text>`)
	for ratio := 0.5; ratio <= 64; ratio *= 2 {
		line(`<path d="M%.0f %d V%d" stroke="#ddd"/>`, x(ratio), top-4, bottom)
		line(`<text x="%.0f" y="%d" text-anchor="middle" fill="#666">%g×</text>`, x(ratio), top-10, ratio)
	}
	for i, b := range bars {
		y, colour := top+lineHeight*i, "#2b6cb0"
		if b.ratio < 1 {
			colour = "#c05621"
		}
		left, right := min(x(b.ratio), parityX), max(x(b.ratio), parityX)
		line(`<text x="12" y="%d">%s</text>`, y+17, html.EscapeString(b.label))
		line(`<rect x="%.1f" y="%d" width="%.1f" height="18" fill="%s"/>`, left, y+4, right-left, colour)
		line(`<text x="%.1f" y="%d">%s %s</text>`, right+6, y+17, formatRatio(b.ratio), html.EscapeString(b.peer))
	}
	line(`<path d="M%d %d V%d" stroke="black"/>`, parityX, top-4, bottom)
	line(`</svg>`)
	return svg.String()
}
