// Package timeline renders the trace of a simulation as one self-contained HTML page.
package timeline

import (
	_ "embed"
	"html/template"
	"io"
	"strings"

	"github.com/bartender/bartender/internal/sim/trace"
)

var (
	//go:embed timeline.html
	pageSource string
	//go:embed timeline.css
	style string
	//go:embed timeline.js
	script string
)

// A Run is the data of a timeline. It survives a round trip through JSON. Times are in seconds.
type Run struct {
	Events     []Event
	EventCount int // including those that the Log did not retain
	Faults     []Fault
}

// An Event is a trace.Event as the page shows it.
type Event struct {
	Index int
	Time  float64
	Host  string
	Kind  string // send, receive, sync, log, yield, lifecycle or socket
	Text  string
	// For a send, Peer is the destination, and ReceiveTime is when its process had read all of
	// the data. That is nil if it never did, or if the event was not retained.
	Peer        string   `json:",omitempty"`
	ReceiveTime *float64 `json:",omitempty"`
}

// A Fault is a trace.Fault as the page shows it.
type Fault struct {
	ID, Description string
	Hosts           []string
	Start           float64
	End             *float64 // nil if it lasted until the end of the run
	YieldCount      int
}

// NewRun extracts the data of a timeline from log.
func NewRun(log *trace.Log) *Run {
	events := log.Events()
	run := &Run{EventCount: log.EventCount(), Events: make([]Event, len(events)), Faults: []Fault{}}
	unreceived := map[int][]int{} // for each flow, indexes into events
	for i, e := range events {
		if i > 0 && e.Index != events[i-1].Index+1 {
			clear(unreceived) // their receipt may be in the gap
		}
		run.Events[i] = Event{Index: e.Index, Time: e.At.Seconds(), Host: e.Host, Kind: classifyEvent(e), Text: e.FormatAction()}
		switch flow := e.Transfer.FlowID; run.Events[i].Kind {
		case "send":
			run.Events[i].Peer = e.Transfer.Peer
			unreceived[flow] = append(unreceived[flow], i)
		case "receive":
			sends := unreceived[flow]
			for ; len(sends) > 0 && events[sends[0]].Transfer.End <= e.Transfer.End; sends = sends[1:] {
				run.Events[sends[0]].ReceiveTime = new(e.At.Seconds())
			}
			unreceived[flow] = sends
		}
	}
	for _, f := range log.Faults {
		fault := Fault{ID: f.ID, Description: f.Description, Hosts: f.Hosts, Start: f.Start.Seconds(), YieldCount: f.YieldCount}
		if f.End != trace.NotEnded {
			fault.End = new(f.End.Seconds())
		}
		run.Faults = append(run.Faults, fault)
	}
	return run
}

func classifyEvent(e trace.Event) string {
	switch {
	case e.Transfer.Received:
		return "receive"
	case e.Transfer.FlowID != 0:
		return "send"
	case e.Verb == trace.VerbSyncs:
		return "sync"
	case e.Verb == trace.VerbLogs:
		return "log"
	case e.Verb == trace.VerbYields:
		return "yield"
	case e.IsKey:
		return "lifecycle"
	}
	return "socket"
}

// A Page is a Run with the description of its failure.
type Page struct {
	Title, Summary, Errors, ReplayCommand string
	Run                                   *Run
}

// Write writes the HTML of p to w. Every string of p is escaped.
func (p Page) Write(w io.Writer) error {
	page, err := template.New("timeline").Parse(pageSource)
	if err != nil {
		return err
	}
	p.Errors = strings.TrimSpace(p.Errors)
	return page.Execute(w, struct {
		Page
		Style  template.CSS
		Script template.JS
	}{p, template.CSS(style), template.JS(script)})
}
