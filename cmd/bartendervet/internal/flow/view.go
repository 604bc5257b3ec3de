package flow

import (
	"regexp"
	"slices"

	"github.com/bartender/bartender/cmd/bartendervet/internal/contract"
	"github.com/bartender/bartender/cmd/bartendervet/internal/ir"
)

const adviceClone = "copy it with bytes.Clone"

// joinCalls matches the calls with which a function can wait, before its next read, for the code
// that it has passed a view to.
var joinCalls = regexp.MustCompile(`\.(Wait|Recv|Task\.Value)$`)

// A view is a slice of a connection's input buffer.
type view struct {
	origin      string    // a description, for messages
	connections objectSet // nil for the argument of a handler
}

// A viewTracker contains the sources that are views in the frames of one activation.
type viewTracker struct {
	*activation
	views      map[viewKey]*view
	hasChanged bool
}

type viewKey struct {
	frame  *frame
	source ir.Source
}

func (t *viewTracker) addView(f *frame, source ir.Source, v *view) {
	if key := (viewKey{f, source}); v != nil && t.views[key] == nil {
		t.views[key], t.hasChanged = v, true
	}
}

// findView returns the view that the argument index of step can share its bytes with, or nil.
func (t *viewTracker) findView(f *frame, step *ir.Step, index int) *view {
	if index < len(step.Sources) {
		for _, source := range step.Sources[index] {
			if v := t.views[viewKey{f, source}]; v != nil {
				return v
			}
		}
	}
	return nil
}

// propagate marks the results of f's calls that are views, and the parameters that f passes views to.
func (t *viewTracker) propagate(f *frame) {
	for _, e := range f.effects {
		// The results of a step such as io.ReadAll are not those of the calls that it makes.
		if callee := f.function.Steps[e.stepIndex].Callee; e.contract.ReturnsView && !e.isSpawned && (callee == nil || callee.Contract != nil || callee.IsAbstract) {
			t.addView(f, ir.Source{Step: e.stepIndex, Index: e.contract.ViewResult}, &view{"the view from " + e.chain[0], e.receivers})
		}
	}
	for _, e := range f.edges {
		if e.kind == edgeSpawn || !e.hasSources {
			continue
		}
		step := f.function.Steps[e.stepIndex]
		for i := range step.Sources {
			t.addView(e.target, ir.Source{Step: ir.ParameterStep, Index: i + e.sourceOffset}, t.findView(f, step, i))
		}
		for _, exit := range e.target.function.Steps {
			for i := 0; exit.Op == ir.OpReturn && i < len(exit.Sources); i++ {
				t.addView(f, ir.Source{Step: e.stepIndex, Index: i}, t.findView(e.target, exit, i))
			}
		}
	}
}

func (c *checker) checkViews(a *activation) {
	t := &viewTracker{activation: a, views: map[viewKey]*view{}}
	if index, ok := c.viewParameters[a.root]; ok {
		t.addView(a.root, ir.Source{Step: ir.ParameterStep, Index: index}, &view{origin: "the message slice of a handler"})
	}
	for t.hasChanged = true; t.hasChanged; {
		t.hasChanged = false
		for _, f := range a.frames {
			t.propagate(f)
		}
	}
	if len(t.views) == 0 || a.hasEffect(func(e effect) bool { return e.contract.RetainsView }) {
		return
	}
	for _, f := range a.frames {
		c.checkViewStores(t, f)
		c.checkViewTransfers(t, f)
		c.checkLateUses(t, f)
	}
}

// checkViewStores reports the views that f stores in a variable that outlives the activation.
func (c *checker) checkViewStores(t *viewTracker, f *frame) {
	for _, step := range f.function.Steps {
		if step.Op != ir.OpStore || step.IsOverwritten {
			continue
		}
		if v := t.findView(f, step, 1); v != nil && f.registers[step.Args[0]].matchAll(func(address *object) bool { return c.outlivesView(t.activation, address, v) }) {
			c.reportf(step.Position, CheckView, "%s is stored beyond its lifetime, and later input overwrites it; %s", v.origin, adviceClone)
		}
	}
}

// outlivesView reports whether the variable at address is still in use after v has expired. The
// state of one connection often has a field for the current line, so only a message, which expires
// when its handler returns, is reported there.
func (c *checker) outlivesView(a *activation, address *object, v *view) bool {
	if v.connections == nil {
		return a.isShared(address) || address.kind == kindPlaceholder
	}
	return a.isShared(address) && c.isCreatedOnce(address)
}

// checkViewTransfers reports the views that f passes to code that runs later.
func (c *checker) checkViewTransfers(t *viewTracker, f *frame) {
	reportArguments := func(stepIndex int, destination string) {
		step := f.function.Steps[stepIndex]
		for i := range step.Sources {
			if v := t.findView(f, step, i); v != nil {
				c.reportf(step.Position, CheckView, "%s is passed to %s, which can use it after it has expired; %s", v.origin, destination, adviceClone)
			}
		}
	}
	if slices.ContainsFunc(f.effects, func(e effect) bool { return joinCalls.MatchString(e.chain[0]) }) {
		return
	}
	for _, e := range f.effects {
		isLaterRead := func(read effect) bool {
			return read.contract.IsRead && (read.stepIndex > e.stepIndex || f.function.Steps[read.stepIndex].IsInCycle)
		}
		// A Group joins its fibers when the function that starts them returns.
		if e.contract.KeepsArguments && (e.chain[0] != "bartender.Group.Go" || slices.ContainsFunc(f.effects, isLaterRead)) {
			reportArguments(e.stepIndex, e.chain[0])
		}
	}
	for index, step := range f.function.Steps {
		switch {
		case step.IsGo:
			reportArguments(index, "a goroutine")
		case step.Op == ir.OpSend:
			reportArguments(index, "the receiver of a channel")
		case step.Callee != nil && step.Callee.Name == "(*sync.Map).Store":
			reportArguments(index, step.Callee.DisplayName)
		}
	}
}

func (c *checker) checkLateUses(t *viewTracker, f *frame) {
	for _, use := range f.function.LateUses {
		v := t.views[viewKey{f, use.Source}]
		if v == nil {
			continue
		}
		reads := search{follows: waitSearch.follows, isTarget: func(e effect) bool {
			return e.contract.IsRead && slices.ContainsFunc(e.receivers, func(o *object) bool { return slices.Contains(v.connections, o) })
		}}.findTraces(f)
		if call := slices.IndexFunc(use.Calls, func(index int) bool { return reads[index] != nil }); call >= 0 {
			c.reportf(use.Position, CheckView, "%s at line %d is used after %s at line %d has expired it; %s", v.origin, f.function.Steps[use.Source.Step].Position.Line,
				reads[use.Calls[call]].formatChain(), f.function.Steps[use.Calls[call]].Position.Line, adviceClone)
		}
	}
}

// recordViewParameter records whether the target of e receives a view from Bartender.
func (c *checker) recordViewParameter(e edge) {
	if e.viewParameter != contract.NoView {
		c.viewParameters[e.target] = e.viewParameter
	}
}
