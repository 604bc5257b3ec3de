//go:build linux

package main

import (
	"fmt"
	"strconv"

	"github.com/bartender/bartender/bench/internal/child"
	"github.com/bartender/bartender/bench/internal/ops"
	"github.com/bartender/bartender/bench/internal/table"
)

var (
	cpuNanos  = table.Column{Name: "CPU ns", Better: table.Lower}
	wallNanos = table.Column{Name: "Wall-clock ns", Better: table.Lower}
)

func opsSuite() []table.Table {
	oneCore := table.Table{Title: "Operations on one core", Columns: []table.Column{cpuNanos, wallNanos, allocs}}
	twoCores := table.Table{Title: "Operations on two cores", Columns: []table.Column{wallNanos, cpuNanos, allocs}}
	sides := []server{opSide(ops.Epoll, table.Ours), opSide(ops.Select, table.Ours), opSide(ops.Std, table.Peer)}
	for _, op := range ops.All {
		for _, size := range op.Sizes {
			name := fmt.Sprintf("%s/%d%s", op.Name, size, op.Unit)
			oneCore.Rows = append(oneCore.Rows, opRow(name+"/1core", op, size, false, sides...))
			twoCores.Rows = append(twoCores.Rows, opRow(name+"/2cores", op, size, true, sides...))
		}
	}
	return []table.Table{oneCore, twoCores}
}

func opSide(name string, role table.Role) server {
	return server{name, role, "ops", []string{"-side", name}}
}

func opRow(name string, op ops.Op, size int, unpinned bool, sides ...server) table.Row {
	w := workload{flags: []string{"-op", op.Name, "-size", strconv.Itoa(size)}, unpinned: unpinned}
	row := w.newRow(name, selfDriven(func(sum child.Slice) table.Totals {
		totals := table.Totals{allocs: divide(sum.Allocs, sum.Count)}
		if op.Percentile != 0 {
			totals[wallNanos] = divide(computePercentile(sum.Latencies, op.Percentile), 1)
		} else {
			totals[wallNanos], totals[cpuNanos] = divide(sum.Elapsed, sum.Count), divide(sum.CPU, sum.Count)
		}
		return totals
	}), sides...)
	row.Against = op.Against
	return row
}
