package flow

import (
	"slices"

	"github.com/bartender/bartender/cmd/bartendervet/internal/contract"
	"github.com/bartender/bartender/cmd/bartendervet/internal/ir"
)

// isShared reports whether the variable at address was created outside a, or is global.
func (a *activation) isShared(address *object) bool {
	return address.kind != kindUnknown && !a.contains[address.owner] && !a.isCallerVariable(address)
}

// isCallerVariable reports whether address is a local variable of a function that is blocked until
// a has ended, as the caller of Context.Call is.
func (a *activation) isCallerVariable(address *object) bool {
	closure, site := a.root.closure, a.root.sites[0]
	return address.depth == 0 && closure != nil && closure.owner == address.owner &&
		site != nil && site.Callee != nil && slices.Contains([]string{"Call", "CallOn", "Do"}, site.Callee.MethodName)
}

// recordWrites adds f, a frame of a, to the writers of the shared variables that it stores to.
func (c *checker) recordWrites(a *activation, f *frame) {
	if !f.mode.IsOnLoop() {
		return
	}
	for _, step := range f.function.Steps {
		if step.Op != ir.OpStore {
			continue
		}
		for _, address := range f.registers[step.Args[0]] {
			if a.isShared(address) && !slices.Contains(c.writers[address], a.root) {
				c.writers[address] = append(c.writers[address], a.root)
			}
		}
	}
}

// isPerCallVariable reports whether address is a local variable of a function that runs repeatedly.
// The fibers that capture such a variable usually run one after another.
func (c *checker) isPerCallVariable(address *object) bool {
	return address.depth == 0 && c.isRepeated[address.owner]
}

func (c *checker) isCreatedOnce(address *object) bool {
	return !c.isRepeated[address.owner] && !address.isCreatedInCycle
}

// hasOtherWriter reports whether a fiber or callback can store to address while a waits.
func (c *checker) hasOtherWriter(a *activation, address *object) bool {
	if address.kind == kindUnknown || c.isPerCallVariable(address) {
		return false
	}
	// The functions of one Handler run in sequence, so they do not conflict on a connection's state.
	isConcurrent := func(root *frame) bool {
		return root != a.root && (root.sites[0] != a.root.sites[0] || c.isCreatedOnce(address))
	}
	if slices.ContainsFunc(c.writers[address], isConcurrent) {
		return true
	}
	// A variable that is itself created repeatedly, such as a session, can belong to one instance of a.
	return a.isShared(address) && c.isRepeated[a.root] && c.isCreatedOnce(address)
}

func (c *checker) checkStaleWrites(a *activation) {
	for _, f := range a.frames {
		if f.mode == contract.GuardedFiber || f.function.StaleWrites == nil {
			continue
		}
		waits := waitSearch.findTraces(f)
		for _, write := range f.function.StaleWrites {
			store := f.function.Steps[write.Store]
			call := slices.IndexFunc(write.Calls, func(index int) bool { return waits[index] != nil })
			if call >= 0 && f.registers[store.Args[0]].matchAll(func(address *object) bool { return c.hasOtherWriter(a, address) }) {
				c.reportf(store.Position, CheckStale, "stale read: this write uses the value read at line %d, but %s at line %d can wait, and another fiber's update is then lost; read it after the wait, or use bartender.Semaphore",
					write.ReadLine, waits[write.Calls[call]].formatChain(), f.function.Steps[write.Calls[call]].Position.Line)
			}
		}
	}
}
