//go:build linux

package main

import (
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/bartender/bartender/bench/internal/load"
	"github.com/bartender/bartender/bench/internal/proc"
	"github.com/bartender/bartender/bench/internal/table"
)

var speedColumns = []table.Column{perCPU, perSecond, cpuPerRequest, p50, p99, allocs}

func socketsSuite() []table.Table {
	return []table.Table{broadcastTable(), kvTable(), idleMemoryTable(), transportsTable(), busyProcessTable(), partialLoadTable(), busyPollTable(), scalingTable()}
}

func broadcastTable() table.Table {
	t := table.Table{Title: "Deliveries of 64 B messages, each sent to all clients", Columns: speedColumns}
	for _, conns := range []int{16, 128} {
		w := workload{dial: load.Broadcast{Conns: conns}.Dial, conns: conns}
		t.Rows = append(t.Rows, w.newRow(fmt.Sprint("broadcast/", conns), underLoad,
			bartenderServer("bartender", "broadcast"),
			server{"net-channels", table.Peer, "net", []string{"broadcast"}},
			server{"net-buffers", table.Peer, "net", []string{"broadcast-buffers"}},
			peerServer("gnet", "broadcast")))
	}
	return t
}

var liveMemory = table.Column{Name: "Heap and stack B per connection", Better: table.Lower}

func idleMemoryTable() table.Table {
	e := load.Echo{Conns: 10_000, Size: 64}
	return table.Table{
		Title: "Memory of idle connections, after one request each and a collection", Columns: []table.Column{residentMemory, liveMemory},
		Rows: []table.Row{
			echoRow("memory-requests", e, idleMemoryUse, requestsEcho, gnetEcho, nbioEcho, netpollEcho),
			echoRow("memory-readline", e, idleMemoryUse, bartenderServer("bartender", "lines"), peerServer("net", "lines")),
			echoRow("memory-tls", load.Echo{Conns: 2000, Size: 64, TLS: true}, idleMemoryUse, bartenderServer("bartender-requests", "-tls", "requests"), peerServer("net", "tls")),
		},
	}
}

var idleMemoryUse = measureOnce(sampleIdleMemory)

func sampleIdleMemory(s *proc.Server, w workload, _ table.Trial) (table.Sample, error) {
	usage := func() (residentEach, liveEach float64, err error) {
		stats, askErr := s.Ask("collect")
		bytes, err := s.Resident()
		return float64(bytes) / float64(w.conns), float64(stats.Live) / float64(w.conns), errors.Join(askErr, err)
	}
	residentBefore, liveBefore, err := usage()
	if err != nil {
		return nil, err
	}
	g, err := w.dialAndWarmUp(s, 0)
	if err != nil {
		return nil, err
	}
	defer g.Close()
	residentAfter, liveAfter, err := usage()
	return table.Sample{residentMemory: residentAfter - residentBefore, liveMemory: liveAfter - liveBefore}, err
}

var udpServers = []server{bartenderServer("bartender", "udp"), bartenderServer("bartender-batches", "udp-batches"), peerServer("net", "udp")}

func transportsTable() table.Table {
	t := table.Table{Title: "Connections, TLS, UDP and proxying: echo requests", Columns: speedColumns}
	add := func(kind string, e load.Echo, servers ...server) {
		t.Rows = append(t.Rows, echoRow(kind, e, underLoad, servers...))
	}
	add("connect", load.Echo{Conns: 64, Size: 64, Reconnect: true}, serveEcho, requestsEcho, netEcho)
	for _, size := range []int{64, 16 << 10} {
		add("tls", load.Echo{Conns: 256, Size: size, TLS: true},
			bartenderServer("bartender", "-tls", "echo"), bartenderServer("bartender-requests", "-tls", "requests"), peerServer("net", "tls"))
	}
	for _, e := range []load.Echo{{Conns: 6, Size: 640, UDP: true}, {Conns: 64, Size: 64, UDP: true}} {
		add("udp", e, udpServers...)
	}
	for _, size := range []int{64, 1216} {
		e := load.Echo{Conns: 4, Size: size, UDP: true, Replies: 32}
		w := echoLoad(e)
		w.flags = append(w.flags, "-replies", strconv.Itoa(e.Replies))
		t.Rows = append(t.Rows, w.newRow(fmt.Sprintf("udp-burst/%dB/%d", size, e.Replies), underLoad, udpServers...))
	}
	for _, e := range []load.Echo{{Conns: 40, Size: 64 << 10, Shared: true}, {Conns: 4, Size: 1 << 20, Shared: true}} {
		t.Rows = append(t.Rows, proxyRow(e))
	}
	return t
}

// proxyRow puts each proxy before a bare echo server, which shares the generator's core.
func proxyRow(e load.Echo) table.Row {
	proxies := []server{bartenderServer("bartender", "proxy"), peerServer("net", "proxy")}
	w := workload{dial: e.Dial, conns: e.Conns, backend: &bareEcho}
	return w.newRow(echoName("proxy", e), underLoad, proxies...)
}

func busyProcessTable() table.Table {
	t := table.Table{
		Title:   "An ordinary process: two cores shared with the generator, and goroutines that compute; 64 B echo, 256 connections",
		Columns: []table.Column{perSecond, p50, p99, jobRate},
	}
	e := typicalEcho
	e.Shared = true
	for _, busy := range []int{0, 1, 4} {
		w := echoLoad(e)
		w.unpinned, w.flags = true, append(w.flags, "-busy", strconv.Itoa(busy))
		t.Rows = append(t.Rows, w.newRow(fmt.Sprintf("ordinary/%dbusy", busy), underLoad, serveEcho, requestsEcho, netEcho, gnetEcho))
	}
	return t
}

// partialLoadTable offers a fixed number of requests a second: a share of what net can do, as measured in this run.
func partialLoadTable() table.Table {
	t := table.Table{
		Title:   "At a share of the load that saturates net; 64 B echo, 256 connections",
		Columns: []table.Column{perCPU, perSecond, p50, p99},
	}
	getSaturationRate := sync.OnceValues(measureSaturationRate)
	for _, percent := range []int{10, 50, 90} {
		w := echoLoad(typicalEcho)
		w.dial = func(addr string) (load.Generator, error) {
			rate, err := getSaturationRate()
			if err != nil {
				return nil, err
			}
			e := typicalEcho
			e.Rate = rate * percent / 100
			return e.Dial(addr)
		}
		t.Rows = append(t.Rows, w.newRow(fmt.Sprintf("load/%d%%", percent), underLoad, echoServers...))
	}
	return t
}

// measureSaturationRate returns the requests per second that net's echo server answers at full load.
func measureSaturationRate() (int, error) {
	w := echoLoad(typicalEcho)
	p, err := w.launch(netEcho, table.Trial{})
	if err != nil {
		return 0, err
	}
	g, err := w.dialAndWarmUp(p.Server, 100*time.Millisecond)
	if err != nil {
		return 0, p.Stop(err)
	}
	defer g.Close()
	res, err := g.Run(time.Second)
	return int(float64(res.Count) / res.Elapsed.Seconds()), p.Stop(err)
}

var roundTrip = table.Column{Name: "Round trip, p50 µs", Better: table.Lower}

func busyPollTable() table.Table {
	return table.Table{
		Title: "One connection, with and without WithBusyPoll", Columns: []table.Column{roundTrip, p99, perCPU},
		Rows: []table.Row{echoRow("round-trip", load.Echo{Conns: 1, Size: 64}, underLoad, append(echoServers, busyPollEcho, bareSpinEcho)...)},
	}
}

func scalingTable() table.Table {
	t := table.Table{Title: "Echo requests as connections grow, on epoll and on select", Columns: speedColumns}
	for _, conns := range []int{100, 1000, 10_000} {
		t.Rows = append(t.Rows, echoRow("scale", load.Echo{Conns: conns, Size: 64}, underLoad,
			serveEcho, requestsEcho, bartenderServer("bartender-select", "-select", "echo"), netEcho, bareEcho))
	}
	return t
}
