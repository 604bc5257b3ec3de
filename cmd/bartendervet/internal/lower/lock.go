package lower

import (
	"fmt"
	"go/ast"
	"go/types"
	"slices"
	"strings"

	"golang.org/x/tools/go/ssa"
)

// markHeldLocks sets Step.HeldLock for each call that a Lock dominates, unless the mutex can be
// unlocked on a path between them.
func (b *functionBuilder) markHeldLocks() {
	for instruction := range iterateInstructions(b.source) {
		lock, ok := instruction.(*ssa.Call)
		if !ok || !isMutexCall(lock, "Lock", "RLock") {
			continue
		}
		isLock := func(other ssa.Instruction) bool { return other == lock }
		reachable := b.listCalls(findReachable(lock, isLock))
		unlocked := instructionSet{}
		for _, call := range reachable {
			if mayUnlock(call, formatPath(lock.Call.Args[0])) {
				unlocked[call] = true
				for later := range findReachable(call, isLock) {
					unlocked[later] = true
				}
			}
		}
		for _, call := range reachable {
			if !unlocked[call] && lock.Block().Dominates(call.Block()) {
				b.result.Steps[b.stepIndexes[call]].HeldLock = b.describeLock(lock)
			}
		}
	}
}

func (b *functionBuilder) describeLock(lock *ssa.Call) string {
	name := "a mutex"
	if syntax := b.calls[lock.Pos()]; syntax != nil {
		if selector, ok := syntax.Fun.(*ast.SelectorExpr); ok {
			name = "mutex " + types.ExprString(selector.X)
		}
	}
	return fmt.Sprintf("%s, locked at line %d,", name, b.locate(lock.Pos()).Line)
}

func isMutexCall(call *ssa.Call, methodNames ...string) bool {
	callee, ok := call.Call.Value.(*ssa.Function)
	if !ok || callee.Signature.Recv() == nil {
		return false
	}
	path, name := getTypeName(callee.Signature.Recv().Type())
	return path == "sync" && strings.HasSuffix(name, "Mutex") && slices.Contains(methodNames, callee.Name())
}

// mayUnlock reports whether call unlocks the mutex at path, or calls a function that unlocks a
// mutex before it locks one.
func mayUnlock(call *ssa.Call, path string) bool {
	if isMutexCall(call, "Unlock", "RUnlock") {
		return formatPath(call.Call.Args[0]) == path
	}
	if callee := call.Call.StaticCallee(); callee != nil {
		for instruction := range iterateInstructions(callee) {
			if inner, ok := instruction.(*ssa.Call); ok && isMutexCall(inner, "Lock", "RLock", "Unlock", "RUnlock") {
				return isMutexCall(inner, "Unlock", "RUnlock")
			}
		}
	}
	return false
}
