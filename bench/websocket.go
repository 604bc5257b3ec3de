//go:build linux

package main

import (
	"fmt"
	"strconv"
	"time"

	"github.com/bartender/bartender/bench/internal/child"
	"github.com/bartender/bartender/bench/internal/load"
	"github.com/bartender/bartender/bench/internal/table"
)

func webSocketSuite() []table.Table {
	newBartenderSide := func(name, mode string) server { return server{name, table.Ours, "ws-bartender", []string{mode}} }
	sides := func(mode string, more ...server) []server {
		all := append([]server{newBartenderSide("bartender", mode)}, more...)
		for _, library := range []string{"gorilla", "coder", "gws", "nbio"} {
			all = append(all, server{library, table.Peer, "ws-" + library, []string{mode}})
		}
		return all
	}
	hub := newBartenderSide("bartender-hub", "hub")
	broadcastServers, echoServers := sides("broadcast", hub), sides("echo", newBartenderSide("bartender-read", "read"))
	batched := server{"gorilla-batched", table.Peer, "ws-gorilla", []string{"batched"}}

	allToAll := load.WebSocket{Conns: 128, Size: 64, ToAll: true}
	compressed := load.WebSocket{Conns: 128, Size: 4 << 10, ToAll: true, Compressed: true}
	compressedServers := []server{
		newBartenderSide("bartender", "hub"),
		{"gorilla", table.Peer, "ws-gorilla", []string{"broadcast"}},
		{"gws", table.Peer, "ws-gws", []string{"broadcast"}},
	}
	topics := load.WebSocket{Conns: child.TopicClientCount, Size: 64, ToAll: true, Topics: true}
	topicServers := sides("broadcast")
	topicServers[0] = newBartenderSide("bartender", "topics")
	twoCores := webSocketLoad(allToAll)
	twoCores.unpinned = true
	fanOut := table.Table{Title: "WebSocket deliveries of text messages, 64 B unless stated, each sent to all clients", Columns: speedColumns}
	fanOut.Rows = []table.Row{
		webSocketLoad(load.WebSocket{Conns: 16, Size: 64, ToAll: true}).newRow("ws-all/16", underLoad, broadcastServers...),
		webSocketLoad(allToAll).newRow("ws-all/128", underLoad, broadcastServers...),
		webSocketLoad(load.WebSocket{Conns: 128, Size: 640, ToAll: true}).newRow("ws-all/128/640B", underLoad, broadcastServers...),
		webSocketLoad(allToAll).newRow("ws-batched/128", underLoad, broadcastServers[0], batched),
		twoCores.newRow("ws-cores/128", underLoad, hub, newBartenderSide("bartender-hub-2-loops", "hub-cores")),
		webSocketLoad(topics).newRow("ws-topics/10000x10", underLoad, topicServers...),
		webSocketLoad(compressed).newRow("ws-deflate/128/4KiB", underLoad, compressedServers...),
		webSocketLoad(load.WebSocket{Conns: 1000, Size: 64, ToAll: true, Tick: time.Second / 20}).newRow("ws-20Hz/1000", underLoad, broadcastServers...),
	}
	echo := table.Table{Title: "WebSocket echo of text messages, by size and connections", Columns: speedColumns}
	for _, w := range []load.WebSocket{
		{Conns: 1, Size: 64}, {Conns: 256, Size: 64}, {Conns: 2560, Size: 64},
		{Conns: 256, Size: 4 << 10}, {Conns: 256, Size: 64 << 10}, {Conns: 16, Size: 640 << 10},
	} {
		name := echoName("ws-echo", load.Echo{Conns: w.Conns, Size: w.Size})
		echo.Rows = append(echo.Rows, webSocketLoad(w).newRow(name, underLoad, echoServers...))
	}
	idleConns := load.WebSocket{Conns: 10_000, Size: 64}
	return []table.Table{fanOut, echo, stalledBroadcastTable(broadcastServers[:4]...), {
		Title: "Memory of idle WebSockets, after one message each and a collection", Columns: []table.Column{residentMemory, liveMemory},
		Rows: []table.Row{webSocketLoad(idleConns).newRow(fmt.Sprint("ws-idle/", idleConns.Conns), idleMemoryUse, echoServers...)},
	}}
}

// webSocketLoad gives libraries with a buffer per connection one that holds a whole frame.
func webSocketLoad(w load.WebSocket) workload {
	flags := []string{"-buffer", strconv.Itoa(max(2*w.Size, 1<<10)), fmt.Sprint("-compress=", w.Compressed), fmt.Sprint("-topics=", w.Topics)}
	return workload{dial: w.Dial, conns: w.Conns, flags: flags}
}
