package fibernet_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/internal/testcert"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestShutdownNotifiesServeHandlersAndIsNotDelayedByIdleClients(t *testing.T) {
	for name, handler := range map[string]func(*fibernet.Conn){
		"AwaitRequest": func(conn *fibernet.Conn) {
			err := conn.AwaitRequest()
			for ; err == nil; err = conn.AwaitRequest() {
				_ = echoLine(conn)
			}
			if errors.Is(err, fibernet.ErrShutdown) && conn.Draining() {
				_ = conn.Queue([]byte("bye"))
			}
		},
		"OnShutdown": func(conn *fibernet.Conn) {
			conn.OnShutdown(func() {
				_ = conn.Queue([]byte("bye"))
				_ = conn.Close()
			})
			echoStream(conn)
		},
	} {
		t.Run(name, func(t *testing.T) {
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
				l := mustListen(t, c, "unix")
				server, wait := startFiber(c, func() error { return l.Serve(handler) })
				client := mustDial(t, c, l)
				requireEcho(t, client, "hello\n")
				startTime := c.Now()
				server.Cancel()
				assert.ErrorIs(t, wait(), bartender.ErrCanceled)
				assert.Equal(t, startTime, c.Now())
				requireReadAll(t, client, "bye")
			}, withVirtualTime)
		})
	}
}

type contextKey struct{}

func TestEachHandlerCallHasOwnCtxWithServerValues(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		var previousContexts []context.Context
		checkCtx := func(*fibernet.Conn) error {
			for _, ctx := range previousContexts {
				assert.Error(t, ctx.Err())
			}
			assert.NoError(t, c.Ctx().Err())
			assert.Equal(t, "server", c.Ctx().Value(contextKey{}))
			previousContexts = append(previousContexts, c.Ctx())
			return nil
		}
		var s requestServer
		require.NoError(t, c.Call(context.WithValue(context.Background(), contextKey{}, "server"), func() error {
			s = startRequestServer(t, c, "tcp", fibernet.Handler{Open: checkCtx, Request: func(conn *fibernet.Conn) error {
				return errors.Join(checkCtx(conn), echoLine(conn))
			}})
			return nil
		}))
		client := mustDial(t, c, s)
		requireEcho(t, client, "a\nb\n")
		requireEcho(t, client, "c\n")
		assert.Len(t, previousContexts, 4)
	})
}

func TestHandlerFiberNameIncludesPeerAddress(t *testing.T) {
	runWithServer(t, "tcp", func(l *fibernet.Listener) error { return l.Serve(echoStream) }, func(t *testing.T, c *bartender.Context, l *fibernet.Listener) {
		client := mustDial(t, c, l)
		defer client.Close()
		requireEcho(t, client, "x")
		assert.Contains(t, fmt.Sprint(c.Fibers()), "fiber handler of "+client.LocalAddr().String())
	})
}

func TestPanicInHandlerGroupEndsOnlyItsConnection(t *testing.T) {
	log, withLog := looptest.NewLog()
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startRequestServer(t, c, "tcp", fibernet.Handler{Request: func(*fibernet.Conn) error {
			return c.Group(func(g *bartender.Group) error {
				g.Go(func() error { panic("bad input") })
				return nil
			})
		}})
		for range 2 {
			writeString(t, mustDial(t, c, s), "x")
			assert.ErrorContains(t, s.receiveCloseError(t), "bad input")
			assert.Contains(t, <-log, "bad input")
		}
	}, withLog)
}

func TestShieldedCleanUpCanDialWithTLSWhileTheContextCloses(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.RunWithContext(t, func(t *testing.T, c *bartender.Context) {
		l := must(tls.Listen("tcp", loopbackAddress, testcert.Server()))
		defer l.Close()
		received := make(chan string)
		go func() {
			conn := must(l.Accept())
			actual := formatResult(io.ReadAll(conn))
			conn.Close()
			received <- actual
		}()
		c.Go(func() {
			assert.NoError(t, c.Shield(func() error {
				conn, err := fibernet.DialTLS(c, "tcp", l.Addr().String(), testcert.Client())
				if err != nil {
					return err
				}
				return errors.Join(conn.Queue([]byte("leaving")), conn.Close())
			}))
		})
		require.NoError(t, c.Close())
		assert.Equal(t, "leaving", <-received)
	}, bartender.WithGrace(time.Minute))
}

// startCores runs ServeCores until the test ends or stop is called, and returns its address.
func startCores(t *testing.T, n int, serve func(*bartender.Context, *fibernet.Listener) error, opts ...bartender.Option) (address string, stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	addrs, done := make(chan string, n), make(chan error)
	go func() {
		done <- fibernet.ServeCores(ctx, "tcp", loopbackAddress, n, func(c *bartender.Context, l *fibernet.Listener) error {
			c.AtTurnEnd(func() { addrs <- l.Addr().String() })
			return serve(c, l)
		}, opts...)
	}()
	for range n {
		address = <-addrs
	}
	stop = sync.OnceFunc(func() {
		cancel()
		assert.Equal(t, context.Canceled, <-done)
	})
	t.Cleanup(stop)
	return address, stop
}

func TestAConnectionMovesToAnotherCoreWithItsUnreadInput(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		address, _ := startCores(t, 3, func(c *bartender.Context, l *fibernet.Listener) error {
			assert.Same(t, c, l.Cores()[l.Core()].Context())
			return l.ServeRequests(fibernet.Handler{Request: func(conn *fibernet.Conn) error {
				digit, err := conn.Peek(1)
				if err != nil {
					return err
				}
				if owner := int(digit[0] - '0'); owner != l.Core() {
					return conn.MoveTo(l.Cores()[owner])
				}
				return errors.Join(extractError(conn.Discard(1)), conn.Queue(fmt.Append(nil, l.Core())))
			}})
		}, backend)
		requireEcho(t, dialWithNet(t, address), strings.Repeat("0121102", 30))
	})
}

func TestCoresCanCallEachOtherUntilTheLastHasDrained(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		var returned atomic.Int32
		address, stop := startCores(t, 2, func(c *bartender.Context, l *fibernet.Listener) error {
			defer returned.Add(1)
			if l.Core() == 1 { // the first connection goes to core 0
				return c.Park()
			}
			return l.Serve(func(conn *fibernet.Conn) {
				other := l.Cores()[1-l.Core()].Context()
				for extractError(conn.ReadLine()) == nil && c.CallOn(other, other.Yield) == nil {
					_ = conn.Queue([]byte("ack\n"))
				}
			})
		}, backend, bartender.WithGrace(time.Minute))
		client := dialWithNet(t, address)
		defer client.Close()
		requireEcho(t, client, "ack\n")
		go stop()
		require.Eventually(t, func() bool { return returned.Load() == 1 }, time.Minute, time.Millisecond)
		for range 20 {
			requireEcho(t, client, "ack\n")
		}
	})
}

func TestNewConnsAreAssignedToCoreBelowMaxConns(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		address, _ := startCores(t, 2, func(_ *bartender.Context, l *fibernet.Listener) error {
			l.SetMaxConns([]int{2, 20}[l.Core()])
			return l.ServeRequests(fibernet.Handler{Request: echoLine, Open: func(conn *fibernet.Conn) error {
				return conn.Queue(fmt.Append(nil, l.Core()))
			}})
		}, backend)
		counts := map[string]int{}
		for range 12 {
			counts[readCoreID(t, dialWithNet(t, address))]++
		}
		assert.Equal(t, map[string]int{"0": 2, "1": 10}, counts)
	})
}

func TestClosingTheContextCancelsTheCloseHandlerOfAnIdleConnection(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		closedConns := bartender.NewChan[*fibernet.Conn](c, 0)
		c.Go(func() {
			for extractError(closedConns.Recv()) == nil {
			}
		})
		l := mustListen(t, c, "unix")
		c.Go(func() {
			_ = l.ServeRequests(fibernet.Handler{Request: echoLine, Close: func(conn *fibernet.Conn, _ error) { _ = closedConns.Send(conn) }})
		})
		requireEcho(t, mustDial(t, c, l), "hello\n")
	}, bartender.WithGrace(500*time.Millisecond))
}

func TestClosingTheContextFailsALaterReadByAHandlersGoroutine(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := mustListen(t, c, "unix")
		c.Go(func() {
			_ = l.Serve(func(conn *fibernet.Conn) {
				_, _ = bartender.Offload(c, func(ctx context.Context) (int, error) {
					_, _ = conn.Write([]byte("ready"))
					<-ctx.Done()
					time.Sleep(50 * time.Millisecond) // simulates a library that is between two reads
					return conn.Read(make([]byte, 1))
				})
			})
		})
		client := mustDial(t, c, l)
		requireRead(t, client, "ready")
		require.NoError(t, c.Sleep(shortTimeout))
	}, bartender.WithGrace(500*time.Millisecond))
}

func TestClosingListenerDoesNotShortenLingerTimeout(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := mustListen(t, c, "unix")
		startCall(c, func() error {
			return l.Serve(func(conn *fibernet.Conn) {
				_ = l.Close()
				_ = conn.TryQueue(largePayload)
			})
		})
		client := mustDial(t, c, l)
		require.NoError(t, c.Sleep(30*time.Second))
		requireReadAll(t, client, string(largePayload))
	}, withVirtualTime, withoutLogOutput)
}

func TestOnShutdownCanWaitBeforeWriting(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := mustListen(t, c, "unix")
		startCall(c, func() error {
			return l.ServeRequests(fibernet.Handler{Request: echoLine, Open: func(conn *fibernet.Conn) error {
				conn.OnShutdown(func() {
					_ = c.Sleep(shortTimeout) // simulates a CallOn or an Offload
					_ = conn.Queue([]byte("goodbye"))
					_ = conn.Close()
				})
				return nil
			}})
		})
		client := mustDial(t, c, l)
		requireEcho(t, client, "hello\n")
		require.NoError(t, l.Shutdown(longTimeout))
		requireReadAll(t, client, "goodbye")
	}, withVirtualTime)
}

func TestMoveToAfterGracePeriodDoesNotBlockServe(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := mustListen(t, c, "unix")
		waitForServe := startCall(c, func() error {
			return l.Serve(func(conn *fibernet.Conn) {
				echoStream(conn)
				_ = c.Shield(func() error { return c.Sleep(time.Second) }) // simulates the handler's cleanup
			})
		})
		requireEcho(t, mustDial(t, c, l), "hello")
		require.NoError(t, l.Shutdown(time.Second))
		_, movedConn := newConnPair(t, c, "unix")
		_ = movedConn.MoveTo(l)
		assert.NoError(t, c.Timeout(time.Minute, waitForServe))
	}, withVirtualTime, withoutLogOutput)
}

func TestStalledHandshakeDoesNotDelayShutdownOfServe(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := mustListen(t, c, "tls")
		startCall(c, func() error { return l.Serve(func(conn *fibernet.Conn) { _ = conn.AwaitRequest() }) })
		mustDial(t, c, l)
		require.NoError(t, c.Sleep(time.Second))
		startTime := c.Now()
		require.NoError(t, l.Shutdown(5*time.Second))
		assert.Less(t, c.Now().Sub(startTime), time.Second)
	}, withVirtualTime, withoutLogOutput)
}

func TestShutdownGracePeriodAppliesToQueuedOutput(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := mustListen(t, c, "unix")
		startCall(c, func() error { return l.Serve(func(conn *fibernet.Conn) { _ = conn.TryQueue(largePayload) }) })
		client := mustDial(t, c, l)
		require.NoError(t, c.Sleep(shortTimeout))
		startCall(c, func() error { return l.Shutdown(time.Minute) })
		require.NoError(t, c.Sleep(10*time.Second))
		requireReadAll(t, client, string(largePayload))
	}, withVirtualTime, withoutLogOutput)
}
