//go:build linux

// Package ops times single operations of the library, each beside what a Go programmer would write instead.
package ops

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/bench/internal/child"
)

// The sides that do each operation.
const (
	Epoll  = "bartender"
	Select = "bartender-select"
	Std    = "go"
)

// An Op is one operation, written both ways.
type Op struct {
	Name    string
	Unit    string // what a size counts
	Sizes   []int
	Against string
	// Percentile, if not zero, is the percentile of Slice.Latencies to report instead of the mean cost.
	Percentile int

	runBartender func(c *bartender.Context, m *meter, size int) // runs in a fiber
	runStd       func(m *meter, size int)
}

// All lists the operations.
var All = slices.Concat(fiberOps, timeOps, bridgeOps, loopOps, descriptorOps, socketOps)

// A SliceServer calls runSlice once for each time slice. It is child.ServeSlices, except in tests.
type SliceServer func(runSlice func(time.Duration) child.Slice)

// Run sets up one side and passes it to serve. It panics if an operation fails or gives a wrong result. Goroutines of
// the standard library's side may outlive the call.
func (op Op) Run(side string, size int, serve SliceServer) error {
	m := &meter{serve}
	if side == Std {
		op.runStd(m, size)
		return nil
	}
	backend, ok := map[string]bartender.Backend{Epoll: bartender.Epoll, Select: bartender.Select}[side]
	if !ok {
		return fmt.Errorf("unknown side %q", side)
	}
	return bartender.Run(context.Background(), func(c *bartender.Context) error {
		op.runBartender(c, m, size)
		return nil
	}, bartender.WithBackend(backend), bartender.WithStallReport(0)) // see child.ServeSlices
}

// A meter measures an operation. Each side of an Op calls exactly one of its methods, after its setup.
type meter struct{ serve SliceServer }

// measureBatches measures fn, which does n*opsPerCall operations. n doubles until a call takes a quarter of a slice.
func (m *meter) measureBatches(opsPerCall int, fn func(n int)) {
	n := 1
	m.serve(func(d time.Duration) child.Slice {
		return child.MeasureSlice(func() (count int) {
			for start := time.Now(); count == 0 || time.Since(start) < d; {
				callStart := time.Now()
				fn(n)
				count += n * opsPerCall
				if time.Since(callStart) < d/4 {
					n *= 2
				}
			}
			return count
		})
	})
}

// measureCalls measures fn, which does opsPerCall operations.
func (m *meter) measureCalls(opsPerCall int, fn func()) {
	m.measureBatches(opsPerCall, func(n int) {
		for range n {
			fn()
		}
	})
}

// measureLatency records the durations that fn returns, for an Op with a Percentile.
func (m *meter) measureLatency(fn func() time.Duration) {
	m.serve(func(d time.Duration) child.Slice {
		var latencies []time.Duration
		slice := child.MeasureSlice(func() int {
			for start := time.Now(); len(latencies) == 0 || time.Since(start) < d; {
				latencies = append(latencies, fn())
			}
			return len(latencies)
		})
		slice.Latencies = latencies
		return slice
	})
}

// measureAfterPause records the latency of op, with a call of pause before each.
func (m *meter) measureAfterPause(pause, op func()) {
	m.measureLatency(func() time.Duration {
		pause()
		start := time.Now()
		op()
		return time.Since(start)
	})
}

// A workerRunner runs fn(0) to fn(size-1) concurrently, and waits for them.
type workerRunner func(size int, fn func(i int))

func runGoroutines(size int, fn func(i int)) {
	var wg sync.WaitGroup
	for i := range size {
		wg.Go(func() { fn(i) })
	}
	wg.Wait()
}

func newFiberRunner(c *bartender.Context) workerRunner {
	return func(size int, fn func(i int)) {
		all := make([]*bartender.Fiber, size)
		for i := range all {
			all[i] = c.Go(func() { fn(i) })
		}
		for _, f := range all {
			panicOnError(f.Wait())
		}
	}
}

// measureConcurrent measures size workers that each call fn, one operation, repeatedly.
func (m *meter) measureConcurrent(run workerRunner, size int, fn func()) {
	m.measureBatches(size, func(n int) {
		run(size, func(int) {
			for range n {
				fn()
			}
		})
	})
}

// measurePairs measures size pairs of workers. One operation is a call of left in one and of right in the other.
func (m *meter) measurePairs(run workerRunner, size int, left, right func(pair int)) {
	m.measureBatches(size, func(n int) {
		run(2*size, func(i int) {
			fn := [...]func(int){left, right}[i%2]
			for range n {
				fn(i / 2)
			}
		})
	})
}

// makeSlice returns size results of create.
func makeSlice[T any](size int, create func() T) []T {
	all := make([]T, size)
	for i := range all {
		all[i] = create()
	}
	return all
}

func panicOnError(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T {
	panicOnError(err)
	return v
}

func assertEqual[T comparable](actual, expected T) {
	if actual != expected {
		panic(fmt.Sprintf("actual %v, expected %v", actual, expected))
	}
}

func noop()            {}
func returnNil() error { return nil }
