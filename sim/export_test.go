package sim

import (
	"slices"
	"time"

	"github.com/bartender/bartender/internal/sim/trace"
)

// ShortenHangTimeout makes a deadlocked World fail after 100 ms instead of 10 s.
func ShortenHangTimeout() { hangCheckInterval = 10 * time.Millisecond }

// GetBuildArguments is getBuildArguments.
var GetBuildArguments = getBuildArguments

// GetFaults returns the faults that have been injected, without the forced yields.
func (w *World) GetFaults() []*trace.Fault {
	return slices.DeleteFunc(slices.Clone(w.traceLog.Faults), func(f *trace.Fault) bool { return f.YieldCount > 0 })
}
