//go:build linux

package main

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bartender/bartender/bench/internal/child"
	"github.com/bartender/bartender/bench/internal/load"
	"github.com/bartender/bartender/bench/internal/proc"
	"github.com/bartender/bartender/bench/internal/table"
)

// warmUpSlices is the length of the unmeasured load before the first slice, as a multiple of Trial.Slice.
const warmUpSlices = 2

// idleDelay is the time between a server's last reply and SIGSTOP. It lets the server finish its loop iteration;
// otherwise Bartender would count the suspension as a blocked loop, and start timing its fibers.
const idleDelay = 200 * time.Microsecond

// A slicedProcess is the part of a table.Instance that underLoad and selfDriven share. The process is suspended outside
// its slices, so garbage collection, spinning and busy goroutines neither delay another side nor escape measurement.
type slicedProcess struct {
	process
	runLoad    func(time.Duration) (child.Slice, error)
	sum        child.Slice   // of all slices
	resumeTime time.Duration // the total time for which RunSlice had the process resumed
}

func (p *slicedProcess) RunSlice(d time.Duration) error {
	start := time.Now()
	if err := p.Resume(); err != nil {
		return err
	}
	slice, runErr := p.runLoad(d)
	err := p.Suspend()
	p.resumeTime += time.Since(start)
	p.sum.Count += slice.Count
	p.sum.Elapsed += slice.Elapsed
	p.sum.CPU += slice.CPU
	p.sum.Allocs += slice.Allocs
	p.sum.Latencies = append(p.sum.Latencies, slice.Latencies...)
	return errors.Join(runErr, err)
}

// chooseStatsCommands returns the commands that are sent before the first slice and after the last.
func chooseStatsCommands(t table.Trial) (first, last string) {
	if t.Profile != "" {
		return "profile " + t.Profile, "unprofile"
	}
	return "stats", "stats"
}

// underLoad is the method for a server that w.dial connects to. It measures speed, latency, allocations and memory.
func underLoad(side *table.Side, w workload, s server) {
	side.Start = func(t table.Trial) (table.Instance, error) {
		p, err := w.launch(s, t)
		if err != nil {
			return nil, err
		}
		instance := &serverInstance{process: p, workload: w, trial: t}
		if err := instance.warmUp(); err != nil {
			return nil, instance.Stop(err)
		}
		return instance, nil
	}
}

type serverInstance struct {
	slicedProcess
	workload  workload
	trial     table.Trial
	generator load.Generator

	initialResident int64 // before any connection
	initialStats    child.Stats
	initialClocks   proc.Clocks
	// The requests and the time between initialStats and the first slice.
	leadInCount int
	leadInTime  time.Duration
}

func (s *serverInstance) getStats(command string) (child.Stats, error) {
	if s.workload.noStats {
		return child.Stats{}, nil
	}
	return s.Ask(command)
}

func (s *serverInstance) warmUp() (err error) {
	if _, err := s.getStats("stats"); err != nil { // the first reply allocates memory
		return err
	}
	if s.initialResident, err = s.Resident(); err != nil {
		return err
	}
	if s.generator, err = s.workload.dialAndWarmUp(s.Server, warmUpSlices*s.trial.Slice); err != nil {
		return err
	}
	s.runLoad = func(d time.Duration) (child.Slice, error) {
		res, err := s.generator.Run(d)
		unix.Nanosleep(new(unix.NsecToTimespec(int64(idleDelay))), nil)
		return child.Slice{Count: res.Count, Elapsed: res.Elapsed, Latencies: res.Latencies}, err
	}
	first, _ := chooseStatsCommands(s.trial)
	if s.initialStats, err = s.getStats(first); err != nil {
		return err
	}
	// The server's blocking read of the next command keeps its only P until sysmon retakes it. The lead-in absorbs that delay.
	start := time.Now()
	leadIn, err := s.runLoad(0)
	if err := errors.Join(err, s.Suspend()); err != nil {
		return err
	}
	s.leadInCount, s.leadInTime = leadIn.Count, time.Since(start)
	s.initialClocks, err = s.ReadClocks()
	return err
}

func (s *serverInstance) Finish() (table.Totals, error) {
	cpu, err := s.CPUSince(s.initialClocks)
	start := time.Now()
	if err := errors.Join(err, s.Resume()); err != nil {
		return nil, err
	}
	_, last := chooseStatsCommands(s.trial)
	stats, statsErr := s.getStats(last)
	statsInterval := s.leadInTime + s.resumeTime + time.Since(start)
	finalResident, err := s.Resident()
	if err := errors.Join(statsErr, err); err != nil {
		return nil, err
	}
	s.sum.CPU = cpu.Total
	totals := computeRateTotals(s.sum)
	totals[userCPUPerRequest], totals[systemCPUPerRequest] = divide(toMicroseconds(cpu.User), s.sum.Count), divide(toMicroseconds(cpu.System), s.sum.Count)
	totals[p50] = divide(toMicroseconds(computePercentile(s.sum.Latencies, 50)), 1)
	totals[p99] = divide(toMicroseconds(computePercentile(s.sum.Latencies, 99)), 1)
	totals[roundTrip] = totals[p50]
	totals[allocs] = divide(stats.Allocs-s.initialStats.Allocs, s.leadInCount+s.sum.Count)
	totals[jobRate] = divide(stats.Jobs-s.initialStats.Jobs, 1e3*statsInterval.Seconds())
	if s.workload.noStats {
		delete(totals, allocs)
	}
	if s.workload.conns >= 100 { // with fewer, the figure would be the runtime's own growth
		totals[residentMemory] = divide(finalResident-s.initialResident, s.workload.conns)
	}
	return totals, nil
}

func (s *serverInstance) Stop(err error) error {
	if s.generator != nil {
		s.generator.Close()
	}
	return s.process.Stop(err)
}

// selfDriven returns the method for a program that generates its own load, in child.ServeSlices. computeTotals converts
// the sum of its slices to figures.
func selfDriven(computeTotals func(sum child.Slice) table.Totals) method {
	return func(side *table.Side, w workload, s server) {
		side.Start = func(t table.Trial) (table.Instance, error) {
			p, err := w.launch(s, t)
			if err != nil {
				return nil, err
			}
			instance := &selfDrivenInstance{process: p, trial: t, computeTotals: computeTotals}
			if err := instance.warmUp(); err != nil {
				return nil, instance.Stop(err)
			}
			return instance, nil
		}
	}
}

type selfDrivenInstance struct {
	slicedProcess
	trial         table.Trial
	computeTotals func(sum child.Slice) table.Totals
}

func (s *selfDrivenInstance) warmUp() error {
	s.runLoad = func(d time.Duration) (child.Slice, error) {
		stats, err := s.Ask("run " + d.String())
		return stats.Slice, err
	}
	for range warmUpSlices {
		if _, err := s.runLoad(s.trial.Slice); err != nil {
			return err
		}
	}
	first, _ := chooseStatsCommands(s.trial)
	_, err := s.Ask(first)
	return errors.Join(err, s.Suspend())
}

func (s *selfDrivenInstance) Finish() (table.Totals, error) {
	if err := s.Resume(); err != nil {
		return nil, err
	}
	_, last := chooseStatsCommands(s.trial)
	_, err := s.Ask(last)
	return s.computeTotals(s.sum), err
}

func computeRateTotals(sum child.Slice) table.Totals {
	return table.Totals{
		perCPU: divide(sum.Count, 1e3*sum.CPU.Seconds()), perSecond: divide(sum.Count, 1e3*sum.Elapsed.Seconds()),
		cpuPerRequest: divide(toMicroseconds(sum.CPU), sum.Count), allocs: divide(sum.Allocs, sum.Count),
	}
}

// computePercentile sorts latencies in place.
func computePercentile(latencies []time.Duration, percent int) time.Duration {
	slices.Sort(latencies)
	return latencies[len(latencies)*percent/100]
}

type number interface {
	~int | ~int64 | ~uint64 | ~float64
}

func divide[A, B number](dividend A, divisor B) table.Quotient {
	return table.Quotient{Dividend: float64(dividend), Divisor: float64(divisor)}
}
