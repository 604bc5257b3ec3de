//go:build linux

package main

import (
	"fmt"

	"github.com/bartender/bartender/bench/internal/child"
	"github.com/bartender/bartender/bench/internal/load"
	"github.com/bartender/bartender/bench/internal/ops"
	"github.com/bartender/bartender/bench/internal/table"
)

func filesSuite() []table.Table {
	files := table.Table{Title: "Durable appends and sequential reads", Columns: []table.Column{wallNanos, cpuNanos, allocs}}
	sides := []server{opSide(ops.Epoll, table.Ours), opSide(ops.Std, table.Peer)}
	for _, op := range ops.Files {
		for _, size := range op.Sizes {
			name := fmt.Sprintf("file-%s/%d%s", op.Name, size, op.Unit)
			files.Rows = append(files.Rows, opRow(name+"/1core", op, size, false, sides...), opRow(name+"/2cores", op, size, true, sides...))
		}
	}
	return []table.Table{files, {
		Title:   "Durable SET commands by the number of clients, and the latency of 4,000 GET commands a second meanwhile",
		Columns: []table.Column{perSecond, p50, p99, perCPU},
		Rows:    []table.Row{durableKVRow(16), durableKVRow(256)},
	}}
}

func durableKVRow(writerCount int) table.Row {
	w := workload{dial: load.MixedKV{Writers: writerCount, ReadRate: 4000, KeyCount: kvKeys}.Dial, noStats: true, hasDirectory: true}
	return w.newRow(fmt.Sprint("kv-durable/", writerCount), underLoad,
		server{"bartender", table.Ours, module + "/examples/kv", []string{"-addr", child.Addr}},
		server{"redis", table.Peer, redisProgram, nil})
}
