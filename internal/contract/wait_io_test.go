package contract

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/sys"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// These tests verify that no stale registration of a borrowed descriptor affects a later wait.

func TestWaitUsesCurrentFileOfReusedDescriptor(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		var files, peers [3]int
		for i := range files {
			files[i], peers[i] = newSocketPair(t)
			writeString(t, peers[i], "x")
		}
		fdNumber, rng := duplicateFD(t, files[0]), rand.New(rand.NewPCG(1, 2))
		for range 300 {
			i := rng.IntN(len(files)) // the other files stay readable, and open under their original descriptors
			replaceFD(t, fdNumber, files[i])
			require.NoError(t, extractError(readString(c, fdNumber)))
			switch rng.IntN(4) {
			case 0:
				require.Equal(t, bartender.ErrTimeout, c.WaitIOTimeout(readable, fdNumber, time.Minute))
				writeString(t, peers[i], "x")
			case 1:
				require.NoError(t, c.WaitIO(writable, fdNumber))
				writeString(t, peers[i], "x")
			case 2:
				c.After(time.Minute, func() { writeString(t, peers[i], "x") })
				require.NoError(t, c.WaitIO(readable, fdNumber))
				require.True(t, sys.Ready(fdNumber, sys.Readable))
			case 3:
				callCount := 0
				require.NoError(t, c.Watch(readable, fdNumber, func() { callCount++ }))
				yieldTurns(t, c, 2)
				require.Zero(t, callCount)
				writeString(t, peers[i], "x")
				yieldTurns(t, c, 2)
				require.Equal(t, 2, callCount)
				c.Unwatch(readable, fdNumber)
			}
		}
		assertLoopIdle(t, c)
	}, withVirtualTime)
}

// Linux limits the number of registrations of one file in a nested epoll instance.
func TestOneFileMayBeWaitedForUnderAnyNumberOfDuplicates(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		emptyPipe, w := newPipe(t)
		otherWaiter := startFiber(c, func() error { return c.WaitIO(readable, emptyPipe) })
		file := newReadablePipe(t)
		for fdNumber := 100; fdNumber < 250; fdNumber++ {
			fd, err := unix.FcntlInt(uintptr(file), unix.F_DUPFD_CLOEXEC, fdNumber)
			require.NoError(t, err)
			err = c.WaitIO(readable, fd)
			unix.Close(fd)
			require.NoError(t, err)
		}
		writeString(t, w, "x")
		assert.NoError(t, otherWaiter.waitForResult())
	})
}

func TestWaitsInBothDirectionsEndOneByOne(t *testing.T) {
	for _, first := range []bartender.Event{readable, writable} {
		for _, firstToEnd := range []bartender.Event{readable, writable} {
			t.Run(fmt.Sprint(first, " waits first, ", firstToEnd, " ends first"), func(t *testing.T) {
				runInFiber(t, func(t *testing.T, c *Context) {
					opposite := map[bartender.Event]bartender.Event{readable: writable, writable: readable}
					fd, peer := newSocketPair(t)
					fillWriteBuffer(fd)
					waiters, endedCount := map[bartender.Event]*fiberResult{}, 0
					for _, ev := range []bartender.Event{first, opposite[first]} {
						waiters[ev] = startFiber(c, func() error { defer func() { endedCount++ }(); return c.WaitIO(ev, fd) })
					}
					for i, ev := range []bartender.Event{firstToEnd, opposite[firstToEnd]} {
						if ev == readable {
							writeString(t, peer, "x")
						} else {
							for buf := make([]byte, 1<<16); extractError(unix.Read(peer, buf)) == nil; {
							}
						}
						require.NoError(t, waiters[ev].waitForResult())
						assertLoopIdle(t, c)
						assert.Equal(t, i+1, endedCount)
					}
				}, withVirtualTime)
			})
		}
	}
}

func TestAWaitMayBeginWhileTheOtherDirectionsFiberIsQueuedToRun(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		fd, peer := newSocketPair(t)
		readerFiber := startFiber(c, func() error { return c.WaitIO(readable, fd) })
		writeString(t, peer, "x")
		require.NoError(t, c.Yield()) // the poll queues the reader behind this fiber
		assert.NoError(t, c.WaitIO(writable, fd))
		assert.NoError(t, readerFiber.waitForResult())
		assertLoopIdle(t, c)
	})
}

func TestEventForCanceledWaitIsRedelivered(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		r, w := newPipe(t)
		readerFiber := startFiber(c, func() error { return c.WaitIO(readable, r) })
		c.AtTurnEnd(func() {
			readerFiber.Cancel()
			writeString(t, w, "x")
		})
		assert.Equal(t, bartender.ErrCanceled, readerFiber.waitForResult())
		assertLoopIdle(t, c)
		assert.NoError(t, c.WaitIO(readable, r))
	})
}

func TestCallbackPanicLosesNoWaiterEvent(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		watchedFD, w := newPipe(t)
		awaitedFD, w2 := newPipe(t)
		require.NoError(t, c.Watch(readable, watchedFD, func() {
			c.Unwatch(readable, watchedFD)
			panic(errInjected)
		}))
		var actual string
		c.Go(func() {
			c.AtTurnEnd(func() { writeString(t, w, "x"); writeString(t, w2, "kept") })
			actual, _ = readString(c, awaitedFD)
		})
		require.Error(t, recoverError(func() { _ = c.Run() }))
		require.NoError(t, c.Run())
		assert.Equal(t, "kept", actual)
	})
}

func TestReadAndWriteHandleDescriptorReuseAcrossFileTypes(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		r, w := newPipe(t)
		for _, newFDPair := range []func(*testing.T) (r, w int){newBlockingSocketPair, newBlockingPipe, newBlockingSocketPair, newPipe} {
			a, b := newFDPair(t)
			replaceFD(t, r, a)
			replaceFD(t, w, b)
			assertTransfer(t, c, r, w, 1<<19)
		}
	})
}

func TestRawDatagramsPreserveMessageBoundaries(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		p, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM, 0)
		require.NoError(t, err)
		closeOnCleanup(t, p[:]...)
		for _, message := range []string{"one", "two"} {
			require.NoError(t, extractError(c.Write(p[0], []byte(message))))
		}
		for _, message := range []string{"one", "two"} {
			actual, err := readString(c, p[1])
			require.NoError(t, err)
			assert.Equal(t, message, actual)
		}
	})
}

func TestWriteToSocketWithClosedPeerReturnsEPIPE(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		fd, peer := newBlockingSocketPair(t)
		require.NoError(t, c.CloseFD(peer))
		assert.ErrorIs(t, extractError(c.Write(fd, []byte("x"))), unix.EPIPE)
	})
}
