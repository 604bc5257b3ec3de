//go:build linux

package main

import (
	"time"

	"github.com/bartender/bartender/bench/internal/load"
	"github.com/bartender/bartender/bench/internal/proc"
	"github.com/bartender/bartender/bench/internal/table"
)

var (
	serveEcho    = bartenderServer("bartender", "echo")
	requestsEcho = bartenderServer("bartender-requests", "requests")
	busyPollEcho = bartenderServer("bartender-busy-poll", "-busy-poll", "50us", "echo")
	netEcho      = peerServer("net", "echo")
	gnetEcho     = peerServer("gnet", "echo")
	nbioEcho     = peerServer("nbio", "echo")
	netpollEcho  = peerServer("netpoll", "echo")
	bareEcho     = server{"bare", table.Limit, "bare", []string{"echo"}}
	bareSpinEcho = server{"bare-spinning", table.Limit, "bare", []string{"spin"}}
	echoServers  = []server{serveEcho, requestsEcho, netEcho, gnetEcho, nbioEcho, netpollEcho, bareEcho}
)

// typicalEcho is the load of the headline row.
var typicalEcho = load.Echo{Conns: 256, Size: 64}

func echoSuite() []table.Table {
	speedTable := table.Table{
		Title:   "Echo requests, by message size and connections",
		Columns: []table.Column{perCPU, perSecond, userCPUPerRequest, systemCPUPerRequest, p50, p99, allocs, residentMemory},
	}
	for _, size := range []int{64, 4 << 10, 64 << 10} {
		for _, conns := range []int{1, 256, 10_000} {
			speedTable.Rows = append(speedTable.Rows, echoRow("echo", load.Echo{Conns: conns, Size: size}, underLoad, echoServers...))
		}
	}
	return []table.Table{speedTable, {
		Title: "System calls per request, under strace", Once: true,
		Columns: []table.Column{allCalls, receiveCalls, sendCalls, epollCtlCalls, pollCalls},
		Rows: []table.Row{
			echoRow("syscalls", load.Echo{Conns: 1, Size: 64}, countSyscalls, echoServers...),
			echoRow("syscalls", typicalEcho, countSyscalls, echoServers...),
		},
	}, {
		Title: "An idle server with open connections", Once: true,
		Columns: []table.Column{idleCPU},
		Rows:    []table.Row{echoRow("idle-cpu", typicalEcho, whileIdle, append(echoServers, busyPollEcho)...)},
	}}
}

func echoRow(kind string, e load.Echo, measure method, servers ...server) table.Row {
	return echoLoad(e).newRow(echoName(kind, e), measure, servers...)
}

var (
	allCalls      = table.Column{Name: "All"}
	receiveCalls  = table.Column{Name: "Receive"}
	sendCalls     = table.Column{Name: "Send"}
	epollCtlCalls = table.Column{Name: "epoll_ctl"}
	pollCalls     = table.Column{Name: "Poll"}

	callKinds = map[string]table.Column{
		"read": receiveCalls, "readv": receiveCalls, "recvfrom": receiveCalls, "recvmsg": receiveCalls,
		"write": sendCalls, "writev": sendCalls, "sendto": sendCalls, "sendmsg": sendCalls,
		"epoll_ctl": epollCtlCalls, "epoll_wait": pollCalls, "epoll_pwait": pollCalls, "epoll_pwait2": pollCalls,
	}
)

var countSyscalls = measureOnce(sampleSyscalls)

func sampleSyscalls(s *proc.Server, w workload, t table.Trial) (table.Sample, error) {
	g, err := w.dialAndWarmUp(s, t.Duration/5)
	if err != nil {
		return nil, err
	}
	defer g.Close()
	var res load.Result
	calls, err := s.SyscallsDuring(func() (err error) {
		res, err = g.Run(t.Duration)
		return err
	})
	sample := table.Sample{receiveCalls: 0, sendCalls: 0, epollCtlCalls: 0, pollCalls: 0}
	for name, n := range calls {
		each := float64(n) / float64(res.Count)
		sample[allCalls] += each
		if kind, ok := callKinds[name]; ok {
			sample[kind] += each
		}
	}
	return sample, err
}

var idleCPU = table.Column{Name: "CPU µs per second"}

var whileIdle = measureOnce(sampleIdleCPU)

func sampleIdleCPU(s *proc.Server, w workload, t table.Trial) (table.Sample, error) {
	g, err := w.dialAndWarmUp(s, 0)
	if err != nil {
		return nil, err
	}
	defer g.Close()
	time.Sleep(4 * t.Duration) // timers that the last request set may still fire once
	idleDuration := 2 * t.Duration
	cpu, err := s.CPUDuring(func() error {
		time.Sleep(idleDuration)
		return nil
	})
	return table.Sample{idleCPU: toMicroseconds(cpu.Total) / idleDuration.Seconds()}, err
}
