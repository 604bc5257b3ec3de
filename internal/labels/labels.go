// Package labels copies profiler labels from one goroutine to another.
//
// Package runtime/pprof has no function that reads a goroutine's labels. The runtime keeps
// runtime_getProfLabel and runtime_setProfLabel available to go:linkname (go.dev/issue/67401).
// If it removed them, programs would fail at link time, not at run time.
package labels

import "unsafe"

// A Set is the labels of a goroutine. The zero Set has none.
type Set struct{ labels unsafe.Pointer }

// Current returns the labels of the calling goroutine.
func Current() Set { return Set{getProfileLabels()} }

// Apply makes s the labels of the calling goroutine.
func (s Set) Apply() {
	if getProfileLabels() != s.labels {
		setProfileLabels(s.labels)
	}
}

//go:linkname getProfileLabels runtime/pprof.runtime_getProfLabel
func getProfileLabels() unsafe.Pointer

//go:linkname setProfileLabels runtime/pprof.runtime_setProfLabel
func setProfileLabels(unsafe.Pointer)
