package contract

import (
	"context"
	"errors"
	"runtime"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/coro"
	"github.com/bartender/bartender/internal/goid"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// runWithUnswitchableThreadLock runs fn in a fiber, once for each configuration in which a
// switch under the fiber's own thread lock would be a fatal runtime error.
func runWithUnswitchableThreadLock(t *testing.T, fn func(*testing.T, *Context), opts ...bartender.Option) {
	if !goid.CanReadLocks() {
		t.Skip("thread locks cannot be detected on " + runtime.GOARCH)
	}
	runWithContext(t, func(t *testing.T, c *Context) {
		run := func() {
			c.Go(func() { fn(t, c) })
			require.NoError(t, c.Run())
		}
		runWithThreadLock(run)
		if !coro.Direct {
			run()
		}
	}, opts...)
}

func TestWaitUnderThreadLockFailsWhereSwitchIsImpossible(t *testing.T) {
	runWithUnswitchableThreadLock(t, func(t *testing.T, c *Context) {
		other := startFiber(c, c.Park)
		ch := bartender.NewChan[int](c, 0)
		for name, wait := range map[string]func() error{
			"Sleep": func() error { return c.Sleep(time.Hour) },
			"Park":  c.Park,
			"Yield": c.Yield,
			"Wait":  other.Wait,
			"Send":  func() error { return ch.Send(1) },
			"Recv":  func() error { return extractError(ch.Recv()) },
			"Group": func() error { return c.Group(func(*Group) error { return nil }) },
			"Offload": func() error {
				return extractError(bartender.Offload(c, func(context.Context) (int, error) { return 0, nil }))
			},
		} {
			runWithThreadLock(func() { assert.ErrorIs(t, wait(), errors.ErrUnsupported, name) })
			assert.NoError(t, c.Sleep(time.Microsecond), name)
		}
		other.Cancel()
	})
}

func TestLeakedThreadLockIsDroppedAndLogged(t *testing.T) {
	log, logger := looptest.NewLog()
	runWithUnswitchableThreadLock(t, func(t *testing.T, c *Context) {
		for name, leakLock := range map[string]func(){
			"fiber":    func() { c.Go(runtime.LockOSThread) },
			"callback": func() { c.After(0, runtime.LockOSThread) },
			"group": func() {
				assert.NoError(t, c.Group(func(g *Group) error { g.Go(c.Yield); runtime.LockOSThread(); return nil }))
			},
		} {
			leakLock()
			assert.NoError(t, c.Sleep(time.Second), name)
			assert.Contains(t, <-log, "UnlockOSThread", name)
		}
		assert.NoError(t, c.Go(func() { runtime.LockOSThread(); runtime.Goexit() }).ContainGoexit().Wait())
	}, logger, withVirtualTime)
}

func TestFibersWorksUnderAnyThreadLock(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		run := func() {
			c.Go(func() {
				parked := startFiber(c, c.Park)
				defer parked.Cancel()
				runWithThreadLock(func() { assert.Len(t, c.Fibers(), 2) })
				c.After(0, func() { runWithThreadLock(func() { assert.Len(t, c.Fibers(), 2) }) })
				assert.NoError(t, c.Sleep(time.Second))
			})
			require.NoError(t, c.Run())
		}
		run()
		runWithThreadLock(run)
	}, withVirtualTime)
}

func TestContainedGoexitEndsOnlyItsFiber(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		run := func() {
			const fiberCount = 6
			deferredCount, survivorCount := 0, 0
			for i := range fiberCount {
				c.Go(func() {
					defer func() { deferredCount++ }()
					yieldTurns(t, c, fiberCount-i)
					if i%2 == 0 {
						runtime.Goexit()
					}
					assert.NoError(t, c.Go(runtime.Goexit).Wait())
					assert.ErrorContains(t, c.Group(func(g *Group) error {
						g.Go(func() error { runtime.Goexit(); return nil })
						return c.Park()
					}), "Goexit")
					survivorCount++
				}).ContainGoexit()
			}
			require.NoError(t, c.Run())
			assert.Equal(t, fiberCount, deferredCount)
			assert.Equal(t, fiberCount/2, survivorCount)
		}
		run()
		runWithThreadLock(run)
	})
}

func TestFirstCallAfterLongComputationYields(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		ch := bartender.NewChan[int](c, 100)
		for name, call := range map[string]func() error{"Checkpoint": c.Checkpoint, "Send": func() error { return ch.Send(1) }} {
			for range 3 {
				otherRan := false
				c.Go(func() { otherRan = true })
				for start := time.Now(); time.Since(start) < 6*time.Millisecond; {
				}
				require.NoError(t, call())
				assert.True(t, otherRan, name)
			}
		}
	})
}
