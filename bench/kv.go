//go:build linux

package main

import (
	"errors"
	"net"

	"github.com/bartender/bartender/bench/internal/child"
	"github.com/bartender/bartender/bench/internal/load"
	"github.com/bartender/bartender/bench/internal/proc"
	"github.com/bartender/bartender/bench/internal/table"
)

const kvKeys = 100_000

func kvTable() table.Table {
	return table.Table{
		Title:   "SET and GET commands on 50 connections, by the depth of the pipeline; 100,000 keys unless stated",
		Columns: []table.Column{perCPU, perSecond, userCPUPerRequest, systemCPUPerRequest},
		Rows:    []table.Row{kvRow("kv/16", 16, kvKeys), kvRow("kv/128", 128, kvKeys), kvRow("kv/128/1000keys", 128, 1000)},
	}
}

func kvRow(name string, pipeline, keyCount int) table.Row {
	w := workload{dial: load.KV{Conns: 50, Pipeline: pipeline, KeyCount: keyCount}.Dial, noStats: true}
	return w.newRow(name, underLoad,
		server{"bartender", table.Ours, module + "/examples/kv", []string{"-addr", child.Addr}},
		server{"redis", table.Peer, redisProgram, nil},
		peerServer("redcon", "kv"))
}

const redisProgram = "redis-server"

// startRedis finds a free port itself, because to Redis port 0 means no TCP. If flags is "-dir" and a
// directory, Redis syncs its log there before each reply.
func startRedis(cores proc.Cores, flags []string) (*proc.Server, error) {
	ln, err := net.Listen("tcp", child.Addr)
	if err != nil {
		return nil, err
	}
	host, port, err := net.SplitHostPort(ln.Addr().String())
	if err := errors.Join(err, ln.Close()); err != nil {
		return nil, err
	}
	args := []string{"--bind", host, "--port", port, "--save", ""}
	if len(flags) == 2 && flags[0] == "-dir" {
		args = append(args, "--dir", flags[1], "--appendonly", "yes", "--appendfsync", "always")
	}
	s, err := cores.Start("Ready to accept connections", redisProgram, args...)
	if err == nil {
		s.Addr = ln.Addr().String()
	}
	return s, err
}
