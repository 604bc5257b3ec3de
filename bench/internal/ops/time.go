//go:build linux

package ops

import (
	"context"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/bench/internal/child"
)

// maxAlarmDelay is short enough that thousands of alarms keep the processor busy.
const maxAlarmDelay = 200 * time.Microsecond

// computeSleepDuration gives each of size sleepers a microsecond of the cycle, which is more than a sleep costs. If they
// saturated Go's scheduler, it would run a few hundred of them repeatedly and starve the rest.
func computeSleepDuration(size int) time.Duration { return time.Duration(size) * time.Microsecond }

var timeOps = []Op{{
	// Each operation deletes the oldest alarm and sets another, as a server does with its timeouts.
	Name: "alarm-replace", Unit: "alarms", Sizes: []int{1000, 10_000, 100_000, 1_000_000}, Against: "`time.AfterFunc` and `Stop`",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		measureReplacement(m, size, func(d time.Duration) bartender.Alarm { return c.After(d, noop) }, c.DeleteAlarm)
	},
	runStd: func(m *meter, size int) {
		measureReplacement(m, size, func(d time.Duration) *time.Timer { return time.AfterFunc(d, noop) }, (*time.Timer).Stop)
	},
}, {
	// Here the alarm deleted is the one just set.
	Name: "alarm-set-delete", Unit: "alarms", Sizes: []int{10_000, 100_000}, Against: "`time.AfterFunc` and `Stop`",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		nextDelay := newRandomDurations(time.Hour, time.Hour)
		makeSlice(size, func() bartender.Alarm { return c.After(nextDelay(), noop) })
		m.measureCalls(1, func() { assertEqual(c.DeleteAlarm(c.After(nextDelay(), noop)), true) })
	},
	runStd: func(m *meter, size int) {
		nextDelay := newRandomDurations(time.Hour, time.Hour)
		makeSlice(size, func() *time.Timer { return time.AfterFunc(nextDelay(), noop) })
		m.measureCalls(1, func() { assertEqual(time.AfterFunc(nextDelay(), noop).Stop(), true) })
	},
}, {
	Name: "alarm-fire", Unit: "alarms", Sizes: []int{10_000, 100_000}, Against: "`time.AfterFunc`",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		nextDelay := newRandomDurations(0, maxAlarmDelay)
		m.measureCalls(size, func() {
			fire := newCountdown(c, size)
			for range size {
				c.After(nextDelay(), fire)
			}
			panicOnError(c.Park())
		})
	},
	runStd: func(m *meter, size int) {
		var wg sync.WaitGroup
		nextDelay, fire := newRandomDurations(0, maxAlarmDelay), wg.Done
		m.measureCalls(size, func() {
			wg.Add(size)
			for range size {
				time.AfterFunc(nextDelay(), fire)
			}
			wg.Wait()
		})
	},
}, {
	Name: "sleep", Unit: "fibers", Sizes: []int{10_000, 100_000}, Against: "`time.Sleep`",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		measureSleeps(m, newFiberRunner(c), size, func() { panicOnError(c.Sleep(computeSleepDuration(size))) })
	},
	runStd: func(m *meter, size int) {
		measureSleeps(m, runGoroutinesAfterBarrier, size, func() { time.Sleep(computeSleepDuration(size)) })
	},
}, {
	Name: "lateness", Unit: "us", Sizes: []int{200, 2000}, Percentile: 50, Against: "`time.Sleep`; the median delay past its end",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		measureLateness(m, size, func(d time.Duration) { panicOnError(c.Sleep(d)) })
	},
	runStd: func(m *meter, size int) { measureLateness(m, size, time.Sleep) },
}, {
	Name: "timeout", Unit: "deep", Sizes: []int{1, 10}, Against: "`context.WithTimeout`",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		var nest func(depth int) error
		nest = func(depth int) error {
			if depth == 0 {
				return c.Err()
			}
			return c.Timeout(time.Duration(depth)*time.Minute, func() error { return nest(depth - 1) })
		}
		m.measureCalls(size, func() { panicOnError(nest(size)) })
	},
	runStd: func(m *meter, size int) {
		var nest func(ctx context.Context, depth int) error
		nest = func(ctx context.Context, depth int) error {
			if depth == 0 {
				return ctx.Err()
			}
			ctx, cancel := context.WithTimeout(ctx, time.Duration(depth)*time.Minute)
			defer cancel()
			return nest(ctx, depth-1)
		}
		m.measureCalls(size, func() { panicOnError(nest(context.Background(), size)) })
	},
}}

// newRandomDurations returns a seeded source of durations between minimum and minimum+span.
func newRandomDurations(minimum, span time.Duration) func() time.Duration {
	random := rand.New(rand.NewPCG(1, 2))
	return func() time.Duration { return minimum + time.Duration(random.Int64N(int64(span))) }
}

// newCountdown returns a callback whose nth call ends the calling fiber's next Park.
func newCountdown(c *bartender.Context, n int) func() {
	waker := c.Waker()
	return func() {
		n--
		if n == 0 {
			waker.Wake()
		}
	}
}

// measureReplacement times whole passes over the alarms, because Go's runtime clears stopped timers away in batches.
func measureReplacement[T any](m *meter, size int, set func(time.Duration) T, remove func(T) bool) {
	nextDelay := newRandomDurations(time.Hour, time.Hour)
	all := makeSlice(size, func() T { return set(nextDelay()) })
	replaceAll := func() {
		for i, old := range all {
			assertEqual(remove(old), true)
			all[i] = set(nextDelay())
		}
	}
	replaceAll() // the heaps of both sides grow to their working size
	replaceAll()
	m.measureCalls(size, replaceAll)
}

// runGoroutinesAfterBarrier blocks its goroutines until the last has started, because sleeping ones would starve their creator.
func runGoroutinesAfterBarrier(size int, fn func(i int)) {
	var barrier sync.WaitGroup
	barrier.Add(size)
	runGoroutines(size, func(i int) {
		barrier.Done()
		barrier.Wait()
		fn(i)
	})
}

// measureSleeps counts the sleeps that size workers complete, while one more worker times the slices. Starting
// and ending the workers is not measured.
func measureSleeps(m *meter, run workerRunner, size int, sleep func()) {
	var done atomic.Bool
	counts := make([]atomic.Int64, size)
	total := func() (n int64) {
		for i := range counts {
			n += counts[i].Load()
		}
		return n
	}
	run(size+1, func(i int) {
		if i < size {
			for !done.Load() {
				sleep()
				counts[i].Add(1)
			}
			return
		}
		defer done.Store(true)
		for i := range counts {
			for counts[i].Load() == 0 {
				sleep()
			}
		}
		m.serve(func(d time.Duration) child.Slice {
			sleep() // the slice starts and ends at the same position in the cycle of sleepers
			return child.MeasureSlice(func() int {
				first, start := total(), time.Now()
				for time.Since(start) < d || total() == first {
					sleep()
				}
				return int(total() - first)
			})
		})
	})
}

func measureLateness(m *meter, micros int, sleep func(time.Duration)) {
	d := time.Duration(micros) * time.Microsecond
	m.measureLatency(func() time.Duration {
		start := time.Now()
		sleep(d)
		late := time.Since(start) - d
		assertEqual(late >= 0, true)
		return late
	})
}
