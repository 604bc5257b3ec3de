// Package lower translates a type-checked package to package ir, by way of SSA form.
package lower

import (
	"go/ast"
	"go/token"
	"go/types"
	"slices"

	"golang.org/x/tools/go/analysis"
	"golang.org/x/tools/go/ssa"

	"github.com/bartender/bartender/cmd/bartendervet/internal/ir"
)

type packageBuilder struct {
	pass       *analysis.Pass
	locate     func(token.Pos) ir.Position
	calls      map[token.Pos]*ast.CallExpr // by Lparen, which is the position of an ssa.CallCommon
	callees    map[calleeKey]*ir.Callee
	referenced map[string]bool // by ir.Function.Name
}

// BuildPackage translates the functions in files, and the package initializer.
// locate converts a position.
func BuildPackage(pass *analysis.Pass, files []*ast.File, locate func(token.Pos) ir.Position) *ir.Package {
	program := ssa.NewProgram(pass.Fset, 0)
	for _, imported := range pass.Pkg.Imports() {
		program.CreatePackage(imported, nil, nil, true)
	}
	source := program.CreatePackage(pass.Pkg, pass.Files, pass.TypesInfo, false)
	source.Build()

	p := &packageBuilder{pass, locate, map[token.Pos]*ast.CallExpr{}, map[calleeKey]*ir.Callee{}, map[string]bool{}}
	functions := []*ssa.Function{source.Func("init")}
	for _, file := range files {
		for node := range ast.Preorder(file) {
			switch node := node.(type) {
			case *ast.CallExpr:
				p.calls[node.Lparen] = node
			case *ast.FuncDecl:
				if node.Body != nil && node.Name.Name != "_" {
					functions = append(functions, program.FuncValue(pass.TypesInfo.Defs[node.Name].(*types.Func)))
				}
			}
		}
	}
	result := &ir.Package{Path: pass.Pkg.Path()}
	for i := 0; i < len(functions); i++ {
		result.Functions = append(result.Functions, p.buildFunction(functions[i]))
		functions = append(functions, functions[i].AnonFuncs...)
	}
	for _, function := range result.Functions {
		function.IsReferenced = p.referenced[function.Name]
	}
	return result
}

// A registerKey is an SSA value, or the component of a tuple.
type registerKey struct {
	value ssa.Value
	index int
}

type functionBuilder struct {
	*packageBuilder
	source      *ssa.Function
	result      *ir.Function
	registers   map[registerKey]ir.Register
	stepIndexes map[ssa.Instruction]int // of calls, stores and returns
	callsByStep map[int]*ssa.Call
	stores      []memoryAccess
}

func (p *packageBuilder) buildFunction(source *ssa.Function) *ir.Function {
	result := &ir.Function{
		Name:          source.String(),
		DisplayName:   p.describeFunction(source).DisplayName,
		RegisterCount: 1,
		IsLoopCode:    isHandlerSignature(source.Signature) || hasAPIParameter(source.Signature, "Context", "Conn", "Listener"),
		IsHandler:     isHandlerSignature(source.Signature) || hasAPIParameter(source.Signature, "Conn"),
	}
	b := &functionBuilder{packageBuilder: p, source: source, result: result,
		registers: map[registerKey]ir.Register{}, stepIndexes: map[ssa.Instruction]int{}, callsByStep: map[int]*ssa.Call{}}
	for _, parameter := range source.Params {
		result.Parameters = append(result.Parameters, b.getRegister(parameter))
	}
	for _, variable := range source.FreeVars {
		result.FreeVariables = append(result.FreeVariables, b.getRegister(variable))
	}
	for _, block := range source.DomPreorder() {
		firstStep := len(result.Steps)
		for _, instruction := range block.Instrs {
			b.addInstruction(instruction)
		}
		if len(result.Steps) > firstStep && (isInCycle(block) || isRangeBody(source)) {
			for _, step := range result.Steps[firstStep:] {
				step.IsInCycle = true
			}
		}
	}
	b.markHeldLocks()
	b.findStaleWrites()
	b.markViewSources()
	b.addSentViews()
	b.findLateUses()
	return result
}

func (b *functionBuilder) allocateRegister() ir.Register {
	b.result.RegisterCount++
	return ir.Register(b.result.RegisterCount - 1)
}

// getRegister returns the register of value. Each use of a function gets its own, so that
// passing it to fiberhttp.Blocking has no effect on its other uses.
func (b *functionBuilder) getRegister(value ssa.Value) ir.Register {
	switch value := value.(type) {
	case *ssa.Const, *ssa.Builtin:
		return 0
	case *ssa.Function:
		return b.addTemporary(&ir.Step{Op: ir.OpFunction, Callee: b.referenceFunction(value)})
	case *ssa.Global:
		return b.addTemporary(&ir.Step{Op: ir.OpGlobal, Name: value.String()})
	case *ssa.Extract:
		return b.getComponentRegister(value.Tuple, value.Index, value.Type())
	}
	return b.getComponentRegister(value, 0, value.Type())
}

func (b *functionBuilder) getComponentRegister(value ssa.Value, index int, t types.Type) ir.Register {
	key := registerKey{value, index}
	if tuple, ok := t.(*types.Tuple); ok && tuple.Len() > index {
		t = tuple.At(index).Type()
	}
	if b.registers[key] == 0 && isTracked(t) {
		b.registers[key] = b.allocateRegister()
	}
	return b.registers[key]
}

func (b *functionBuilder) getRegisters(values ...ssa.Value) (registers []ir.Register) {
	for _, value := range values {
		registers = append(registers, b.getRegister(value))
	}
	return registers
}

func (b *functionBuilder) addStep(step *ir.Step) { b.result.Steps = append(b.result.Steps, step) }

func (b *functionBuilder) addTemporary(step *ir.Step) ir.Register {
	step.Results = []ir.Register{b.allocateRegister()}
	b.addStep(step)
	return step.Results[0]
}

// addDefinition adds step, which computes value from operands, unless value is not tracked.
func (b *functionBuilder) addDefinition(value ssa.Value, step *ir.Step, operands ...ssa.Value) {
	if register := b.getRegister(value); register != 0 {
		step.Args, step.Results = b.getRegisters(operands...), []ir.Register{register}
		b.addStep(step)
	}
}

func (b *functionBuilder) addFieldAddress(container ssa.Value, index int) ir.Register {
	return b.addTemporary(&ir.Step{Op: ir.OpField, Index: index, Args: b.getRegisters(container)})
}

// addFieldLoad loads a field of container into the component of value that has type t.
func (b *functionBuilder) addFieldLoad(value ssa.Value, component int, t types.Type, container ssa.Value, index int) {
	if register := b.getComponentRegister(value, component, t); register != 0 {
		if tuple, ok := t.(*types.Tuple); ok {
			t = tuple.At(component).Type()
		}
		address := b.addFieldAddress(container, index)
		b.addStep(&ir.Step{Op: ir.OpLoad, Args: []ir.Register{address}, Results: []ir.Register{register}, IsStruct: isStruct(t)})
	}
}

func (b *functionBuilder) addStore(instruction ssa.Instruction, address ir.Register, value ssa.Value) {
	b.addStep(&ir.Step{Op: ir.OpStore, Args: []ir.Register{address, b.getRegister(value)}, Position: b.locate(instruction.Pos())})
	b.stepIndexes[instruction] = len(b.result.Steps) - 1
	access, _ := describeWrite(instruction)
	b.stores = append(b.stores, access)
}

func (b *functionBuilder) addInstruction(instruction ssa.Instruction) {
	switch v := instruction.(type) {
	case *ssa.Alloc, *ssa.MakeSlice, *ssa.MakeMap:
		b.addDefinition(v.(ssa.Value), &ir.Step{Op: ir.OpAlloc})
	case *ssa.MakeChan:
		capacity, isConstant := v.Size.(*ssa.Const)
		b.addDefinition(v, &ir.Step{Op: ir.OpAlloc, IsBuffered: !isConstant || capacity.Int64() > 0, HasFreeSlot: !isConstant || capacity.Int64() == 1})
	case *ssa.MakeClosure:
		function := v.Fn.(*ssa.Function)
		b.addDefinition(v, &ir.Step{Op: ir.OpFunction, Callee: b.referenceFunction(function), IsBound: function.Parent() == nil}, v.Bindings...)
	case *ssa.MakeInterface:
		b.addDefinition(v, &ir.Step{Op: ir.OpBox, Name: v.X.Type().String(), Methods: b.listMethods(v.X.Type(), v.Type()), Position: b.locate(v.X.Pos())}, v.X)
	case *ssa.TypeAssert:
		if types.IsInterface(v.AssertedType) {
			b.addDefinition(v, &ir.Step{Op: ir.OpCopy}, v.X)
		} else {
			b.addDefinition(v, &ir.Step{Op: ir.OpUnbox, Name: v.AssertedType.String()}, v.X)
		}
	case *ssa.Phi:
		b.addDefinition(v, &ir.Step{Op: ir.OpCopy}, v.Edges...)
	case *ssa.ChangeType, *ssa.ChangeInterface, *ssa.Slice:
		b.addDefinition(v.(ssa.Value), &ir.Step{Op: ir.OpCopy}, *v.Operands(nil)[0])
	case *ssa.FieldAddr:
		b.addDefinition(v, &ir.Step{Op: ir.OpField, Index: v.Field}, v.X)
	case *ssa.IndexAddr:
		b.addDefinition(v, &ir.Step{Op: ir.OpField, Index: ir.ElementIndex}, v.X)
	case *ssa.Field:
		b.addFieldLoad(v, 0, v.Type(), v.X, v.Field)
	case *ssa.Index:
		b.addFieldLoad(v, 0, v.Type(), v.X, ir.ElementIndex)
	case *ssa.Lookup:
		b.addFieldLoad(v, 0, v.Type(), v.X, ir.ElementIndex)
	case *ssa.Next:
		b.addFieldLoad(v, 2, v.Type(), v.Iter.(*ssa.Range).X, ir.ElementIndex)
	case *ssa.Store:
		b.addStore(v, b.getRegister(v.Addr), v.Val)
	case *ssa.MapUpdate:
		b.addStore(v, b.addFieldAddress(v.Map, ir.ElementIndex), v.Value)
	case *ssa.UnOp:
		if v.Op == token.MUL && isRequestBody(v.X) && b.listStores(formatPath(v.X)) == nil {
			b.addDefinition(v, &ir.Step{Op: ir.OpRequestBody}, v.X)
		} else if v.Op == token.MUL {
			b.addDefinition(v, &ir.Step{Op: ir.OpLoad, IsStruct: isStruct(v.Type())}, v.X)
		} else if v.Op == token.ARROW {
			b.addReceive(v)
		}
	case *ssa.Send:
		b.addSend(v)
	case *ssa.Select:
		b.addSelect(v)
	case *ssa.Return:
		b.addStep(&ir.Step{Op: ir.OpReturn, Args: b.getRegisters(v.Results...)})
		b.stepIndexes[v] = len(b.result.Steps) - 1
	case ssa.CallInstruction:
		b.addCall(v)
	}
}

func (b *functionBuilder) addCall(instruction ssa.CallInstruction) {
	call, value := instruction.Common(), instruction.Value()
	if builtin, ok := call.Value.(*ssa.Builtin); ok {
		if builtin.Name() == "append" && value != nil {
			b.addDefinition(value, &ir.Step{Op: ir.OpCopy}, call.Args...)
		}
		return
	}
	step := &ir.Step{Op: ir.OpCall, Callee: b.describeCall(call), Position: b.locate(instruction.Pos())}
	if syntax := b.calls[call.Pos()]; syntax != nil {
		step.Position = b.locate(syntax.Pos())
		step.Position.IsSilenced = step.Position.IsSilenced || b.locate(syntax.Lparen).IsSilenced
	}
	step.Args = b.getRegisters(listArguments(call)...)
	_, step.IsGo = instruction.(*ssa.Go)
	if len(call.Args) == 1 {
		closure, ok := call.Args[0].(*ssa.MakeClosure)
		step.IsRange = ok && isRangeBody(closure.Fn.(*ssa.Function))
	}
	if value != nil {
		for index := range call.Signature().Results().Len() {
			step.Results = append(step.Results, b.getComponentRegister(value, index, value.Type()))
		}
	}
	if callee := step.Callee; callee != nil && callee.Contract != nil && !step.IsGo {
		b.result.NeedsFiber = b.result.NeedsFiber || callee.Contract.NeedsFiber
		b.result.TestsLoop = b.result.TestsLoop || callee.MethodName == "OnLoop"
	}
	b.addStep(step)
	b.stepIndexes[instruction] = len(b.result.Steps) - 1
	b.callsByStep[len(b.result.Steps)-1] = value
}

// listArguments returns the values for Step.Args.
func listArguments(call *ssa.CallCommon) []ssa.Value {
	if _, isStatic := call.Value.(*ssa.Function); isStatic {
		return call.Args
	}
	return slices.Concat([]ssa.Value{call.Value}, call.Args)
}

// isRequestBody reports whether address is that of the Body field of an http.Request.
func isRequestBody(address ssa.Value) bool {
	field, ok := address.(*ssa.FieldAddr)
	if !ok {
		return false
	}
	path, name := getTypeName(field.X.Type())
	return path == "net/http" && name == "Request" && field.Type().String() == "*io.ReadCloser"
}

func isRangeBody(function *ssa.Function) bool {
	_, ok := function.Syntax().(*ast.RangeStmt)
	return ok
}

// isTracked reports whether a value of type t can refer to a function or to shared state.
func isTracked(t types.Type) bool {
	_, isBasic := t.Underlying().(*types.Basic)
	return !isBasic && t != types.Universe.Lookup("error").Type()
}

func isStruct(t types.Type) bool {
	switch t.Underlying().(type) {
	case *types.Struct, *types.Array:
		return true
	}
	return false
}
