package fibernet_test

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/internal/testcert"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOtherGoroutinesCanMakeEveryCallAndGetCopies(t *testing.T) {
	for _, transport := range streamTransports {
		t.Run(transport, func(t *testing.T) {
			looptest.RunWithContext(t, func(t *testing.T, c *bartender.Context) {
				looptest.RunInBackground(t, c)
				client, server := newConnPair(t, c, transport)
				client.SetHighWater(100)
				server.SetReadLimit(100)
				require.NoError(t, client.Queue([]byte("one\n"), []byte("two;")))
				require.NoError(t, client.TryQueue([]byte("skip")))
				require.NoError(t, client.Flush())
				writeString(t, client, "rest")
				require.NoError(t, client.CloseWrite())
				peeked, one, two := must(server.Peek(16)), must(server.ReadLine()), must(server.ReadUntil([]byte(";")))
				assert.Equal(t, 8, server.Buffered())
				assert.Equal(t, 4, must(server.Discard(4)))
				assert.EqualValues(t, 4, must(io.Copy(server, server)))
				requireRead(t, client, "rest")
				assert.Equal(t, "one\ntwo;skiprest|one\n|two;", string(peeked)+"|"+string(one)+"|"+string(two))
				assert.Equal(t, transport == "tls", server.TLS() != nil)
				assert.ErrorIs(t, server.WhileConnected(c.Yield), bartender.ErrWrongGoroutine)
				require.NoError(t, client.SetDeadline(time.Now().Add(shortTimeout)))
				assert.ErrorIs(t, extractError(client.ReadN(1)), bartender.ErrTimeout)
				assert.NoError(t, client.Abort())
			})
		})
	}
}

func TestWritesOfConcurrentGoroutinesAreNotInterleaved(t *testing.T) {
	looptest.RunWithContext(t, func(t *testing.T, c *bartender.Context) {
		looptest.RunInBackground(t, c)
		client, server := newConnPair(t, c, "tcp")
		var workers sync.WaitGroup
		for range 4 {
			workers.Go(func() { assert.NoError(t, extractError(client.Write(largePayload))) })
			workers.Go(func() { assert.True(t, formatResult(server.ReadN(len(largePayload))) == string(largePayload)) })
		}
		workers.Wait()
	})
}

func TestAnotherGoroutineCanServeAndShutDown(t *testing.T) {
	looptest.RunWithContext(t, func(t *testing.T, c *bartender.Context) {
		looptest.RunInBackground(t, c)
		l, result := mustListen(t, c, "tls"), make(chan error)
		go func() { result <- l.ServeRequests(fibernet.Handler{Request: echoLine}) }()
		conn := must(fibernet.DialTLS(c, "tcp", l.Addr().String(), testcert.Client()))
		requireEcho(t, conn, "hello\n")
		require.NoError(t, l.Shutdown(longTimeout))
		assert.NoError(t, <-result)
		requireReadAll(t, conn, "")
	})
}

func TestCallbacksCanMakeCallsThatDoNotBlock(t *testing.T) {
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		runInCallback(t, c, func() {
			assert.ErrorIs(t, extractError(server.ReadLine()), bartender.ErrNotInFiber)
			assert.NoError(t, client.Queue([]byte("one\n")))
			assert.NoError(t, client.Flush())
			writeString(t, client, "two\n")
		})
		require.NoError(t, c.WaitIO(bartender.Readable, server.FD()))
		var n int
		runInCallback(t, c, func() {
			assert.Equal(t, "one\n", formatResult(server.ReadLine()))
			var err error
			n, err = client.Write(largePayload)
			assert.ErrorIs(t, err, bartender.ErrNotInFiber)
			assert.NoError(t, client.Close())
		})
		requireReadAll(t, server, "two\n"+string(largePayload[:n]))
	})
}

func TestBlockingCallBetweenRunsCompletesInNextRun(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.RunWithContext(t, func(t *testing.T, c *bartender.Context) {
		a, b := newSocketPair(t, c)
		require.NoError(t, b.SetDeadline(time.Now().Add(longTimeout)))
		require.NoError(t, a.TryQueue([]byte("queued\n")))
		require.NoError(t, c.Run(), "idle connections must not keep the loop running")
		line := make(chan string)
		go func() { line <- formatResult(b.ReadLine()) }()
		looptest.RunInBackground(t, c)
		assert.Equal(t, "queued\n", <-line)
	})
}

func TestListenersAndConnsOfOtherGoroutinesKeepTheLoopAlive(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.RunWithContext(t, func(t *testing.T, c *bartender.Context) {
		isAlive := func() bool { return must(c.Step(0)) }
		l := mustListen(t, c, "tcp")
		assert.True(t, isAlive())
		peer := dialWithNet(t, l.Addr().String())
		stop := looptest.RunInBackground(t, c)
		conn := mustAccept(t, l)
		require.NoError(t, l.Close())
		require.NoError(t, stop())
		assert.True(t, isAlive())
		require.NoError(t, conn.Close())
		assert.NoError(t, c.Run())
		requireReadAll(t, peer, "")
	})
}

func TestClosingTheContextFailsTheCallsOfOtherGoroutines(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.RunWithContext(t, func(t *testing.T, c *bartender.Context) {
		l := mustListen(t, c, "tcp")
		conn, _ := newSocketPair(t, c)
		calls := []func() error{
			func() error { return extractError(l.Accept()) },
			func() error { return extractError(conn.ReadLine()) },
			func() error { return extractError(conn.Write(largePayload)) },
		}
		results := make(chan error)
		for _, call := range calls {
			go func() { results <- call() }()
		}
		for c.Stats().Fibers < int64(len(calls)) {
			must(c.Step(longTimeout))
		}
		require.NoError(t, c.Close())
		for _, call := range calls {
			assert.ErrorIs(t, <-results, net.ErrClosed)
			assert.ErrorIs(t, call(), net.ErrClosed)
		}
		assert.ErrorIs(t, conn.TryQueue(largePayload), net.ErrClosed)
		assert.ErrorIs(t, extractError(fibernet.Listen(c, "tcp", loopbackAddress)), net.ErrClosed)
		assert.ErrorIs(t, extractError(fibernet.ListenPacket(c, "udp", loopbackAddress)), net.ErrClosed)
	})
}

func TestFiberOfAnotherContextGetsErrWrongGoroutine(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.RunWithContext(t, func(t *testing.T, c *bartender.Context) {
		conn, _ := newSocketPair(t, c)
		looptest.RunInBackground(t, c)
		require.NoError(t, bartender.Run(context.Background(), func(*bartender.Context) error {
			for _, err := range []error{extractError(conn.ReadLine()), conn.TryQueue(largePayload), conn.Close(), extractError(fibernet.Listen(c, "tcp", loopbackAddress))} {
				assert.ErrorIs(t, err, bartender.ErrWrongGoroutine)
			}
			return nil
		}))
	})
}

// A call may detect that it is off the loop only through its first error.
func TestOffLoopErrorWrapsOriginalCauseOnce(t *testing.T) {
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, _, server *fibernet.Conn) {
		assertCallErrors := func(expected error) {
			runOffLoop(t, c, func() error {
				for i, err := range []error{extractError(server.Read(make([]byte, 1))), extractError(server.ReadLine()), extractError(server.Write(largePayload[:1]))} {
					assert.Equal(t, expected, errors.Unwrap(err), "call %d", i)
				}
				return nil
			})
		}
		require.NoError(t, server.SetDeadline(c.Now()))
		assertCallErrors(bartender.ErrTimeout)
		require.NoError(t, server.Close())
		assertCallErrors(bartender.ErrClosed)
	})
}
