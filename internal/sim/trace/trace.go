// Package trace records the events of a simulation. Recording is cheap: an Event is formatted
// only when the trace is printed.
package trace

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"slices"
	"strings"
	"time"
)

const (
	// dataPrefixLength is the number of bytes of an event's data that are printed. A detailed Log
	// retains detailedPrefixLength bytes for the timeline.
	dataPrefixLength     = 40
	detailedPrefixLength = 200

	// A Log retains at least its last tailLength events, or detailedTailLength if it is detailed.
	tailLength         = 256
	detailedTailLength = 25_000
	// It also retains up to maxRetainedEvents earlier ones: the key events and, if it is detailed,
	// the faultContextLength events on each side of the start and the end of each fault.
	maxRetainedEvents  = 20_000
	faultContextLength = 250
)

// The verbs that the timeline gives a mark of their own.
const (
	VerbLogs   = "logs"
	VerbSyncs  = "syncs"
	VerbYields = "is forced to yield at"
)

// An Event is one line of a trace.
type Event struct {
	At     time.Duration
	Host   string
	Verb   string
	Object string
	// Detail is printed but not compared, since it may contain memory addresses.
	Detail string
	// Transfer is set if the Event sends or receives data.
	Transfer Transfer

	// Log sets these.
	Index int  // the number of earlier events
	IsKey bool // AddKeyEvent added it

	dataSize     int
	checksum     uint32
	textLength   int // of the data as it is displayed
	prefix       [dataPrefixLength]byte
	detailedText string
}

// A Transfer relates the events that send data to those that receive it.
type Transfer struct {
	FlowID   int   // identifies one direction of a connection, or one datagram; never zero
	End      int64 // the offset in the flow that follows the data
	Peer     string
	Received bool
}

func (e Event) String() string {
	columns := fmt.Sprintf("%13.6fs  %-10s ", e.At.Seconds(), e.Host)
	action := e.formatWithText(string(e.prefix[:min(e.textLength, dataPrefixLength)]))
	return columns + strings.ReplaceAll(action, "\n", "\n"+strings.Repeat(" ", len(columns)))
}

// FormatAction formats e without its time and host, and with all of its data that was retained.
func (e Event) FormatAction() string {
	return e.formatWithText(cmp.Or(e.detailedText, string(e.prefix[:min(e.textLength, dataPrefixLength)])))
}

func (e Event) formatWithText(text string) string {
	line := e.Verb
	for _, part := range []string{e.Object, e.Detail} {
		if part != "" {
			line += " " + part
		}
	}
	switch {
	case e.textLength > len(text):
		return fmt.Sprintf("%s %q... (%d bytes, CRC %08x)", line, text, e.dataSize, e.checksum)
	case e.textLength > 0:
		return fmt.Sprintf("%s %q", line, text)
	}
	return line
}

func (e Event) equal(other Event) bool {
	e.Detail, other.Detail = "", ""
	return e == other
}

// A Log retains the first and the last events of a run, and its faults. The caller synchronizes
// access.
type Log struct {
	// HeadLimit is the number of initial events to retain.
	HeadLimit int
	// Detailed makes the Log retain more events and more of their data, for a timeline.
	Detailed bool
	// Nondeterministic means that another run of the seed may differ.
	Nondeterministic bool
	// Faults are the faults of the run, in the order of their start.
	Faults []*Fault

	head, tail, retained []Event
	retainUntil          int // events with a lower Index go into retained
	eventCount           int
	digest               uint64
	closed               bool
}

// AddKeyEvent is Add for an event, such as a fault, that can explain a much later failure.
// It is retained even after it has left the tail.
func (l *Log) AddKeyEvent(e Event) {
	e.IsKey = true
	l.Add(e)
}

// AddData is Add for an event that transfers data, which is displayed as text.
func (l *Log) AddData(e Event, data, text []byte) {
	e.dataSize, e.checksum, e.textLength = len(data), crc32.ChecksumIEEE(data), len(text)
	copy(e.prefix[:], text)
	if l.Detailed && len(text) > dataPrefixLength {
		e.detailedText = string(text[:min(len(text), detailedPrefixLength)])
	}
	l.Add(e)
}

// Add records e, unless the Log is closed.
func (l *Log) Add(e Event) {
	if l.closed {
		return
	}
	e.Index = l.eventCount
	l.eventCount++
	const fnvPrime = 0x100000001b3
	l.digest = ((l.digest^uint64(e.At))*fnvPrime ^ uint64(e.checksum)) * fnvPrime
	if e.Index < l.HeadLimit {
		l.head = append(l.head, e)
	}
	if e.IsKey || e.Index < l.retainUntil {
		l.retainEvents(e)
	}
	minLength := tailLength
	if l.Detailed {
		minLength = detailedTailLength
	}
	if len(l.tail) == 2*minLength {
		l.tail = append(l.tail[:0], l.tail[minLength:]...)
	}
	l.tail = append(l.tail, e)
}

// retainEvents adds events, which end with the latest one, to l.retained.
func (l *Log) retainEvents(events ...Event) {
	if len(l.retained) >= maxRetainedEvents { // keep the earliest quarter and the latest half
		l.retained = slices.Delete(l.retained, maxRetainedEvents/4, maxRetainedEvents/2)
	}
	for len(l.retained) > 0 && l.retained[len(l.retained)-1].Index >= events[0].Index {
		l.retained = l.retained[:len(l.retained)-1]
	}
	l.retained = append(l.retained, events...)
}

// Close makes the Log ignore further events.
func (l *Log) Close() { l.closed = true }

// EventCount returns the number of events that were added.
func (l *Log) EventCount() int { return l.eventCount }

// Digest returns a hash of the time and the data of every event.
func (l *Log) Digest() uint64 { return l.digest }

// Events returns the tail and the earlier events that were retained, in order.
func (l *Log) Events() []Event {
	earlierCount, _ := slices.BinarySearchFunc(l.retained, l.eventCount-len(l.tail), func(e Event, index int) int { return e.Index - index })
	return slices.Concat(l.retained[:earlierCount], l.tail)
}

// Diff describes the first event at which a and b differ, or returns "" if they are equal.
func Diff(a, b *Log) string {
	const contextLines = 10
	equalCount := 0
	for equalCount < min(len(a.head), len(b.head)) && a.head[equalCount].equal(b.head[equalCount]) {
		equalCount++
	}
	switch {
	case equalCount < max(len(a.head), len(b.head)):
		return fmt.Sprintf("the traces diverge at event %d, after:\n%sin the first run:\n%sin the second:\n%s",
			equalCount+1, formatEvents(a.head[max(equalCount-contextLines, 0):equalCount]), a.formatHeadEvent(equalCount), b.formatHeadEvent(equalCount))
	case a.digest != b.digest || !slices.EqualFunc(a.tail, b.tail, Event.equal):
		return fmt.Sprintf("the traces diverge after event %d. In the first run, %sIn the second, %s", equalCount, a.FormatSummary(), b.FormatSummary())
	}
	return ""
}

// FormatSummary formats the faults, the key events that precede the last events, and those.
func (l *Log) FormatSummary() string {
	const lastEventCount = 40
	events := l.Events()
	earlier, last := events[:max(len(events)-lastEventCount, 0)], events[max(len(events)-lastEventCount, 0):]
	text := fmt.Sprintf("the last %d of %d events:\n%s", len(last), l.eventCount, formatEvents(last))
	if earlier = slices.DeleteFunc(earlier, func(e Event) bool { return !e.IsKey }); len(earlier) > 0 {
		text = "earlier faults and logs:\n" + l.formatKeyEvents(earlier) + text
	}
	return l.formatFaults() + text
}

// formatKeyEvents formats the events that follow the start of the first fault, and the last ones.
func (l *Log) formatKeyEvents(events []Event) string {
	const groupLength = 15
	if len(events) <= 2*groupLength {
		return formatEvents(events)
	}
	first := 0
	if index := slices.IndexFunc(l.Faults, func(f *Fault) bool { return f.YieldCount == 0 }); index >= 0 {
		first, _ = slices.BinarySearchFunc(events, l.Faults[index].Start, func(e Event, at time.Duration) int { return cmp.Compare(e.At, at) })
	}
	if first >= len(events)-2*groupLength {
		return formatEvents(events[len(events)-2*groupLength:])
	}
	return formatEvents(events[first:first+groupLength]) + "          ...\n" + formatEvents(events[len(events)-groupLength:])
}

// FormatHead formats the first HeadLimit events and the faults.
func (l *Log) FormatHead() string { return "the trace:\n" + formatEvents(l.head) + l.formatFaults() }

func (l *Log) formatHeadEvent(i int) string {
	if i == len(l.head) {
		return "    (end of trace)\n"
	}
	return formatEvents(l.head[i : i+1])
}

func formatEvents(events []Event) string {
	var text strings.Builder
	for _, e := range events {
		fmt.Fprintln(&text, e)
	}
	return text.String()
}
