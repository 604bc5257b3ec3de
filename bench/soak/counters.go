package main

import (
	"errors"
	"log"
	"sync"
	"sync/atomic"
)

// An event is something that a run must have seen at least once to pass.
type event string

const (
	exchanges         event = "exchanges"
	bytesEchoed       event = "bytes echoed"
	connections       event = "connections"
	underTLS          event = "connections under TLS"
	immediateResets   event = "resets before the first byte"
	stalls            event = "stalls"
	bytewiseSends     event = "byte-by-byte sends"
	writeReplies      event = "replies by Write"
	queueReplies      event = "replies by Queue"
	offLoopReplies    event = "replies from another goroutine"
	interruptedReads  event = "reads cancelled and resumed"
	interruptedWrites event = "writes cancelled and resumed"
	posts             event = "posts"
	acceptsWithoutFD  event = "accepts with no descriptor left"
	httpRequests      event = "HTTP requests"
	webSocketMessages event = "WebSocket messages"
	moves             event = "moves to another core"
	midRequestResets  event = "resets in mid-request"
	injectedEINTR     event = "injected EINTR"
	injectedShort     event = "injected short transfers"
	injectedNoBuf     event = "injected ENOBUFS"
	injectedNoFD      event = "injected EMFILE"
)

func listEvents() []event {
	all := []event{exchanges, bytesEchoed, connections, underTLS}
	for f := range closeModeCount {
		all = append(all, event(f.String()))
	}
	return append(all, immediateResets, stalls, bytewiseSends, writeReplies, queueReplies, offLoopReplies, interruptedReads, interruptedWrites, posts,
		acceptsWithoutFD, httpRequests, webSocketMessages, moves, midRequestResets, injectedEINTR, injectedShort, injectedNoBuf, injectedNoFD)
}

// counters counts events and faults. It is safe for concurrent use.
type counters struct {
	mu     sync.Mutex
	counts map[event]int64
	faults atomic.Int64
}

func newCounters() *counters { return &counters{counts: map[event]int64{}} }

func (t *counters) add(e event, n int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.counts[e] += n
}

func (t *counters) reportFault(format string, args ...any) {
	const maxLoggedFaults = 20
	if t.faults.Add(1) <= maxLoggedFaults {
		log.Printf("FAULT: "+format, args...)
	}
}

func isCorruption(err error) bool {
	_, ok := errors.AsType[corruptionError](err)
	return ok
}
