package table

import "slices"

// baselineSuffix is appended to the name of a side to name its counterpart with the role Baseline.
const baselineSuffix = "@baseline"

// compareWithBest returns the best of the results that have the given role, and how many times better res is than it.
// best is nil if there is nothing to compare. For the role Baseline, only the counterpart of res is considered.
func (res *result) compareWithBest(col Column, all []*result, role Role) (ratio float64, best *result) {
	if res.Role != Ours || col.Better == 0 || res.figures[col] <= 0 {
		return 0, nil
	}
	for _, other := range all {
		if other.Role != role || other.figures[col] <= 0 || role == Baseline && other.Name != res.Name+baselineSuffix {
			continue
		}
		q := res.figures[col] / other.figures[col]
		if col.Better == Lower {
			q = 1 / q
		}
		if best == nil || q < ratio {
			ratio, best = q, other
		}
	}
	return ratio, best
}

// computeSpread returns half the range over the rounds, relative to its midpoint, of the ratio of res to its baseline,
// or else to the best peer, or else of the figure itself. ok is false for other roles than Ours and for a single round.
func (res *result) computeSpread(col Column, all []*result) (spread float64, ok bool) {
	if res.Role != Ours || res.figures[col] <= 0 || len(res.rounds) < 2 {
		return 0, false
	}
	_, reference := res.compareWithBest(col, all, Baseline)
	if reference == nil {
		_, reference = res.compareWithBest(col, all, Peer)
	}
	values := make([]float64, len(res.rounds))
	for i, sample := range res.rounds {
		values[i] = sample[col]
		if reference != nil {
			values[i] /= reference.rounds[i][col]
		}
	}
	low, high := slices.Min(values), slices.Max(values)
	return (high - low) / (high + low), true
}

// findRankingColumn returns the first column for which any of the results has a figure.
func (t Table) findRankingColumn(results []*result) Column {
	for _, col := range t.Columns {
		if slices.ContainsFunc(results, func(res *result) bool { _, ok := res.figures[col]; return ok }) {
			return col
		}
	}
	return t.Columns[0]
}
