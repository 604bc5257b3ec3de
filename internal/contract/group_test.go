package contract

import (
	"errors"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type Group = bartender.Group

func TestAGroupWaitsForMembersAndTheirMembers(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		startTime := c.Now()
		var endedGroup *Group
		require.NoError(t, c.Group(func(g *Group) error {
			endedGroup = g
			g.Go(func() error {
				defer g.Go(func() error { return c.Sleep(time.Minute) })
				return c.Sleep(time.Minute)
			})
			return nil
		}))
		assert.Equal(t, 2*time.Minute, c.Now().Sub(startTime))
		assert.ErrorIs(t, recoverError(func() { endedGroup.Go(returnNil) }), bartender.ErrClosed)
		endedGroup.Cancel()
		assert.NoError(t, c.Err())
	}, withVirtualTime)
}

func TestFirstErrorCancelsGroupAndAllErrorsAreJoined(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		errCleanup := errors.New("clean-up failed")
		err := c.Group(func(g *Group) error {
			g.Go(c.Park)
			g.Go(func() error {
				_ = c.Park()
				require.NoError(t, c.Shield(func() error { return c.Sleep(time.Hour) }))
				return errCleanup
			})
			g.Go(func() error { return errInjected })
			return c.Park()
		})
		assert.Equal(t, errors.Join(errInjected, errCleanup), err)
		assert.NoError(t, c.Err())

		assert.Equal(t, errInjected, c.Group(func(g *Group) error { g.Go(c.Park); return errInjected }))
	}, withVirtualTime)
}

func TestAMemberThatCancelsItsGroupMarksAllBeforeAnyUnwinds(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		var tr eventTrace
		runSibling := func() error { defer tr.record("sibling"); return c.Park() }
		assert.NoError(t, c.Group(func(g *Group) error {
			g.Go(runSibling)
			g.Go(func() error {
				g.Cancel()
				tr.record("canceller")
				g.Go(runSibling)
				return c.Park()
			})
			return nil
		}))
		assert.Equal(t, eventTrace{"canceller", "sibling", "sibling"}, tr)
	})
}

func TestCancellationReachesNestedGroupsButNotShieldedOnes(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		wrapInGroup := func(fn func() error) func() error {
			return func() error { return c.Group(func(g *Group) error { g.Go(fn); return nil }) }
		}
		assert.Equal(t, bartender.ErrTimeout, c.Timeout(time.Second, wrapInGroup(wrapInGroup(c.Park))))

		sleepErr := errInjected
		sleep := func() error { sleepErr = c.Sleep(time.Hour); return sleepErr }
		assert.NoError(t, c.Timeout(time.Second, func() error { return c.Shield(wrapInGroup(sleep)) }))
		assert.NoError(t, sleepErr)
	}, withVirtualTime)
}

func TestAGroupsLimitStartsMembersInOrder(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		startTime := c.Now()
		var startOffsets []time.Duration
		require.NoError(t, c.Group(func(g *Group) error {
			g.SetLimit(2)
			for i := range 5 {
				g.Go(func() error {
					assert.Len(t, startOffsets, i)
					startOffsets = append(startOffsets, c.Now().Sub(startTime)/time.Second)
					return c.Sleep(time.Second)
				})
			}
			return nil
		}))
		assert.Equal(t, []time.Duration{0, 0, 1, 1, 2}, startOffsets)
	}, withVirtualTime)
}

func TestMembersQueuedByLimitRunCanceledAfterError(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		var memberErr error
		assert.Equal(t, errInjected, c.Group(func(g *Group) error {
			g.SetLimit(1)
			g.Go(func() error { return errInjected })
			g.Go(func() error { memberErr = c.Err(); return memberErr })
			return nil
		}))
		assert.Equal(t, bartender.ErrCanceled, memberErr)
	})
}

func TestAPanicInAGroupsFunctionEndsItsMembersFirst(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		var memberErr error
		assert.Equal(t, errInjected, recoverError(func() {
			_ = c.Group(func(g *Group) error {
				g.Go(func() error { memberErr = c.Park(); return memberErr })
				panic(errInjected)
			})
		}))
		assert.Equal(t, bartender.ErrCanceled, memberErr)
		assert.NoError(t, c.Err())
	})
}
