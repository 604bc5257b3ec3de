package goid

import (
	"bytes"
	"runtime"
	"slices"
	"strings"
	"unsafe"
)

// A threadRecord is the prefix of the runtime's m structure that is searched.
type threadRecord [384]uint32

var (
	// threadIndex is the index in record of the pointer to the locked thread.
	threadIndex int
	// lockCountIndex is the index in threadRecord of the count of LockOSThread
	// calls. The count of the runtime's own locks follows it.
	lockCountIndex = unknown
)

func probeThreadIndex() {
	before := *currentRecord()
	runtime.LockOSThread()
	locked := *currentRecord()
	runtime.UnlockOSThread()
	after := *currentRecord()
	threadIndex = findUniqueIndex(len(locked), func(i int) bool { return before[i] == 0 && locked[i] != 0 && after[i] == 0 })
}

func probeLockCountIndex() {
	if !CanReadLocks() {
		return
	}
	var snapshots [3]threadRecord
	for i := range snapshots {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		snapshots[i] = *CurrentLock().threadRecord()
	}
	lockCountIndex = findUniqueIndex(len(threadRecord{})-1, func(i int) bool {
		return snapshots[0][i] == 1 && snapshots[1][i] == 2 && snapshots[2][i] == 3 && snapshots[2][i+1] == 0
	})
}

// verifyRuntimeLockCount runs in init, where the runtime holds a thread lock.
func verifyRuntimeLockCount() {
	if state := CurrentLock().State(); state.Thread != 0 && state.RuntimeLocks != 1 {
		lockCountIndex = unknown
	}
}

// A Lock gives one goroutine access to its own thread lock.
type Lock struct{ thread *uintptr }

// A LockState is what the runtime compares when it resumes a coroutine.
type LockState struct {
	Thread       uintptr // zero if the goroutine is not locked
	UserLocks    int     // calls of runtime.LockOSThread in effect; 1 if the count cannot be read
	RuntimeLocks int     // one for each cgo callback in progress, and one during init
}

var neverLocked uintptr

// CanReadLocks reports whether a Lock shows the real state on this platform.
func CanReadLocks() bool { return threadIndex != unknown }

// CurrentLock returns the Lock of the calling goroutine.
func CurrentLock() Lock {
	if !CanReadLocks() {
		return Lock{&neverLocked}
	}
	return Lock{&currentRecord()[threadIndex]}
}

// Thread returns an identifier of the thread that the goroutine is locked to. It
// returns zero if there is none, or if CanReadLocks is false.
func (l Lock) Thread() uintptr { return *l.thread }

// State returns the thread and the lock counts.
func (l Lock) State() LockState {
	switch {
	case l.Thread() == 0:
		return LockState{}
	case lockCountIndex == unknown:
		return LockState{Thread: l.Thread(), UserLocks: 1}
	}
	counts := l.threadRecord()[lockCountIndex:]
	return LockState{l.Thread(), int(counts[0]), int(counts[1])}
}

func (l Lock) threadRecord() *threadRecord { return *(**threadRecord)(unsafe.Pointer(l.thread)) }

// IsLockedSlow reports whether the caller is locked to a thread. It parses a
// stack trace, so it also works where CanReadLocks is false.
func IsLockedSlow() bool {
	var buffer [256]byte
	header, _, _ := bytes.Cut(buffer[:runtime.Stack(buffer[:], false)], []byte("\n"))
	return bytes.Contains(header, []byte("locked to thread"))
}

// InCgoCallback reports whether the caller runs in a function that C has called.
func InCgoCallback() bool {
	if CanReadLocks() && CurrentLock().Thread() == 0 {
		return false // a callback is always locked
	}
	var buffer [32]uintptr
	return slices.ContainsFunc(collectCallers(buffer[:]), func(pc uintptr) bool {
		return strings.HasPrefix(runtime.FuncForPC(pc-1).Name(), "runtime.cgocallback")
	})
}
