//go:build linux

package main

import (
	"slices"

	"github.com/bartender/bartender/bench/internal/ops"
	"github.com/bartender/bartender/bench/internal/table"
)

// selfSuite compares programs with second processes of themselves. A ratio's distance from 1 is the method's error.
func selfSuite() []table.Table {
	pairWithCopy := func(s server) []server { return []server{s, {"copy", table.Peer, s.program, s.args}} }
	pingPong := ops.All[slices.IndexFunc(ops.All, func(op ops.Op) bool { return op.Name == "ping-pong" })]
	pingPong.Against = ""
	return []table.Table{{
		Title: "A server compared with itself; 64 B echo, 256 connections", Columns: speedColumns,
		Rows: []table.Row{echoLoad(typicalEcho).newRow("self/echo", underLoad, pairWithCopy(serveEcho)...)},
	}, {
		Title: "An operation compared with itself, on one core", Columns: []table.Column{cpuNanos, wallNanos},
		Rows: []table.Row{opRow("self/ping-pong", pingPong, 1, false, pairWithCopy(opSide(ops.Epoll, table.Ours))...)},
	}}
}
