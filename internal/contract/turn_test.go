package contract

import (
	"context"
	"net"
	"os"
	"regexp"
	"runtime"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestBackendsBeginWithTheDefault(t *testing.T) {
	native := bartender.Kqueue
	if runtime.GOOS == "linux" {
		native = bartender.Epoll
	}
	assert.Equal(t, []bartender.Backend{native, bartender.Select}, bartender.Backends()[:2])
	assert.Contains(t, looptest.Backends(), bartender.Kqueue)
}

func TestErrorsMatchTheStandardOnes(t *testing.T) {
	assert.Equal(t, context.Canceled, bartender.ErrCanceled)
	assert.Equal(t, net.ErrClosed, bartender.ErrClosed)
	assert.ErrorIs(t, bartender.ErrTimeout, os.ErrDeadlineExceeded)
	assert.ErrorIs(t, bartender.ErrTimeout, context.DeadlineExceeded)
	assert.NotErrorIs(t, bartender.ErrTimeout, bartender.ErrCanceled)
	assert.True(t, bartender.ErrTimeout.(net.Error).Timeout())
	assert.True(t, bartender.ErrTimeout.(interface{ Temporary() bool }).Temporary())
}

func TestATurnHasItsPhasesInOrder(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		var tr eventTrace
		c.AtTurnEnd(tr.newRecorder("flush"))
		c.Go(tr.newRecorder("fiber"))
		require.NoError(t, c.Post(tr.newRecorder("post")))
		c.After(0, tr.newRecorder("alarm"))
		require.NoError(t, c.Watch(readable, newReadablePipe(t), tr.newRecorder("descriptor")))
		require.NoError(t, extractError(c.Step(time.Hour)))
		assert.Equal(t, eventTrace{"descriptor", "alarm", "post", "fiber", "flush"}, tr)
	})
}

// endlessWorkloads each give the loop an unbounded amount of work of one kind.
var endlessWorkloads = map[string]func(t *testing.T, c *Context){
	"ready descriptor": func(t *testing.T, c *Context) {
		require.NoError(t, c.Watch(readable, newReadablePipe(t), noop))
	},
	"alarm":      newReschedulingWorkload(func(c *Context, fn func()) { c.After(0, fn) }),
	"past alarm": newReschedulingWorkload(func(c *Context, fn func()) { c.Alarm(time.Time{}, fn) }),
	"post":       newReschedulingWorkload(func(c *Context, fn func()) { _ = c.Post(fn) }),
	"spawn":      newReschedulingWorkload(func(c *Context, fn func()) { c.Go(fn) }),
	"turn end":   newReschedulingWorkload((*Context).AtTurnEnd),
	"Sleep(0)":   newFiberWorkload(func(c *Context) { _ = c.Sleep(0) }),
	"Yield":      newFiberWorkload(func(c *Context) { _ = c.Yield() }),
	"failing calls": newFiberWorkload(func(c *Context) {
		_ = c.WaitIO(readable, -1)
	}),
	"expired timeouts": newFiberWorkload(func(c *Context) { _ = c.Timeout(0, c.Park) }),
	"early wakes": newFiberWorkload(func(c *Context) {
		c.Waker().Wake()
		_ = c.Park()
	}),
	"endless input": func(t *testing.T, c *Context) {
		zeroFD := openFile(t, "/dev/zero")
		newFiberWorkload(func(c *Context) { _, _ = readString(c, zeroFD) })(t, c)
	},
	"tasks that keep calling": func(t *testing.T, c *Context) {
		burnCPU := func() error {
			for startTime := time.Now(); time.Since(startTime) < time.Millisecond; {
			}
			return nil
		}
		for range 4 {
			bartender.StartTask(c, func(ctx context.Context) (int, error) {
				for c.Call(ctx, burnCPU) == nil {
				}
				return 0, nil
			})
		}
	},
	"ping-pong": func(t *testing.T, c *Context) {
		ch := bartender.NewChan[int](c, 0)
		newFiberWorkload(func(*Context) { _ = ch.Send(1) })(t, c)
		newFiberWorkload(func(*Context) { _, _ = ch.Recv() })(t, c)
	},
}

func newReschedulingWorkload(schedule func(*Context, func())) func(*testing.T, *Context) {
	return func(t *testing.T, c *Context) {
		testEnded := false
		t.Cleanup(func() { testEnded = true })
		var reschedule func()
		reschedule = func() {
			if !testEnded {
				schedule(c, reschedule)
			}
		}
		reschedule()
	}
}

func newFiberWorkload(step func(*Context)) func(*testing.T, *Context) {
	return func(_ *testing.T, c *Context) {
		c.Go(func() {
			for c.Err() == nil {
				step(c)
			}
		})
	}
}

func TestNothingStarvesTheOtherPhasesOrStop(t *testing.T) {
	for name, startWorkload := range endlessWorkloads {
		t.Run(name, func(t *testing.T) {
			runWithContext(t, func(t *testing.T, c *Context) {
				startWorkload(t, c)
				r, w := newPipe(t)
				var actual string
				c.Go(func() {
					actual, _ = readString(c, r)
					go c.Stop()
				})
				c.After(time.Millisecond, func() { _ = c.Post(func() { writeString(t, w, "delivered") }) })
				require.NoError(t, c.Run())
				assert.Equal(t, "delivered", actual)
			})
		})
	}
}

func TestLargeBacklogIsSpreadOverTurns(t *testing.T) {
	const itemCount = 10_000
	for name, schedule := range map[string]func(*Context, func()){
		"fibers": func(c *Context, fn func()) { c.Go(fn) },
		"alarms": func(c *Context, fn func()) { c.After(0, fn) },
		"posts":  func(c *Context, fn func()) { _ = c.Post(fn) },
	} {
		t.Run(name, func(t *testing.T) {
			runWithContext(t, func(t *testing.T, c *Context) {
				runCount, inOrder := 0, true
				require.NoError(t, c.Do(func() error {
					for i := range itemCount {
						schedule(c, func() { inOrder = inOrder && runCount == i; runCount++ })
					}
					return nil
				}))
				require.NoError(t, extractError(c.Step(0)))
				assert.Less(t, runCount, itemCount)
				require.NoError(t, c.Run())
				assert.Equal(t, itemCount, runCount)
				assert.True(t, inOrder)
			})
		})
	}
}

func TestRunReturnsImmediatelyWithoutWork(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		require.NoError(t, c.Run())
		assert.Zero(t, c.Stats().Turns)
	})
}

func TestRunContinuesWhileWorkIsPending(t *testing.T) {
	runAfterDelay := func(fn func()) { time.AfterFunc(2*time.Millisecond, fn) }
	for name, addWork := range map[string]func(t *testing.T, c *Context, done func()){
		"alarm":    func(_ *testing.T, c *Context, done func()) { c.After(time.Millisecond, done) },
		"fiber":    func(_ *testing.T, c *Context, done func()) { c.Go(done) },
		"post":     func(_ *testing.T, c *Context, done func()) { _ = c.Post(done) },
		"turn end": func(_ *testing.T, c *Context, done func()) { c.AtTurnEnd(done) },
		"watch": func(t *testing.T, c *Context, done func()) {
			r, w := newPipe(t)
			require.NoError(t, c.Watch(readable, r, func() { c.Unwatch(readable, r); done() }))
			runAfterDelay(func() { writeString(t, w, "x") })
		},
		"hold": func(_ *testing.T, c *Context, done func()) {
			release := c.Hold()
			runAfterDelay(func() { _ = c.Post(done); release() })
		},
		"task": func(_ *testing.T, c *Context, done func()) {
			bartender.StartTask(c, func(context.Context) (int, error) {
				time.Sleep(2 * time.Millisecond)
				return 0, c.Post(done)
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			runWithContext(t, func(t *testing.T, c *Context) {
				done := false
				addWork(t, c, func() { done = true })
				require.NoError(t, c.Run())
				assert.True(t, done)
			})
		})
	}
}

func TestReleasingAHoldTwiceLeavesOtherHolds(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		first, second := c.Hold(), c.Hold()
		first()
		first()
		more, _ := c.Step(0)
		assert.True(t, more)
		second()
		more, _ = c.Step(0)
		assert.False(t, more)
	})
}

func TestRunResumesAfterStop(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		var tr eventTrace
		c.Go(func() {
			tr.record("before")
			c.Stop()
			require.NoError(t, c.Sleep(time.Hour))
			tr.record("after")
		})
		require.NoError(t, c.Run())
		assert.Equal(t, eventTrace{"before"}, tr)
		runOnOtherGoroutine(func() { assert.NoError(t, c.Run()) })
		assert.Equal(t, eventTrace{"before", "after"}, tr)
	}, withVirtualTime)
}

func TestAStopBeforeRunStopsThatRunOnly(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		fired := false
		c.After(time.Hour, func() { fired = true })
		c.Stop()
		require.NoError(t, c.Run())
		assert.False(t, fired)
		require.NoError(t, c.Run())
		assert.True(t, fired)
	}, withVirtualTime)
}

func TestAStopThatRacesWithTheStartOfRunIsNotLost(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		c.Hold()
		for range 200 {
			go c.Stop()
			require.NoError(t, c.Run())
		}
	})
}

func TestTheRunFunctionClosesWhenMainReturns(t *testing.T) {
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		var other *fiberResult
		err := bartender.Run(t.Context(), func(c *Context) error {
			other = startFiber(c, c.Park)
			c.Every(time.Hour, noop)
			return errInjected
		}, backend)
		assert.Equal(t, errInjected, err)
		assert.Equal(t, bartender.ErrCanceled, other.err)
	})
}

func TestTheRunFunctionCancelsMainWithItsContext(t *testing.T) {
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		ctx, cancel := context.WithCancel(t.Context())
		err := bartender.Run(ctx, func(c *Context) error {
			time.AfterFunc(time.Millisecond, cancel)
			return c.Park() // no ErrDeadlock, because a cancellable ctx keeps Run alive
		}, backend)
		assert.Equal(t, context.Canceled, err)

		err = bartender.Run(ctx, func(c *Context) error {
			assert.Equal(t, bartender.ErrCanceled, c.Err())
			return errInjected
		}, backend)
		assert.Equal(t, errInjected, err, "main runs even if ctx is done already")
	})
}

func TestStoppingTheRunFunctionIsNoFailure(t *testing.T) {
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		assert.NoError(t, bartender.Run(t.Context(), func(c *Context) error {
			c.Stop()
			return c.Park()
		}, backend))
	})
}

func TestAnIdleLoopMakesNoTurns(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		r, _ := newPipe(t)
		c.Go(func() { _, _ = readString(c, r) })
		c.After(time.Hour, noop)
		stepUntilParked(t, c)
		looptest.RunInBackground(t, c)
		initialTurns := c.Stats().Turns
		time.Sleep(30 * time.Millisecond)
		assert.LessOrEqual(t, c.Stats().Turns-initialTurns, int64(2), "only wake-ups that were already pending may cause turns")
	})
}

func TestSteadyStateAllocatesNothing(t *testing.T) {
	if runtime.GOARCH != "amd64" && runtime.GOARCH != "arm64" {
		t.Skip("without assembly, goid.Current allocates")
	}
	runInFiber(t, func(t *testing.T, c *Context) {
		clientFD, serverFD := newSocketPair(t)
		ping, pong := bartender.NewChan[int](c, 0), bartender.NewChan[int](c, 1)
		newFiberWorkload(func(*Context) { v, _ := ping.Recv(); _ = pong.Send(v) })(t, c)
		in, out := make([]byte, 1), make([]byte, 1)
		newFiberWorkload(func(*Context) { _, _ = c.Read(serverFD, in); _, _ = c.Write(serverFD, in) })(t, c)
		cases := []bartender.Case{pong.RecvCase(nil)}
		semaphore := bartender.NewSemaphore(c, 1)
		worker := c.Go(noop)
		require.NoError(t, worker.Wait())
		park, yield := c.Park, c.Yield

		for name, op := range map[string]func(){
			"Yield":     func() { _ = c.Yield() },
			"Sleep":     func() { _ = c.Sleep(time.Microsecond) },
			"alarm":     func() { c.DeleteAlarm(c.After(time.Hour, noop)) },
			"Timeout":   func() { _ = c.Timeout(time.Microsecond, park) },
			"Shield":    func() { _ = c.Shield(yield) },
			"Chan":      func() { _ = ping.Send(1); _, _ = pong.Recv() },
			"Select":    func() { _ = ping.Send(1); _, _ = c.Select(cases...) },
			"Semaphore": func() { _ = semaphore.Do(yield) },
			"echo":      func() { _, _ = c.Write(clientFD, out); _, _ = c.Read(clientFD, out) },
			"Watch":     func() { _ = c.Watch(writable, clientFD, noop); _ = c.Yield(); c.Unwatch(writable, clientFD) },
			"Post":      func() { _ = c.Post(noop); _ = c.Yield() },
			"Rerun":     func() { worker.Rerun(); _ = worker.Wait() },
		} {
			assert.Zero(t, testing.AllocsPerRun(50, op), name)
		}
	})
}

func TestABusyPollEndsForEveryKindOfWorkAndThenTheLoopSleeps(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		r, w := newPipe(t)
		time.AfterFunc(time.Millisecond, func() { writeString(t, w, "x") })
		require.NoError(t, c.WaitIO(readable, r))
		require.NoError(t, c.Sleep(time.Millisecond))
		require.NoError(t, extractError(bartender.Recv(c, time.After(time.Millisecond))))
	}, bartender.WithBusyPoll(time.Hour))

	c := newContext(t, bartender.WithBusyPoll(time.Millisecond))
	looptest.RunInBackground(t, c)
	blockedLoop := regexp.MustCompile(`\[(IO wait|syscall).*\n(.+\n)*.*bartender\.\(\*Context\)\.Run\(`)
	consecutiveCount := 0
	assert.Eventually(t, func() bool {
		stacks := make([]byte, 1<<20)
		consecutiveCount++
		if !blockedLoop.Match(stacks[:runtime.Stack(stacks, true)]) {
			consecutiveCount = 0
		}
		return consecutiveCount == 20
	}, time.Minute, time.Millisecond, "expected the goroutine of Run to block")
}

// With GOMAXPROCS=1, the tasks run and post only while the loop yields its thread.
func TestEveryTurnPollsWhileTasksKeepCalling(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	runWithContext(t, func(t *testing.T, c *Context) {
		const turnCount = 30
		endlessWorkloads["tasks that keep calling"](t, c)
		callCount := int64(0)
		require.NoError(t, c.Watch(readable, newReadablePipe(t), func() {
			for start := time.Now(); time.Since(start) < time.Millisecond; { // exceeds the interval between thread yields
			}
			if callCount++; callCount == turnCount {
				c.Stop()
			}
		}))
		require.NoError(t, c.Run())
		assert.EqualValues(t, turnCount, c.Stats().Turns)
	})
}
