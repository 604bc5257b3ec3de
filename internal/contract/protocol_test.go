package contract

import (
	"fmt"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/internal/sys"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// A recordingOwner is a bartender.Owner that records its Ready and Release calls. By default,
// Release closes handle.
type recordingOwner struct {
	handle    *bartender.FD
	events    eventTrace
	onReady   func()
	onRelease func(now bool)
}

func ownFD(t *testing.T, c *Context, fd int) *recordingOwner {
	o := &recordingOwner{onReady: noop}
	o.onRelease = func(bool) { assert.NoError(t, o.handle.Close()) }
	var err error
	o.handle, err = c.Own(fd, o)
	require.NoError(t, err)
	return o
}

func (o *recordingOwner) Ready(ev bartender.Event) {
	o.events.record(ev.String())
	o.onReady()
}

func (o *recordingOwner) Release(now bool) {
	o.events.record(fmt.Sprint("release ", now))
	o.onRelease(now)
}

func TestNotifyCallsBackOnceAndKeepsRunAliveUntilThen(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		fd, peer := newSocketPair(t)
		o := ownFD(t, c, fd)
		require.NoError(t, c.Run(), "Own without Notify must not keep Run alive")

		require.NoError(t, o.handle.Notify(readable))
		require.NoError(t, o.handle.Notify(readable))
		time.AfterFunc(time.Millisecond, func() { writeString(t, peer, "x") })
		require.NoError(t, c.Run())
		assert.Equal(t, eventTrace{"readable"}, o.events)

		require.NoError(t, o.handle.Notify(readable))
		o.handle.Interrupt(readable)
		require.NoError(t, c.Run())
		assert.Equal(t, eventTrace{"readable"}, o.events)
		assert.NoError(t, o.handle.Close())
	})
}

func TestOwnedDescriptorWithoutWaiterDoesNotSpin(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		fd, peer := newSocketPair(t)
		o := ownFD(t, c, fd)
		writeString(t, peer, "unread")
		require.NoError(t, o.handle.Wait(readable))
		require.NoError(t, o.handle.Notify(writable))
		assertLoopIdle(t, c)
		require.NoError(t, o.handle.Wait(readable), "a new Wait must re-enable polling")
		unix.Close(peer)
		assertLoopIdle(t, c)
		assert.Equal(t, eventTrace{"writable"}, o.events)
	})
}

func TestAnOwnedFileIsAlwaysReadyWithoutSpinning(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		o := ownFD(t, c, newRegularFile(t, ""))
		require.NoError(t, o.handle.Notify(writable))
		require.NoError(t, o.handle.Wait(readable))
		assertLoopIdle(t, c)
		assert.Equal(t, eventTrace{"writable"}, o.events)
	})
}

func TestAWaitAndANotifyExcludeEachOther(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		r, _ := newPipe(t)
		h := ownFD(t, c, r).handle
		waiter := startFiber(c, func() error { return h.Wait(readable) })
		assert.ErrorIs(t, h.Notify(readable), bartender.ErrBusy)
		assert.ErrorIs(t, h.Wait(readable), bartender.ErrBusy)
		h.Interrupt(readable)
		assert.NoError(t, waiter.waitForResult())

		assert.Equal(t, bartender.ErrTimeout, c.Timeout(time.Second, func() error { return h.Wait(readable) }))
		require.NoError(t, h.Notify(readable))
		assert.ErrorIs(t, h.Wait(readable), bartender.ErrBusy)
		for _, err := range []error{h.Wait(0), h.Notify(0), recoverError(func() { h.Interrupt(0) })} {
			assert.ErrorContains(t, err, "unknown event")
		}
	}, withVirtualTime)
}

func TestClosedHandleDoesNotAffectReusedDescriptor(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		fd, _ := newPipe(t)
		r, w := newPipe(t)
		old := ownFD(t, c, fd)
		assert.Equal(t, fd, old.handle.Number())
		waiter := startFiber(c, func() error { return old.handle.Wait(readable) })
		require.NoError(t, old.handle.Close())
		replaceFD(t, fd, r)
		replacement := ownFD(t, c, fd)
		require.NoError(t, replacement.handle.Notify(readable))

		old.handle.Interrupt(readable)
		assert.Equal(t, -1, old.handle.Number())
		for _, err := range []error{waiter.waitForResult(), old.handle.Wait(readable), old.handle.Notify(readable), old.handle.Close()} {
			assert.Equal(t, bartender.ErrClosed, err)
		}
		writeString(t, w, "x")
		yieldTurns(t, c, 1)
		assert.Empty(t, old.events)
		assert.Equal(t, eventTrace{"readable"}, replacement.events)
	})
}

func TestOwnEndsEarlierClaims(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		r, _ := newPipe(t)
		waiter := startFiber(c, func() error { return c.WaitIO(readable, r) })
		ownFD(t, c, r)
		assert.Equal(t, bartender.ErrClosed, waiter.waitForResult())
	})
}

func TestCloseLetsOwnersDrainAfterTheFibersHaveEnded(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		_, w := newPipe(t)
		o := ownFD(t, c, w)
		o.onRelease = func(bool) { assert.NoError(t, o.handle.Notify(writable)) }
		o.onReady = func() { assert.NoError(t, o.handle.Close()) }
		c.Go(func() { _ = c.Shield(c.Yield); o.events.record("fiber ended") })
		require.NoError(t, c.Close())
		assert.Equal(t, eventTrace{"fiber ended", "release false", "writable"}, o.events)
	})
}

func TestCloseClosesDescriptorsAndReportsLossesAfterGracePeriod(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		_, w := newPipe(t)
		o, startTime := ownFD(t, c, w), c.Now()
		o.onRelease = func(now bool) {
			if now {
				c.ReportLoss(errInjected)
			}
		}
		assert.ErrorIs(t, c.Close(), errInjected)
		assert.Equal(t, c.Grace(), c.Now().Sub(startTime))
		assert.Equal(t, 5*time.Second, c.Grace())
		assert.Equal(t, eventTrace{"release false", "release true"}, o.events)
		assert.Equal(t, unix.EBADF, sys.Check(w))
	}, withVirtualTime)
}

func TestALossOutsideCloseIsLogged(t *testing.T) {
	log, logger := looptest.NewLog()
	runWithContext(t, func(t *testing.T, c *Context) {
		c.ReportLoss(errInjected)
		assert.Contains(t, <-log, "injected failure")
	}, logger)
}

func TestCheckpointYieldsWhenCallBudgetIsExhausted(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		callCount, otherRan := 0, false
		c.Go(func() { otherRan = true })
		for ; !otherRan; callCount++ {
			require.NoError(t, c.Checkpoint())
		}
		assert.Equal(t, 1025, callCount)
	}, withVirtualTime)
}

func TestAtTurnEndFromATurnEndWaitsForTheNextTurn(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		var turns []int64
		recordTurn := func() { turns = append(turns, c.Stats().Turns) }
		c.AtTurnEnd(func() { recordTurn(); c.AtTurnEnd(recordTurn) })
		require.NoError(t, c.Run())
		assert.Equal(t, []int64{1, 2}, turns)
	})
}

func TestRerunRestartsEndedFiber(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		var results []error
		f := c.Go(func() { results = append(results, c.Yield()) })
		assert.ErrorIs(t, recoverError(f.Rerun), bartender.ErrBusy)
		f.Cancel()
		require.NoError(t, f.Wait())
		f.Rerun()
		require.NoError(t, f.Wait())
		assert.Equal(t, []error{bartender.ErrCanceled, nil}, results)
	})
}
