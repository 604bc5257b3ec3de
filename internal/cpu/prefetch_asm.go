//go:build amd64 && gc

package cpu

// Prefetch starts loading the 512 bytes at addr into the cache. An invalid addr does not
// fault.
func Prefetch(addr uintptr)

// PrefetchLine is Prefetch for the one cache line that contains addr.
func PrefetchLine(addr uintptr)
