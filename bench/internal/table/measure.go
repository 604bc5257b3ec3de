package table

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// A Trial holds the settings of one side in one round.
type Trial struct {
	Duration time.Duration // the total measured time
	Slice    time.Duration // the argument of Instance.RunSlice
	Profile  string        // if not empty, the file to write a CPU profile to
	Baseline string        // if not empty, the checkout from which to build Bartender
}

// An Instance is a side that has been started and warmed up. It must use no CPU between calls of its methods.
type Instance interface {
	// RunSlice applies the load for about d.
	RunSlice(d time.Duration) error
	// Finish returns the totals of all slices. It is not called after RunSlice has failed.
	Finish() (Totals, error)
	// Stop releases the instance. It returns err, to which it may add diagnostics if err is not nil.
	Stop(err error) error
}

// A Quotient is a figure whose dividend and divisor are summed separately over the rounds.
type Quotient struct{ Dividend, Divisor float64 }

// Totals holds the figures of an Instance. Those that do not apply are omitted.
type Totals map[Column]Quotient

// A result accumulates a side's figures over the rounds.
type result struct {
	Side
	err     error
	rounds  []Sample
	totals  Totals // the sum of the rounds, if the side has Start
	figures Sample // empty if the side failed
}

// measureRow runs all rounds of row. A side that fails takes no further part.
func (r *Runner) measureRow(t Table, row Row) []*result {
	var results []*result
	for _, side := range row.Sides {
		results = append(results, &result{Side: side, totals: Totals{}})
	}
	roundCount := r.Rounds
	if t.Once {
		roundCount = 1
	}
	for round := range roundCount {
		r.runRound(row.Name, round, rotateLeft(results, round))
	}
	for _, res := range results {
		if res.err != nil {
			r.errs = append(r.errs, fmt.Errorf("%s, %s: %w", row.Name, res.Name, res.err))
		} else if res.Start != nil {
			res.figures = res.totals.toSample()
		} else {
			res.figures = computeMedians(t.Columns, res.rounds)
		}
	}
	return results
}

// A runningSide is a side and its Instance in the current round.
type runningSide struct {
	*result
	Instance
}

// runRound starts every side, alternates slices between them, and stops them.
func (r *Runner) runRound(rowName string, round int, results []*result) {
	var running []runningSide
	for _, res := range results {
		if res.err != nil {
			continue
		}
		trial := r.newTrial(rowName, res.Side, round)
		if res.Start == nil {
			sample, err := res.Measure(trial)
			res.rounds, res.err = append(res.rounds, sample), err
		} else if instance, err := res.Start(trial); err != nil {
			res.err = err
		} else {
			running = append(running, runningSide{res, instance})
		}
	}
	r.alternateSlices(running)
	for _, side := range running {
		var totals Totals
		if side.err == nil {
			totals, side.err = side.Finish()
		}
		side.err = side.Stop(side.err)
		side.rounds = append(side.rounds, totals.toSample())
		side.totals.add(totals)
	}
}

// alternateSlices gives each side one slice per cycle, and rotates the order after each cycle. It ends by elapsed
// time and not by a count of cycles, because one request on each of 10,000 connections takes longer than a slice.
func (r *Runner) alternateSlices(running []runningSide) {
	deadline := time.Now().Add(r.Duration * time.Duration(len(running)))
	for cycle := 0; len(running) > 0 && (cycle == 0 || time.Now().Before(deadline)); cycle++ {
		for _, side := range rotateLeft(running, cycle) {
			if side.err == nil {
				side.err = side.RunSlice(r.sliceDuration())
			}
		}
		if !slices.ContainsFunc(running, func(side runningSide) bool { return side.err == nil }) {
			return
		}
	}
}

func (r *Runner) sliceDuration() time.Duration { return min(r.Slice, r.Duration) }

func (r *Runner) newTrial(rowName string, side Side, round int) Trial {
	trial := Trial{Duration: r.Duration, Slice: r.sliceDuration()}
	if side.Role == Baseline {
		trial.Baseline = r.Baseline
	}
	if (side.Role == Ours || side.Role == Baseline) && r.ProfileDir != "" {
		name := fmt.Sprintf("%s.%s.%d.prof", rowName, side.Name, round+1)
		trial.Profile = filepath.Join(r.ProfileDir, strings.ReplaceAll(name, "/", "_"))
	}
	return trial
}

func rotateLeft[T any](all []T, count int) []T {
	count %= len(all)
	return slices.Concat(all[count:], all[:count])
}

func (t Totals) add(other Totals) {
	for col, q := range other {
		t[col] = Quotient{t[col].Dividend + q.Dividend, t[col].Divisor + q.Divisor}
	}
}

func (t Totals) toSample() Sample {
	sample := Sample{}
	for col, q := range t {
		sample[col] = q.Dividend / q.Divisor
	}
	return sample
}

func computeMedians(columns []Column, samples []Sample) Sample {
	medians := Sample{}
	for _, col := range columns {
		var values []float64
		for _, sample := range samples {
			if v, ok := sample[col]; ok {
				values = append(values, v)
			}
		}
		if slices.Sort(values); len(values) > 0 {
			medians[col] = (values[(len(values)-1)/2] + values[len(values)/2]) / 2
		}
	}
	return medians
}
