package contract

import (
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// yieldTurns calls c.Yield n times, so that the loop makes n turns.
func yieldTurns(t *testing.T, c *Context, n int) {
	for range n {
		require.NoError(t, c.Yield())
	}
}

func TestAWatchFiresInEveryTurnWhileReady(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		r, w := newPipe(t)
		callCount := 0
		require.NoError(t, c.Watch(readable, r, func() { callCount++ }))
		yieldTurns(t, c, 2)
		assert.Zero(t, callCount)
		writeString(t, w, "x")
		yieldTurns(t, c, 3)
		assert.Equal(t, 3, callCount)
		c.Unwatch(readable, r)
		c.Unwatch(readable, r)
		assertLoopIdle(t, c)
		assert.Equal(t, 3, callCount)
	})
}

func TestTheTwoEventsOfADescriptorAreIndependent(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		a, b := newSocketPair(t)
		var tr eventTrace
		require.NoError(t, c.Watch(readable, a, tr.newRecorder("r")))
		require.NoError(t, c.Watch(writable, a, tr.newRecorder("w")))
		yieldTurns(t, c, 1)
		writeString(t, b, "x")
		yieldTurns(t, c, 1)
		slices.Sort(tr[1:]) // kqueue reports them in the order that they became ready
		c.Unwatch(writable, a)
		yieldTurns(t, c, 1)
		assert.Equal(t, eventTrace{"w", "r", "w", "r"}, tr)
	})
}

func TestWatchReplacesAWatchAndOtherClaimsAreBusy(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		r, w := newPipe(t)
		var tr eventTrace
		require.NoError(t, c.Watch(readable, r, tr.newRecorder("old")))
		require.NoError(t, c.Watch(readable, r, tr.newRecorder("new")))
		assert.ErrorIs(t, c.WaitIO(readable, r), bartender.ErrBusy)
		writeString(t, w, "x")
		yieldTurns(t, c, 1)
		assert.Equal(t, eventTrace{"new"}, tr)
		c.Unwatch(readable, r)
		require.NoError(t, extractError(readString(c, r)))

		waiter := startFiber(c, func() error { return c.WaitIO(readable, r) })
		assert.ErrorIs(t, c.Watch(readable, r, noop), bartender.ErrBusy)
		assert.ErrorIs(t, c.WaitIO(readable, r), bartender.ErrBusy)
		c.Unwatch(readable, r) // does not remove the waiter's registration
		writeString(t, w, "x")
		assert.ErrorIs(t, extractError(readString(c, r)), bartender.ErrBusy)
		assert.NoError(t, waiter.waitForResult())
	}, withVirtualTime)
}

func TestNoStaleEventIsDeliveredWithinABatch(t *testing.T) {
	for name, removeWatch := range map[string]func(c *Context, fd int){
		"Unwatch":  func(c *Context, fd int) { c.Unwatch(readable, fd) },
		"CloseFD":  func(c *Context, fd int) { _ = c.CloseFD(fd) },
		"close(2)": func(*Context, int) {},
	} {
		t.Run(name, func(t *testing.T) {
			runInFiber(t, func(t *testing.T, c *Context) {
				fds := [2]int{newReadablePipe(t), newReadablePipe(t)}
				emptyPipe, w := newPipe(t)
				var tr eventTrace
				for i, fd := range fds {
					require.NoError(t, c.Watch(readable, fd, func() {
						tr.record("first")
						c.Unwatch(readable, fd)
						removeWatch(c, fds[1-i])
						replaceFD(t, fds[1-i], emptyPipe)
						require.NoError(t, c.Watch(readable, fds[1-i], tr.newRecorder("replacement")))
					}))
				}
				yieldTurns(t, c, 3)
				assert.Equal(t, eventTrace{"first"}, tr)
				writeString(t, w, "x")
				yieldTurns(t, c, 1)
				assert.Equal(t, eventTrace{"first", "replacement"}, tr)
			})
		})
	}
}

func TestAWatchThatIsRenewedInEveryTurnStillFires(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		fds := [2]int{newReadablePipe(t), newReadablePipe(t)}
		var callCount [2]int
		var renewWatch func(i int)
		renewWatch = func(i int) {
			c.Unwatch(readable, fds[i])
			require.NoError(t, c.Watch(readable, fds[i], func() { callCount[i]++; renewWatch(1 - i) }))
		}
		renewWatch(0)
		renewWatch(1)
		yieldTurns(t, c, 5)
		assert.Equal(t, [2]int{5, 5}, callCount)
	})
}

func TestReplacedWatchUsesCurrentFileOfReusedDescriptor(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		fd, _ := newPipe(t)
		callCount := 0
		replaceWatchedFile := func(file int) {
			replaceFD(t, fd, file)
			require.NoError(t, c.Watch(readable, fd, func() { callCount++ }))
			callCount = 0
		}
		emptyPipe, _ := newPipe(t)
		replaceWatchedFile(emptyPipe)
		replaceWatchedFile(newRegularFile(t, ""))
		yieldTurns(t, c, 2)
		assert.Equal(t, 2, callCount)

		emptyPipe, _ = newPipe(t)
		replaceWatchedFile(emptyPipe)
		assertLoopIdle(t, c)
		assert.Zero(t, callCount)
	})
}

func TestClosingAWatchedDescriptorWithALiveDuplicateDoesNotSpin(t *testing.T) {
	for name, closeWatched := range map[string]func(c *Context, fd int){
		"CloseFD":        func(c *Context, fd int) { _ = c.CloseFD(fd) },
		"Unwatch, close": func(c *Context, fd int) { c.Unwatch(writable, fd); unix.Close(fd) },
		"close, Unwatch": func(c *Context, fd int) { unix.Close(fd); c.Unwatch(writable, fd) },
		"close, Unwatch of one event of two": func(c *Context, fd int) {
			_ = c.Watch(readable, fd, noop)
			unix.Close(fd)
			c.Unwatch(writable, fd)
		},
	} {
		t.Run(name, func(t *testing.T) {
			runInFiber(t, func(t *testing.T, c *Context) {
				r, w := newPipe(t)
				otherWaiter := startFiber(c, func() error { return c.WaitIO(readable, r) })
				fd, _ := newSocketPair(t)
				duplicateFD(t, fd)
				require.NoError(t, c.Watch(writable, fd, func() { t.Error("unexpected event for a closed descriptor") }))
				closeWatched(c, fd)
				assertLoopIdle(t, c)
				writeString(t, w, "x")
				assert.NoError(t, otherWaiter.waitForResult())
			})
		})
	}
}

func TestLoopToleratesDescriptorClosedWithoutCloseFD(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		closedFD, _ := newPipe(t)
		r, w := newPipe(t)
		closedFDWaiter := startFiber(c, func() error { return extractError(readString(c, closedFD)) })
		otherWaiter := startFiber(c, func() error { return extractError(readString(c, r)) })
		unix.Close(closedFD)
		assertLoopIdle(t, c)
		writeString(t, w, "x")
		assert.NoError(t, otherWaiter.waitForResult())

		closedFDWaiter.Cancel()
		if _, ok := c.PollFD(); ok { // only select reports a closed descriptor
			assert.Equal(t, bartender.ErrCanceled, closedFDWaiter.waitForResult())
		} else {
			assert.ErrorIs(t, closedFDWaiter.waitForResult(), unix.EBADF)
		}
	})
}

func TestBorrowedDescriptorMayBeClosedWithoutCloseFDAfterWait(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		fd := newReadablePipe(t)
		duplicateFD(t, fd)
		require.NoError(t, c.WaitIO(readable, fd))
		r, w := newPipe(t)
		replaceFD(t, fd, r)
		assert.Equal(t, bartender.ErrTimeout, c.WaitIOTimeout(readable, fd, time.Millisecond))
		writeString(t, w, "x")
		assert.NoError(t, c.WaitIO(readable, fd))
	})
}

func TestFilesThatCannotBePolledAreAlwaysReady(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		for _, fd := range []int{newRegularFile(t, ""), newRegularFile(t, "text"), openFile(t, os.DevNull)} {
			for _, ev := range []bartender.Event{readable, writable} {
				assert.NoError(t, c.WaitIO(ev, fd))
				callCount := 0
				require.NoError(t, c.Watch(ev, fd, func() { callCount++ }))
				yieldTurns(t, c, 3)
				assert.Equal(t, 3, callCount)
				c.Unwatch(ev, fd)
			}
		}
		assertLoopIdle(t, c)
	})
}

func TestAHighDescriptorWorksOrIsRefusedClearly(t *testing.T) {
	if executable, _ := os.Readlink("/proc/thread-self/exe"); strings.Contains(executable, "qemu-") {
		t.Skip("QEMU's select aborts on a descriptor above 1023")
	}
	runInFiber(t, func(t *testing.T, c *Context) {
		r, w := newPipe(t)
		highFD, err := unix.FcntlInt(uintptr(r), unix.F_DUPFD, 1024)
		if err != nil {
			t.Skip("RLIMIT_NOFILE is too low for descriptor 1024: ", err)
		}
		closeOnCleanup(t, highFD)
		c.After(0, func() { writeString(t, w, "x") })
		err = c.WaitIO(readable, highFD)
		if _, native := c.PollFD(); runtime.GOOS == "darwin" && !native {
			assert.ErrorContains(t, err, "below 1024")
		} else {
			assert.NoError(t, err)
		}
	})
}

func TestReadyDescriptorsBeyondPollBatchSizeAreAllDelivered(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		const fdCount = 600
		reportedFDs := map[int]bool{}
		for range fdCount / 2 {
			a, b := newSocketPair(t)
			require.NoError(t, c.Watch(writable, a, func() { reportedFDs[a] = true }))
			require.NoError(t, c.Watch(writable, b, func() { reportedFDs[b] = true }))
		}
		assert.NoError(t, c.WaitIOTimeout(readable, newReadablePipe(t), time.Nanosecond), "readiness takes precedence over a simultaneous timeout")
		yieldTurns(t, c, 2)
		assert.Len(t, reportedFDs, fdCount)
	})
}
