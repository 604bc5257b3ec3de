package fibernet_test

import (
	"io"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestWatchHangUpAllowsReadsKeepsInputAndReportsEOF(t *testing.T) {
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		hangUpErrors := bartender.NewChan[error](c, 2)
		server.WatchHangUp(func(err error) { _, _ = hangUpErrors.TrySend(err) })
		read := startCall(c, func() error { return extractError(server.ReadLine()) })
		writeString(t, client, "first\n")
		require.NoError(t, read())
		server.SetReadAhead(2 * len(largePayload))
		queueAndCloseWrite(t, client, largePayload)
		assert.Equal(t, io.EOF, must(hangUpErrors.Recv()))
		requireReadAll(t, server, string(largePayload))
		require.NoError(t, c.Yield())
		assert.Zero(t, hangUpErrors.Len())
	})
}

func TestWatchingForHangUpLeavesInputInTheKernel(t *testing.T) {
	for _, method := range []string{"WatchHangUp", "WhileConnected"} {
		t.Run(method, func(t *testing.T) {
			forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
				queueAndCloseWrite(t, client, largePayload)
				waitForReadAhead := func() error {
					waitUntil(t, c, func() bool { return server.Buffered() >= fibernet.DefaultReadAhead })
					return c.Sleep(shortTimeout)
				}
				if method == "WatchHangUp" {
					defer server.WatchHangUp(func(error) {})()
					require.NoError(t, waitForReadAhead())
				} else {
					require.NoError(t, server.WhileConnected(waitForReadAhead))
				}
				assert.LessOrEqual(t, server.Buffered(), 4*fibernet.DefaultReadAhead)
				requireReadAll(t, server, string(largePayload))
			})
		})
	}
}

func TestIdleTimeoutEndsWhileConnectedAtTheReadAheadLimit(t *testing.T) {
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		server.SetReadAhead(1)
		writeString(t, client, "unread")
		require.NoError(t, extractError(server.Peek(1)))
		server.SetIdleTimeout(shortTimeout)
		assert.ErrorIs(t, server.WhileConnected(func() error { return c.Sleep(longTimeout) }), bartender.ErrTimeout)
	})
}

func TestStoppingWatchHangUpRemovesWatch(t *testing.T) {
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		stop := server.WatchHangUp(func(error) { t.Error("the callback ran after stop") })
		stop()
		require.NoError(t, client.Abort())
		require.NoError(t, c.Sleep(shortTimeout))
		assert.Zero(t, c.Stats().Watches)
	})
}

func TestHangUpIsReportedBetweenRequests(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		var hangUpErr error
		s := startRequestServer(t, c, "unix", fibernet.Handler{Request: echoLine, Open: func(conn *fibernet.Conn) error {
			conn.WatchHangUp(func(err error) { hangUpErr = err })
			return nil
		}})
		client := mustDial(t, c, s)
		requireEcho(t, client, "hello\n")
		require.NoError(t, client.CloseWrite())
		require.NoError(t, s.receiveCloseError(t))
		require.NoError(t, c.Sleep(time.Second))
		assert.Equal(t, io.EOF, hangUpErr)
	}, withVirtualTime)
}

func TestPanicInHangUpCallbackEndsOnlyItsConnection(t *testing.T) {
	assert.NotPanics(t, func() {
		_ = bartender.Run(t.Context(), func(c *bartender.Context) error {
			l := mustListen(t, c, "unix")
			startCall(c, func() error {
				return l.Serve(func(conn *fibernet.Conn) {
					defer conn.WatchHangUp(func(error) { panic("handler panic") })()
					_ = c.Sleep(time.Second)
				})
			})
			_ = mustDial(t, c, l).Close()
			return c.Sleep(time.Minute)
		}, withVirtualTime, withoutLogOutput)
	})
}
