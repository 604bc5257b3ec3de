package contract

import (
	"bytes"
	"io"
	"math/rand/v2"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/faults"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

type fdReader struct {
	c  *Context
	fd int
}

func (r fdReader) Read(p []byte) (int, error) { return r.c.Read(r.fd, p) }

// assertTransfer writes size random bytes to w, and asserts that another fiber reads
// the same bytes from r.
func assertTransfer(t *testing.T, c *Context, r, w, size int) {
	sent, actual := make([]byte, size), make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(sent)
	receiver := startFiber(c, func() error { return extractError(io.ReadFull(fdReader{c, r}, actual)) })
	n, err := c.Write(w, sent)
	require.NoError(t, err)
	assert.Equal(t, size, n)
	require.NoError(t, receiver.waitForResult())
	assert.True(t, bytes.Equal(sent, actual))
}

func TestReadAndWriteNeitherBlockTheLoopNorChangeFlags(t *testing.T) {
	for name, newFDPair := range map[string]func(*testing.T) (r, w int){
		"pipe": newPipe, "sockets": newSocketPair, "blocking pipe": newBlockingPipe, "blocking sockets": newBlockingSocketPair,
		"named pipe": newNamedPipe, "blocking named pipe": newBlockingNamedPipe,
	} {
		t.Run(name, func(t *testing.T) {
			runInFiber(t, func(t *testing.T, c *Context) {
				r, w := newFDPair(t)
				wasNonblocking := isNonblocking(t, r)
				assertTransfer(t, c, r, w, 1<<19)
				assert.Equal(t, wasNonblocking, isNonblocking(t, r))
				assert.Equal(t, wasNonblocking, isNonblocking(t, w))
				require.NoError(t, c.CloseFD(w))
				assert.Equal(t, io.EOF, extractError(readString(c, r)))
			})
		})
	}
}

func TestTransfersRetryAfterEINTRShortCountsAndENOBUFS(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		rng := rand.New(rand.NewPCG(1, 1))
		defer looptest.InjectFault(c, func(_ faults.Op, _, n int) (int, syscall.Errno) {
			return 1 + rng.IntN(min(n, 100)), [8]syscall.Errno{unix.EINTR, unix.EAGAIN, unix.ENOBUFS}[rng.IntN(8)]
		})()
		r, w := newSocketPair(t)
		assertTransfer(t, c, r, w, 2000)
	})
}

func TestFilesAreReadUntilEOF(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		for content, fd := range map[string]int{"text": newRegularFile(t, "text"), "": openFile(t, os.DevNull)} {
			actual, err := io.ReadAll(fdReader{c, fd})
			require.NoError(t, err)
			assert.Equal(t, content, string(actual))
			assert.NoError(t, c.WaitIO(readable, fd), "WaitIO at EOF")
		}
	})
}

func TestEmptyReadsAndWritesDoNotWait(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		r, w := newPipe(t)
		assert.NoError(t, extractError(c.Read(r, nil)))
		fillWriteBuffer(w)
		assert.NoError(t, extractError(c.Write(w, nil)))
	})
}

func TestCanceledWriteReturnsBytesWritten(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		r, w := newPipe(t)
		var n int
		err := c.Timeout(time.Second, func() (err error) { n, err = c.Write(w, make([]byte, 4<<20)); return err })
		assert.Equal(t, bartender.ErrTimeout, err)
		require.NoError(t, c.CloseFD(w))
		actual, err := io.ReadAll(fdReader{c, r})
		require.NoError(t, err)
		assert.Positive(t, n)
		assert.Equal(t, n, len(actual))
	}, withVirtualTime)
}

func TestCallbacksReadAndWriteIfTheyNeedNotWait(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		r, w := newPipe(t)
		var actual string
		c.After(0, func() {
			require.NoError(t, extractError(c.Write(w, []byte("hello"))))
			actual, _ = readString(c, r)
			assert.Equal(t, bartender.ErrNotInFiber, extractError(readString(c, r)))
		})
		require.NoError(t, c.Run())
		assert.Equal(t, "hello", actual)
	})
}

func TestWaitIOTimeout(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		r, w := newPipe(t)
		startTime := c.Now()
		assert.Equal(t, bartender.ErrTimeout, c.WaitIOTimeout(readable, r, time.Minute))
		assert.Equal(t, time.Minute, c.Now().Sub(startTime))

		c.After(time.Minute, func() { writeString(t, w, "x") })
		assert.NoError(t, c.WaitIOTimeout(readable, r, time.Minute), "readiness takes precedence over a simultaneous timeout")

		assert.Equal(t, bartender.ErrTimeout, c.WaitIOTimeout(readable, r, 0), "an expired deadline takes precedence over readiness")
		assert.Equal(t, bartender.ErrTimeout, c.Timeout(0, func() error { return extractError(readString(c, r)) }))

		assert.NoError(t, c.WaitIOTimeout(readable, r, time.Minute))
		require.NoError(t, c.Sleep(time.Hour))
		assert.Equal(t, time.Hour+2*time.Minute, c.Now().Sub(startTime), "an unexpired timeout must not end a later wait")
	}, withVirtualTime)
}

func TestCloseFDFailsWaitersInBothDirections(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		fd, _ := newSocketPair(t)
		fillWriteBuffer(fd)
		readerFiber := startFiber(c, func() error { return extractError(readString(c, fd)) })
		writerFiber := startFiber(c, func() error { return extractError(c.Write(fd, make([]byte, 4096))) })
		require.NoError(t, c.CloseFD(fd))
		assert.Equal(t, bartender.ErrClosed, readerFiber.waitForResult())
		assert.Equal(t, bartender.ErrClosed, writerFiber.waitForResult())
		assert.ErrorIs(t, c.CloseFD(fd), unix.EBADF)
	})
}

func TestReadyReaderDoesNotReadReusedDescriptor(t *testing.T) {
	for name, readWhileQueued := range map[string]func(t *testing.T, c *Context, r, w int) error{
		"woken": func(t *testing.T, c *Context, r, w int) error {
			c.AtTurnEnd(func() { writeString(t, w, "old") })
			return extractError(readString(c, r))
		},
		"out of budget": func(t *testing.T, c *Context, r, _ int) error {
			for {
				if _, err := c.Read(r, nil); err != nil {
					return err
				}
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			runInFiber(t, func(t *testing.T, c *Context) {
				r, w := newPipe(t)
				replacement := newReadablePipe(t)
				readerFiber := startFiber(c, func() error {
					c.After(0, func() { // runs in the next turn, before the fiber phase
						require.NoError(t, c.CloseFD(r))
						replaceFD(t, r, replacement)
					})
					return readWhileQueued(t, c, r, w)
				})
				assert.Equal(t, bartender.ErrClosed, readerFiber.waitForResult())
				actual, _ := readString(c, r)
				assert.Equal(t, "x", actual)
			})
		})
	}
}

func TestWriteReturnsEPIPEAfterReaderCloses(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		r, w := newPipe(t)
		fillWriteBuffer(w)
		writerFiber := startFiber(c, func() error { return extractError(c.Write(w, []byte("x"))) })
		unix.Close(r)
		assert.ErrorIs(t, writerFiber.waitForResult(), unix.EPIPE)
		assert.NoError(t, c.WaitIO(writable, w), "WaitIO that starts after the reader has closed")
		assertLoopIdle(t, c)
	})
}

func TestAHangUpWakesBothDirectionsAndAHalfCloseOnlyTheReader(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		fd, peer := newSocketPair(t)
		fillWriteBuffer(fd)
		woken := false
		writerFiber := startFiber(c, func() error { defer func() { woken = true }(); return c.WaitIO(writable, fd) })
		require.NoError(t, unix.Shutdown(peer, unix.SHUT_WR))
		require.NoError(t, c.WaitIO(readable, fd))
		assertLoopIdle(t, c)
		assert.False(t, woken)

		unix.Close(peer)
		assert.NoError(t, c.WaitIO(readable, fd))
		assert.NoError(t, writerFiber.waitForResult())
		assertLoopIdle(t, c)
	})
}

func TestWaitIODoesNotConsumeECONNRESET(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		fd, client := newTCPPair(t)
		require.NoError(t, client.SetLinger(0))
		c.After(0, func() { client.Close() })
		require.NoError(t, c.WaitIO(readable, fd))
		assert.ErrorIs(t, extractError(readString(c, fd)), unix.ECONNRESET)
	})
}

// Under the race detector, this fails unless Read records a happens-before edge from the write.
func TestReadIsOrderedAfterAnotherGoroutinesWrite(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		r, w := newPipe(t)
		sharedValue := 0
		go func() {
			sharedValue = 1
			_, _ = syscall.Write(w, []byte("x"))
		}()
		require.NoError(t, extractError(readString(c, r)))
		assert.Equal(t, 1, sharedValue)
	})
}

func TestBulkTransfersThatNeverWaitLetOtherFibersRun(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		zeroFD, chunk := openFile(t, "/dev/zero"), make([]byte, 1<<20)
		for _, readOrWrite := range []func(int, []byte) (int, error){c.Read, c.Write} {
			callCount, otherRan := 0, false
			c.Go(func() { otherRan = true })
			for ; !otherRan; callCount++ {
				require.NoError(t, extractError(readOrWrite(zeroFD, chunk)))
			}
			assert.Less(t, callCount, 20)
		}
	})
}
