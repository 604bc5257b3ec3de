//go:build (amd64 || arm64) && gc

package goid

// Current returns a non-zero number that no other live goroutine has. It is
// the address of the runtime's record of the goroutine, so a goroutine that
// starts later may get the number of one that has ended.
func Current() uintptr

// currentRecord returns the runtime's record of the calling goroutine.
func currentRecord() *record
