// Package goid identifies the calling goroutine, and reports whether it is a
// coroutine or is locked to a thread.
//
// It reads fields of the runtime's g and m structures without assuming their
// layout: at start-up, a probe finds the one word that behaves like each field.
// If a probe fails, a slower method is used or the state is reported as unknown.
package goid

import (
	"iter"
	"runtime"
)

// A record is the prefix of the runtime's g structure that is searched.
type record [48]uintptr

// unknown is the index of a field that was not found.
const unknown = -1

var (
	// coroutineEntry is the entry function of every iter.Pull goroutine.
	coroutineEntry uintptr
	// entryIndex is the index in record of the goroutine's entry function.
	entryIndex int
)

func init() {
	done := make(chan struct{})
	go func() { // because the goroutine of init is locked to its thread
		defer close(done)
		probeEntryIndex()
		probeThreadIndex()
		probeLockCountIndex()
	}()
	<-done
	verifyRuntimeLockCount()
}

// findUniqueIndex returns the only index below count that matches, or unknown.
func findUniqueIndex(count int, matches func(i int) bool) int {
	index, matchCount := unknown, 0
	for i := range count {
		if matches(i) {
			index = i
			matchCount++
		}
	}
	if matchCount != 1 {
		return unknown
	}
	return index
}

func probeEntryIndex() {
	var inside record
	next, stop := iter.Pull(func(func(struct{}) bool) {
		runtime.Gosched() // until then, the saved PC also equals the entry function
		inside = *currentRecord()
		coroutineEntry = findEntryFunc()
	})
	defer stop()
	next()
	outside := *currentRecord()
	entryIndex = findUniqueIndex(len(inside), func(i int) bool { return inside[i] == coroutineEntry && outside[i] != coroutineEntry })
}

// collectCallers returns the whole stack, in buffer if it fits.
func collectCallers(buffer []uintptr) []uintptr {
	for pcs := buffer; ; pcs = make([]uintptr, 4*len(pcs)) {
		n := runtime.Callers(1, pcs)
		if n < len(pcs) {
			return pcs[:n]
		}
	}
}

// findEntryFunc returns the function in which the calling goroutine started.
func findEntryFunc() uintptr {
	var buffer [32]uintptr
	pcs := collectCallers(buffer[:])
	return runtime.FuncForPC(pcs[len(pcs)-2] - 1).Entry() // the last is runtime.goexit
}

// InCoroutine reports whether the caller runs inside an iter.Pull iterator.
func InCoroutine() bool {
	if entryIndex == unknown {
		return findEntryFunc() == coroutineEntry
	}
	return currentRecord()[entryIndex] == coroutineEntry
}
