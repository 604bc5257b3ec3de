package sim

import (
	"fmt"
	"runtime/debug"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/cryptotest"
	"testing/synctest"
	"time"

	"github.com/bartender/bartender/internal/sim/trace"
)

// A World is considered hung if hangCheckCount consecutive checks, hangCheckInterval apart in
// real time, find no new scheduler step and no running goroutine.
const hangCheckCount = 10

var hangCheckInterval = time.Second

// A bubble runs one test in testing/synctest, and monitors it from a goroutine outside. Without
// that, a goroutine blocked on a mutex would hang the test, and a leaked goroutine would crash
// the process.
type bubble struct {
	seed          uint64
	test          func(*testing.T, *World)
	traceLog      *trace.Log
	enabledFaults faultFilter

	world atomic.Pointer[World]

	failed, skipped, hung bool
	failureCause          string // the reason for a failure that the test could not report itself
}

func (b *bubble) runTest(t *testing.T) {
	var bubbleT *testing.T
	passed := false
	done := make(chan any, 1)
	go func() {
		defer func() { done <- recover() }()
		synctest.Test(t, func(t *testing.T) {
			bubbleT = t
			b.runInBubble(t)
		})
		passed = true
	}()
	panicValue, hung := b.waitForResult(done)
	w := b.world.Load()
	if w == nil {
		t.Fatalf("sim: cannot start a synctest bubble for the World: %v", panicValue)
	}
	w.scheduler.Lock()
	defer w.scheduler.Unlock()
	b.traceLog.Close()
	if b.traceLog.Nondeterministic {
		clearSyncPools()
	}
	switch {
	case hung:
		b.failureCause = ": the simulation cannot advance while a goroutine is blocked on a mutex, a real socket, or a channel created outside the World\n\n" +
			strings.Join(slices.DeleteFunc(w.dumpStacks(), durablyBlockedPattern.MatchString), "\n\n")
	case w.failureMessage != "":
		b.failureCause = ": " + w.failureMessage
	case panicValue != nil:
		if leaked := slices.DeleteFunc(w.dumpStacks(), w.isExemptFromLeakCheck); len(leaked) > 0 {
			b.failureCause = fmt.Sprintf(": goroutines were leaked at the end of the test (%v)\n\n%s", panicValue, strings.Join(leaked, "\n\n"))
		}
		passed = !bubbleT.Failed()
	}
	b.failed = b.failureCause != "" || !passed
	b.hung = hung
	b.skipped = bubbleT.Skipped()
}

// runInBubble runs on the bubble's first goroutine.
func (b *bubble) runInBubble(t *testing.T) {
	seedCrypto(t, b.seed)
	w := newWorld(t, b.seed, b.traceLog, b.enabledFaults)
	b.world.Store(w)
	t.Cleanup(w.shutdown)
	defer func() {
		if v := recover(); v != nil {
			t.Errorf("sim: the test panicked: %v\n%s", v, debug.Stack())
		}
	}()
	b.test(t, w)
}

func seedCrypto(t *testing.T, seed uint64) {
	defer func() { _ = recover() }() // SetGlobalRandom panics in a parallel test, which testing.T has no method to detect
	cryptotest.SetGlobalRandom(t, seed)
}

// waitForResult waits until the run finishes or hangs, and returns the recovered panic value, if
// any.
func (b *bubble) waitForResult(done <-chan any) (panicValue any, hung bool) {
	ticker := time.NewTicker(hangCheckInterval)
	defer ticker.Stop()
	var lastStepCount int64
	for stalledChecks := 0; stalledChecks < hangCheckCount; {
		select {
		case panicValue := <-done:
			return panicValue, false
		case <-ticker.C:
		}
		w := b.world.Load()
		if w == nil {
			continue
		}
		stalledChecks++
		stepCount := w.scheduler.StepCount.Load()
		if stepCount != lastStepCount || slices.ContainsFunc(w.dumpStacks(), runningPattern.MatchString) {
			lastStepCount = stepCount
			stalledChecks = 0
		}
	}
	return nil, true
}
