//go:build !race

// Package race annotates raw system calls for the race detector, which does not observe them.
package race

// Enabled is true under the race detector.
const Enabled = false

// AnnotateSend does nothing without the race detector.
func AnnotateSend([]byte) {}

// AnnotateReceive does nothing without the race detector.
func AnnotateReceive(int, []byte) {}
