package events_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/events"
)

func newTestContext(t *testing.T, opts ...bartender.Option) *bartender.Context {
	c, err := bartender.New(append(opts, bartender.WithVirtualTime(time.Minute))...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, c.Close()) })
	return c
}

// bindAllPriorities binds the types "low", "mid" and "high" to task.
func bindAllPriorities(q *events.Queue, task events.Task) {
	q.Bind("low", events.Timer, task)
	q.Bind("mid", events.Exception, task)
	q.Bind("high", events.Realtime, task)
}

func TestEventsRunByPriorityThenFIFO(t *testing.T) {
	for _, caller := range []string{"outside a run", "a fiber"} {
		c := newTestContext(t)
		q := events.New(c, events.WithLimits(events.Timer, 100, 2))
		var actual []int
		bindAllPriorities(q, func(e events.Event) error { actual = append(actual, e.Data.(int)); return nil })
		emit := func() {
			for i, eventType := range []string{"low", "mid", "low", "high", "low", "mid", "high", "low"} {
				assert.NoError(t, q.Emit(eventType, i))
			}
		}
		if caller == "a fiber" {
			c.Go(emit)
		} else {
			emit()
		}
		require.NoError(t, c.Run())
		assert.Equal(t, []int{3, 6, 1, 5, 0, 2, 4, 7}, actual, caller)
	}
}

func TestTasksRunInOrderAndReceiveTheirEvent(t *testing.T) {
	c := newTestContext(t)
	q := events.New(c)
	var actual []string
	start := c.Now()
	q.Bind("job", events.Timer, func(events.Event) error { actual = append(actual, "first"); return c.Sleep(time.Hour) })
	q.Bind("job", events.Exception, func(e events.Event) error {
		actual = append(actual, "second")
		assert.Equal(t, events.Event{Type: "job", Priority: events.Exception, Data: 7, Time: start}, e)
		return nil
	})
	require.NoError(t, q.Emit("job", 7))
	require.NoError(t, c.Run())
	assert.Equal(t, []string{"first", "second"}, actual)
}

func TestWaitingTaskLetsOthersRunAndResumesAtItsPriority(t *testing.T) {
	c := newTestContext(t)
	q := events.New(c)
	barrier := bartender.NewChan[int](c, 0)
	var actual []string
	bindAllPriorities(q, func(e events.Event) error {
		barrier.Recv()
		actual = append(actual, e.Type)
		return nil
	})
	c.Go(func() {
		for _, eventType := range []string{"low", "mid", "high"} { // the fibers wait, and are woken, lowest priority first
			assert.NoError(t, q.Emit(eventType, nil))
			c.Sleep(time.Second)
		}
		barrier.Close()
	})
	require.NoError(t, c.Run())
	assert.Equal(t, []string{"high", "mid", "low"}, actual)
}

func TestFullLowPriorityQueueDoesNotRejectOrDelayHighPriority(t *testing.T) {
	c := newTestContext(t)
	q := events.New(c, events.WithLimits(events.Timer, 50, 5))
	var accepted, finished, running, peakRunning int
	q.Bind("low", events.Timer, func(events.Event) error {
		running++
		peakRunning = max(peakRunning, running)
		defer func() { running--; finished++ }()
		return c.Sleep(time.Hour)
	})
	queueDelay := time.Duration(-1)
	q.Bind("high", events.Realtime, func(e events.Event) error { queueDelay = c.Now().Sub(e.Time); return nil })
	c.Go(func() {
		for range 2 {
			for q.Emit("low", nil) == nil {
				accepted++
			}
			c.Sleep(time.Second)
		}
		assert.ErrorIs(t, q.Emit("low", nil), events.ErrFull)
		assert.NoError(t, q.Emit("high", nil))
	})
	require.NoError(t, c.Run())
	assert.Zero(t, queueDelay)
	assert.Equal(t, []int{55, 55, 5}, []int{accepted, finished, peakRunning})
}

func TestErrorOrPanicIsReportedAndAffectsNoOtherEvent(t *testing.T) {
	c := newTestContext(t)
	var reported []error
	var finished []string
	q := events.New(c, events.WithLimits(events.Timer, 10, 1),
		events.WithErrorHandler(func(_ events.Event, err error) { reported = append(reported, err) }))
	taskErr := errors.New("broken")
	q.Bind("job", events.Timer, func(e events.Event) error {
		if e.Data == "panic" {
			panic("oops")
		}
		return map[string]error{"error": taskErr}[e.Data.(string)]
	}, func(e events.Event) error { finished = append(finished, e.Data.(string)); return nil })
	for _, data := range []string{"error", "panic", "fine"} {
		require.NoError(t, q.Emit("job", data))
	}
	require.NoError(t, c.Run())
	assert.Equal(t, []string{"fine"}, finished)
	require.Len(t, reported, 2)
	assert.Equal(t, taskErr, reported[0])
	var p *bartender.PanicError
	require.ErrorAs(t, reported[1], &p)
	assert.IsType(t, (*events.PanicError)(nil), reported[1])
	assert.Equal(t, "oops", p.Value)
	assert.Contains(t, string(p.Stack), "events_test.go")
}

func TestAPanicInTheErrorHandlerLosesNoLaterEvent(t *testing.T) {
	c, runCount := newTestContext(t), 0
	q := events.New(c, events.WithLimits(events.Timer, 10, 1), events.WithErrorHandler(func(events.Event, error) { panic("oops") }))
	q.Bind("bad", events.Timer, func(events.Event) error { return errors.New("broken") })
	q.Bind("good", events.Timer, func(events.Event) error { runCount++; return nil })
	require.NoError(t, q.Emit("bad", nil))
	require.NoError(t, q.Emit("good", nil))
	assert.Panics(t, func() { c.Run() })
	require.NoError(t, c.Run())
	assert.Equal(t, 1, runCount)
}

func TestEveryTicksUntilStoppedAndLogsEmitErrors(t *testing.T) {
	var log bytes.Buffer
	c := newTestContext(t, bartender.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
	q := events.New(c)
	var tickTimes []time.Duration
	start := c.Now()
	q.Bind("tick", events.Timer, func(e events.Event) error {
		tickTimes = append(tickTimes, e.Time.Sub(start))
		return c.Sleep(time.Second)
	})
	c.After(200*time.Second, q.Every(time.Minute, "tick"))
	c.After(90*time.Second, q.Every(time.Minute, "tock"))
	require.NoError(t, c.Run())
	assert.Equal(t, []time.Duration{time.Minute, 2 * time.Minute, 3 * time.Minute}, tickTimes)
	assert.Contains(t, log.String(), `unknown type \"tock\"`)
}

func TestConcurrentEmitDeliversAllEventsInSenderOrder(t *testing.T) {
	const senderCount, eventsPerSender = 4, 5000
	c := newTestContext(t)
	q := events.New(c, events.WithLimits(events.Exception, 100, 8))
	var nextSequence [senderCount]int
	q.Bind("n", events.Exception, func(e events.Event) error {
		n := e.Data.([2]int)
		if assert.Equal(t, nextSequence[n[0]], n[1]) {
			nextSequence[n[0]]++
		}
		return nil
	})
	var wg sync.WaitGroup
	for sender := range senderCount {
		release := c.Hold()
		wg.Go(func() {
			defer release()
			for i := range eventsPerSender {
				for q.Emit("n", [2]int{sender, i}) == events.ErrFull {
					runtime.Gosched()
				}
			}
		})
	}
	require.NoError(t, c.Run())
	wg.Wait()
	assert.Equal(t, [senderCount]int{eventsPerSender, eventsPerSender, eventsPerSender, eventsPerSender}, nextSequence)
}

func TestCloseRunsAcceptedEventsCancelledAndRejectsNewEvents(t *testing.T) {
	var q *events.Queue
	accepted, cancelled := 0, 0
	require.NoError(t, bartender.Run(context.Background(), func(c *bartender.Context) error {
		q = events.New(c, events.WithLimits(events.Timer, 100, 2))
		q.Bind("job", events.Timer, func(events.Event) error {
			if c.Sleep(time.Hour) == bartender.ErrCanceled {
				cancelled++
			}
			return nil
		})
		for ; accepted < 20; accepted++ {
			assert.NoError(t, q.Emit("job", nil))
		}
		return nil
	}))
	assert.Equal(t, accepted, cancelled)
	assert.ErrorIs(t, q.Emit("job", nil), bartender.ErrClosed)
}

func TestCloseRunsEventsEmittedBeforeRun(t *testing.T) {
	c, runCount := newTestContext(t), 0
	q := events.New(c)
	q.Bind("job", events.Timer, func(events.Event) error { runCount++; return nil })
	require.NoError(t, q.Emit("job", nil))
	require.NoError(t, c.Close())
	assert.Equal(t, 1, runCount)
}

func TestInvalidArgumentsGiveDescriptiveErrors(t *testing.T) {
	q := events.New(newTestContext(t))
	assert.ErrorIs(t, q.Emit("nothing", nil), events.ErrUnknownType)
	assert.PanicsWithValue(t, `events: Bind with a nil task for type "x"`, func() { q.Bind("x", events.Timer, nil) })
	assert.PanicsWithValue(t, "events: unknown priority 99", func() { q.Bind("x", 99) })
	assert.PanicsWithValue(t, "events: WithLimits requires positive limits: maxQueued=0, maxRunning=1", func() { events.WithLimits(events.Timer, 0, 1) })
}
