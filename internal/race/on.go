//go:build race

package race

import (
	"runtime"
	"syscall"
	"unsafe"
)

// Enabled is true under the race detector.
const Enabled = true

// Package syscall creates a happens-before edge from every write to every later read, through
// its unexported variable ioSync. A zero-length Read or Write is the only way to synchronize
// on it.

// AnnotateSend must be called before a raw system call that sends p.
func AnnotateSend(p []byte) {
	runtime.RaceReadRange(unsafe.Pointer(unsafe.SliceData(p)), len(p))
	_, _ = syscall.Write(-1, nil)
}

// AnnotateReceive must be called after a raw system call that has filled p from socket.
func AnnotateReceive(socket int, p []byte) {
	_, _ = syscall.Read(socket, nil)
	runtime.RaceWriteRange(unsafe.Pointer(unsafe.SliceData(p)), len(p))
}
