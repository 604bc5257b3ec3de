package fiberhttp_test

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestContextCancellationClosesConnectionOfUnreadBody(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		results := bartender.NewChan[error](c, 1)
		url := formatURL(serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			w.(http.Flusher).Flush()
			results.TrySend(c.Sleep(time.Minute))
		}))
		ctx, cancel := context.WithCancel(context.Background())
		req, err := http.NewRequestWithContext(ctx, "GET", url, nil)
		require.NoError(t, err)
		resp, err := newClient(c).Do(req)
		require.NoError(t, err)
		cancel()
		err, _ = results.Recv()
		assert.ErrorIs(t, err, bartender.ErrCanceled, "the server detects the disconnect")
		_, err = io.ReadAll(resp.Body)
		assert.ErrorIs(t, err, context.Canceled)
	})
}

func TestUnrequestedProtocolSwitchIsAnError(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		_, err := newClient(c).Get(serveRaw(t, c, func(conn *fibernet.Conn, _ int) bool {
			return conn.Queue([]byte("HTTP/1.1 101 Switching Protocols\r\n\r\n")) == nil
		}))
		assert.ErrorContains(t, err, "no Upgrade header")
	})
}

func TestMaxIdleEvictsOldestConnection(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		transport := fiberhttp.NewTransport(c)
		transport.MaxIdle = 2
		client := &http.Client{Transport: transport}
		var urls, addresses []string
		for i := range 3 {
			urls = append(urls, formatURL(serveHandler(t, c, writeRemoteAddr)))
			addresses = append(addresses, mustFetchBody(t, client, urls[i], nil))
		}
		assert.Equal(t, addresses[2], mustFetchBody(t, client, urls[2], nil))
		assert.Equal(t, addresses[1], mustFetchBody(t, client, urls[1], nil))
		assert.NotEqual(t, addresses[0], mustFetchBody(t, client, urls[0], nil))
	})
}

// newObservedClient returns a client, and a function that blocks the loop until the client's
// most recent socket has received the server's FIN or is closed locally.
func newObservedClient(t *testing.T, c *bartender.Context) (client *http.Client, waitForClose func()) {
	var latestFD uintptr
	transport := fiberhttp.NewTransport(c)
	transport.Dialer.Control = func(_, _ string, socket syscall.RawConn) error {
		return socket.Control(func(fd uintptr) { latestFD = fd })
	}
	return &http.Client{Transport: transport}, func() {
		ready, err := 0, error(unix.EINTR)
		for err == unix.EINTR {
			ready, err = unix.Poll([]unix.PollFd{{Fd: int32(latestFD), Events: unix.POLLIN}}, int(testTimeout.Milliseconds()))
		}
		require.NoError(t, err)
		require.Equal(t, 1, ready)
	}
}

func TestAPOSTAvoidsAConnectionThatWasClosedWhileTheLoopWasBusy(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		server := httptest.NewServer(http.HandlerFunc(writeHello))
		defer server.Close()
		client, waitForClose := newObservedClient(t, c)
		for range 2 {
			assert.Equal(t, "hello", mustFetchBody(t, client, server.URL, strings.NewReader("x")))
			server.CloseClientConnections()
			waitForClose()
		}
	})
}

func TestAPOSTAvoidsAConnectionThatWasClosedWithTheLastResponse(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		url := serveRaw(t, c, func(conn *fibernet.Conn, _ int) bool {
			conn.Queue([]byte(okResponse))
			return false
		})
		client, waitForClose := newObservedClient(t, c)
		for range 3 {
			assert.Equal(t, "ok", mustFetchBody(t, client, url, http.NoBody))
			waitForClose()
		}
	})
}
