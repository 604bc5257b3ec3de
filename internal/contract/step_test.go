package contract

import (
	"context"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/sys"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestStepReturnsFalseWhenRunWouldReturn(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		step := func() bool {
			more, err := c.Step(time.Hour)
			require.NoError(t, err)
			return more
		}
		assert.False(t, step(), "Step with no pending work")
		c.Go(func() { yieldTurns(t, c, 2) })
		assert.True(t, step())
		c.Stop()
		assert.False(t, step())
		assert.False(t, step())
		assert.EqualValues(t, 4, c.Stats().Turns)

		c.Go(func() { _ = c.Park() })
		assert.ErrorIs(t, extractError(c.Step(time.Hour)), bartender.ErrDeadlock)
	})
}

func TestStepReturnsAfterMaxWait(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		c.After(time.Hour, noop)
		for _, maxWait := range []time.Duration{-time.Hour, 0, time.Millisecond} {
			startTime := time.Now()
			more, err := c.Step(maxWait)
			require.NoError(t, err)
			assert.True(t, more)
			assert.GreaterOrEqual(t, time.Since(startTime), maxWait)
		}
	})
}

func TestNextDeadlineIsTheEarliestWork(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		_, ok := c.NextDeadline()
		assert.False(t, ok)
		getTimeToDeadline := func() time.Duration {
			at, ok := c.NextDeadline()
			require.True(t, ok)
			return at.Sub(c.Now())
		}
		c.After(time.Hour, noop)
		earlierAlarm := c.After(time.Minute, noop)
		assert.Equal(t, time.Minute, getTimeToDeadline())
		c.DeleteAlarm(earlierAlarm)
		assert.Equal(t, time.Hour, getTimeToDeadline())
		c.Go(noop)
		assert.Zero(t, getTimeToDeadline())
	}, withVirtualTime)
}

func getPollFDOrSkip(t *testing.T, c *Context) int {
	fd, ok := c.PollFD()
	if !ok {
		t.Skip("this backend has no PollFD")
	}
	return fd
}

// stepUntilIdle calls c.Step once, or twice on Kqueue, whose PollFD stays readable until
// a poll returns no events.
func stepUntilIdle(t *testing.T, c *Context) {
	require.NoError(t, extractError(c.Step(0)))
	if strings.HasSuffix(t.Name(), string(bartender.Kqueue)) {
		require.NoError(t, extractError(c.Step(0)))
	}
}

func TestPollFDIsReadableOnlyWhileStepHasWork(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		fd := getPollFDOrSkip(t, c)
		r, w := newPipe(t)
		require.NoError(t, c.Watch(readable, r, func() { _, _ = readString(c, r) }))
		assert.False(t, sys.Ready(fd, sys.Readable))
		for name, trigger := range map[string]func(){
			"event": func() { writeString(t, w, "x") },
			"post":  func() { _ = c.Post(noop) },
			"Stop":  c.Stop,
			"post during a step": func() {
				c.AtTurnEnd(func() { _ = c.Post(noop) })
				require.NoError(t, extractError(c.Step(0)))
			},
		} {
			trigger()
			assert.True(t, sys.Ready(fd, sys.Readable), name)
			stepUntilIdle(t, c)
			assert.False(t, sys.Ready(fd, sys.Readable), name)
		}
	})
}

func TestAHostNeedNotBusyPoll(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		fds := []unix.PollFd{{Fd: int32(getPollFDOrSkip(t, c)), Events: unix.POLLIN}}
		r, w := newPipe(t)
		var actual string
		c.Go(func() {
			require.NoError(t, c.Sleep(3*time.Millisecond))
			require.NoError(t, extractError(bartender.Offload(c, func(context.Context) (*time.Timer, error) {
				time.Sleep(3 * time.Millisecond)
				return time.AfterFunc(3*time.Millisecond, func() { writeString(t, w, "done") }), nil
			})))
			actual, _ = readString(c, r)
		})
		for more, err := true, error(nil); more; require.NoError(t, err) {
			timeout := -1
			if at, ok := c.NextDeadline(); ok {
				timeout = int(max(time.Until(at)+time.Millisecond, 0).Milliseconds())
			}
			_, _ = unix.Poll(fds, timeout)
			more, err = c.Step(0)
		}
		assert.Equal(t, "done", actual)
		assert.Less(t, c.Stats().Turns, int64(15))
	})
}

// runEventBurst makes the loop handle 1,500 consecutive events without sleeping.
func runEventBurst(t *testing.T, c *Context) {
	r, callCount := newReadablePipe(t), 0
	require.NoError(t, c.Watch(readable, r, func() { callCount++ }))
	for callCount < 1500 {
		require.NoError(t, extractError(c.Step(time.Hour)))
	}
	c.Unwatch(readable, r)
}

func TestEveryKindOfWakeUpWorksAfterEventBurst(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		r, w := newPipe(t)
		woken := false
		wake := func() { woken = true }
		require.NoError(t, c.Watch(readable, r, func() { _, _ = readString(c, r); wake() }))
		for _, schedule := range []func(){
			func() { time.AfterFunc(2*time.Millisecond, func() { writeString(t, w, "x") }) },
			func() { time.AfterFunc(2*time.Millisecond, func() { _ = c.Post(wake) }) },
			func() { c.After(2*time.Millisecond, wake) },
		} {
			runEventBurst(t, c)
			woken = false
			initialTurns := c.Stats().Turns
			for schedule(); !woken; {
				require.NoError(t, extractError(c.Step(time.Hour)))
			}
			assert.Less(t, c.Stats().Turns-initialTurns, int64(5))
		}
	})
}

func TestPollFDWorksAfterEventBurst(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		fd := getPollFDOrSkip(t, c)
		r, w := newPipe(t)
		require.NoError(t, c.Watch(readable, r, func() { _, _ = readString(c, r) }))
		runEventBurst(t, c)
		for _, trigger := range []func(){func() { writeString(t, w, "x") }, func() { _ = c.Post(noop) }} {
			stepUntilIdle(t, c)
			assert.False(t, sys.Ready(fd, sys.Readable))
			trigger()
			assert.True(t, sys.Ready(fd, sys.Readable))
		}
	})
}

func TestPollFDReportsNamedPipeEOF(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		fds := []unix.PollFd{{Fd: int32(getPollFDOrSkip(t, c)), Events: unix.POLLIN}}
		r, w := newNamedPipe(t)
		readerFiber := c.Go(func() { assert.Equal(t, io.EOF, extractError(readString(c, r))) })
		stepUntilParked(t, c)
		stepUntilIdle(t, c)
		unix.Close(w)
		for more := true; more; {
			n, err := unix.Poll(fds, 20_000)
			require.True(t, n > 0 || err == unix.EINTR, "PollFD did not become readable within 20 s")
			more, err = c.Step(0)
			require.NoError(t, err)
		}
		assert.NoError(t, readerFiber.Wait())
	})
}
