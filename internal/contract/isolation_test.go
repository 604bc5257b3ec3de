package contract

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/coro"
	"github.com/bartender/bartender/internal/goid"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// These tests verify that a panic, Goexit, thread lock or slow step in one fiber or
// callback does not affect the others.

func TestMemberPanicCancelsGroupAndPropagates(t *testing.T) {
	log, logger := looptest.NewLog()
	runInFiber(t, func(t *testing.T, c *Context) {
		var siblingErr error
		assertPanicPropagates(t, func() {
			_ = c.Group(func(g *Group) error {
				g.Go(func() error { siblingErr = c.Park(); panic("second panic") })
				g.Go(func() error { raisePanic(); return nil })
				return c.Park()
			})
		})
		assert.Equal(t, bartender.ErrCanceled, siblingErr)
		assert.Contains(t, <-log, "second panic")
		assert.NoError(t, c.Yield())
	}, logger)
}

func TestAnyNumberOfGoexitsLetCloseFinish(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		const fiberCount = 20
		unwoundCount := 0
		for range fiberCount {
			c.Go(func() {
				defer func() { unwoundCount++ }()
				_ = c.Park()
				c.AtTurnEnd(runtime.Goexit)
				runtime.Goexit()
			})
		}
		_, w := newPipe(t)
		o := ownFD(t, c, duplicateFD(t, w))
		o.onRelease = func(bool) { _ = o.handle.Close(); runtime.Goexit() }
		stepUntilParked(t, c)
		runOnOtherGoroutine(func() { t.Error("Close returned ", c.Close()) })
		assert.Equal(t, fiberCount, unwoundCount)
		assert.Equal(t, bartender.ErrClosed, c.Run())
	})
}

func TestShieldedCleanupCanStartWorkDuringClose(t *testing.T) {
	for name, cleanup := range map[string]func(t *testing.T, c *Context) error{
		"Go": func(_ *testing.T, c *Context) error {
			return startFiber(c, func() error { return startFiber(c, func() error { return c.Sleep(time.Millisecond) }).waitForResult() }).waitForResult()
		},
		"StartTask": func(_ *testing.T, c *Context) error {
			return extractError(bartender.StartTask(c, func(ctx context.Context) (int, error) {
				time.Sleep(time.Millisecond)
				return 0, ctx.Err()
			}).Value())
		},
		"Watch": func(t *testing.T, c *Context) error {
			r, waker := newReadablePipe(t), c.Waker()
			defer c.Unwatch(readable, r)
			return errors.Join(c.Watch(readable, r, func() { waker.Wake() }), c.Park())
		},
		"Post and Call from Offload": func(_ *testing.T, c *Context) error {
			return extractError(bartender.Offload(c, func(context.Context) (int, error) {
				return 0, errors.Join(c.Post(noop), c.Call(context.Background(), func() error { return c.Sleep(time.Millisecond) }))
			}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			runWithContext(t, func(t *testing.T, c *Context) {
				startedBeforeErr, startedAfterErr := errInjected, errInjected
				runShielded := func() error { return c.Shield(func() error { return cleanup(t, c) }) }
				c.Go(func() { startedBeforeErr = runShielded() })
				c.Go(func() {
					_ = c.Close()
					startedAfterErr = runShielded()
				})
				require.NoError(t, c.Run())
				assert.NoError(t, startedBeforeErr)
				assert.NoError(t, startedAfterErr)
			}, bartender.WithGrace(time.Minute))
		})
	}
}

func TestWorkStartedByCleanupIsCanceledWhenCleanupEnds(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		var leftoverFiber *fiberResult
		c.Go(func() {
			_ = c.Park()
			_ = c.Shield(func() error {
				leftoverFiber = startFiber(c, c.Park)
				bartender.StartTask(c, blockUntilCanceled)
				return c.Watch(readable, newReadablePipe(t), noop)
			})
		})
		stepUntilParked(t, c)
		require.NoError(t, c.Close())
		assert.Equal(t, bartender.ErrCanceled, leftoverFiber.err)
	}, bartender.WithGrace(time.Minute))
}

func skipWithoutThreadLockSupport(t *testing.T) {
	if !coro.Direct || !goid.CanReadLocks() {
		t.Skip("requires coro.Direct and goid.CanReadLocks (amd64 or arm64)")
	}
}

func TestAFiberMayWaitWhileLockedAndEndLocked(t *testing.T) {
	skipWithoutThreadLockSupport(t)
	runInFiber(t, func(t *testing.T, c *Context) {
		for range 5 {
			var threadID uintptr
			require.NoError(t, startFiber(c, func() error {
				runtime.LockOSThread()
				runtime.LockOSThread()
				threadID = goid.CurrentLock().Thread()
				defer func() { assert.Equal(t, threadID, goid.CurrentLock().Thread()) }()
				return c.Sleep(time.Microsecond)
			}).waitForResult())
			require.NoError(t, c.Go(func() { assert.Zero(t, goid.CurrentLock().Thread()) }).Wait())
		}
	})
}

func TestCallbackMayLockLoopThreadPermanently(t *testing.T) {
	skipWithoutThreadLockSupport(t)
	runWithContext(t, func(t *testing.T, c *Context) {
		var sleepErr error
		c.Go(func() {
			c.After(0, runtime.LockOSThread)
			sleepErr = errors.Join(c.Sleep(time.Second), startFiber(c, c.Yield).waitForResult())
		})
		runOnOtherGoroutine(func() {
			assert.NoError(t, c.Run())
			assert.NotZero(t, goid.CurrentLock().Thread())
		})
		assert.NoError(t, sleepErr)
	}, withVirtualTime)
}

func TestARunWithoutTheLockThatParkedFibersNeedIsRefused(t *testing.T) {
	if !goid.CanReadLocks() {
		t.Skip("thread locks cannot be detected on " + runtime.GOARCH)
	}
	runWithContext(t, func(t *testing.T, c *Context) {
		runWithThreadLock(func() {
			c.Go(func() { _ = c.Sleep(time.Hour) })
			stepUntilParked(t, c)
			runOnOtherGoroutine(func() { assert.ErrorContains(t, c.Run(), "thread lock") })
			assert.NoError(t, c.Close())
		})
	})
}

func TestSlowWorkIsSpreadOverTurnsByTime(t *testing.T) {
	const stepCount = 100
	for name, schedule := range map[string]func(c *Context, step func()){
		"one fiber": func(c *Context, step func()) {
			c.Go(func() {
				for range stepCount {
					step()
					_ = c.Checkpoint()
				}
			})
		},
		"fibers": repeatSchedule(stepCount, func(c *Context, step func()) { c.Go(step) }),
		"fibers that park": repeatSchedule(stepCount, func(c *Context, step func()) {
			c.Go(func() {
				step()
				waker := c.Waker()
				c.After(0, func() { waker.Wake() })
				_ = c.Park()
			})
		}),
		"alarms": repeatSchedule(stepCount, func(c *Context, step func()) { c.After(0, step) }),
		"posts":  repeatSchedule(stepCount, func(c *Context, step func()) { _ = c.Post(step) }),
	} {
		t.Run(name, func(t *testing.T) {
			c, stepsPerTurn := newContext(t), map[int64]int{}
			schedule(c, func() {
				stepsPerTurn[c.Stats().Turns]++
				time.Sleep(500 * time.Microsecond)
			})
			require.NoError(t, c.Run())
			for _, n := range stepsPerTurn {
				assert.Less(t, n, 25)
			}
		})
	}
}

func repeatSchedule(n int, schedule func(*Context, func())) func(*Context, func()) {
	return func(c *Context, fn func()) {
		for range n {
			schedule(c, fn)
		}
	}
}

func TestRepeatedStallReportNamesFiber(t *testing.T) {
	log, logger := looptest.NewLog()
	c := newContext(t, logger)
	c.Go(func() {
		c.SetName("slow query")
		for range 4 {
			time.Sleep(110 * time.Millisecond)
			_ = c.Yield()
		}
	})
	require.NoError(t, c.Run())
	require.Len(t, log, 1)
	assert.Regexp(t, `repeatedly blocked.*fiber="slow query"`, <-log)
}

func TestFibersReturnsWhileLoopIsBlocked(t *testing.T) {
	c := newContext(t)
	location, unblock := make(chan string), make(chan struct{})
	defer close(unblock)
	c.Go(func() { _ = c.Sleep(time.Hour) }).SetName("sleeper")
	c.Go(noop)
	c.Go(func() {
		c.SetName("blocker")
		location <- getNextLineLocation()
		<-unblock
	})
	looptest.RunInBackground(t, c)
	blockedAt := <-location
	infos := c.Fibers()
	require.Len(t, infos, 2)
	assert.Equal(t, "blocker running", infos[0].Name+" "+infos[0].State)
	assert.Contains(t, infos[0].Stack, blockedAt)
	assert.Equal(t, "sleeper Sleep", infos[1].Name+" "+infos[1].State)
}

func TestContextSetNameIsResetWhenFiberEnds(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		var names []string
		f := c.Go(func() {
			names = append(names, fiberInspector{c}.reportRunningFiber().Error())
			c.SetName("renamed")
			names = append(names, fiberInspector{c}.reportRunningFiber().Error())
		}).SetName("worker")
		require.NoError(t, f.Wait())
		f.Rerun()
		require.NoError(t, f.Wait())
		assert.Equal(t, []string{"worker", "renamed", "worker", "renamed"}, names)
	})
}

func TestSpuriousReadinessDoesNotSpinLoop(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		o, attemptCount := ownFD(t, c, duplicateFD(t, newReadablePipe(t))), 0
		waitWithoutProgress := func() (err error) {
			for err == nil {
				err = o.handle.Wait(readable)
				o.handle.Tried(readable, false)
				attemptCount++
			}
			return err
		}
		assert.Equal(t, bartender.ErrTimeout, c.Timeout(time.Second, waitWithoutProgress))
		assert.InDelta(t, 75, attemptCount, 15)

		o.handle.Tried(readable, true)
		startTime := c.Now()
		require.NoError(t, o.handle.Wait(readable))
		assert.Equal(t, startTime, c.Now())
	}, withVirtualTime)
}

func TestStreamWorksAsReaderAndWriter(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		r, w := newBlockingPipe(t)
		longLine := strings.Repeat("x", 200_000)
		c.Go(func() { fmt.Fprintln(c.Stream(w), longLine) })
		line, err := bufio.NewReader(c.Stream(r)).ReadString('\n')
		require.NoError(t, err)
		assert.True(t, line == longLine+"\n")
	})
}

func TestIdleChansReleaseMemoryAfterBurst(t *testing.T) {
	const chanCount, burstSize = 100, 1000
	c := newContext(t, withVirtualTime)
	c.Go(func() {
		var channels []*bartender.Chan[[64]byte]
		initialBytes := looptest.MeasureLiveHeap()
		for range chanCount {
			ch := bartender.NewChan[[64]byte](c, burstSize/2)
			channels = append(channels, ch)
			for range burstSize {
				c.Go(func() { _ = ch.Send([64]byte{}) })
			}
			_ = c.Sleep(time.Second)
			for range burstSize {
				_, _ = ch.Recv()
			}
		}
		_ = c.Sleep(time.Second)
		assert.Less(t, (looptest.MeasureLiveHeap()-initialBytes)/chanCount, 10<<10, "retained bytes per Chan")
		runtime.KeepAlive(channels)
	})
	require.NoError(t, c.Run())
}

func TestThreadLockedFiberIsNotForcedToYield(t *testing.T) {
	if !goid.CanReadLocks() {
		t.Skip("thread locks cannot be detected on " + runtime.GOARCH)
	}
	require.NoError(t, bartender.Run(context.Background(), func(c *bartender.Context) error {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		for range 5000 {
			_ = c.Checkpoint()
		}
		return nil
	}))
}
