//go:build cgo

// Package cgo runs test code inside a callback from C. Only its own tests use it.
package cgo

/*
extern void runPendingCallback(void);
static inline void callIntoGo(void) { runPendingCallback(); }
*/
import "C"

var pendingCallbacks []func()

//export runPendingCallback
func runPendingCallback() {
	lastIndex := len(pendingCallbacks) - 1
	fn := pendingCallbacks[lastIndex]
	pendingCallbacks = pendingCallbacks[:lastIndex]
	fn()
}

// runInCgoCallback calls fn from a C function.
func runInCgoCallback(fn func()) {
	pendingCallbacks = append(pendingCallbacks, fn)
	C.callIntoGo()
}
