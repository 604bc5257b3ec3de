//go:build linux

package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/bartender/bartender/bench/internal/load"
	"github.com/bartender/bartender/bench/internal/proc"
	"github.com/bartender/bartender/bench/internal/table"
)

const (
	module             = "github.com/bartender/bartender"
	commandsImportPath = module + "/bench/internal/cmd/"
	readyPrefix        = "listening on"
)

var (
	perCPU              = table.Column{Name: "Thousands per CPU-second", Better: table.Higher}
	perSecond           = table.Column{Name: "Thousands per second", Better: table.Higher}
	cpuPerRequest       = table.Column{Name: "CPU µs each"}
	userCPUPerRequest   = table.Column{Name: "User µs", Better: table.Lower}
	systemCPUPerRequest = table.Column{Name: "System µs"}
	p50                 = table.Column{Name: "p50 µs"}
	p99                 = table.Column{Name: "p99 µs", Better: table.Lower}
	allocs              = table.Column{Name: "Allocations"}
	residentMemory      = table.Column{Name: "Resident B per connection", Better: table.Lower}
	jobRate             = table.Column{Name: "Other goroutines' jobs per ms", Better: table.Higher}
)

// A server is a measured program, with its arguments.
type server struct {
	name    string
	role    table.Role
	program string // a directory under internal/cmd, an import path, or redisProgram
	args    []string
}

func bartenderServer(name string, args ...string) server {
	return server{name, table.Ours, "bartender", args}
}
func peerServer(program, mode string) server {
	return server{program, table.Peer, program, []string{mode}}
}

func (s server) start(cores proc.Cores, source proc.Source, flags ...string) (*proc.Server, error) {
	if s.program == redisProgram {
		return startRedis(cores, flags)
	}
	importPath := s.program
	if !strings.Contains(importPath, "/") {
		importPath = commandsImportPath + s.program
	}
	program, err := source.Build(importPath)
	if err != nil {
		return nil, err
	}
	return cores.Start(readyPrefix, program, slices.Concat(flags, s.args)...)
}

// A workload is what the servers of a row are given to do.
type workload struct {
	dial     func(addr string) (load.Generator, error) // nil for the method selfDriven
	conns    int
	flags    []string // for the server
	backend  *server  // if not nil, it runs on the generator's core, and the server gets its address in the flag -to
	unpinned bool     // the server and the generator share two cores, instead of having one each
	noStats  bool     // the servers do not implement the commands of package child

	hasDirectory bool // the server gets a new temporary directory in the flag -dir
}

// echoLoad gives servers with a buffer per connection one that suits the message: 4 KiB at least, and at most
// the 64 KiB that the event loops share.
func echoLoad(e load.Echo) workload {
	return workload{dial: e.Dial, conns: e.Conns, flags: []string{"-buffer", strconv.Itoa(min(max(2*e.Size, 4<<10), 64<<10))}}
}

func echoName(kind string, e load.Echo) string {
	if e.Size < 1<<10 {
		return fmt.Sprintf("%s/%dB/%d", kind, e.Size, e.Conns)
	}
	return fmt.Sprintf("%s/%dKiB/%d", kind, e.Size>>10, e.Conns)
}

// A method sets Start or Measure of side, which measures s under w. The methods for speed are underLoad and selfDriven.
type method func(side *table.Side, w workload, s server)

func (w workload) newRow(name string, m method, servers ...server) table.Row {
	row := table.Row{Name: name}
	for _, s := range servers {
		side := table.Side{Name: s.name, Role: s.role}
		m(&side, w, s)
		row.Sides = append(row.Sides, side)
	}
	return row
}

// measureOnce returns a method without slices, which calls takeSample on a new process in each round.
func measureOnce(takeSample func(*proc.Server, workload, table.Trial) (table.Sample, error)) method {
	return func(side *table.Side, w workload, s server) {
		side.Measure = func(t table.Trial) (table.Sample, error) {
			p, err := w.launch(s, t)
			if err != nil {
				return nil, err
			}
			sample, err := takeSample(p.Server, w, t)
			return sample, p.Stop(err)
		}
	}
}

// A process is a running server and its backend, if any.
type process struct {
	*proc.Server
	backend   *proc.Server
	directory string // removed by Stop, if not empty
}

// launch pins the generator, and starts w.backend and s.
func (w workload) launch(s server, t table.Trial) (p process, err error) {
	serverCores, loadCores := proc.ServerCore, proc.LoadCore
	if w.unpinned {
		serverCores, loadCores = proc.BothCores, proc.BothCores
	}
	if err := loadCores.Pin(); err != nil {
		return p, err
	}
	flags := w.flags
	if w.backend != nil {
		if p.backend, err = w.backend.start(loadCores, proc.Source{}); err != nil {
			return p, err
		}
		flags = slices.Concat(flags, []string{"-to", p.backend.Addr})
	}
	if w.hasDirectory {
		if p.directory, err = os.MkdirTemp("", "bench"); err != nil {
			return p, p.Stop(err)
		}
		flags = slices.Concat(flags, []string{"-dir", p.directory})
	}
	if p.Server, err = s.start(serverCores, proc.Source{Baseline: t.Baseline}, flags...); err != nil {
		return p, p.Stop(err)
	}
	return p, nil
}

// applyToAll calls fn for the server and then the backend, and returns the first error.
func (p process) applyToAll(fn func(*proc.Server) error) error {
	if err := fn(p.Server); err != nil || p.backend == nil {
		return err
	}
	return fn(p.backend)
}

func (p process) Suspend() error { return p.applyToAll((*proc.Server).Suspend) }
func (p process) Resume() error  { return p.applyToAll((*proc.Server).Resume) }

func (p process) Stop(err error) error {
	for _, s := range []*proc.Server{p.Server, p.backend} {
		if s != nil {
			err = s.Stop(err)
		}
	}
	return errors.Join(err, os.RemoveAll(p.directory))
}

// minIsolatedConns is the connection count from which the sides of a row could together exceed RLIMIT_NOFILE.
const minIsolatedConns = 500

// dialAndWarmUp connects to the server and gives it load for d.
func (w workload) dialAndWarmUp(s *proc.Server, d time.Duration) (g load.Generator, err error) {
	if w.conns >= minIsolatedConns {
		g, err = load.DialIsolated(w.dial, s.Addr)
	} else {
		g, err = w.dial(s.Addr)
	}
	if err != nil {
		return nil, err
	}
	if _, err := g.Run(d); err != nil {
		g.Close()
		return nil, err
	}
	return g, nil
}

func toMicroseconds(d time.Duration) float64 { return float64(d) / 1e3 }
