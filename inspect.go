package bartender

import (
	"fmt"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/bartender/bartender/internal/stall"
)

// A FiberInfo describes one fiber at one moment.
type FiberInfo struct {
	Name     string // from SetName, or else its function's
	Priority Priority
	State    string        // "running", "ready", or what it waits for: "Sleep", "fd 7 readable", ...
	For      time.Duration // how long it has been ready or waiting, to the nearest turn
	Stack    string        // empty if it has not started
}

// String formats the description as a heading and a stack.
func (f FiberInfo) String() string {
	return fmt.Sprintf("fiber %s [%v priority, %s, %v]:\n%s", f.Name, f.Priority, f.State, f.For, f.Stack)
}

// fibersTimeout is how long Fibers waits for the loop to answer.
const fibersTimeout = 500 * time.Millisecond

// Fibers describes every fiber that has not ended. It does not let any of them
// run. Between runs the stacks are left out, since taking one means switching to
// its fiber.
//
// From another goroutine it asks the loop. If that is blocked for half a second,
// or the caller is one that Do refuses, it reports what other goroutines can read:
// each fiber that has started, with its name and its latest wait, and first the
// running one, with its stack. Any goroutine.
func (c *Context) Fibers() (infos []FiberInfo) {
	describe := func() error {
		for _, f := range c.sched.allFibers() {
			infos = append(infos, f.describe())
		}
		return nil
	}
	if c.OnLoop() {
		_ = describe()
		return infos
	}
	timer := time.NewTimer(fibersTimeout)
	defer timer.Stop()
	if err := c.doOffLoop(describe, timer.C); err != nil {
		return c.describeFibersOffLoop()
	}
	return infos
}

func (f *Fiber) describe() FiberInfo {
	s, co := &f.c.sched, f.co
	info := FiberInfo{Name: f.displayName(co), Priority: f.priority, State: "ready", For: s.queueClock - f.readySince}
	switch {
	case co == nil:
		return info
	case co == s.running:
		info.State, info.For = "running", 0
	case co.wait.isParked():
		info.State, info.For = co.wait.reason.String(), s.queueClock-co.wait.since
	}
	if f.c.ownership.inRun {
		info.Stack = trimStack(stall.StackOf(s.pool.set.Callers(&co.Coroutine))).String()
	}
	return info
}

// displayName returns the name of f, which runs on co if that is not nil. Any
// goroutine may call it.
func (f *Fiber) displayName(co *coroutine) string {
	if co != nil {
		if name := co.debugInfo.name.Load(); name != nil {
			return *name
		}
	}
	if name := f.name.Load(); name != nil {
		return (*name)()
	}
	return f.body.funcName()
}

func funcName[F func() | func() error | funcBody](fn F) string {
	return runtime.FuncForPC(reflect.ValueOf(fn).Pointer()).Name()
}

// formatFibers is Fibers for an error's text.
func (c *Context) formatFibers() string {
	const maxFibers = 100
	var text strings.Builder
	for i, f := range c.sched.allFibers() {
		if i == maxFibers {
			fmt.Fprintf(&text, "\n... and %d more", c.sched.fiberCount-maxFibers)
			break
		}
		fmt.Fprintf(&text, "\n%v", f.describe())
	}
	return text.String()
}

// checkDeadlock returns the result of Run once isAlive is false.
func (c *Context) checkDeadlock() error {
	if c.sched.fiberCount == 0 {
		return nil
	}
	return fmt.Errorf("%w: nothing can wake the parked fibers (if a post will, take a Hold)%s", ErrDeadlock, c.formatFibers())
}

// A waitReason says what a fiber waits for: one of the constants, or a descriptor
// and an event.
type waitReason uint64

const (
	notWaiting waitReason = iota
	noFiber               // the coroutine is idle
	inSleep
	inPark
	inFiberWait
	inGroup
	inChanSend
	inChanRecv
	inSelect
	inSemaphore
	inCondWait
	inOffload
	inTaskValue
	inRecv
	inSend
	inCallOn
)

var reasonNames = [...]string{
	notWaiting: "ready", inSleep: "Sleep", inPark: "Park", inFiberWait: "Fiber.Wait", inGroup: "Group",
	inChanSend: "Chan.Send", inChanRecv: "Chan.Recv", inSelect: "Select", inSemaphore: "Semaphore.Do",
	inCondWait: "Cond.Wait", inOffload: "Offload", inTaskValue: "Task.Value", inRecv: "Recv", inSend: "Send", inCallOn: "CallOn",
}

func makeFDWaitReason(fd int32, ev Event) waitReason { return waitReason(ev)<<32 | waitReason(fd) }

func (r waitReason) String() string {
	if ev := Event(r >> 32); ev != 0 {
		return fmt.Sprintf("fd %d %v", int32(r), ev)
	}
	return reasonNames[r]
}

// debugInfo is the state of a coroutine that other goroutines may read while the
// loop is blocked. An atomic store costs far more than a load, so each field is
// stored only if it changes.
type debugInfo struct {
	fiber      atomic.Pointer[Fiber]
	name       atomic.Pointer[string] // from Context.SetName
	latestWait atomic.Uint64
}

func (s *debugInfo) reason() waitReason { return waitReason(s.latestWait.Load()) }

func (s *debugInfo) setReason(reason waitReason) {
	if s.reason() != reason {
		s.latestWait.Store(uint64(reason))
	}
}

func (s *debugInfo) clearName() {
	if s.name.Load() != nil {
		s.name.Store(nil)
	}
}

// describeFibersOffLoop is Fibers for a caller that cannot acquire the loop.
func (c *Context) describeFibersOffLoop() []FiberInfo {
	infos, running := c.collectDebugInfo()
	if running {
		infos[0].Stack = findOwnerStack(true).String()
	}
	return infos
}

// collectDebugInfo describes the fibers that have started, and reports whether the
// first of them is running.
func (c *Context) collectDebugInfo() (infos []FiberInfo, running bool) {
	pool := &c.sched.pool
	pool.mu.Lock()
	coroutines := slices.Clone(pool.all)
	pool.mu.Unlock()
	owner := c.ownership.goroutine.Load()
	for _, co := range coroutines {
		f := co.debugInfo.fiber.Load()
		ownsLoop := co.goroutine.Load() == owner
		if f == nil || co.debugInfo.reason() == noFiber && !ownsLoop {
			continue
		}
		infos = append(infos, FiberInfo{Name: f.displayName(co), Priority: f.priority, State: co.debugInfo.reason().String()})
		if last := len(infos) - 1; ownsLoop {
			infos[last].State = "running"
			infos[0], infos[last] = infos[last], infos[0]
			running = true
		}
	}
	return infos, running
}

// Function names that identify the role of a goroutine in a stack trace.
const (
	fiberFrame  = "/bartender.(*coroutine).runFiber"
	turnFrame   = "/bartender.(*Context).turn"
	pollFrame   = "/bartender.(*Context).poll"
	switchFrame = "/coro.(*Coroutine).Switch"
)

// findOwnerStack returns the stack of the goroutine that owns a loop, in a
// fiber or else in a callback.
func findOwnerStack(inFiber bool) stall.Stack {
	base := turnFrame
	if inFiber {
		base = fiberFrame
	}
	return trimStack(stall.FindStack(func(s stall.Stack) bool {
		return s.Index(base) >= 0 && s.Index(switchFrame) < 0 && s.Index(pollFrame) < 0
	}))
}

// trimStack drops the frames that only run and park a fiber.
func trimStack(s stall.Stack) stall.Stack {
	if base := s.Index(fiberFrame); base >= 0 {
		s = s[:base]
	}
	return slices.DeleteFunc(s, func(frame runtime.Frame) bool {
		return strings.Contains(frame.Function, "/bartender.(*coroutine).") || strings.HasSuffix(frame.Function, "/bartender.funcBody.run")
	})
}
