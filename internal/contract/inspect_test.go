package contract

import (
	"encoding/json"
	"expvar"
	"fmt"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// getNextLineLocation returns "file:line" for the line after its call site.
func getNextLineLocation() string {
	_, file, line, _ := runtime.Caller(1)
	return fmt.Sprintf("%s:%d", file, line+1)
}

func TestADeadlockIsReportedWithStacksAndCanBeResolved(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		ch := bartender.NewChan[int](c, 0)
		var location string
		actual := 0
		c.Go(func() {
			location = getNextLineLocation()
			actual, _ = ch.Recv()
		}).SetName("consumer")
		err := c.Run()
		assert.ErrorIs(t, err, bartender.ErrDeadlock)
		for _, text := range []string{"consumer", "Chan.Recv", location} {
			assert.ErrorContains(t, err, text)
		}

		require.NoError(t, extractError(ch.TrySend(7)))
		require.NoError(t, c.Run())
		assert.Equal(t, 7, actual)
	})
}

func TestADeadlockOfManyFibersHasABoundedReport(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		for range 130 {
			c.Go(func() { _ = c.Park() })
		}
		assert.ErrorContains(t, c.Run(), "and 30 more")
	})
}

func getFibersByName(c *Context) map[string]bartender.FiberInfo {
	infos := map[string]bartender.FiberInfo{}
	for _, info := range c.Fibers() {
		infos[info.Name] = info
	}
	return infos
}

func TestFibersDescribesEachWithoutRunningIt(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		r, _ := newPipe(t)
		var location string
		c.GoPriority(bartender.High, func() {
			location = getNextLineLocation()
			_, _ = readString(c, r)
		}).SetName("reader")
		require.NoError(t, c.Sleep(time.Minute))
		ran := false
		startFiber(c, func() error { defer func() { ran = true }(); return c.Park() }).SetName("woken").Cancel()
		c.Go(noop)

		infos := getFibersByName(c)
		assert.False(t, ran)
		assert.Len(t, infos, 4)
		reader := infos["reader"]
		assert.Contains(t, reader.Stack, location)
		assert.Equal(t, bartender.High, reader.Priority)
		assert.Equal(t, fmt.Sprintf("fd %d readable", r), reader.State)
		assert.InDelta(t, time.Minute, reader.For, float64(10*time.Millisecond))
		assert.Equal(t, "running", infos["main"].State)
		assert.Contains(t, infos["main"].Stack, "getFibersByName")
		assert.Equal(t, "ready", infos["woken"].State)
		assert.Equal(t, "ready", infos["github.com/bartender/bartender/internal/contract.noop"].State)
	}, withVirtualTime)
}

func TestFibersReportsWaitReasons(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		waitingCalls := newWaitingCalls(t, c)
		for _, name := range []string{
			"Sleep", "Park", "Fiber.Wait", "Chan.Send", "Chan.Recv", "Select", "Semaphore.Do", "Offload", "Task.Value", "Recv", "Group",
		} {
			f := startFiber(c, waitingCalls[name]).SetName(name)
			assert.Equal(t, name, getFibersByName(c)[name].State)
			f.Cancel()
		}
	})
}

type fiberInspector struct{ c *Context }

func (k fiberInspector) reportRunningFiber() error {
	for _, info := range k.c.Fibers() {
		if info.State == "running" {
			return fmt.Errorf("%s", info.Name)
		}
	}
	return nil
}

func TestFibersOfGroupsAndCallsAreNamedAfterTheUsersFunction(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		looptest.RunInBackground(t, c)
		assert.ErrorContains(t, c.Call(t.Context(), fiberInspector{c}.reportRunningFiber), "fiberInspector.reportRunningFiber")
		assert.ErrorContains(t, c.Call(t.Context(), func() error {
			return c.Group(func(g *Group) error { g.Go(fiberInspector{c}.reportRunningFiber); return nil })
		}), "fiberInspector.reportRunningFiber")
	})
}

func TestFibersWorksFromAnyGoroutine(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		c.Go(func() { _ = c.Sleep(time.Hour) }).SetName("sleeper")
		stepUntilParked(t, c)
		assert.Equal(t, "Sleep", getFibersByName(c)["sleeper"].State)
		looptest.RunInBackground(t, c)
		assert.Contains(t, getFibersByName(c)["sleeper"].Stack, "inspect_test.go")
	})
}

func TestABlockedLoopIsReportedWithTheLine(t *testing.T) {
	for name, schedule := range map[string]func(*Context, func()){
		"fiber":    func(c *Context, fn func()) { c.Go(fn) },
		"callback": func(c *Context, fn func()) { c.After(0, fn) },
	} {
		t.Run(name, func(t *testing.T) {
			looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
				log, logger := looptest.NewLog()
				c := looptest.New(t, backend, logger, bartender.WithStallReport(8*time.Millisecond))
				var mu sync.Mutex
				mu.Lock()
				location := make(chan string, 1)
				schedule(c, func() {
					location <- getNextLineLocation()
					mu.Lock()
				})
				wait := startGoroutines(1, func(int) {
					defer mu.Unlock()
					assert.Contains(t, <-log, "at="+<-location)
				})
				require.NoError(t, c.Run())
				wait()
			})
		})
	}
}

func TestASleepingLoopAndOneBetweenRunsAreNotStalled(t *testing.T) {
	log, logger := looptest.NewLog()
	c := newContext(t, logger, bartender.WithStallReport(100*time.Millisecond))
	c.After(0, noop)
	c.After(150*time.Millisecond, noop)
	require.NoError(t, c.Run())
	time.Sleep(150 * time.Millisecond)
	assert.Empty(t, log)
}

func TestStatsReportsCountsAndWorksWithExpvar(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		r, _ := newPipe(t)
		require.NoError(t, c.Watch(readable, r, noop))
		c.Every(time.Hour, noop)
		c.Go(func() { time.Sleep(2 * time.Millisecond); _ = c.Sleep(time.Hour) })
		require.NoError(t, extractError(c.Step(0)))

		var stats bartender.Stats
		statsVar := expvar.Func(func() any { return c.Stats() })
		runOnOtherGoroutine(func() { assert.NoError(t, json.Unmarshal([]byte(statsVar.String()), &stats)) })
		assert.GreaterOrEqual(t, stats.Lag, 2*time.Millisecond)
		assert.Equal(t, bartender.Stats{Turns: 1, Fibers: 1, Watches: 1, Alarms: 2, Lag: stats.Lag, MaxLag: stats.Lag}, stats)

		require.NoError(t, c.Close())
		finalStats := c.Stats()
		assert.Zero(t, finalStats.Fibers+finalStats.Watches+finalStats.Alarms)
		assert.GreaterOrEqual(t, finalStats.MaxLag, stats.MaxLag)
	})
}
