package events

import (
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/list"
)

// The event priorities, which are the fiber priorities named for their typical use.
const (
	Timer     = bartender.Low    // scheduled work
	Exception = bartender.Normal // an error report
	Realtime  = bartender.High   // a request whose caller waits for the response
)

// The limits of each priority, unless [WithLimits] changes them.
const (
	DefaultQueued  = 65536
	DefaultRunning = 1024
)

// Errors of [Queue.Emit].
var (
	ErrFull        = errors.New("events: queue is full")
	ErrUnknownType = errors.New("events: unknown type")
)

// Event is one occurrence of a bound type.
type Event struct {
	Type     string
	Priority bartender.Priority
	Data     any       // as given to Emit
	Time     time.Time // when it was emitted, by the loop's clock
}

// Task handles an event. It runs in the event's fiber and may wait. An error
// or a panic is reported, and skips the event's remaining tasks.
type Task func(Event) error

// PanicError is the error that reports a task's panic.
type PanicError = bartender.PanicError

// Option configures a Queue.
type Option func(*Queue)

// WithLimits limits the events of priority p: at most maxQueued may be waiting to start, and at
// most maxRunning may have started and not finished. It panics unless both are positive.
func WithLimits(p bartender.Priority, maxQueued, maxRunning int) Option {
	if maxQueued < 1 || maxRunning < 1 {
		panic(fmt.Sprintf("events: WithLimits requires positive limits: maxQueued=%d, maxRunning=%d", maxQueued, maxRunning))
	}
	return func(q *Queue) {
		l := q.findLevel(p)
		l.maxQueued, l.maxRunning = maxQueued, maxRunning
	}
}

// WithErrorHandler reports errors to fn instead of the Context's logger: each task's error or
// [*PanicError], and each error of Emit in a tick of [Queue.Every]. fn runs on the loop and must
// not wait.
func WithErrorHandler(fn func(Event, error)) Option {
	return func(q *Queue) { q.errorHandler = fn }
}

// Queue dispatches events to their tasks. It needs no closing, and keeps Run
// alive only while it has events or an Every; while only other goroutines
// emit, use [bartender.Context.Hold].
type Queue struct {
	c            *bartender.Context
	errorHandler func(Event, error)
	dispatchFunc func() // posted by Emit from other goroutines; a field, so that it is allocated once

	mu             sync.Mutex // guards bindings, dispatchPosted and each level's queued
	dispatchPosted bool       // dispatchFunc was posted and has not run yet; an accepted Post always runs
	bindings       map[string]*binding
	levels         [3]priorityLevel // highest first
}

// binding is immutable, so an event keeps the tasks that were bound when it was emitted.
type binding struct {
	eventType string
	level     *priorityLevel
	tasks     []Task
}

type queuedEvent struct {
	*binding
	data any
	time time.Time
}

type priorityLevel struct {
	priority              bartender.Priority
	maxQueued, maxRunning int
	queued                list.Ring[queuedEvent]
	fiberFunc             func() // the body of an event's fiber; a field, so that it is allocated once

	// A fiber dequeues its event only when it first runs, and until then counts in startingCount. Only
	// the loop accesses these fields.
	startingCount, runningCount int
}

// New returns an empty Queue whose tasks run on c. Any goroutine may call it.
func New(c *bartender.Context, opts ...Option) *Queue {
	q := &Queue{c: c, bindings: map[string]*binding{}}
	q.dispatchFunc = func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.dispatchPosted = false
		q.startFibers()
	}
	for i, p := range [...]bartender.Priority{Realtime, Exception, Timer} {
		l := &q.levels[i]
		*l = priorityLevel{priority: p, maxQueued: DefaultQueued, maxRunning: DefaultRunning, fiberFunc: func() { q.runNextEvent(l) }}
	}
	for _, opt := range opts {
		opt(q)
	}
	if q.errorHandler == nil {
		q.errorHandler = func(e Event, err error) { c.Logger().Error("event failed", "type", e.Type, "error", err) }
	}
	return q
}

func (q *Queue) findLevel(p bartender.Priority) *priorityLevel {
	for i := range q.levels {
		if q.levels[i].priority == p {
			return &q.levels[i]
		}
	}
	panic(fmt.Sprintf("events: unknown priority %d", p))
}

// Bind sets the priority of eventType and appends tasks, which run in order in one fiber per
// event. Calling it again for a type affects only events emitted afterwards. Any goroutine may
// call Bind. It panics on a nil task or an unknown priority.
func (q *Queue) Bind(eventType string, p bartender.Priority, tasks ...Task) {
	if slices.ContainsFunc(tasks, func(t Task) bool { return t == nil }) {
		panic(fmt.Sprintf("events: Bind with a nil task for type %q", eventType))
	}
	b := &binding{eventType, q.findLevel(p), slices.Clone(tasks)}
	q.mu.Lock()
	defer q.mu.Unlock()
	if previous := q.bindings[eventType]; previous != nil {
		b.tasks = slices.Concat(previous.tasks, tasks)
	}
	q.bindings[eventType] = b
}

// Emit queues an event. Any goroutine may call it, and it never waits or switches fibers. It
// returns [ErrFull] if the queue of the type's priority is full, [ErrUnknownType] if eventType is
// not bound, and [bartender.ErrClosed] if the Context is closing or closed and can no longer run
// the event.
func (q *Queue) Emit(eventType string, data any) error {
	now, onLoop := q.c.Now(), q.c.OnLoop()
	q.mu.Lock()
	defer q.mu.Unlock()
	b := q.bindings[eventType]
	if b == nil {
		return fmt.Errorf("%w %q", ErrUnknownType, eventType)
	}
	if b.level.queued.Len() >= b.level.maxQueued {
		return ErrFull
	}
	if !onLoop && !q.dispatchPosted {
		if err := q.c.Post(q.dispatchFunc); err != nil {
			return err
		}
		q.dispatchPosted = true
	}
	b.level.queued.Push(queuedEvent{b, data, now})
	if onLoop {
		q.startFibers()
	}
	return nil
}

// Every emits an event of eventType, with no data, every d until stop is called. It does not
// drift, and skips ticks that the loop was too busy for. An error of Emit goes to the error
// handler. Call both Every and stop on the loop, or while the loop is not running.
func (q *Queue) Every(d time.Duration, eventType string) (stop func()) {
	alarm := q.c.Every(d, func() {
		if err := q.Emit(eventType, nil); err != nil {
			q.errorHandler(Event{Type: eventType, Time: q.c.Now()}, err)
		}
	})
	return func() { q.c.DeleteAlarm(alarm) }
}

// startFibers starts one fiber per queued event, up to each level's maxRunning. The scheduler then
// orders the fibers by priority. The caller must have locked q.mu.
func (q *Queue) startFibers() {
	for i := range q.levels {
		l := &q.levels[i]
		for l.startingCount < l.queued.Len() && l.startingCount+l.runningCount < l.maxRunning {
			q.c.GoPriority(l.priority, l.fiberFunc)
			l.startingCount++
		}
	}
}

// runNextEvent dequeues the oldest event of l and runs its tasks.
func (q *Queue) runNextEvent(l *priorityLevel) {
	q.mu.Lock()
	next := l.queued.Pop()
	q.mu.Unlock()
	l.startingCount--
	l.runningCount++
	defer q.finishEvent(l) // also if the error handler panics
	e := Event{next.eventType, l.priority, next.data, next.time}
	if err := runTasks(next.tasks, e); err != nil {
		q.errorHandler(e, err)
	}
}

// finishEvent decrements l.runningCount, and starts a fiber for the next queued event.
func (q *Queue) finishEvent(l *priorityLevel) {
	l.runningCount--
	q.mu.Lock()
	defer q.mu.Unlock()
	q.startFibers()
}

func runTasks(tasks []Task, e Event) (err error) {
	defer func() {
		if v := recover(); v != nil {
			err = &PanicError{Value: v, Stack: debug.Stack()}
		}
	}()
	for _, task := range tasks {
		if err := task(e); err != nil {
			return err
		}
	}
	return nil
}
