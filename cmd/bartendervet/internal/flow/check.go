package flow

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/bartender/bartender/cmd/bartendervet/internal/contract"
	"github.com/bartender/bartender/cmd/bartendervet/internal/ir"
)

// The names of the checks, which are the categories of their diagnostics.
const (
	CheckBlocking  = "blocking"
	CheckLock      = "lock"
	CheckView      = "view"
	CheckGoroutine = "goroutine"
	CheckStale     = "stale"
)

// A Finding is one mistake.
type Finding struct {
	Position ir.Position
	Check    string
	Message  string
	// IsFiberSleep is whether Position is a call of time.Sleep in a function that runs only in fibers.
	IsFiberSleep bool
}

// A Key identifies the findings of one check on one line. Only the first is reported.
type Key struct {
	File, Check string
	Line        int
}

// GetKey returns the Key of f.
func (f Finding) GetKey() Key { return Key{f.Position.File, f.Check, f.Position.Line} }

// An activation is a fiber, callback or goroutine: a root frame and the frames that it calls.
type activation struct {
	root         *frame
	frames       []*frame
	contains     map[*frame]bool
	isEntryPoint map[*frame]bool // it is the root, or the target of an indirect call
}

type checker struct {
	*program
	activations    []*activation
	isRepeated     map[*frame]bool // it can run more than once
	viewParameters map[*frame]int  // the index of the parameter of a root that is a view
	modes          map[*ir.Function][]contract.Mode
	writers        map[*object][]*frame // the roots on the loop that store to each shared variable
	findings       map[Key]Finding
}

// Check returns the findings that follow from the last of packages, in the order of their
// positions. The others are its dependencies in the user's module, and can contain findings too.
func Check(packages []*ir.Package) (findings []Finding) {
	c := &checker{program: interpret(packages), modes: map[*ir.Function][]contract.Mode{},
		isRepeated: map[*frame]bool{}, viewParameters: map[*frame]int{},
		writers: map[*object][]*frame{}, findings: map[Key]Finding{}}
	c.findActivations()
	for _, a := range c.activations {
		c.checkEffects(a)
		if a.root.mode.IsOnLoop() {
			c.checkViews(a)
		}
		if a.root.mode.IsFiber() {
			c.checkLocks(a)
			c.checkStaleWrites(a)
		}
	}
	for _, finding := range c.findings {
		findings = append(findings, finding)
	}
	slices.SortFunc(findings, func(a, b Finding) int {
		return cmp.Or(cmp.Compare(a.Position.File, b.Position.File), a.Position.Line-b.Position.Line, cmp.Compare(a.Check, b.Check))
	})
	return findings
}

func (c *checker) report(finding Finding) {
	if _, isDuplicate := c.findings[finding.GetKey()]; !isDuplicate && !finding.Position.IsSilenced && finding.Position.Line > 0 {
		c.findings[finding.GetKey()] = finding
	}
}

func (c *checker) reportf(position ir.Position, check, format string, args ...any) {
	c.report(Finding{Position: position, Check: check, Message: fmt.Sprintf(format, args...)})
}

func (c *checker) findActivations() {
	isRoot := map[*frame]bool{}
	addRoot := func(root *frame) {
		if !isRoot[root] {
			isRoot[root] = true
			c.activations = append(c.activations, collectFrames(root))
		}
	}
	var visit func(f *frame, isRepeated bool)
	visit = func(f *frame, isRepeated bool) {
		if wasRepeated, isVisited := c.isRepeated[f]; isVisited && (wasRepeated || !isRepeated) {
			return
		}
		c.isRepeated[f] = isRepeated
		for _, e := range f.edges {
			if e.kind == edgeSpawn {
				addRoot(e.target)
				c.recordViewParameter(e)
			}
			visit(e.target, isRepeated || e.isRepeated || f.function.Steps[e.stepIndex].IsInCycle)
		}
	}
	for _, entry := range c.entries {
		addRoot(entry)
		visit(entry, entry.function.IsHandler)
	}
	for _, a := range c.activations {
		for _, f := range a.frames {
			if !slices.Contains(c.modes[f.function], f.mode) {
				c.modes[f.function] = append(c.modes[f.function], f.mode)
			}
			c.recordWrites(a, f)
			f.effects = slices.DeleteFunc(f.effects, func(e effect) bool { return c.fitsInBuffer(f, e) })
		}
	}
}

// fitsInBuffer reports whether e, an effect of f, is a send on a channel whose capacity is taken
// to be sufficient: a channel for results, or one that does not outlive the calls of f.
func (c *checker) fitsInBuffer(f *frame, e effect) bool {
	return slices.ContainsFunc(e.buffers, func(channel *object) bool {
		return channel.step.HasFreeSlot || !c.isRepeated[f] || !c.isCreatedOnce(channel)
	})
}

func (a *activation) hasEffect(predicate func(effect) bool) bool {
	return slices.ContainsFunc(a.frames, func(f *frame) bool { return slices.ContainsFunc(f.effects, predicate) })
}

func collectFrames(root *frame) *activation {
	a := &activation{root: root, frames: []*frame{root}, contains: map[*frame]bool{root: true}, isEntryPoint: map[*frame]bool{root: true}}
	for i := 0; i < len(a.frames); i++ {
		if a.frames[i].function.TestsLoop {
			continue // which of its calls are made in this Mode is unknown
		}
		for _, e := range a.frames[i].edges {
			if e.kind == edgeIndirect {
				a.isEntryPoint[e.target] = true
			}
			if e.kind != edgeSpawn && !a.contains[e.target] {
				a.contains[e.target] = true
				a.frames = append(a.frames, e.target)
			}
		}
	}
	return a
}

// A search finds a chain of calls to an effect.
type search struct {
	isTarget func(effect) bool
	follows  func(edge) bool
}

// A trace is the result of a search.
type trace struct {
	effect effect
	chain  []string
}

func (t *trace) formatChain() string { return strings.Join(t.chain, " → ") }

// findTraces returns the first trace for each step of f that has one, by step index.
func (s search) findTraces(f *frame) map[int]*trace {
	traces := map[int]*trace{}
	for _, e := range f.effects {
		if !e.isSpawned && traces[e.stepIndex] == nil && s.isTarget(e) {
			traces[e.stepIndex] = &trace{e, e.chain}
		}
	}
	for _, e := range f.edges {
		if traces[e.stepIndex] == nil {
			if t := s.followEdge(e, map[*frame]bool{f: true}); t != nil {
				traces[e.stepIndex] = t
			}
		}
	}
	return traces
}

// followEdge returns a trace that begins with call and has no silenced step, or nil.
func (s search) followEdge(call edge, visited map[*frame]bool) (t *trace) {
	f := call.target
	if call.kind == edgeSpawn || visited[f] || f.function.TestsLoop || !s.follows(call) {
		return nil
	}
	visited[f] = true
	for _, e := range f.effects {
		if !e.isSpawned && s.isTarget(e) && !f.function.Steps[e.stepIndex].Position.IsSilenced {
			return &trace{e, slices.Concat([]string{f.function.DisplayName}, e.chain)}
		}
	}
	for _, e := range f.edges {
		if !f.function.Steps[e.stepIndex].Position.IsSilenced {
			if t := s.followEdge(e, visited); t != nil {
				return &trace{t.effect, slices.Concat([]string{f.function.DisplayName}, t.chain)}
			}
		}
	}
	return nil
}

func isDirect(e edge) bool { return e.kind == edgeDirect }

var (
	blockingSearch = search{
		isTarget: func(e effect) bool { return e.advice != "" && e.mode.IsOnLoop() && e.origin == nil },
		follows:  func(e edge) bool { return isDirect(e) && !e.target.function.IsLoopCode },
	}
	wrongModeSearch = search{
		isTarget: func(e effect) bool {
			return e.mode == contract.Goroutine && e.contract.IsLoopOnly || e.mode == contract.Callback && e.contract.NeedsFiber
		},
		follows: isDirect,
	}
	waitSearch = search{
		isTarget: func(e effect) bool { return e.contract.CanWait },
		follows:  func(edge) bool { return true },
	}
)

// checkEffects reports the calls that block the loop, and those that do not work in their Mode.
func (c *checker) checkEffects(a *activation) {
	// A goroutine that creates or runs a loop may make loop-only calls between the runs.
	drivesLoop := a.root.mode == contract.Goroutine && a.hasEffect(func(e effect) bool { return e.contract.DrivesLoop && !e.isSpawned })
	for _, f := range a.frames {
		if f.function.TestsLoop {
			continue
		}
		for _, e := range f.effects {
			switch step, t := f.function.Steps[e.stepIndex], (&trace{e, e.chain}); {
			case e.origin != nil && e.mode.IsOnLoop():
				c.reportBlocking(f, e.origin, t)
			case e.isSpawned && blockingSearch.isTarget(e):
				c.reportBlocking(f, step, t)
			case e.isSpawned && wrongModeSearch.isTarget(e):
				c.reportWrongMode(step, t)
			}
		}
		if f.mode.IsOnLoop() && (a.isEntryPoint[f] || f.function.IsLoopCode) {
			forEachTrace(f, blockingSearch, func(step *ir.Step, t *trace) { c.reportBlocking(f, step, t) })
		}
		if a.isEntryPoint[f] && !drivesLoop && (f.mode == contract.Goroutine || f.mode == contract.Callback) {
			forEachTrace(f, wrongModeSearch, func(step *ir.Step, t *trace) {
				// A declared function can have callers on the loop too, so the go statement is the mistake.
				if site := f.sites[0]; f == a.root && site != nil && site.IsGo && !step.Position.IsSilenced && f.function.DisplayName != ir.LiteralName {
					step, t.chain = site, slices.Concat([]string{f.function.DisplayName}, t.chain)
				}
				c.reportWrongMode(step, t)
			})
		}
	}
}

// forEachTrace calls visit for each step of f for which s finds a trace, in order.
func forEachTrace(f *frame, s search, visit func(*ir.Step, *trace)) {
	traces := s.findTraces(f)
	for index, step := range f.function.Steps {
		if t := traces[index]; t != nil {
			visit(step, t)
		}
	}
}

func (c *checker) reportBlocking(f *frame, step *ir.Step, t *trace) {
	isSleep, advice := step.Callee != nil && step.Callee.Name == "time.Sleep", t.effect.advice
	if t.effect.mode == contract.Callback {
		advice = "this is a callback, so start a fiber with Context.Go, and there " + advice
	}
	c.report(Finding{
		Position:     step.Position,
		Check:        CheckBlocking,
		Message:      fmt.Sprintf("%s blocks the loop; %s", t.formatChain(), advice),
		IsFiberSleep: isSleep && !slices.ContainsFunc(c.modes[f.function], func(mode contract.Mode) bool { return !mode.IsFiber() }),
	})
}

func (c *checker) reportWrongMode(step *ir.Step, t *trace) {
	if t.effect.mode == contract.Callback {
		c.reportf(step.Position, CheckGoroutine, "%s needs a fiber, but is called in a callback; start a fiber with Context.Go", t.formatChain())
	} else {
		c.reportf(step.Position, CheckGoroutine, "%s works only on the loop, but is called on another goroutine; use Context.Call or Context.Post", t.formatChain())
	}
}

func isOnceCall(step *ir.Step) bool {
	return step.Op == ir.OpCall && step.Callee != nil && step.Callee.Name == "(*sync.Once).Do"
}

func (c *checker) checkLocks(a *activation) {
	for _, f := range a.frames {
		if f.function.TestsLoop || !slices.ContainsFunc(f.function.Steps, func(step *ir.Step) bool { return step.HeldLock != "" || isOnceCall(step) }) {
			continue
		}
		forEachTrace(f, waitSearch, func(step *ir.Step, t *trace) {
			if step.HeldLock != "" {
				c.reportf(step.Position, CheckLock, "%s is held while %s can wait, so another fiber that locks it deadlocks the loop; unlock it first, or use bartender.Semaphore", step.HeldLock, t.formatChain())
			} else if isOnceCall(step) {
				c.reportf(step.Position, CheckLock, "sync.Once is locked while %s can wait, so another fiber that calls Do deadlocks the loop; test a flag inside bartender.Semaphore.Do", t.formatChain())
			}
		})
	}
}
