package trace

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// A Fault is the record of one injected fault.
type Fault struct {
	// ID selects the fault in a replay. It is empty for a fault that the test injected itself.
	ID          string
	Description string
	Hosts       []string
	// End is NotEnded if the fault lasted until the end of the run.
	Start, End time.Duration
	// YieldCount is not zero if the Fault stands for the forced yields at one source location.
	// Start and End are then the times of the first and the last.
	YieldCount int
}

// NotEnded is the End of a Fault that has not been repaired.
const NotEnded time.Duration = -1

func (f *Fault) String() string {
	end := "the end"
	if f.End != NotEnded {
		end = fmt.Sprintf("%.6fs", f.End.Seconds())
	}
	text := fmt.Sprintf("%13.6fs to %11s  %s", f.Start.Seconds(), end, f.Description)
	switch {
	case f.YieldCount > 0:
		return fmt.Sprintf("%s (count: %d)", text, f.YieldCount)
	case f.ID == "":
		return text + " (by the test)"
	}
	return fmt.Sprintf("%s (fault %s)", text, f.ID)
}

// BeginFault records a fault that starts at now, unless the Log is closed.
func (l *Log) BeginFault(now time.Duration, id, description string, hosts []string) *Fault {
	f := &Fault{ID: id, Description: description, Hosts: hosts, Start: now, End: NotEnded}
	if !l.closed {
		l.Faults = append(l.Faults, f)
		l.retainFaultContext()
	}
	return f
}

// PostponeFault records that the fault id, which has begun, takes effect only at now.
func (l *Log) PostponeFault(id string, now time.Duration) {
	if index := slices.IndexFunc(l.Faults, func(f *Fault) bool { return f.ID == id }); index >= 0 && !l.closed {
		f := l.Faults[index]
		f.Start = now
		l.Faults = append(slices.Delete(l.Faults, index, index+1), f)
		l.retainFaultContext()
	}
}

// EndFault records that f ends at now, unless the Log is closed.
func (l *Log) EndFault(f *Fault, now time.Duration) {
	if !l.closed {
		f.End = now
		if f.YieldCount == 0 {
			l.retainFaultContext()
		}
	}
}

func (l *Log) retainFaultContext() {
	if l.Detailed && len(l.tail) > 0 {
		l.retainEvents(l.tail[max(len(l.tail)-faultContextLength, 0):]...)
		l.retainUntil = l.eventCount + faultContextLength
	}
}

// formatFaults lists the faults. It omits those of the test that follow the first maxManualCount.
func (l *Log) formatFaults() string {
	const maxManualCount = 40
	if len(l.Faults) == 0 {
		return ""
	}
	var text strings.Builder
	text.WriteString("the faults:\n")
	manualCount := 0
	for _, f := range l.Faults {
		if f.ID == "" {
			manualCount++
		}
		if f.ID != "" || manualCount <= maxManualCount {
			fmt.Fprintln(&text, f)
		}
	}
	if manualCount > maxManualCount {
		fmt.Fprintf(&text, "     and %d more by the test\n", manualCount-maxManualCount)
	}
	return text.String()
}
