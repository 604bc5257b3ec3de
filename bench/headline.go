//go:build linux

package main

import (
	"slices"

	"github.com/bartender/bartender/bench/internal/table"
)

// headlines are the rows that someone who is choosing a library needs.
var headlines = []table.Headline{
	{Label: "WebSocket, each message to 128 clients", Row: "ws-all/128", Side: "bartender"},
	{Label: "WebSocket, one message to 1,000 clients at 20 Hz", Row: "ws-20Hz/1000", Side: "bartender"},
	{Label: "Memory of an idle HTTP connection", Row: "http/memory", Side: "bartender"},
	{Label: "HTTP GET, beside net/http", Row: "http/few-headers", Side: "bartender", Peer: "net/http"},
	{Label: "HTTP GET, beside fasthttp", Row: "http/few-headers", Side: "bartender", Peer: "fasthttp"},
	{Label: "Redis protocol, 128 commands at a time", Row: "kv/128", Side: "bartender"},
	{Label: "UDP, 32 datagrams to one peer", Row: "udp-burst/1216B/32", Side: "bartender-batches"},
	{Label: "Echo, 256 connections, saturated", Row: "echo/64B/256", Side: "bartender"},
	{Label: "Echo, 256 connections, at half load", Row: "load/50%", Side: "bartender"},
	{Label: "Echo, one connection", Row: "echo/64B/1", Side: "bartender"},
}

// headlineSuite is those rows of the other suites.
func headlineSuite() []table.Table {
	tables := slices.Concat(echoSuite(), socketsSuite(), httpSuite(), webSocketSuite())
	for i := range tables {
		tables[i].Rows = slices.DeleteFunc(tables[i].Rows, func(row table.Row) bool {
			return !slices.ContainsFunc(headlines, func(h table.Headline) bool { return h.Row == row.Name })
		})
	}
	return tables
}
