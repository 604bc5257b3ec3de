package lower

import (
	"go/token"
	"go/types"
	"regexp"
	"slices"

	"golang.org/x/tools/go/ssa"

	"github.com/bartender/bartender/cmd/bartendervet/internal/ir"
)

// subsliceFunctions matches the standard functions whose results share their first argument's bytes.
var subsliceFunctions = regexp.MustCompile(`^bytes\.((Trim|Cut)\w*|Fields(Func)?|Split(After)?N?|NewReader|NewBuffer)$`)

// markViewSources sets Step.Sources for calls, stores and returns.
func (b *functionBuilder) markViewSources() {
	for instruction, index := range b.stepIndexes {
		var arguments []ssa.Value
		switch v := instruction.(type) {
		case ssa.CallInstruction:
			arguments = listArguments(v.Common())
		case *ssa.Return:
			arguments = v.Results
		default:
			write, _ := describeWrite(v)
			arguments = []ssa.Value{nil, write.value}
			b.result.Steps[index].IsOverwritten = b.isOverwritten(write)
		}
		step := b.result.Steps[index]
		for i, argument := range arguments {
			if sources := b.listSources(argument); sources != nil {
				if step.Sources == nil {
					step.Sources = make([][]ir.Source, len(arguments))
				}
				step.Sources[i] = sources
			}
		}
	}
}

// addSentViews adds an OpSend for each send on a channel of a value that may be a view.
func (b *functionBuilder) addSentViews() {
	addSend := func(value ssa.Value, pos token.Pos) {
		if sources := b.listSources(value); sources != nil {
			b.addStep(&ir.Step{Op: ir.OpSend, Sources: [][]ir.Source{sources}, Position: b.locate(pos)})
		}
	}
	for instruction := range iterateInstructions(b.source) {
		switch v := instruction.(type) {
		case *ssa.Send:
			addSend(v.X, v.Pos())
		case *ssa.Select:
			for _, state := range v.States {
				addSend(state.Send, state.Pos)
			}
		}
	}
}

// isOverwritten reports whether another store to the path of write follows it in the same iteration.
func (b *functionBuilder) isOverwritten(write memoryAccess) bool {
	return slices.ContainsFunc(b.listStores(write.path), func(other memoryAccess) bool {
		block := write.instruction.Block()
		return other.instruction.Pos() > write.instruction.Pos() && block.Dominates(other.instruction.Block())
	})
}

// listSources returns the parameters and call results whose bytes value can share.
func (b *functionBuilder) listSources(value ssa.Value) (sources []ir.Source) {
	visited := map[ssa.Value]bool{}
	var visit func(value ssa.Value)
	visitResult := func(call *ssa.Call, index int) {
		callee := call.Call.StaticCallee()
		switch {
		case getBuiltinName(call) == "append":
			visit(call.Call.Args[0])
			if slice, ok := call.Type().Underlying().(*types.Slice); ok && isTracked(slice.Elem()) {
				visit(call.Call.Args[1])
			}
		case callee != nil && subsliceFunctions.MatchString(callee.String()):
			visit(call.Call.Args[0])
		case getBuiltinName(call) == "":
			sources = append(sources, ir.Source{Step: b.stepIndexes[call], Index: index})
		}
	}
	visit = func(value ssa.Value) {
		if value == nil || visited[value] || !isTracked(value.Type()) {
			return
		}
		visited[value] = true
		switch v := value.(type) {
		case *ssa.Parameter:
			sources = append(sources, ir.Source{Step: ir.ParameterStep, Index: slices.Index(b.source.Params, v)})
		case *ssa.Call:
			visitResult(v, 0)
		case *ssa.Extract:
			if call, ok := v.Tuple.(*ssa.Call); ok {
				visitResult(call, v.Index)
			}
		default:
			for _, operand := range b.listAliasedOperands(value) {
				visit(operand)
			}
		}
	}
	visit(value)
	return sources
}

// listAliasedOperands returns the values whose bytes value can share directly.
func (b *functionBuilder) listAliasedOperands(value ssa.Value) (operands []ssa.Value) {
	switch v := value.(type) {
	case *ssa.Phi:
		return v.Edges
	case *ssa.MakeClosure:
		return v.Bindings
	case *ssa.ChangeType:
		return []ssa.Value{v.X}
	case *ssa.MakeInterface:
		return []ssa.Value{v.X}
	case *ssa.Slice:
		if !isEmptySlice(v) {
			return []ssa.Value{v.X}
		}
	case *ssa.Alloc, *ssa.MakeSlice, *ssa.MakeMap:
		for _, store := range b.listContainerStores(v) {
			operands = append(operands, store.value)
		}
	case *ssa.UnOp:
		if v.Op != token.MUL {
			return nil
		}
		if element, ok := v.X.(*ssa.IndexAddr); ok && isByteSlice(v.Type()) {
			return []ssa.Value{element.X}
		}
		if _, ok := v.X.(*ssa.Alloc); ok {
			return []ssa.Value{v.X}
		}
		if stores := b.listStores(formatPath(v.X)); len(stores) == 1 && isLocalContainer(findContainer(v.X)) {
			return []ssa.Value{stores[0].value}
		}
	}
	return operands
}

// listContainerStores returns the stores into container. It omits a path that is assigned twice,
// because the second assignment can replace a view with a copy.
func (b *functionBuilder) listContainerStores(container ssa.Value) (stores []memoryAccess) {
	for _, store := range b.stores {
		if findContainer(store.address) == container && len(b.listStores(store.path)) == 1 {
			stores = append(stores, store)
		}
	}
	return stores
}

// findContainer returns the variable, slice or map that address is inside.
func findContainer(address ssa.Value) ssa.Value {
	switch v := address.(type) {
	case *ssa.FieldAddr:
		return findContainer(v.X)
	case *ssa.IndexAddr:
		return findContainer(v.X)
	}
	return address
}

func isLocalContainer(value ssa.Value) bool {
	switch value.(type) {
	case *ssa.Alloc, *ssa.MakeSlice, *ssa.MakeMap:
		return true
	}
	return false
}

func isByteSlice(t types.Type) bool {
	slice, ok := t.Underlying().(*types.Slice)
	return ok && types.Identical(slice.Elem(), types.Typ[types.Byte])
}

func isEmptySlice(slice *ssa.Slice) bool {
	high, ok := slice.High.(*ssa.Const)
	return ok && high.Int64() == 0
}

// findLateUses records each use of a possible view that can follow a call on its connection.
func (b *functionBuilder) findLateUses() {
	for instruction := range iterateInstructions(b.source) {
		if write, ok := describeWrite(instruction); ok {
			container := findContainer(write.address)
			if isLocalContainer(container) && len(b.listStores(write.path)) == 1 {
				b.addLateUses(instruction, write.value, container)
			}
		} else if value, ok := instruction.(ssa.Value); ok && !isLocalContainer(value) {
			if _, isTuple := value.Type().(*types.Tuple); !isTuple {
				b.addLateUses(instruction, value, value)
			}
		}
	}
}

// addLateUses records the late uses of holder, which has the bytes of view from start onwards.
func (b *functionBuilder) addLateUses(start ssa.Instruction, view, holder ssa.Value) {
	isRedefinition := func(instruction ssa.Instruction) bool {
		_, isVariable := holder.(*ssa.Alloc)
		return instruction == holder.(ssa.Instruction) || isVariable && instruction == start
	}
	for _, source := range b.listSources(view) {
		var callsByUse map[ssa.Instruction][]int
		for _, call := range b.listCallsOnSameOperand(source, start, isRedefinition) {
			afterCall := findReachable(call, isRedefinition)
			for _, use := range listContentUses(holder) {
				if afterCall[use] && !isRedefinition(use) {
					if callsByUse == nil {
						callsByUse = map[ssa.Instruction][]int{}
					}
					callsByUse[use] = append(callsByUse[use], b.stepIndexes[call])
				}
			}
		}
		for _, use := range listContentUses(holder) {
			if calls := callsByUse[use]; calls != nil {
				b.result.LateUses = append(b.result.LateUses, ir.LateUse{Source: source, Calls: calls, Position: b.locate(findUsePos(use))})
			}
		}
	}
}

// listCallsOnSameOperand returns the calls after start that have a pointer or interface argument in
// common with the call of source, with no new value for that argument in between.
func (b *functionBuilder) listCallsOnSameOperand(source ir.Source, start ssa.Instruction, isBarrier func(ssa.Instruction) bool) (calls []*ssa.Call) {
	sourceCall := b.callsByStep[source.Step]
	if sourceCall == nil || !canContainBytes(sourceCall.Call.Signature().Results().At(source.Index).Type(), 3) {
		return nil
	}
	for _, operand := range listArguments(&sourceCall.Call) {
		if !isTracked(operand.Type()) {
			continue
		}
		path, definitions := formatPath(operand), listPathDefinitions(operand)
		reachable := findReachable(start, func(instruction ssa.Instruction) bool { return isBarrier(instruction) || definitions[instruction] })
		for _, call := range b.listCalls(reachable) {
			if !isBarrier(call) && slices.ContainsFunc(listArguments(&call.Call), func(other ssa.Value) bool { return formatPath(other) == path }) {
				calls = append(calls, call)
			}
		}
	}
	return calls
}

// listPathDefinitions returns the instructions that give the path of value a new meaning.
func listPathDefinitions(value ssa.Value) instructionSet {
	instruction, ok := value.(ssa.Instruction)
	if !ok {
		return instructionSet{}
	}
	_, isField := value.(*ssa.FieldAddr)
	if load, ok := value.(*ssa.UnOp); isField || ok && load.Op == token.MUL {
		return listPathDefinitions(*instruction.Operands(nil)[0])
	}
	return instructionSet{instruction: true}
}

// canContainBytes reports whether t has a []byte within depth levels of nesting.
func canContainBytes(t types.Type, depth int) bool {
	if isByteSlice(t) || depth == 0 {
		return isByteSlice(t)
	}
	switch t := t.Underlying().(type) {
	case *types.Struct:
		return slices.ContainsFunc(slices.Collect(t.Fields()), func(field *types.Var) bool { return canContainBytes(field.Type(), depth-1) })
	case interface{ Elem() types.Type }:
		return canContainBytes(t.Elem(), depth-1)
	}
	return false
}

// listContentUses returns the instructions that can read the bytes of holder or pass them on.
func listContentUses(holder ssa.Value) (uses []ssa.Instruction) {
	if holder.Referrers() == nil {
		return nil
	}
	for _, use := range *holder.Referrers() {
		switch v := use.(type) {
		case *ssa.Phi, *ssa.BinOp, *ssa.FieldAddr, *ssa.Field, *ssa.MapUpdate:
			continue
		case *ssa.Store:
			if v.Addr == holder {
				continue
			}
		case *ssa.IndexAddr:
			if !slices.ContainsFunc(*v.Referrers(), func(next ssa.Instruction) bool { _, isLoad := next.(*ssa.UnOp); return isLoad }) {
				continue
			}
		case *ssa.Slice:
			if isEmptySlice(v) {
				continue
			}
		case *ssa.Call:
			if slices.Contains([]string{"len", "cap", "clear"}, getBuiltinName(v)) {
				continue
			}
		}
		uses = append(uses, use)
	}
	return uses
}

// findUsePos returns the position of use. An implicit conversion has none, and takes the next one.
func findUsePos(use ssa.Instruction) token.Pos {
	instructions := use.Block().Instrs
	for _, instruction := range instructions[slices.Index(instructions, use):] {
		if instruction.Pos().IsValid() {
			return instruction.Pos()
		}
	}
	return use.Parent().Pos()
}
