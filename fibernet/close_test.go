package fibernet_test

import (
	"context"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestCloseFailsWaitingAndLaterCalls(t *testing.T) {
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, _, server *fibernet.Conn) {
		calls := []func() error{
			func() error { return extractError(server.ReadLine()) },
			func() error { return extractError(server.Read(make([]byte, 1))) },
			func() error { return extractError(server.Write(largePayload)) },
			func() error { return server.WhileConnected(func() error { return c.Sleep(longTimeout) }) },
			server.Flush,
		}
		var waits []func() error
		for _, call := range calls {
			waits = append(waits, startCall(c, call))
		}
		require.NoError(t, server.Close())
		callsAfterClose := []func() error{server.Close, server.CloseWrite,
			func() error { return server.TryQueue(largePayload) },
			func() error { return server.SetDeadline(time.Time{}) }}
		for i, call := range append(append(waits, calls...), callsAfterClose...) {
			err := call()
			assert.ErrorIs(t, err, net.ErrClosed, "call %d", i)
			assert.IsType(t, &net.OpError{}, err, "call %d", i)
		}
	})
}

func TestClosedConnDoesNotAccessReusedDescriptor(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		closedConn, peer := newSocketPair(t, c)
		read := startCall(c, func() error { return extractError(closedConn.ReadLine()) })
		writeString(t, peer, "wakes the reader\n")
		var a, b *fibernet.Conn
		waker := c.Waker()
		c.After(0, func() { // runs while the reader is ready but has not resumed
			assert.NoError(t, closedConn.Close())
			a, b = newSocketPair(t, c)
			assert.NoError(t, extractError(b.Write([]byte("for the new socket\n"))))
			waker.Wake()
		})
		require.NoError(t, c.Park())
		for _, err := range []error{read(), extractError(closedConn.Write([]byte("stale"))), closedConn.Close(), closedConn.Abort()} {
			assert.ErrorIs(t, err, net.ErrClosed)
		}
		requireRead(t, a, "for the new socket\n")
		require.NoError(t, a.Close())
		requireReadAll(t, b, "")
	}, withoutTimeSlice)
}

func TestFinalReplyReachesAPeerThatIsStillSending(t *testing.T) {
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		writeString(t, client, "unread")
		require.NoError(t, server.Queue(largePayload))
		require.NoError(t, server.Close())
		writeString(t, client, string(largePayload))
		requireReadAll(t, client, string(largePayload))
	})
}

// kernelBufferedPayload exceeds the receive buffer that limitSocketBuffers sets,
// and the remainder fits in a send buffer of largeSendBufferSize.
var kernelBufferedPayload = string(largePayload[:320<<10])

const largeSendBufferSize = 200 << 10

func TestOutputInTheKernelReachesAPeerThatSendsLongAfterClose(t *testing.T) {
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		require.NoError(t, server.SetOption(unix.SOL_SOCKET, unix.SO_SNDBUF, largeSendBufferSize))
		writeString(t, server, kernelBufferedPayload)
		assert.Greater(t, server.Unsent(), 32<<10)
		require.NoError(t, server.Close())
		require.NoError(t, c.Sleep(time.Minute))
		writeString(t, client, "late")
		requireReadAll(t, client, kernelBufferedPayload)
	}, bartender.WithVirtualTime(time.Millisecond))
}

func TestAbortDropsTheQueueAndResets(t *testing.T) {
	for name, closeFirst := range map[string]bool{"open": false, "closed": true} {
		t.Run(name, func(t *testing.T) {
			forEachTransport(t, tcpAndTLS, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
				require.NoError(t, server.Queue(largePayload))
				if closeFirst {
					require.NoError(t, server.Close())
				}
				require.NoError(t, server.Abort())
				actual, err := io.ReadAll(client)
				assert.ErrorIs(t, err, syscall.ECONNRESET)
				assert.Less(t, len(actual), len(largePayload))
			})
		})
	}
}

func TestClosedConnSendsPastGracePeriodWhilePeerReads(t *testing.T) {
	forEachTransport(t, []string{"unix"}, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		require.NoError(t, server.Queue(largePayload))
		require.NoError(t, server.Close())
		const stepCount = 4
		for i, size := 0, len(largePayload)/stepCount; i < stepCount; i++ {
			require.NoError(t, c.Sleep(c.Grace()*2/3))
			requireRead(t, client, string(largePayload[i*size:][:size]))
		}
		requireReadAll(t, client, "")
	}, bartender.WithVirtualTime(time.Millisecond), bartender.WithGrace(time.Second))
}

func TestClosedConnResetsPeerThatNeverReads(t *testing.T) {
	log, withLog := looptest.NewLog()
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		require.NoError(t, server.Queue(largePayload))
		require.NoError(t, server.Close())
		require.NoError(t, c.Sleep(110*time.Second))
		require.Empty(t, log)
		require.NoError(t, c.Sleep(10*time.Minute))
		require.Len(t, log, 1)
		assert.Regexp(t, `dropped \d+ queued bytes`, <-log)
		assert.ErrorIs(t, extractError(io.ReadAll(client)), syscall.ECONNRESET, "truncated output must end with a reset, not EOF")
	}, bartender.WithVirtualTime(time.Millisecond), bartender.WithGrace(time.Second), withLog)
}

func TestClosedConnDiscardsInputForAtMostTheGracePeriod(t *testing.T) {
	forEachTransport(t, []string{"unix"}, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		writeString(t, server, "bye")
		require.NoError(t, server.Close())
		startTime := c.Now()
		for extractError(client.Write([]byte("input"))) == nil {
			require.NoError(t, c.Sleep(c.Grace()/10))
		}
		assert.InDelta(t, 1.25, c.Now().Sub(startTime).Seconds(), 0.25)
	}, bartender.WithVirtualTime(time.Millisecond), bartender.WithGrace(time.Second))
}

func TestCloseDuringAReadReleasesAsSoonAsThePeerCloses(t *testing.T) {
	forEachTransport(t, []string{"unix"}, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		writeString(t, server, "bye")
		startCall(c, func() error { return extractError(server.ReadLine()) })
		require.NoError(t, server.Close())
		requireReadAll(t, client, "bye")
		require.NoError(t, client.Close())
		require.NoError(t, c.Sleep(time.Millisecond))
		assert.ErrorIs(t, server.Abort(), net.ErrClosed, "the descriptor is still open")
	}, bartender.WithVirtualTime(time.Millisecond))
}

// newConnWithNetPeer returns a connection and its peer, which uses package net.
func newConnWithNetPeer(t *testing.T, c *bartender.Context, transport string) (*fibernet.Conn, *net.TCPConn) {
	l := mustListen(t, c, transport)
	defer l.Close()
	peer, err := net.DialTCP("tcp", nil, l.Addr().(*net.TCPAddr))
	require.NoError(t, err)
	t.Cleanup(func() { peer.Close() })
	conn := mustAccept(t, l)
	limitSocketBuffers(t, conn)
	limitSocketBuffers(t, peer)
	return conn, peer
}

func TestClosingTheContextDrainsQueuedOutput(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		received := make(chan string)
		require.NoError(t, bartender.Run(context.Background(), func(c *bartender.Context) error {
			conn, peer := newConnWithNetPeer(t, c, "tcp")
			go func() {
				actual := formatResult(io.ReadAll(peer))
				peer.Close()
				received <- actual
			}()
			return conn.TryQueue(largePayload)
		}, backend))
		requireEqualBytes(t, largePayload, []byte(<-received))
	})
}

func TestClosingTheContextReportsDroppedOutput(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	for _, transport := range tcpAndTLS { // under TLS the peer never begins the handshake
		t.Run(transport, func(t *testing.T) {
			looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
				err := bartender.Run(context.Background(), func(c *bartender.Context) error {
					conn, _ := newConnWithNetPeer(t, c, transport)
					return conn.TryQueue(largePayload)
				}, backend, bartender.WithGrace(shortTimeout))
				require.Error(t, err)
				assert.Regexp(t, `close tcp 127\.0\.0\.1:\d+->.*dropped \d+ queued bytes`, err.Error())
			})
		})
	}
}
