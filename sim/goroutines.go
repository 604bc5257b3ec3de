package sim

import (
	"context"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"

	"github.com/bartender/bartender/internal/goid"
	"github.com/bartender/bartender/internal/labels"
)

// processLabelKey is the profiler label that attributes a goroutine to a process. A goroutine
// inherits it from its creator, and the header of its stack trace shows it.
const processLabelKey = "sim.process"

// labelGoroutine attributes the calling goroutine to p, or to the test if p is nil. It acquires
// the lock itself.
func (w *World) labelGoroutine(p *process) {
	value := testHostName
	if p != nil {
		value = p.label
	}
	pprof.SetGoroutineLabels(pprof.WithLabels(context.Background(), pprof.Labels(processLabelKey, value)))
	w.scheduler.Lock()
	defer w.scheduler.Unlock()
	w.processesByLabels[labels.Current()] = p
}

// findCallingProcess returns the process of the calling goroutine, or nil for a goroutine of the
// test. known is false for a goroutine of time.AfterFunc, which inherits no labels.
func (w *World) findCallingProcess() (caller *process, known bool) {
	if goid.Current() == w.testGoroutineID {
		return nil, true
	}
	// The labels of a fiber or a task can be those of a caller of Context.Call, or of pprof.Do.
	for _, p := range w.runningProcesses {
		if p.OwnsCurrentGoroutine() || p.loop != nil && p.loop.OnLoop() {
			return p, true
		}
	}
	if caller, known = w.processesByLabels[labels.Current()]; known && (caller != nil || !goid.InCoroutine()) {
		return caller, true
	}
	active := w.scheduler.ActiveProcess()
	if index := slices.IndexFunc(w.processes, func(p *process) bool { return p.Process == active }); index >= 0 && goid.InCoroutine() {
		return w.processes[index], true
	}
	return nil, false
}

var (
	// These match the header line of a goroutine's stack trace.
	bubbleLabelPattern    = regexp.MustCompile(`synctest bubble \d+`)
	runningPattern        = regexp.MustCompile(`^[^\n]*\[(running|runnable|syscall)`)
	durablyBlockedPattern = regexp.MustCompile(`^[^\n]*(\(durable\)|\[coroutine)`)

	// A goroutine blocks a loop if its stack matches loopOwnerPattern and not loopWaitPattern.
	loopOwnerPattern = regexp.MustCompile(`bartender\.\(\*coroutine\)\.runFiber|bartender\.\(\*Context\)\.(turn|doBetweenTurns)`)
	loopWaitPattern  = regexp.MustCompile(`^[^\n]*\[coroutine|sched\.\(\*Loop\)\.Sleep|^[^\n]*\[sync\.Cond\.Wait(?s:.*)RunBetweenTurns`)
)

// readBubbleLabel returns the text that identifies the caller's bubble in stack traces.
func readBubbleLabel() string {
	var header [128]byte
	return bubbleLabelPattern.FindString(string(header[:runtime.Stack(header[:], false)]))
}

// dumpStacks returns the stack traces of the goroutines in the bubble. It needs no lock.
func (w *World) dumpStacks() []string {
	const maxDumpSize = 16 << 20
	dump := make([]byte, maxDumpSize)
	dump = dump[:runtime.Stack(dump, true)]
	inBubblePattern := regexp.MustCompile(`^[^\n]*` + w.bubbleLabel + `\b`)
	return slices.DeleteFunc(strings.Split(string(dump), "\n\n"), func(stack string) bool { return !inBubblePattern.MatchString(stack) })
}

// isExemptFromLeakCheck reports whether stack is that of the bubble's root, or of a goroutine
// whose process died and was refused a task that might have stopped it.
func (w *World) isExemptFromLeakCheck(stack string) bool {
	header, _, _ := strings.Cut(stack, "\n")
	return strings.Contains(header, "[synctest.Run") || slices.ContainsFunc(w.processes, func(p *process) bool {
		return p.refusedTask && strings.Contains(header, strconv.Quote(p.label))
	})
}

// failBlockedLoop fails the test with the stack of the fiber or callback that blocks a loop of p.
func (p *process) failBlockedLoop() {
	w := p.host.world
	stacks := slices.DeleteFunc(w.dumpStacks(), func(stack string) bool {
		return !loopOwnerPattern.MatchString(stack) || loopWaitPattern.MatchString(stack)
	})
	w.failTest(p.host, "a fiber or callback of host "+p.host.Name()+" blocks its loop, which stops every other fiber. "+
		"Use Context.Sleep, bartender.Recv or bartender.Offload\n\n"+strings.Join(stacks, "\n\n")+"\n")
}
