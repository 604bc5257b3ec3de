package main

import (
	"fmt"
	"os"
	"runtime"
	"sync"
	"syscall"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/bench/internal/child"
)

const (
	// heapTolerance allows for tables that the runtime and crypto/tls build and keep.
	heapTolerance = 1 << 20
	// conditionTimeout is how long waitUntil polls its condition.
	conditionTimeout = 10 * time.Second
)

// resourceUsage is the number of descriptors, goroutines and heap bytes of the process.
type resourceUsage struct {
	descriptors, goroutines int
	heap                    uint64
}

func (l resourceUsage) String() string {
	return fmt.Sprintf("%d descriptors, %d goroutines, %d KiB of heap", l.descriptors, l.goroutines, l.heap>>10)
}

func (l resourceUsage) hasReturnedTo(start resourceUsage) bool {
	return l.descriptors == start.descriptors && l.goroutines == start.goroutines && l.heap <= start.heap+heapTolerance
}

func measureResourceUsage() resourceUsage {
	runtime.GC() // a sync.Pool lasts for two collections
	runtime.GC()
	var mem runtime.MemStats
	runtime.ReadMemStats(&mem)
	return resourceUsage{countDescriptors(), runtime.NumGoroutine(), mem.HeapAlloc}
}

func countDescriptors() int {
	dir, err := os.Open("/dev/fd")
	child.Check(err)
	defer dir.Close()
	names, err := dir.Readdirnames(0)
	child.Check(err)
	return len(names) - 1
}

// preallocateGoroutines makes the runtime allocate n goroutine descriptors, which it never
// frees, so that they are part of the initial resourceUsage.
func preallocateGoroutines(n int) {
	var started, ended sync.WaitGroup
	started.Add(n)
	for range n {
		ended.Go(func() {
			started.Done()
			started.Wait()
		})
	}
	ended.Wait()
	time.Sleep(10 * time.Millisecond) // for the last of them to exit
}

// waitUntil reports whether ok comes true within conditionTimeout.
func waitUntil(ok func() bool) bool {
	for end := time.Now().Add(conditionTimeout); !ok(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(end) {
			return false
		}
	}
	return true
}

// An activity is the loop iterations and CPU time of the process during activityInterval.
type activity struct {
	turns int64
	cpu   time.Duration
}

const activityInterval = 300 * time.Millisecond

func (a activity) String() string {
	return fmt.Sprintf("%d turns and %v of CPU in %v", a.turns, a.cpu, activityInterval)
}

// isIdle allows for the listeners' back-off and the timers of stalled output, but not for
// busy polling. One select over 10,000 descriptors takes over 10 ms.
func (a activity) isIdle(backend bartender.Backend) bool {
	if backend == bartender.Select {
		return a.turns < 50 && a.cpu < activityInterval/2
	}
	return a.turns < 50 && a.cpu < activityInterval/10
}

func measureActivity(loop *bartender.Context) activity {
	total := func() activity {
		var usage syscall.Rusage
		child.Check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return activity{loop.Stats().Turns, time.Duration(usage.Utime.Nano() + usage.Stime.Nano())}
	}
	before := total()
	time.Sleep(activityInterval)
	after := total()
	return activity{after.turns - before.turns, after.cpu - before.cpu}
}
