package lower

import (
	"slices"

	"golang.org/x/tools/go/ssa"

	"github.com/bartender/bartender/cmd/bartendervet/internal/ir"
)

// findStaleWrites records each store whose value is computed from an earlier read of the same
// path, with the calls that can run between the two.
func (b *functionBuilder) findStaleWrites() {
	for _, store := range b.stores {
		for _, read := range b.listInputReads(store.value) {
			readLine := b.locate(read.instruction.Pos()).Line
			// In one statement, such as s = append(s, f()), the compiler reads s after the call.
			if read.path != store.path || readLine == b.locate(store.instruction.Pos()).Line {
				continue
			}
			if calls := b.listCallsBetween(read, store); calls != nil && !b.isGuardedByFlag(calls[0]) {
				b.result.StaleWrites = append(b.result.StaleWrites, ir.StaleWrite{Store: b.stepIndexes[store.instruction], Calls: calls, ReadLine: readLine})
			}
		}
	}
}

// isGuardedByFlag reports whether the function tests a boolean variable and sets it to true before
// the call at stepIndex. That is how fibers exclude each other with a Cond, or by returning early.
func (b *functionBuilder) isGuardedByFlag(stepIndex int) bool {
	return slices.ContainsFunc(b.stores, func(store memoryAccess) bool {
		constant, ok := store.value.(*ssa.Const)
		if !ok || constant.Value == nil || constant.Value.String() != "true" || !store.instruction.Block().Dominates(b.callsByStep[stepIndex].Block()) {
			return false
		}
		for block := store.instruction.Block().Idom(); block != nil; block = block.Idom() {
			branch, ok := block.Instrs[len(block.Instrs)-1].(*ssa.If)
			if ok && slices.ContainsFunc(b.listInputReads(branch.Cond), func(read memoryAccess) bool { return read.path == store.path }) {
				return true
			}
		}
		return false
	})
}

// listCallsBetween returns the steps of the calls on a path from read to store. A path ends where
// it writes the variable, and, after the call, where it validates the value or reads it again.
func (b *functionBuilder) listCallsBetween(read, store memoryAccess) (steps []int) {
	isOverwrite := func(instruction ssa.Instruction) bool {
		write, ok := describeWrite(instruction)
		return instruction == read.instruction || ok && write.path == store.path
	}
	inputs := b.listInputReads(store.value)
	for _, call := range b.listCalls(findReachable(read.instruction, isOverwrite)) {
		afterCall := findReachable(call, isOverwrite)
		isValidation := func(instruction ssa.Instruction) bool {
			branch, ok := instruction.(*ssa.If)
			if !ok {
				return isOverwrite(instruction) || slices.ContainsFunc(inputs, func(input memoryAccess) bool {
					return input.instruction == instruction && input.path == store.path
				})
			}
			return b.comparesWithFreshRead(branch.Cond, findBase(store.address), afterCall)
		}
		if findReachable(call, isValidation)[store.instruction] {
			steps = append(steps, b.stepIndexes[call])
		}
	}
	return steps
}

// comparesWithFreshRead reports whether an operand of condition is state under base that one of
// the instructions in fresh has read, as in a test of a version number.
func (b *functionBuilder) comparesWithFreshRead(condition, base ssa.Value, fresh instructionSet) bool {
	comparison, ok := condition.(*ssa.BinOp)
	return ok && slices.ContainsFunc([]ssa.Value{comparison.X, comparison.Y}, func(operand ssa.Value) bool {
		return isComparedState(operand) && slices.ContainsFunc(b.listInputReads(operand), func(read memoryAccess) bool {
			return fresh[read.instruction] && findBase(read.address) == base
		})
	})
}

// isComparedState reports whether operand is a read or its length, and not the result of a call.
func isComparedState(operand ssa.Value) bool {
	if component, ok := operand.(*ssa.Extract); ok {
		operand = component.Tuple
	}
	call, isCall := operand.(*ssa.Call)
	return !isCall || getBuiltinName(call) == "len"
}

// listInputReads returns the reads that value is computed from, also through local variables.
func (b *functionBuilder) listInputReads(value ssa.Value) (reads []memoryAccess) {
	visited := map[ssa.Value]bool{}
	var visit func(value ssa.Value)
	visit = func(value ssa.Value) {
		instruction, ok := value.(ssa.Instruction)
		if !ok || visited[value] {
			return
		}
		visited[value] = true
		if read, ok := describeRead(instruction); ok {
			reads = append(reads, read)
			if variable, ok := findBase(read.address).(*ssa.Alloc); ok {
				visit(variable)
			}
			return
		}
		if variable, ok := value.(*ssa.Alloc); ok {
			for _, store := range b.stores {
				if findContainer(store.address) == variable {
					visit(store.value)
				}
			}
		}
		for _, operand := range instruction.Operands(nil) {
			visit(*operand)
		}
	}
	visit(value)
	return reads
}
