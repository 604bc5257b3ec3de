//go:build linux

package main

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/bench/internal/proc"
	"github.com/bartender/bartender/bench/internal/table"
	"github.com/bartender/bartender/events"
)

// Each implementation processes bursts of burstSize events, of three types and priorities. Each
// event is looked up by type, timestamped, and counted by its task.
const burstSize = 900

var (
	eventTypes = [3]string{"query", "crash", "poll"}
	priorities = [3]bartender.Priority{events.Realtime, events.Exception, events.Timer}
	eventRate  = table.Column{Name: "Million events/s", Better: table.Higher}
)

func newEventsTable() table.Table {
	newSide := func(name string, role table.Role, run func(*workload) error) table.Side {
		return table.Side{Name: name, Role: role, Measure: func(t table.Trial) (table.Sample, error) {
			if err := proc.ServerCore.Pin(); err != nil {
				return nil, err
			}
			runtime.GC()
			w := &workload{start: time.Now(), duration: t.Duration}
			if err := run(w); err != nil {
				return nil, err
			} else if w.handled != w.emitted {
				return nil, fmt.Errorf("%d events were emitted and %d handled", w.emitted, w.handled)
			}
			return table.Sample{eventRate: float64(w.handled) / time.Since(w.start).Seconds() / 1e6}, nil
		}}
	}
	ours := []table.Side{
		newSide("events, emitted on the loop", table.Ours, func(w *workload) error { return runOnQueue(w, false) }),
		newSide("events, emitted by a goroutine", table.Ours, func(w *workload) error { return runOnQueue(w, true) }),
	}
	return table.Table{Title: "Events on one core", Columns: []table.Column{eventRate}, Rows: []table.Row{
		{Name: "events/tasks-may-wait", Sides: append(ours[:2:2],
			newSide("3 channels, a goroutine per event, a mutex", table.Peer, func(w *workload) error { return runOnChannels(w, true) }))},
		{Name: "events/tasks-never-wait", Sides: append(ours[:2:2],
			newSide("3 channels, one worker", table.Peer, func(w *workload) error { return runOnChannels(w, false) }))},
	}}
}

type workload struct {
	start            time.Time
	duration         time.Duration
	emitted, handled int
}

// emitBursts emits bursts for w.duration, and calls waitForBurst after each.
func (w *workload) emitBursts(emit func(eventType string) error, waitForBurst func()) error {
	for time.Since(w.start) < w.duration {
		for i := range burstSize {
			if err := emit(eventTypes[i%3]); err != nil {
				return err
			}
		}
		w.emitted += burstSize
		waitForBurst()
	}
	return nil
}

// countEvent counts a handled event, and reports whether it is the last of a burst.
func (w *workload) countEvent() bool {
	w.handled++
	return w.handled%burstSize == 0
}

func runOnQueue(w *workload, fromGoroutine bool) error {
	return bartender.Run(context.Background(), func(c *bartender.Context) error {
		q, fiberDone, goroutineDone := events.New(c), bartender.NewChan[bool](c, 1), make(chan bool, 1)
		for i, eventType := range eventTypes {
			q.Bind(eventType, priorities[i], func(events.Event) error {
				if last := w.countEvent(); last && fromGoroutine {
					goroutineDone <- true
				} else if last {
					return fiberDone.Send(true)
				}
				return nil
			})
		}
		emit := func(eventType string) error { return q.Emit(eventType, nil) }
		if !fromGoroutine {
			return w.emitBursts(emit, func() { fiberDone.Recv() })
		}
		_, err := bartender.Offload(c, func(context.Context) (bool, error) { return true, w.emitBursts(emit, func() { <-goroutineDone }) })
		return err
	})
}

// runOnChannels is the conventional Go design: one channel per priority, and a dispatcher that
// polls them in order. With goroutinePerEvent, for tasks that may block, it starts a bounded
// number of goroutines; priority then affects only the start order, and shared state needs a
// mutex.
func runOnChannels(w *workload, goroutinePerEvent bool) error {
	var queues, semaphores = [3]chan events.Event{}, [3]chan struct{}{}
	priorityIndex, done, stop := map[string]int{}, make(chan bool, 1), make(chan bool)
	defer close(stop)
	for i, eventType := range eventTypes {
		priorityIndex[eventType], queues[i], semaphores[i] = i, make(chan events.Event, burstSize), make(chan struct{}, events.DefaultRunning)
	}
	var mu sync.Mutex
	task := func(events.Event) {
		if w.countEvent() {
			done <- true
		}
	}
	dispatch := func(i int, e events.Event) {
		if !goroutinePerEvent {
			task(e)
			return
		}
		semaphores[i] <- struct{}{}
		go func() {
			mu.Lock()
			task(e)
			mu.Unlock()
			<-semaphores[i]
		}()
	}
	go func() {
	next:
		for {
			for i, q := range queues {
				select {
				case e := <-q:
					dispatch(i, e)
					continue next
				default:
				}
			}
			select {
			case e := <-queues[0]:
				dispatch(0, e)
			case e := <-queues[1]:
				dispatch(1, e)
			case e := <-queues[2]:
				dispatch(2, e)
			case <-stop:
				return
			}
		}
	}()
	return w.emitBursts(func(eventType string) error {
		queues[priorityIndex[eventType]] <- events.Event{Type: eventType, Time: time.Now()}
		return nil
	}, func() { <-done })
}
