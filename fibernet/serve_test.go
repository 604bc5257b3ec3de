package fibernet_test

import (
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/internal/race"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// runWithServer runs test on each backend while a fiber runs serve, and then calls Shutdown.
func runWithServer(t *testing.T, transport string, serve func(*fibernet.Listener) error,
	test func(*testing.T, *bartender.Context, *fibernet.Listener), opts ...bartender.Option) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := mustListen(t, c, transport)
		wait := startCall(c, func() error { return serve(l) })
		test(t, c, l)
		require.NoError(t, l.Shutdown(longTimeout))
		require.NoError(t, wait())
	}, opts...)
}

// A requestServer runs ServeRequests, and records the errors passed to Handler.Close.
type requestServer struct {
	*fibernet.Listener
	closeErrors *bartender.Chan[error]
	wait        func() error
}

func startRequestServer(t *testing.T, c *bartender.Context, transport string, h fibernet.Handler) requestServer {
	s := requestServer{Listener: mustListen(t, c, transport), closeErrors: bartender.NewChan[error](c, 1000)}
	h.Close = func(conn *fibernet.Conn, err error) {
		_ = conn.TryQueue([]byte("bye"))
		_, _ = s.closeErrors.TrySend(err)
	}
	s.wait = startCall(c, func() error { return s.ServeRequests(h) })
	return s
}

func (s requestServer) receiveCloseError(t *testing.T) error {
	closeErr, err := s.closeErrors.Recv()
	require.NoError(t, err)
	return closeErr
}

func TestServeClosesAfterTheHandlerAndSurvivesItsPanic(t *testing.T) {
	log, withLog := looptest.NewLog()
	runWithServer(t, "tcp", func(l *fibernet.Listener) error {
		return l.Serve(func(conn *fibernet.Conn) {
			if formatResult(conn.ReadLine()) == "panic\n" {
				panic("handler panic")
			}
			_ = conn.Queue([]byte("done"))
		})
	}, func(t *testing.T, c *bartender.Context, l *fibernet.Listener) {
		normalClient, panickingClient := mustDial(t, c, l), mustDial(t, c, l)
		writeString(t, panickingClient, "panic\n")
		requireReadAll(t, panickingClient, "")
		assert.Regexp(t, "handler panic.*serve_test.go", <-log)
		writeString(t, normalClient, "work\n")
		requireReadAll(t, normalClient, "done")
	}, withLog)
}

func TestViewRetainedAfterHandlerIsPoisonedOrUnchanged(t *testing.T) {
	var retainedView []byte
	runWithServer(t, "tcp", func(l *fibernet.Listener) error {
		return l.Serve(func(conn *fibernet.Conn) { retainedView, _ = conn.ReadLine() })
	}, func(t *testing.T, c *bartender.Context, l *fibernet.Listener) {
		conn := mustDial(t, c, l)
		writeString(t, conn, "a\n")
		requireReadAll(t, conn, "")
		overwritePooledBuffers(t, c)
		assert.Equal(t, map[bool]string{false: "a\n", true: "\xdb\xdb"}[race.Enabled], string(retainedView))
	})
}

func TestServeRequestsAnswersPipelinedAndPartialRequests(t *testing.T) {
	for _, transport := range streamTransports {
		t.Run(transport, func(t *testing.T) {
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
				s := startRequestServer(t, c, transport, fibernet.Handler{
					Open: func(conn *fibernet.Conn) error { conn.Value = "state"; return conn.Queue([]byte("hi")) },
					Request: func(conn *fibernet.Conn) error {
						assert.Equal(t, "state", conn.Value)
						assert.Positive(t, conn.Buffered())
						return echoLine(conn)
					}})
				conn := dialTransport(t, c, s, transport)
				requireRead(t, conn, "hi")
				writeString(t, conn, "a\nb\npar")
				requireRead(t, conn, "a\nb\n")
				writeString(t, conn, "tial\n")
				requireRead(t, conn, "partial\n")
				// This exceeds one read, so TLS has buffered plaintext when the socket is empty.
				requireEcho(t, conn, strings.Repeat("1234567\n", 4096))
				queueAndCloseWrite(t, conn, []byte("last\n"))
				requireReadAll(t, conn, "last\nbye")
				assert.NoError(t, s.receiveCloseError(t))
			})
		})
	}
}

func TestHandlerCloseReceivesCause(t *testing.T) {
	_, withLog := looptest.NewLog()
	fail := func(*fibernet.Conn) error { return assert.AnError }
	for name, tc := range map[string]struct {
		handler       fibernet.Handler
		expectedError string
	}{
		"Open fails":     {fibernet.Handler{Open: fail, Request: echoLine}, assert.AnError.Error()},
		"Request fails":  {fibernet.Handler{Request: fail}, assert.AnError.Error()},
		"Request panics": {fibernet.Handler{Request: func(*fibernet.Conn) error { panic("oops") }}, "oops"},
		"no progress":    {fibernet.Handler{Request: func(conn *fibernet.Conn) error { return extractError(conn.Peek(1)) }}, "without consuming"},
		"partial":        {fibernet.Handler{Request: echoLine}, io.ErrUnexpectedEOF.Error()},
	} {
		t.Run(name, func(t *testing.T) {
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
				s := startRequestServer(t, c, "tcp", tc.handler)
				conn := mustDial(t, c, s)
				queueAndCloseWrite(t, conn, []byte("x"))
				assert.ErrorContains(t, s.receiveCloseError(t), tc.expectedError)
				requireReadAll(t, conn, "bye")
			}, withLog)
		})
	}
}

func TestIdleConnCanBeWrittenAndClosedByAnotherFiber(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		var idle *fibernet.Conn
		s := startRequestServer(t, c, "tcp", fibernet.Handler{Request: func(conn *fibernet.Conn) error { idle = conn; return echoLine(conn) }})
		conn := mustDial(t, c, s)
		requireEcho(t, conn, "hello\n")
		require.NoError(t, idle.TryQueue([]byte("news")))
		require.NoError(t, idle.Close())
		assert.NoError(t, s.receiveCloseError(t))
		requireReadAll(t, conn, "news")
	})
}

func TestServeRequestsWaitsForConcurrentReader(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		for _, beforeIdle := range []bool{true, false} {
			s := startRequestServer(t, c, "tcp", fibernet.Handler{Request: echoLine, Open: func(conn *fibernet.Conn) error {
				c.Go(func() { _ = conn.Queue([]byte(strings.ToUpper(formatResult(conn.ReadLine())))) })
				if beforeIdle {
					_ = c.Yield()
				}
				return conn.Queue([]byte("hi"))
			}})
			conn := mustDial(t, c, s)
			requireRead(t, conn, "hi")
			writeString(t, conn, "first\nsecond\n")
			requireRead(t, conn, "FIRST\nsecond\n")
		}
	}, withoutTimeSlice)
}

func TestIdleConnsUseNoFiberAndNoBuffer(t *testing.T) {
	looptest.SkipSimulation(t, "measures the memory of the process")
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		const n = 200
		s := startRequestServer(t, c, "tcp", fibernet.Handler{Request: echoLine})
		before, fibers := looptest.MeasureLiveHeap(), len(c.Fibers())
		for range n {
			requireEcho(t, mustDial(t, c, s), strings.Repeat("x", 4000)+"\n")
		}
		assert.Len(t, c.Fibers(), fibers)
		if !race.Enabled {
			assert.Less(t, (looptest.MeasureLiveHeap()-before)/n, 1024, "bytes for both ends")
		}
	})
}

func TestIdleTimeoutClosesOnlyInactiveConns(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startRequestServer(t, c, "unix", fibernet.Handler{Request: echoLine, IdleTimeout: time.Minute})
		idleClient, stalledClient, active := mustDial(t, c, s), mustDial(t, c, s), mustDial(t, c, s)
		writeString(t, stalledClient, "half")
		for range 3 {
			require.NoError(t, c.Sleep(40*time.Second))
			requireEcho(t, active, "still here\n")
		}
		for _, conn := range []*fibernet.Conn{idleClient, stalledClient} {
			assert.ErrorIs(t, s.receiveCloseError(t), bartender.ErrTimeout)
			requireReadAll(t, conn, "bye")
		}
		startTime := c.Now()
		requireReadAll(t, active, "bye")
		assert.Equal(t, time.Minute, c.Now().Sub(startTime))
	}, bartender.WithVirtualTime(time.Millisecond))
}

func TestConnsAreResetWhileMaxConnsIsReached(t *testing.T) {
	log, withLog := looptest.NewLog()
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startRequestServer(t, c, "tcp", fibernet.Handler{Request: echoLine})
		s.SetMaxConns(1)
		first := mustDial(t, c, s)
		requireEcho(t, first, "in\n")
		for range 3 {
			conn, err := fibernet.Dial(c, "tcp", s.Addr().String())
			if err == nil {
				_, err = conn.ReadLine()
			}
			assert.ErrorIs(t, err, syscall.ECONNRESET)
		}
		require.Len(t, log, 1)
		assert.Contains(t, <-log, "limit of 1")
		require.NoError(t, first.Close())
		require.NoError(t, s.receiveCloseError(t))
		requireEcho(t, mustDial(t, c, s), "in\n")
	}, withLog)
}

func TestShutdownClosesIdleConnsAndDrainsActiveConns(t *testing.T) {
	for _, transport := range streamTransports {
		t.Run(transport, func(t *testing.T) {
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
				s := startRequestServer(t, c, transport, fibernet.Handler{Request: echoLine})
				idle, busy := dialTransport(t, c, s, transport), dialTransport(t, c, s, transport)
				requireEcho(t, idle, "a\n")
				writeString(t, busy, "b\nunfin")
				requireRead(t, busy, "b\n")
				caller, shutdown := startFiber(c, func() error { return s.Shutdown(longTimeout) })
				caller.Cancel()
				requireReadAll(t, idle, "bye")
				assert.Error(t, extractError(fibernet.Dial(c, s.Addr().Network(), s.Addr().String())))
				writeString(t, busy, "ished\n")
				requireReadAll(t, busy, "unfinished\nbye")
				assert.NoError(t, shutdown())
				assert.NoError(t, s.wait())
			})
		})
	}
}

func TestShutdownEndsAtGracePeriodAndServeWaitsForHandlers(t *testing.T) {
	log, withLog := looptest.NewLog()
	for name, canceled := range map[string]bool{"Shutdown": false, "Cancel": true} {
		t.Run(name, func(t *testing.T) {
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
				l, finishedCount := mustListen(t, c, "unix"), 0
				server, wait := startFiber(c, func() error {
					return l.Serve(func(conn *fibernet.Conn) {
						echoStream(conn)
						assert.ErrorIs(t, c.Sleep(longTimeout), bartender.ErrCanceled)
						assert.NoError(t, c.Shield(c.Yield))
						finishedCount++
					})
				})
				conn := mustDial(t, c, l)
				requireEcho(t, conn, "idle from now on")
				startTime := c.Now()
				if canceled {
					server.Cancel()
					assert.ErrorIs(t, wait(), bartender.ErrCanceled)
				} else {
					assert.NoError(t, l.Shutdown(c.Grace()))
					assert.NoError(t, wait())
				}
				assert.Equal(t, c.Grace(), c.Now().Sub(startTime))
				assert.Equal(t, 1, finishedCount)
				assert.Contains(t, <-log, "count=1")
				requireReadAll(t, conn, "")
			}, bartender.WithVirtualTime(time.Millisecond), withLog)
		})
	}
}

func TestCancelingRunShutsServerDownGracefully(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		addr, result := make(chan string), make(chan error)
		go func() {
			result <- bartender.Run(ctx, func(c *bartender.Context) error {
				l := mustListen(t, c, "tcp")
				addr <- l.Addr().String()
				return l.ServeRequests(fibernet.Handler{Request: echoLine})
			}, backend)
		}()
		address := <-addr
		idle, busy := dialWithNet(t, address), dialWithNet(t, address)
		requireEcho(t, idle, "a\n")
		writeString(t, busy, "b\nunfin")
		requireRead(t, busy, "b\n")
		cancel()
		requireReadAll(t, idle, "")
		writeString(t, busy, "ished\n")
		requireReadAll(t, busy, "unfinished\n")
		idle.Close()
		busy.Close()
		assert.ErrorIs(t, <-result, context.Canceled)
	})
}

func dialWithNet(t *testing.T, address string) net.Conn {
	conn, err := net.Dial("tcp", address)
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

func TestClosingAListenerLeavesItsConnectionsServed(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startRequestServer(t, c, "tcp", fibernet.Handler{Request: echoLine})
		conn := mustDial(t, c, s)
		requireEcho(t, conn, "before\n")
		require.NoError(t, s.Close())
		requireEcho(t, conn, "after\n")
		require.NoError(t, conn.Close())
		assert.ErrorIs(t, s.wait(), net.ErrClosed)
	})
}

func TestServeMisuseErrorsIncludeCause(t *testing.T) {
	runWithServer(t, "tcp", func(l *fibernet.Listener) error { return l.Serve(echoStream) }, func(t *testing.T, c *bartender.Context, l *fibernet.Listener) {
		assert.ErrorContains(t, l.Serve(nil), "nil function")
		assert.ErrorContains(t, l.ServeRequests(fibernet.Handler{}), "Handler.Request")
		assert.ErrorIs(t, l.Serve(echoStream), bartender.ErrBusy)
		runInCallback(t, c, func() { assert.ErrorIs(t, l.Serve(echoStream), bartender.ErrNotInFiber) })
	})
}

func TestShutdownWorksInACallbackUnlessItMustWait(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startRequestServer(t, c, "tcp", fibernet.Handler{Request: echoLine})
		conn := mustDial(t, c, s)
		requireEcho(t, conn, "a\n")
		runInCallback(t, c, func() { assert.ErrorIs(t, s.Shutdown(longTimeout), bartender.ErrNotInFiber) })
		requireEcho(t, conn, "b\n")
		require.NoError(t, conn.Close())
		require.NoError(t, s.receiveCloseError(t))
		runInCallback(t, c, func() { require.NoError(t, s.Shutdown(longTimeout)) })
		assert.NoError(t, s.wait())
	})
}

func TestShutdownServesRequestReceivedDuringOpen(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		barrier := bartender.NewChan[int](c, 0)
		s := startRequestServer(t, c, "unix", fibernet.Handler{Request: echoLine, Open: func(*fibernet.Conn) error {
			return errors.Join(barrier.Send(0), barrier.Send(0))
		}})
		client := mustDial(t, c, s)
		require.NoError(t, extractError(barrier.Recv()))
		writeString(t, client, "first\n")
		shutdown := startCall(c, func() error { return s.Shutdown(longTimeout) })
		require.NoError(t, extractError(barrier.Recv()))
		requireReadAll(t, client, "first\nbye")
		assert.NoError(t, shutdown())
		assert.NoError(t, s.wait())
	})
}
