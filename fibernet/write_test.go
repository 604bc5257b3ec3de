package fibernet_test

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"sync/atomic"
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

func TestBytesAreSentInCallOrderWithoutInterleaving(t *testing.T) {
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		require.NoError(t, server.Queue([]byte("a"), []byte("b")))
		first := startCall(c, func() error { return extractError(server.Write(largePayload)) })
		require.NoError(t, server.TryQueue([]byte("c")))
		second := startCall(c, func() error { return extractError(server.Write([]byte("d"))) })
		require.NoError(t, server.Queue([]byte("e")))
		require.NoError(t, server.CloseWrite())
		requireReadAll(t, client, "ab"+string(largePayload)+"cde")
		assert.NoError(t, first())
		assert.NoError(t, second())
	})
}

func TestForcedYieldDoesNotReorderWrites(t *testing.T) {
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		var callOrder []byte
		finished := false
		waitForRead := startCall(c, func() error {
			actual, err := io.ReadAll(client)
			requireEqualBytes(t, callOrder, actual)
			return err
		})
		c.Go(func() {
			for ; !finished; _ = c.Yield() {
				callOrder = append(callOrder, 'q')
				assert.NoError(t, server.TryQueue([]byte("q")))
			}
		})
		for range callsToForceYield {
			callOrder = append(callOrder, 'w')
			writeString(t, server, "w")
		}
		finished = true
		assert.Contains(t, string(callOrder), "qw", "Write never yielded")
		require.NoError(t, server.CloseWrite())
		require.NoError(t, waitForRead())
	})
}

func TestFlushDoesNotWaitForOutputQueuedDuringForcedYield(t *testing.T) {
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, _, server *fibernet.Conn) {
		queued := false
		c.Go(func() { queued = server.TryQueue(largePayload) == nil })
		assert.NoError(t, c.Timeout(time.Minute, func() (err error) {
			for i := 0; i < callsToForceYield && !queued && err == nil; i++ {
				err = server.Flush()
			}
			return err
		}))
		assert.True(t, queued, "Flush never yielded")
		require.NoError(t, server.Abort())
	}, withVirtualTime)
}

func TestWriteAndFlushReturnOnlyWhenTheKernelHasTheBytes(t *testing.T) {
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		require.NoError(t, server.Queue(largePayload))
		assert.ErrorIs(t, c.Timeout(shortTimeout, server.Flush), bartender.ErrTimeout)
		assert.ErrorIs(t, c.Timeout(shortTimeout, func() error { return extractError(server.Write([]byte("withdrawn"))) }), bartender.ErrTimeout)
		waitForFlush := startCall(c, server.Flush)
		requireRead(t, client, string(largePayload))
		assert.NoError(t, waitForFlush())
		writeString(t, server, "next")
		requireRead(t, client, "next")
	})
}

func TestWriteThatTimesOutCountsExactlyWhatIsSent(t *testing.T) {
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		require.NoError(t, server.SetWriteDeadline(c.Now().Add(shortTimeout)))
		p := bytes.Clone(largePayload)
		n, err := server.Write(p)
		require.ErrorIs(t, err, bartender.ErrTimeout)
		clear(p)
		require.NoError(t, server.SetWriteDeadline(time.Time{}))
		require.NoError(t, server.Queue([]byte("end")))
		require.NoError(t, server.Close())
		requireReadAll(t, client, string(largePayload[:n])+"end")
	})
}

func TestTimedOutWriteRemovesItsWatch(t *testing.T) {
	forEachTransport(t, []string{"tcp", "unix"}, func(t *testing.T, c *bartender.Context, _, server *fibernet.Conn) {
		require.ErrorIs(t, c.Timeout(shortTimeout, func() error { return extractError(server.Write(largePayload)) }), bartender.ErrTimeout)
		require.NoError(t, c.Yield())
		assert.Zero(t, c.Stats().Watches, "a remaining watch would prevent Run from returning")
		assert.NoError(t, c.Timeout(time.Second, server.Flush))
	})
}

// countSyscalls counts the system calls of one kind until the test ends.
func countSyscalls(t *testing.T, c *bartender.Context, kind faults.Op) *atomic.Int64 {
	var calls atomic.Int64
	t.Cleanup(looptest.InjectFault(c, func(op faults.Op, _, n int) (int, syscall.Errno) {
		if op == kind {
			calls.Add(1)
		}
		return n, 0
	}))
	return &calls
}

func TestQueueCopiesAndSendsATurnsMessagesInOneWrite(t *testing.T) {
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		writes := countSyscalls(t, c, faults.Write)
		require.NoError(t, c.Yield())
		p := []byte{0}
		for _, p[0] = range largePayload[:100] {
			require.NoError(t, server.Queue(p))
		}
		assert.Zero(t, writes.Load())
		requireRead(t, client, string(largePayload[:100]))
		assert.EqualValues(t, 1, writes.Load())
	}, withoutTimeSlice)
}

func TestQueueAcceptsAllDataThenWaitsAboveHighWaterMark(t *testing.T) {
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		server.SetHighWater(1000)
		assert.ErrorIs(t, c.Timeout(shortTimeout, func() error { return server.Queue(largePayload, []byte("a")) }), bartender.ErrTimeout)
		waitForRaisedMark := startCall(c, func() error { return server.Queue([]byte("b")) })
		server.SetHighWater(2 * len(largePayload))
		require.NoError(t, waitForRaisedMark())
		server.SetHighWater(1000)
		waitForDrain := startCall(c, func() error { return server.Queue([]byte("c")) })
		requireRead(t, client, string(largePayload)+"abc")
		assert.NoError(t, waitForDrain())
	})
}

func TestTryQueueIsAtomicAndAcceptsOneMessageOfAnySize(t *testing.T) {
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		server.SetHighWater(1000)
		require.NoError(t, server.TryQueue(largePayload))
		assert.Equal(t, fibernet.ErrFull, server.TryQueue(largePayload))
		require.NoError(t, server.TryQueue(largePayload[:995]), "one message above the mark is not counted")
		assert.Equal(t, fibernet.ErrFull, server.TryQueue([]byte("re"), []byte("fused")))
		requireRead(t, client, string(largePayload)+string(largePayload[:995]))
		require.NoError(t, server.TryQueue([]byte("taken")))
		requireRead(t, client, "taken")
	})
}

func TestStalledPeerUsesBoundedMemoryAndDoesNotAffectOtherConns(t *testing.T) {
	forEachTransport(t, tcpAndTLS, func(t *testing.T, c *bartender.Context, _, server *fibernet.Conn) {
		acceptedBytes := 0
		for ; server.TryQueue(largePayload[:4096]) == nil; acceptedBytes += 4096 {
			require.Less(t, acceptedBytes, 2<<20)
		}
		assert.GreaterOrEqual(t, acceptedBytes, 1<<20)
		a, b := newConnPair(t, c, "tcp")
		writeString(t, a, "hello")
		requireRead(t, b, "hello")
	})
}

func TestFailedBackgroundWriteIsReturnedByEveryLaterCall(t *testing.T) {
	forEachTransport(t, tcpAndTLS, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		require.NoError(t, server.Queue(largePayload))
		waitForFlush := startCall(c, server.Flush)
		require.NoError(t, client.Abort())
		for i, err := range []error{waitForFlush(), extractError(server.Write(largePayload)), server.Queue(largePayload), server.TryQueue(largePayload),
			server.Flush(), extractError(server.ReadLine()), server.CloseWrite(), server.Close()} {
			// The BSDs report a reset to a writer as EPIPE.
			assert.True(t, errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE), "call %d: %v", i, err)
		}
	})
}

func TestHalfCloseLeavesTheOtherDirectionOpen(t *testing.T) {
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		require.NoError(t, client.Queue([]byte("request")))
		require.NoError(t, client.CloseWrite())
		assert.ErrorIs(t, extractError(client.Write([]byte("more"))), syscall.EPIPE)
		requireReadAll(t, server, "request")
		writeString(t, server, "reply")
		require.NoError(t, server.Close())
		requireReadAll(t, client, "reply")
	})
}

func TestStreamToleratesTransientErrorsAndShortTransfers(t *testing.T) {
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		random := rand.New(rand.NewPCG(1, 2))
		defer looptest.InjectFault(c, func(_ faults.Op, _, n int) (int, syscall.Errno) {
			switch choice := random.IntN(20); {
			case choice == 0:
				return 0, syscall.ENOBUFS
			case choice < 4:
				return 0, syscall.EINTR
			case choice < 7:
				return 0, syscall.EAGAIN
			case choice < 12:
				return 1 + random.IntN(n), 0
			}
			return n, 0
		})()
		c.Go(func() {
			echoStream(server)
			assert.NoError(t, server.Close())
		})
		c.Go(func() {
			for remaining := largePayload; len(remaining) > 0; {
				n := min(len(remaining), 1<<random.IntN(19))
				if random.IntN(2) == 0 {
					require.NoError(t, client.Queue(remaining[:n/2], remaining[n/2:n]))
				} else {
					require.NoError(t, extractError(client.Write(remaining[:n])))
				}
				remaining = remaining[n:]
			}
			assert.NoError(t, client.CloseWrite())
		})
		requireReadAll(t, client, string(largePayload))
	})
}

func TestLongWriteToFastPeerYieldsToLoop(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	forEachTransport(t, []string{"tls"}, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		var writes, maxWritesPerTurn int
		fd, peer, sink := server.FD(), client.FD(), make([]byte, 1<<20)
		turn := c.Stats().Turns
		defer looptest.InjectFault(c, func(op faults.Op, opFD, n int) (int, syscall.Errno) {
			if op == faults.Write && opFD == fd {
				_, _ = syscall.Read(peer, sink) // so that the socket is never full
				if writes++; turn != c.Stats().Turns {
					turn, writes = c.Stats().Turns, 1
				}
				maxWritesPerTurn = max(maxWritesPerTurn, writes)
			}
			return n, 0
		})()
		require.NoError(t, extractError(server.Write(make([]byte, 6<<20))))
		assert.Less(t, maxWritesPerTurn, 40)
	})
}

func TestSteadyEchoAllocatesNothing(t *testing.T) {
	looptest.SkipSimulation(t, "measures the memory of the process")
	skipUnlessExactAllocations(t)
	serveFuncs := map[string]func(*fibernet.Listener) error{
		"io.Copy": func(l *fibernet.Listener) error { return l.Serve(echoStream) },
		"ServeRequests": func(l *fibernet.Listener) error {
			return l.ServeRequests(fibernet.Handler{Request: echoLine, IdleTimeout: longTimeout})
		},
		"Read with a deadline": func(l *fibernet.Listener) error {
			return l.Serve(func(conn *fibernet.Conn) {
				for p := make([]byte, 64); conn.SetDeadline(time.Now().Add(longTimeout)) == nil; {
					n, err := conn.Read(p)
					if err != nil || extractError(conn.Write(p[:n])) != nil {
						return
					}
				}
			})
		},
	}
	for name, serve := range serveFuncs {
		t.Run(name, func(t *testing.T) {
			runWithServer(t, "tcp", serve, func(t *testing.T, c *bartender.Context, l *fibernet.Listener) {
				conn, p := mustDial(t, c, l), []byte("ping\n")
				defer conn.Close()
				assert.Zero(t, testing.AllocsPerRun(200, func() {
					if extractError(conn.Write(p)) != nil || extractError(io.ReadFull(conn, p)) != nil {
						t.Fail()
					}
				}))
			})
		})
	}
}

func TestSteadyEchoMakesOneReadAndOneWritePerMessage(t *testing.T) {
	for _, op := range []faults.Op{faults.Read, faults.Write} {
		runWithServer(t, "tcp", func(l *fibernet.Listener) error { return l.ServeRequests(fibernet.Handler{Request: echoLine}) },
			func(t *testing.T, c *bartender.Context, l *fibernet.Listener) {
				conn := mustDial(t, c, l)
				defer conn.Close()
				calls := countSyscalls(t, c, op)
				for range 50 {
					writeString(t, conn, "ping\n")
					require.Equal(t, "ping\n", formatResult(conn.ReadLine()))
				}
				assert.EqualValues(t, 2*50, calls.Load())
			})
	}
}
