//go:build linux

package main

import (
	"fmt"
	"strconv"
	"time"

	"github.com/bartender/bartender/bench/internal/load"
	"github.com/bartender/bartender/bench/internal/table"
)

var (
	fiberHTTP    = server{"bartender", table.Ours, "http", []string{"fibers"}}
	blockingHTTP = server{"bartender-blocking", table.Ours, "http", []string{"blocking"}}
	netHTTP      = server{"net/http", table.Peer, "http", []string{"net"}}
	listenerHTTP = server{"net/http-on-fibernet", table.Ours, "http", []string{"listener"}}
	fastHTTP     = peerServer("fasthttp", "http")
)

func httpSuite() []table.Table {
	fewHeaders := load.HTTP{Conns: 256, Headers: load.FewHeaders, Size: 64}
	browser, largePage, partLoad, idleConns := fewHeaders, fewHeaders, fewHeaders, fewHeaders
	browser.Headers = load.BrowserHeaders
	largePage.Size = 64 << 10
	partLoad.Rate = 20_000
	idleConns.Conns = 10_000
	longHead, hugePage, manyConns := fewHeaders, fewHeaders, fewHeaders
	for i := range 100 {
		longHead.Headers += fmt.Sprintf("X-Trace-%d: %016d\r\n", i, i)
	}
	hugePage.Size = 10 * largePage.Size
	manyConns.Conns = 10 * fewHeaders.Conns
	pipelined := fewHeaders
	pipelined.Pipeline = 16
	upload := load.HTTP{Conns: 16, Headers: load.FewHeaders, Size: 64, Upload: 640 << 10}
	return []table.Table{{
		Title: "HTTP through a ServeMux: GET on 256 keep-alive connections, unless stated", Columns: speedColumns,
		Rows: []table.Row{
			httpRow("http/few-headers", fewHeaders, underLoad, fiberHTTP, blockingHTTP, listenerHTTP, netHTTP, fastHTTP),
			httpRow("http/browser-headers", browser, underLoad, fiberHTTP, netHTTP, fastHTTP),
			httpRow("http/16-pipelined", pipelined, underLoad, fiberHTTP, netHTTP, fastHTTP),
			httpRow("http/64KiB", largePage, underLoad, fiberHTTP, blockingHTTP, netHTTP, fastHTTP),
			httpRow("http/103-headers", longHead, underLoad, fiberHTTP, netHTTP, fastHTTP),
			httpRow("http/640KiB", hugePage, underLoad, fiberHTTP, blockingHTTP, netHTTP, fastHTTP),
			httpRow("http/post-640KiB/16", upload, underLoad, fiberHTTP, blockingHTTP, netHTTP, fastHTTP),
			httpRow("http/2560-conns", manyConns, underLoad, fiberHTTP, netHTTP, fastHTTP),
			httpRow("http/rate/20000", partLoad, underLoad, fiberHTTP, netHTTP, fastHTTP),
		},
	}, {
		Title: "Memory of idle keep-alive connections, after one request each and a collection", Columns: []table.Column{residentMemory, liveMemory},
		Rows: []table.Row{httpRow("http/memory", idleConns, idleMemoryUse, fiberHTTP, netHTTP, fastHTTP)},
	}, slowDownloadTable(fiberHTTP, netHTTP), {
		Title: "Requests of an http.Client, by how many are in flight", Columns: []table.Column{perCPU, perSecond, cpuPerRequest, allocs},
		Rows: []table.Row{
			transportRow("transport/100", 64, "-n", "100"),
			transportRow("transport/100/timeout", 64, "-n", "100", "-timeout", time.Minute.String()),
			transportRow("transport/1000", 64, "-n", "1000"),
			transportRow("transport/16/640KiB", hugePage.Size, "-n", "16"),
			transportRow("transport/1", 64, "-n", "1"),
		},
	}}
}

func httpRow(name string, h load.HTTP, measure method, servers ...server) table.Row {
	w := workload{dial: h.Dial, conns: h.Conns, flags: []string{"-page", strconv.Itoa(h.Size)}}
	return w.newRow(name, measure, servers...)
}

// transportRow gives the client the core that servers have in other rows, and fasthttp the other.
func transportRow(name string, pageSize int, flags ...string) table.Row {
	page := []string{"-page", strconv.Itoa(pageSize)}
	backend := fastHTTP
	backend.args = append(page, backend.args...)
	w := workload{flags: append(flags, page...), backend: &backend}
	return w.newRow(name, selfDriven(computeRateTotals),
		server{"bartender", table.Ours, "httpclient", []string{"-fibers"}}, server{"net/http", table.Peer, "httpclient", nil})
}
