//go:build cgo

package cgo

import (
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

func TestForcedYieldIsDeferredUntilCgoCallbackReturns(t *testing.T) {
	for _, locked := range []bool{false, true} {
		looptest.RunWithContext(t, func(t *testing.T, c *bartender.Context) {
			if locked {
				runtime.LockOSThread()
				defer runtime.UnlockOSThread()
			}
			c.Go(func() {
				switched := false
				c.Go(func() { switched = true })
				for range 1100 {
					runInCgoCallback(func() { assert.NoError(t, c.Checkpoint()) })
				}
				assert.False(t, switched)
				assert.NoError(t, c.Checkpoint())
				assert.True(t, switched)
			})
			require.NoError(t, c.Run())
		})
	}
}

func TestWaitInCallbackWorksOrFailsWithoutEndingTheProcess(t *testing.T) {
	if !goid.CanReadLocks() {
		t.Skip("thread locks cannot be detected on " + runtime.GOARCH)
	}
	for _, locked := range []bool{false, true} {
		looptest.RunWithContext(t, func(t *testing.T, c *bartender.Context) {
			if locked {
				runtime.LockOSThread()
				defer runtime.UnlockOSThread()
			}
			c.Go(func() {
				var err error
				otherRan := false
				c.Go(func() { otherRan = true })
				runInCgoCallback(func() { err = c.Sleep(time.Millisecond) })
				if coro.Direct && !locked {
					assert.NoError(t, err)
					assert.True(t, otherRan)
				} else {
					assert.ErrorIs(t, err, errors.ErrUnsupported)
				}
			})
			require.NoError(t, c.Run())
		})
	}
}
