//go:build !((amd64 || arm64) && gc)

package goid

import "runtime"

// Current returns a non-zero number that no other live goroutine has. It is
// read from the heading of a stack trace, which takes microseconds.
func Current() uintptr {
	var buf [32]byte
	var id uintptr
	for _, digit := range buf[len("goroutine "):runtime.Stack(buf[:], false)] {
		if digit == ' ' {
			break
		}
		id = id*10 + uintptr(digit-'0')
	}
	return id
}

// currentRecord returns a record in which nothing can be found, since the runtime's cannot
// be reached here.
func currentRecord() *record { return new(record) }
