// Package table measures the sides of a comparison in alternating time slices and prints the figures as Markdown.
package table

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"time"
)

// A Role says how a side takes part in ratios.
type Role int

// The roles.
const (
	Peer     Role = iota // what a user might choose instead
	Ours                 // compared with the best peer
	Limit                // the least that the work can cost; never the best peer
	Baseline             // a side with the role Ours, built from Runner.Baseline; Choose adds these
)

// A Direction says which way a figure is better.
type Direction int

// The directions. A column with neither gets no ratio.
const (
	Higher Direction = iota + 1
	Lower
)

// A Column is one figure of a measurement.
type Column struct {
	Name   string
	Better Direction
}

// A Sample holds the figures of one side. Those that do not apply are left out.
type Sample map[Column]float64

// A Side is one implementation of a row's work. It has either Start or Measure, which is called once per round.
type Side struct {
	Name string
	Role Role
	// Start is for speed. The instances of a row run in alternating slices, and each figure is a quotient of totals.
	Start func(Trial) (Instance, error)
	// Measure is for figures that need no slices, such as memory. Each figure is the median of the rounds.
	Measure func(Trial) (Sample, error)
}

// A Row is one piece of work, done by each of its sides.
type Row struct {
	Name    string
	Against string // if not empty, a description of the peer
	Sides   []Side
}

// A Table is a set of rows with the same figures. The first column that a row fills ranks the sides.
type Table struct {
	Title   string
	Columns []Column
	Rows    []Row
	Once    bool // the figures are counts, so one round is enough
}

// A Runner measures and prints tables.
type Runner struct {
	Out         io.Writer
	Rows, Sides *regexp.Regexp // which to run
	Rounds      int            // how many times each side is started
	Duration    time.Duration  // measured time per side and round
	Slice       time.Duration  // how long one Instance runs before the next
	Baseline    string         // if not empty, the checkout from which Bartender's sides are built a second time
	ProfileDir  string         // if not empty, the directory for CPU profiles of Bartender's sides

	errs     []error
	measured map[string]rowResults // by row name
}

// maxRankedRatios limits the length of the table of worst ratios.
const maxRankedRatios = 30

type rankedRatio struct {
	ratio float64
	cells []string
}

// Choose returns the tables without the rows and sides that are not to run, and without those left empty.
// If r.Baseline is set, it adds a counterpart after each side with the role Ours.
func (r *Runner) Choose(tables []Table) (chosen []Table) {
	for _, t := range tables {
		var rows []Row
		for _, row := range t.Rows {
			row.Sides = r.chooseSides(row.Sides)
			if r.Rows.MatchString(row.Name) && len(row.Sides) > 0 {
				rows = append(rows, row)
			}
		}
		t.Rows = rows
		if rows != nil {
			chosen = append(chosen, t)
		}
	}
	return chosen
}

func (r *Runner) chooseSides(sides []Side) (chosen []Side) {
	for _, side := range sides {
		if !r.Sides.MatchString(side.Name) {
			continue
		}
		chosen = append(chosen, side)
		if side.Role == Ours && r.Baseline != "" {
			side.Name, side.Role = side.Name+baselineSuffix, Baseline
			chosen = append(chosen, side)
		}
	}
	return chosen
}

// List prints the name of each row, with those of its sides.
func (r *Runner) List(tables []Table) {
	for _, t := range tables {
		for _, row := range t.Rows {
			fmt.Fprintf(r.Out, "%-32s", row.Name)
			for _, side := range row.Sides {
				fmt.Fprint(r.Out, " ", side.Name)
			}
			fmt.Fprintln(r.Out)
		}
	}
}

// Run measures the tables, prints each row as it ends, and then the worst ratios of all. A side that fails does
// not stop the others; Run returns the errors together.
func (r *Runner) Run(tables []Table) error {
	var ranking []rankedRatio
	r.measured = map[string]rowResults{}
	for _, t := range tables {
		r.printHeading(t.Title, t.formatHeader())
		for _, row := range t.Rows {
			results := r.measureRow(t, row)
			col := t.findRankingColumn(results)
			r.measured[row.Name] = rowResults{col, results}
			for _, res := range results {
				r.printLine(t.formatLine(row, res, results))
				if ratio, peer := res.compareWithBest(col, results, Peer); peer != nil {
					cells := []string{row.Name, res.Name, cmp.Or(row.Against, peer.Name), col.Name, formatRatio(ratio)}
					ranking = append(ranking, rankedRatio{ratio, cells})
				}
			}
		}
	}
	if ranking != nil {
		slices.SortStableFunc(ranking, func(a, b rankedRatio) int { return cmp.Compare(a.ratio, b.ratio) })
		r.printHeading("Worst ratios", []string{"Row", "Side", "Best peer", "Figure", "Ratio"})
		for _, entry := range ranking[:min(maxRankedRatios, len(ranking))] {
			r.printLine(entry.cells)
		}
	}
	return errors.Join(r.errs...)
}
