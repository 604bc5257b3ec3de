package table

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

func (r *Runner) printHeading(title string, header []string) {
	fmt.Fprintf(r.Out, "\n### %s\n\n", title)
	r.printLine(header)
	r.printLine(slices.Repeat([]string{"---"}, len(header)))
}

func (r *Runner) printLine(cells []string) {
	fmt.Fprintf(r.Out, "| %s |\n", strings.Join(cells, " | "))
}

func (t Table) formatHeader() []string {
	header := []string{"Row", "Side"}
	for _, col := range t.Columns {
		header = append(header, col.Name)
	}
	return append(header, "Spread")
}

func (t Table) formatLine(row Row, res *result, all []*result) []string {
	cells := []string{row.Name, res.Name}
	if res.Role == Peer && row.Against != "" {
		cells[1] += ": " + row.Against
	}
	rankingColumn := t.findRankingColumn(all)
	for _, col := range t.Columns {
		cells = append(cells, res.formatCell(col, all, col == rankingColumn))
	}
	if spread, ok := res.computeSpread(rankingColumn, all); ok {
		return append(cells, fmt.Sprintf("±%.0f%%", 100*spread))
	}
	return append(cells, "–")
}

func (res *result) formatCell(col Column, all []*result, isRankingColumn bool) string {
	if len(res.figures) == 0 {
		return "failed"
	}
	v, ok := res.figures[col]
	if !ok {
		return "–"
	}
	var notes []string
	if ratio, peer := res.compareWithBest(col, all, Peer); peer != nil {
		notes = append(notes, formatRatio(ratio))
	}
	if ratio, baseline := res.compareWithBest(col, all, Baseline); baseline != nil {
		notes = append(notes, formatRatio(ratio)+" baseline")
	}
	if ratio, limit := res.compareWithBest(col, all, Limit); isRankingColumn && limit != nil {
		notes = append(notes, fmt.Sprintf("%.0f%% of %s", 100*ratio, limit.Name))
	}
	if notes == nil {
		return formatNumber(v)
	}
	return fmt.Sprintf("%s (%s)", formatNumber(v), strings.Join(notes, ", "))
}

func formatRatio(ratio float64) string { return fmt.Sprintf("%.2f×", ratio) }

// formatNumber returns three significant digits, or all of a whole part that has more.
func formatNumber(v float64) string {
	switch size := math.Abs(v); {
	case size < 0.005:
		return "0"
	case size < 10:
		return strconv.FormatFloat(v, 'f', 2, 64)
	case size < 100:
		return strconv.FormatFloat(v, 'f', 1, 64)
	}
	return strconv.FormatFloat(v, 'f', 0, 64)
}
