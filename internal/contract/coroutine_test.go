package contract

import (
	"context"
	"iter"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func raisePanic() { panic(errInjected) }

func raisePanicInTask(context.Context) (int, error) { raisePanic(); return 0, nil }

// assertPanicPropagates asserts that fn panics with a PanicError that has the value and
// stack of raisePanic.
func assertPanicPropagates(t *testing.T, fn func()) {
	t.Helper()
	var p *bartender.PanicError
	require.ErrorAs(t, recoverError(fn), &p)
	assert.Equal(t, errInjected, p.Value)
	assert.Contains(t, p.Error(), "contract.raisePanic(")
}

func TestPanicPropagatesFromRunWithStackAndLoopCanResume(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		r := newReadablePipe(t)
		for _, schedulePanic := range []func(){
			func() { c.Go(raisePanic) },
			func() { c.After(0, raisePanic) },
			func() { _ = c.Post(raisePanic) },
			func() { c.AtTurnEnd(raisePanic) },
			func() { _ = c.Watch(readable, r, func() { c.Unwatch(readable, r); raisePanic() }) },
			func() {
				c.Go(func() {
					_ = c.Group(func(g *Group) error { g.Go(func() error { raisePanic(); return nil }); return nil })
				})
			},
		} {
			survivorCount := 0
			schedulePanic()
			c.After(0, func() { survivorCount++ })
			c.Go(func() { _ = c.Sleep(time.Second); survivorCount++ })
			assertPanicPropagates(t, func() { _ = c.Run() })
			require.NoError(t, c.Run())
			assert.Equal(t, 2, survivorCount)
		}
	}, withVirtualTime)
}

func TestTheRunFunctionClosesBeforeItPanics(t *testing.T) {
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		var other *fiberResult
		assertPanicPropagates(t, func() {
			_ = bartender.Run(t.Context(), func(c *Context) error { other = startFiber(c, c.Park); raisePanic(); return nil }, backend)
		})
		assert.Equal(t, bartender.ErrCanceled, other.err)
	})
}

func TestPanicInCallDoOrTaskPropagatesToCaller(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		looptest.RunInBackground(t, c)
		panicInCall := func() error { raisePanic(); return nil }
		assertPanicPropagates(t, func() { _ = c.Call(t.Context(), panicInCall) })
		assertPanicPropagates(t, func() { _ = c.Do(panicInCall) })
		require.NoError(t, c.Call(t.Context(), func() error {
			assertPanicPropagates(t, func() { _, _ = bartender.Offload(c, raisePanicInTask) })
			assertPanicPropagates(t, func() { _, _ = bartender.StartTask(c, raisePanicInTask).Value() })
			return nil
		}))
	})
}

func TestPanicInUnawaitedTaskIsLogged(t *testing.T) {
	log, logger := looptest.NewLog()
	runWithContext(t, func(t *testing.T, c *Context) {
		task := bartender.StartTask(c, raisePanicInTask)
		require.NoError(t, c.Run())
		assert.Contains(t, <-log, "raisePanic")
		assertPanicPropagates(t, func() { _, _ = task.Value() })
	}, logger)
}

func TestGoexitInAFiberEndsRunsGoroutineAndNoOtherFiber(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		const fiberCount = 6
		survivorCount := 0
		for i := range fiberCount {
			c.Go(func() {
				yieldTurns(t, c, fiberCount-i) // varies the order in which the coroutines are suspended
				if i%2 == 0 {
					runtime.Goexit()
				}
				assert.NoError(t, c.Sleep(time.Second))
				survivorCount++
			})
		}
		for range fiberCount / 2 {
			runOnOtherGoroutine(func() { t.Error("Run returned ", c.Run()) })
		}
		require.NoError(t, c.Run())
		assert.Equal(t, fiberCount/2, survivorCount)
	}, withVirtualTime)
}

func TestTheRunFunctionClosesAfterGoexit(t *testing.T) {
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		var other *fiberResult
		runOnOtherGoroutine(func() {
			t.Error("Run returned ", bartender.Run(t.Context(), func(c *Context) error {
				other = startFiber(c, c.Park)
				runtime.Goexit()
				return nil
			}, backend))
		})
		assert.Equal(t, bartender.ErrCanceled, other.err)
	})
}

func TestGoexitInATaskIsAnError(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		_, err := bartender.Offload(c, func(context.Context) (int, error) { runtime.Goexit(); return 0, nil })
		assert.ErrorContains(t, err, "Goexit")
	})
}

func runWithThreadLock(fn func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	fn()
}

// A coroutine switch with a mismatched thread lock is a fatal runtime error.
func TestRunsMayDifferInTheirThreadLock(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		runCount := 0
		spawnFibers := func() {
			for range 3 {
				c.Go(func() {
					runWithThreadLock(noop) // locked and unlocked with no wait in between
					assert.NoError(t, c.Sleep(time.Microsecond))
					assert.NoError(t, extractError(bartender.Recv(c, time.After(time.Microsecond))))
					c.Go(func() { runCount++ })
				})
			}
		}
		run := func() { assert.NoError(t, c.Run()) }
		runWithThreadLock(spawnFibers)
		run()
		spawnFibers()
		runWithThreadLock(run)
		spawnFibers()
		runOnOtherGoroutine(func() {
			runWithThreadLock(func() {
				for more := true; more; {
					more, _ = c.Step(time.Hour)
				}
			})
		})
		assert.Equal(t, 9, runCount)
	})
}

func TestAFiberMayUseItsOwnIteratorAcrossWaits(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		next, stop := iter.Pull(slices.Values([]int{0, 1, 2}))
		defer stop()
		for expected := range 3 {
			require.NoError(t, c.Go(noop).Wait())
			v, _ := next()
			assert.Equal(t, expected, v)
		}
	})
}

func TestCoroutinesAreReusedAndExcessOnesExit(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		initialGoroutines := runtime.NumGoroutine()
		for range 200 {
			require.NoError(t, c.Go(noop).Wait())
		}
		assert.LessOrEqual(t, runtime.NumGoroutine(), initialGoroutines+1)

		for i := range 300 {
			c.Go(func() { _ = c.Sleep(time.Duration(i % 7)) })
		}
		require.NoError(t, c.Sleep(time.Minute))
		assert.LessOrEqual(t, runtime.NumGoroutine(), initialGoroutines+64)
	}, withVirtualTime)
}

func TestProfilerLabelsFollowAFiberAndDoNotOutliveIt(t *testing.T) {
	countLabels := func() int {
		var profile strings.Builder
		require.NoError(t, pprof.Lookup("goroutine").WriteTo(&profile, 1))
		return strings.Count(profile.String(), `"request"`)
	}
	runInFiber(t, func(t *testing.T, c *Context) {
		var successor *fiberResult
		pprof.Do(t.Context(), pprof.Labels("request", "first"), func(context.Context) { successor = startFiber(c, c.Park) })
		startFiber(c, c.Park)
		assert.Equal(t, 1, countLabels())
		successor.Cancel()
		require.Error(t, successor.waitForResult())
		assert.Zero(t, countLabels())

		require.NoError(t, c.Go(func() {
			pprof.SetGoroutineLabels(pprof.WithLabels(c.Ctx(), pprof.Labels("request", "second")))
		}).Wait())
		startFiber(c, c.Park) // reuses the coroutine of the ended fiber
		assert.Zero(t, countLabels())
	})
}
