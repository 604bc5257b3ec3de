//go:build !(amd64 && gc)

package cpu

// Prefetch does nothing on this processor.
func Prefetch(uintptr) {}

// PrefetchLine does nothing on this processor.
func PrefetchLine(uintptr) {}
