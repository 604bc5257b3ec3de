package looptest

import (
	"fmt"
	"os"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bartender/bartender/internal/sys"
)

const (
	// scannedFDCount is the number of descriptors that are checked, from 0. The kernel
	// allocates the lowest free number, so only a leak of an explicitly chosen higher number
	// is missed.
	scannedFDCount = 1100
	// leakCheckTimeout bounds the back-off while waiting for goroutines to exit.
	leakCheckTimeout = 5 * time.Second
)

// CheckLeaks fails t if, after the clean-ups that are registered later, the
// process has a goroutine or a descriptor that it does not have now.
func CheckLeaks(t testing.TB) {
	startGoPoller()
	before := listResources()
	t.Cleanup(func() {
		if t.Failed() {
			return
		}
		leaks := findNewResources(before)
		for delay := 50 * time.Microsecond; len(leaks) > 0 && delay < leakCheckTimeout; delay *= 2 {
			time.Sleep(delay)
			leaks = findNewResources(before)
		}
		if len(leaks) > 0 {
			t.Errorf("leaked goroutines or file descriptors:\n%s", strings.Join(leaks, "\n"))
		}
	})
}

// startGoPoller makes the runtime open its netpoll descriptors, which it never closes.
var startGoPoller = sync.OnceFunc(func() { time.Sleep(time.Microsecond) })

func findNewResources(before map[string]string) (leaks []string) {
	for name, description := range listResources() {
		if _, ok := before[name]; !ok {
			leaks = append(leaks, description)
		}
	}
	return leaks
}

// listResources maps a stable identifier of each goroutine and open descriptor to its
// description.
func listResources() map[string]string {
	found := map[string]string{}
	for stack := range strings.SplitSeq(dumpAllStacks(), "\n\n") {
		// The goroutine of package os/signal never exits once it has started.
		if name, _, _ := strings.Cut(stack, " ["); !strings.Contains(stack, "os/signal.") {
			found[name] = stack
		}
	}
	for fd := range scannedFDCount {
		if sys.Check(fd) == nil {
			name := fmt.Sprint("fd ", fd)
			target, _ := os.Readlink(fmt.Sprint("/proc/self/fd/", fd)) // on Linux
			found[name] = name + " " + target
		}
	}
	return found
}

func dumpAllStacks() string {
	for size := 16 << 10; ; size *= 4 {
		dump := make([]byte, size)
		if n := runtime.Stack(dump, true); n < size {
			return string(dump[:n])
		}
	}
}

// MeasureLiveHeap returns the live heap size in bytes. It runs the collector twice, to empty
// every sync.Pool.
func MeasureLiveHeap() int {
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}
