package lower

import (
	"fmt"
	"go/token"
	"iter"
	"slices"

	"golang.org/x/tools/go/ssa"
)

func iterateInstructions(function *ssa.Function) iter.Seq[ssa.Instruction] {
	return func(yield func(ssa.Instruction) bool) {
		for _, block := range function.Blocks {
			for _, instruction := range block.Instrs {
				if !yield(instruction) {
					return
				}
			}
		}
	}
}

// An instructionSet is the result of a search of the control-flow graph.
type instructionSet map[ssa.Instruction]bool

// findReachable returns the instructions that can run after start. A path includes the first
// instruction for which isBarrier is true, and ends there.
func findReachable(start ssa.Instruction, isBarrier func(ssa.Instruction) bool) instructionSet {
	reachable := instructionSet{}
	var visit func(block *ssa.BasicBlock, index int)
	visit = func(block *ssa.BasicBlock, index int) {
		for _, instruction := range block.Instrs[index:] {
			if reachable[instruction] {
				return
			}
			reachable[instruction] = true
			if isBarrier(instruction) {
				return
			}
		}
		for _, successor := range block.Succs {
			visit(successor, 0)
		}
	}
	visit(start.Block(), slices.Index(start.Block().Instrs, start)+1)
	return reachable
}

func isInCycle(block *ssa.BasicBlock) bool {
	visited := make([]bool, len(block.Parent().Blocks))
	for pending := slices.Clone(block.Succs); len(pending) > 0; pending = pending[1:] {
		if next := pending[0]; !visited[next.Index] {
			visited[next.Index] = true
			pending = append(pending, next.Succs...)
		}
	}
	return visited[block.Index]
}

// listCalls returns the calls in set that have a Step, in the order of their blocks.
func (b *functionBuilder) listCalls(set instructionSet) (calls []*ssa.Call) {
	for instruction := range iterateInstructions(b.source) {
		if call, ok := instruction.(*ssa.Call); ok && set[call] && getBuiltinName(call) == "" {
			calls = append(calls, call)
		}
	}
	return calls
}

func getBuiltinName(call *ssa.Call) string {
	if builtin, ok := call.Call.Value.(*ssa.Builtin); ok {
		return builtin.Name()
	}
	return ""
}

// formatPath returns a key that is equal for two evaluations of an expression such as s.users[id].
func formatPath(value ssa.Value) string {
	switch v := value.(type) {
	case *ssa.FieldAddr:
		return fmt.Sprintf("%s.%d", formatPath(v.X), v.Field)
	case *ssa.Field:
		return fmt.Sprintf("%s.%d", formatPath(v.X), v.Field)
	case *ssa.IndexAddr:
		return formatElementPath(v.X, v.Index)
	case *ssa.Lookup:
		return formatElementPath(v.X, v.Index)
	case *ssa.Convert:
		return formatPath(v.X)
	case *ssa.MakeInterface:
		return formatPath(v.X)
	case *ssa.UnOp:
		if v.Op == token.MUL {
			return "(*" + formatPath(v.X) + ")"
		}
	case *ssa.FreeVar:
		for instruction := range iterateInstructions(v.Parent().Parent()) {
			if closure, ok := instruction.(*ssa.MakeClosure); ok && closure.Fn == v.Parent() {
				return formatPath(closure.Bindings[slices.Index(v.Parent().FreeVars, v)])
			}
		}
	case *ssa.Const:
		return v.String()
	}
	return fmt.Sprintf("%p", value)
}

func formatElementPath(container, index ssa.Value) string {
	return formatPath(container) + "[" + formatPath(index) + "]"
}

// findBase returns the value at the start of a chain of field selections, indexes and loads.
func findBase(value ssa.Value) ssa.Value {
	switch v := value.(type) {
	case *ssa.FieldAddr:
		return findBase(v.X)
	case *ssa.IndexAddr:
		return findBase(v.X)
	case *ssa.UnOp:
		if v.Op == token.MUL {
			return findBase(v.X)
		}
	}
	return value
}

// A memoryAccess is a read or a write of a variable, field or element.
type memoryAccess struct {
	instruction ssa.Instruction
	address     ssa.Value // or the map
	value       ssa.Value // that is read or written
	path        string
}

func describeWrite(instruction ssa.Instruction) (access memoryAccess, ok bool) {
	switch v := instruction.(type) {
	case *ssa.Store:
		return memoryAccess{v, v.Addr, v.Val, formatPath(v.Addr)}, true
	case *ssa.MapUpdate:
		return memoryAccess{v, v.Map, v.Value, formatElementPath(v.Map, v.Key)}, true
	}
	return memoryAccess{}, false
}

func describeRead(instruction ssa.Instruction) (access memoryAccess, ok bool) {
	switch v := instruction.(type) {
	case *ssa.UnOp:
		if v.Op == token.MUL {
			return memoryAccess{v, v.X, v, formatPath(v.X)}, true
		}
	case *ssa.Lookup:
		return memoryAccess{v, v.X, v, formatPath(v)}, true
	}
	return memoryAccess{}, false
}

// listStores returns the stores of the function to path.
func (b *functionBuilder) listStores(path string) (stores []memoryAccess) {
	for _, store := range b.stores {
		if store.path == path {
			stores = append(stores, store)
		}
	}
	return stores
}
