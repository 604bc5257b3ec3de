package child

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// MeasureSlice measures one call of fn, which returns the number of operations that it did.
func MeasureSlice(fn func() int) Slice {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	cpuBefore, start := readProcessCPU(), time.Now()
	count := fn()
	elapsed, cpu := time.Since(start), readProcessCPU()-cpuBefore
	runtime.ReadMemStats(&after)
	return Slice{Count: count, Elapsed: elapsed, CPU: cpu, Allocs: after.Mallocs - before.Mallocs}
}

func readProcessCPU() time.Duration {
	var clock unix.Timespec
	Check(unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &clock))
	return time.Duration(clock.Nano())
}
