package main

import (
	"crypto/sha256"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/examples/internal/exampletest"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func connectThroughProxy(t *testing.T) (client, server exampletest.Peer) {
	upstream, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer upstream.Close()
	addr := exampletest.StartServer(t, func(c *bartender.Context, l *fibernet.Listener) error {
		return serve(c, l, upstream.Addr().String(), time.Hour)
	})
	return exampletest.Dial(t, addr), exampletest.Accept(t, upstream)
}

func expectReset(t *testing.T, r io.Reader) {
	t.Helper()
	_, err := io.ReadAll(r)
	assert.ErrorIs(t, err, syscall.ECONNRESET)
}

func TestTheReplyFollowsAHalfClose(t *testing.T) {
	client, server := connectThroughProxy(t)
	client.Send("question")
	require.NoError(t, client.Conn.CloseWrite())
	assert.Equal(t, "question", server.ReadToEOF())
	server.Send("answer")
	require.NoError(t, server.Conn.Close())
	assert.Equal(t, "answer", client.ReadToEOF())
}

func TestAResetIsPropagated(t *testing.T) {
	client, server := connectThroughProxy(t)
	server.Send("part")
	client.Expect("part")
	require.NoError(t, server.Conn.SetLinger(0))
	require.NoError(t, server.Conn.Close())
	expectReset(t, client)
}

func TestAnIdleConnectionIsReset(t *testing.T) {
	sim.Run(t, 1, func(t *testing.T, w *sim.World) {
		const idleTimeout = time.Minute
		w.Host("proxy", func(c *bartender.Context) error {
			l, err := fibernet.Listen(c, "tcp", ":7")
			require.NoError(t, err)
			return serve(c, l, "server:7", idleTimeout)
		})
		server := w.Host("server", func(c *bartender.Context) error {
			l, err := fibernet.Listen(c, "tcp", ":7")
			require.NoError(t, err)
			conn, err := l.Accept()
			require.NoError(t, err)
			expectReset(t, conn)
			return nil
		})
		client := w.Host("client", func(c *bartender.Context) error {
			conn, err := fibernet.Dial(c, "tcp", "proxy:7")
			require.NoError(t, err)
			require.NoError(t, c.Sleep(idleTimeout/2))
			require.NoError(t, conn.Queue([]byte("this resets the idle timeout")))
			start := c.Now()
			expectReset(t, conn)
			assert.WithinDuration(t, start.Add(idleTimeout), c.Now(), time.Second)
			return nil
		})
		assert.NoError(t, client.Wait())
		assert.NoError(t, server.Wait())
	})
}

func TestBackpressureBlocksTheSenderWithoutDataLoss(t *testing.T) {
	client, server := connectThroughProxy(t)
	sentHash, receivedHash, chunk := sha256.New(), sha256.New(), make([]byte, 1<<20)
	rand.NewChaCha8([32]byte{}).Read(chunk)
	var err error
	for chunkCount := 0; err == nil; chunkCount++ {
		require.Less(t, chunkCount, 128, "the proxy accepts more data than fits in the kernel's buffers")
		require.NoError(t, client.Conn.SetWriteDeadline(time.Now().Add(100*time.Millisecond)))
		var n int
		n, err = client.Conn.Write(chunk)
		sentHash.Write(chunk[:n])
	}
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.NoError(t, client.Conn.CloseWrite())
	_, err = io.Copy(receivedHash, server)
	require.NoError(t, err)
	assert.Equal(t, sentHash.Sum(nil), receivedHash.Sum(nil))
}

func TestAFailedDialIsLoggedAndResetsTheClient(t *testing.T) {
	log, logOption := looptest.NewLog()
	addr := exampletest.StartServer(t, func(c *bartender.Context, l *fibernet.Listener) error {
		return serve(c, l, "127.0.0.1", time.Hour)
	}, logOption)
	conn, err := net.Dial("tcp", addr)
	if err == nil { // otherwise the reset arrived before Dial returned
		defer conn.Close()
		_, err = io.ReadAll(conn)
	}
	assert.ErrorIs(t, err, syscall.ECONNRESET)
	assert.Contains(t, <-log, "missing port")
}
