// Package flow determines where each function runs, and reports the findings.
//
// It interprets the user's packages over sets of abstract objects until nothing changes: a
// flow-insensitive points-to analysis, with a frame for each function, Mode and recent call sites.
// Calls into other modules are modelled, not entered. Each pass records the calls and effects of
// every frame, and the checks traverse those of the last pass.
package flow

import (
	"slices"

	"github.com/bartender/bartender/cmd/bartendervet/internal/contract"
	"github.com/bartender/bartender/cmd/bartendervet/internal/ir"
)

const (
	// contextDepth is the number of call sites that distinguish the frames of a call that passes a
	// function or an interface. It keeps apart the closures that go through the same helpers.
	contextDepth = 6
	// shallowContextDepth is the number for every other call.
	shallowContextDepth = 2
	// maxFrameCount bounds time and memory. Calls that need a further frame have unknown targets.
	maxFrameCount = 100_000
	// maxParameterObjects bounds the objects of a parameter. Further arguments count as unknown.
	maxParameterObjects = 32
	// maxRegisterObjects is the bound for other values, such as an entry of a command table.
	maxRegisterObjects = 256
)

type program struct {
	functions map[string]*ir.Function
	globals   map[string]*object
	models    map[string]model // by ir.Callee.Name
	routers   map[routerKey]*object
	unknown   *object
	frames    map[frameKey]*frame
	closures  map[*ir.Function]*object // the latest for each literal
	isEntered map[*ir.Function]bool
	entries   []*frame // the frames that have no known caller

	pass       int
	hasChanged bool // a set has grown in this pass
}

type frameKey struct {
	function *ir.Function
	closure  *object
	mode     contract.Mode
	sites    [contextDepth]*ir.Step // the latest is first
	router   *object                // that applies this middleware
}

// A frame stands for the calls of a function that have the same frameKey.
type frame struct {
	frameKey
	registers []objectSet
	results   []objectSet
	objects   map[objectKey]*object
	pass      int // in which it last ran

	edges   []edge
	effects []effect
}

type objectKey struct {
	step  *ir.Step
	kind  objectKind
	index int
}

type edgeKind uint8

const (
	edgeDirect   edgeKind = iota // a call of a named function or method
	edgeIndirect                 // a call of a function value or a handler
	edgeSpawn                    // the target runs in another fiber, callback or goroutine
)

// An edge is a call from the step with index stepIndex to a function of the user's.
type edge struct {
	stepIndex     int
	target        *frame
	kind          edgeKind
	isRepeated    bool
	viewParameter int // index in the target's parameters, or contract.NoView
	sourceOffset  int // Step.Sources[i] describes the target's parameter i+sourceOffset
	hasSources    bool
}

// An effect is a channel operation, or a call of a function outside the user's module.
type effect struct {
	stepIndex int
	mode      contract.Mode
	isSpawned bool     // the callee itself is the function of a new fiber, callback or goroutine
	chain     []string // the callee's name, and then the calls to the operation that blocks
	advice    string   // empty unless it blocks
	contract  contract.Contract
	receivers objectSet
	buffers   objectSet // for a send, the buffered channels that it can be on
	origin    *ir.Step  // that created a handler which blocks; the finding is there
}

// interpret runs the functions of the last of packages, and all that they can call.
func interpret(packages []*ir.Package) *program {
	p := &program{
		functions: map[string]*ir.Function{},
		globals:   map[string]*object{},
		models:    map[string]model{},
		routers:   map[routerKey]*object{},
		unknown:   &object{kind: kindUnknown},
		frames:    map[frameKey]*frame{},
		closures:  map[*ir.Function]*object{},
		isEntered: map[*ir.Function]bool{},
	}
	for _, pkg := range packages {
		for _, function := range pkg.Functions {
			p.functions[function.Name] = function
		}
	}
	for _, pkg := range packages {
		p.addEntry(pkg.Functions[0]) // the initializer
	}
	functions := packages[len(packages)-1].Functions
	// A function becomes an entry only if no call reaches it, since its arguments are then unknown.
	for _, isReferenced := range []bool{false, true} {
		for _, function := range functions {
			if function.IsReferenced == isReferenced && !p.isEntered[function] {
				p.addEntry(function)
			}
		}
		p.runToFixedPoint()
	}
	return p
}

func (p *program) addEntry(function *ir.Function) {
	key := frameKey{function: function, closure: p.closures[function]}
	if function.NeedsFiber && !function.TestsLoop {
		key.mode = contract.Fiber
	}
	entry := p.getFrame(key)
	if entry == nil {
		return
	}
	for _, parameter := range function.Parameters {
		p.assign(entry, parameter, objectSet{{kind: kindPlaceholder, owner: entry}})
	}
	p.entries = append(p.entries, entry)
	p.runFrame(entry)
}

func (p *program) runToFixedPoint() {
	for p.hasChanged = true; p.hasChanged; {
		p.hasChanged = false
		p.pass++
		for _, entry := range p.entries {
			p.runFrame(entry)
		}
	}
}

// getFrame returns the frame for key, or nil if it would exceed maxFrameCount.
func (p *program) getFrame(key frameKey) *frame {
	if p.frames[key] == nil && len(p.frames) < maxFrameCount {
		p.frames[key] = &frame{frameKey: key, registers: make([]objectSet, key.function.RegisterCount), pass: -1}
		p.isEntered[key.function] = true
	}
	return p.frames[key]
}

func (p *program) assign(f *frame, register ir.Register, values objectSet) {
	p.assignBounded(f, register, values, maxRegisterObjects)
}

// assignBounded adds values to register. Once that has limit objects, it adds only p.unknown.
func (p *program) assignBounded(f *frame, register ir.Register, values objectSet, limit int) {
	if register == 0 {
		return
	}
	set := &f.registers[register]
	if len(*set) > limit {
		return
	}
	p.insert(set, values[:min(len(values), limit+1)]...)
	if len(*set) > limit {
		*set = append((*set)[:limit], p.unknown)
	}
}

// getObject returns the object that step creates in f.
func (f *frame) getObject(step *ir.Step, kind objectKind, index int) *object {
	key := objectKey{step, kind, index}
	if f.objects[key] == nil {
		if f.objects == nil {
			f.objects = map[objectKey]*object{}
		}
		f.objects[key] = &object{kind: kind, owner: f, step: step, isCreatedInCycle: step != nil && step.IsInCycle}
	}
	return f.objects[key]
}

// runFrame runs the steps of f, once in each pass.
func (p *program) runFrame(f *frame) {
	if f.pass == p.pass {
		return
	}
	f.pass, f.edges, f.effects = p.pass, f.edges[:0], f.effects[:0]
	if f.closure != nil {
		for i, variable := range f.function.FreeVariables {
			p.assign(f, variable, *f.closure.bindings[i])
		}
	}
	for index, step := range f.function.Steps {
		switch step.Op {
		case ir.OpStore:
			for _, address := range f.registers[step.Args[0]] {
				if address.kind == kindVariable || address.kind == kindPlaceholder {
					p.insert(&address.content, f.registers[step.Args[1]]...)
				}
			}
		case ir.OpReturn:
			if f.results == nil {
				f.results = make([]objectSet, len(step.Args))
			}
			for i, register := range step.Args {
				p.insert(&f.results[i], f.registers[register]...)
			}
		case ir.OpChannel:
			e := effect{stepIndex: index, mode: f.mode, chain: []string{step.Name}, advice: step.Advice}
			if step.Args != nil && !step.IsInCycle {
				e.buffers = slices.DeleteFunc(slices.Clone(f.registers[step.Args[0]]), func(o *object) bool { return o.step == nil || !o.step.IsBuffered })
			}
			f.effects = append(f.effects, e)
		case ir.OpSend: // only checkViews uses it
		case ir.OpCall:
			p.runCall(f, index)
		default:
			p.assign(f, step.Results[0], p.evaluate(f, step))
		}
	}
}

// evaluate returns the result of a step that has no effect.
func (p *program) evaluate(f *frame, step *ir.Step) (values objectSet) {
	switch step.Op {
	case ir.OpAlloc:
		return objectSet{f.getObject(step, kindVariable, 0)}
	case ir.OpGlobal:
		return objectSet{p.getGlobal(step.Name)}
	case ir.OpFunction:
		function := f.getObject(step, kindFunction, 0)
		if function.callee == nil {
			function.callee = step.Callee
			for _, register := range step.Args {
				function.bindings = append(function.bindings, &f.registers[register])
			}
			if body := p.functions[step.Callee.Name]; body != nil && len(body.FreeVariables) > 0 {
				p.closures[body] = function
			}
		}
		return objectSet{function}
	case ir.OpCopy:
		for _, register := range step.Args {
			values = append(values, f.registers[register]...)
		}
		return values
	case ir.OpField:
		return p.selectField(f.registers[step.Args[0]], step.Index)
	case ir.OpLoad:
		if step.IsStruct {
			return f.registers[step.Args[0]]
		}
		return p.load(f.registers[step.Args[0]])
	case ir.OpRequestBody:
		addresses := f.registers[step.Args[0]]
		if addresses.matchAll(func(address *object) bool { return address.kind == kindPlaceholder }) {
			values = objectSet{f.getObject(step, kindRequestBody, 0)}
		}
		return append(values, p.load(addresses)...)
	case ir.OpBox:
		box := f.getObject(step, kindInterface, 0)
		p.insert(&box.content, f.registers[step.Args[0]]...)
		return objectSet{box}
	case ir.OpUnbox:
		for _, o := range f.registers[step.Args[0]] {
			if o.kind != kindInterface || o.step.Name == step.Name {
				values = append(values, unbox(objectSet{o})...)
			}
		}
		return values
	}
	return objectSet{p.unknown}
}
