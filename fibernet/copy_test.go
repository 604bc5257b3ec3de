package fibernet_test

import (
	"bytes"
	"io"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/faults"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func queueAndCloseWrite(t *testing.T, conn *fibernet.Conn, p []byte) {
	assert.NoError(t, conn.TryQueue(p))
	assert.NoError(t, conn.CloseWrite())
}

func TestCopyRelaysBufferedAndBulkInputInOrder(t *testing.T) {
	for _, outbound := range streamTransports {
		t.Run("to "+outbound, func(t *testing.T) {
			forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, source, in *fibernet.Conn) {
				out, sink := newConnPair(t, c, outbound)
				queueAndCloseWrite(t, source, largePayload)
				require.NoError(t, extractError(in.ReadN(10)))
				require.NoError(t, out.Queue([]byte("head")))
				c.Go(func() {
					n, err := io.Copy(out, in)
					assert.NoError(t, err)
					assert.EqualValues(t, len(largePayload)-10, n)
					assert.NoError(t, out.Close())
				})
				requireReadAll(t, sink, "head"+string(largePayload[10:]))
			})
		})
	}
}

func TestInterruptedCopyLosesNoData(t *testing.T) {
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, source, in *fibernet.Conn) {
		out, sink := newConnPair(t, c, "tcp")
		queueAndCloseWrite(t, source, largePayload)
		require.NoError(t, extractError(in.Peek(64<<10)))
		require.NoError(t, out.SetWriteDeadline(c.Now().Add(4*shortTimeout)))
		n, err := io.Copy(out, in)
		require.ErrorIs(t, err, bartender.ErrTimeout, "the destination must apply backpressure to the source")
		require.NoError(t, out.Close())
		requireReadAll(t, sink, string(largePayload[:n]))
		requireReadAll(t, in, string(largePayload[n:]))
	})
}

func TestBulkCopyRespectsWriteDeadline(t *testing.T) {
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, source, in *fibernet.Conn) {
		out, sink := newConnPair(t, c, "tcp")
		require.NoError(t, source.Queue(largePayload))
		waitForCopy := startCall(c, func() error { return extractError(io.Copy(out, in)) })
		requireRead(t, sink, string(largePayload))
		require.NoError(t, c.Yield())
		require.NoError(t, out.SetWriteDeadline(time.Unix(1, 0)))
		queueAndCloseWrite(t, source, []byte("late"))
		assert.ErrorIs(t, waitForCopy(), bartender.ErrTimeout)
		requireReadAll(t, in, "late")
	})
}

func TestBulkCopyBetweenPlainConnsBypassesTheBuffer(t *testing.T) {
	looptest.SkipSimulation(t, "the simulated kernel has no splice")
	skipUnlessLinux(t)
	forEachTransport(t, []string{"unix"}, func(t *testing.T, c *bartender.Context, source, in *fibernet.Conn) {
		out, sink := newConnPair(t, c, "tcp")
		fd, maxReadSize := in.FD(), 0
		defer looptest.InjectFault(c, func(op faults.Op, opFD, n int) (int, syscall.Errno) {
			if op == faults.Read && opFD == fd {
				maxReadSize = max(maxReadSize, n)
			}
			return n, 0
		})()
		queueAndCloseWrite(t, source, largePayload)
		waitForCopy := startCall(c, func() error { return extractError(io.Copy(out, in)) })
		requireRead(t, sink, string(largePayload))
		require.NoError(t, waitForCopy())
		assert.Equal(t, 1<<20, maxReadSize, "only splice requests the pipe capacity")
	})
}

type writerFunc func([]byte) (int, error)

func (w writerFunc) Write(p []byte) (int, error) { return w(p) }

func TestCopyReportsItsWritersFailure(t *testing.T) {
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, source, in *fibernet.Conn) {
		queueAndCloseWrite(t, source, []byte("abc"))
		assert.Equal(t, io.EOF, extractError(io.Copy(writerFunc(func([]byte) (int, error) { return 0, io.EOF }), in)))
		assert.Equal(t, io.ErrShortWrite, extractError(io.Copy(writerFunc(func([]byte) (int, error) { return 1, nil }), in)))
		requireReadAll(t, in, "bc")
	})
}

// A proxy's handler often returns when one direction ends, while another fiber
// is still writing what it read from the other.
func TestCopyThatOutlivesItsHandlerKeepsItsBytes(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := mustListen(t, c, "tcp")
		writing, resume := bartender.NewChan[struct{}](c, 0), bartender.NewChan[struct{}](c, 0)
		var actual bytes.Buffer
		var copyFiber *bartender.Fiber
		startCall(c, func() error {
			return l.Serve(func(conn *fibernet.Conn) {
				copyFiber = c.Go(func() {
					_, _ = io.Copy(writerFunc(func(p []byte) (int, error) {
						writing.Close()
						_, _ = resume.Recv()
						return actual.Write(p)
					}), conn)
				})
				_, _ = writing.Recv()
			})
		})
		client := mustDial(t, c, l)
		writeString(t, client, "private")
		requireReadAll(t, client, "")
		overwritePooledBuffers(t, c)
		resume.Close()
		require.NoError(t, copyFiber.Wait())
		assert.Equal(t, "private", actual.String())
	})
}
