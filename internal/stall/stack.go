package stall

import (
	"fmt"
	"reflect"
	"runtime"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A Stack is the frames of a goroutine, innermost first.
type Stack []runtime.Frame

// StackOf converts the program counters from runtime.Callers to a Stack.
func StackOf(pcs []uintptr) (s Stack) {
	frames := runtime.CallersFrames(pcs)
	for more := len(pcs) > 0; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		s = append(s, frame)
	}
	return s
}

// Index returns the index of the innermost frame whose function name ends in suffix, or -1.
func (s Stack) Index(suffix string) int {
	return slices.IndexFunc(s, func(f runtime.Frame) bool { return strings.HasSuffix(f.Function, suffix) })
}

// String formats s like the stack trace of a panic.
func (s Stack) String() string {
	var text strings.Builder
	for _, frame := range s {
		fmt.Fprintf(&text, "%s\n\t%s:%d\n", frame.Function, frame.File, frame.Line)
	}
	return text.String()
}

// SourceLocation returns the innermost file and line that is not the standard library's.
func (s Stack) SourceLocation() string {
	for _, frame := range s {
		if !isStdlibFrame(frame) {
			return fmt.Sprintf("%s:%d", frame.File, frame.Line)
		}
	}
	return "unknown"
}

func isStdlibFrame(frame runtime.Frame) bool {
	stdlibFunc := runtime.FuncForPC(reflect.ValueOf(time.Now).Pointer())
	file, _ := stdlibFunc.FileLine(stdlibFunc.Entry())
	if stdlibRoot := file[:max(strings.LastIndex(file, "time/"), 0)]; stdlibRoot != "" {
		return strings.HasPrefix(frame.File, stdlibRoot)
	}
	// With -trimpath, only paths outside the standard library have a dot in their first
	// element.
	firstElement, _, _ := strings.Cut(frame.File, "/")
	return !strings.Contains(firstElement, ".") && !strings.HasPrefix(frame.Function, "main.")
}

func (s Stack) isBlocked() bool {
	return s.Index("runtime.gopark") >= 0 || s.Index("runtime.cgocall") >= 0 ||
		s.Index("syscall.Syscall") >= 0 || s.Index("syscall.Syscall6") >= 0
}

// FindStack returns a goroutine stack for which matches returns true, or nil. If several
// match, it prefers a blocked goroutine to a running one.
//
// It reads the goroutine profile, which, unlike runtime.Stack, does not stop the world for the
// whole collection.
func FindStack(matches func(Stack) bool) (found Stack) {
	var profile strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&profile, 1) // a Builder cannot fail
	for line := range strings.Lines(profile.String()) {
		_, addresses, isStack := strings.Cut(line, " @ ")
		if !isStack {
			continue
		}
		var pcs []uintptr
		for address := range strings.FieldsSeq(addresses) {
			pc, _ := strconv.ParseUint(address, 0, 64) // zero gives a frame that matches nothing
			pcs = append(pcs, uintptr(pc))
		}
		if s := StackOf(pcs); matches(s) && !found.isBlocked() {
			found = s
		}
	}
	return found
}
