package fibernet_test

import (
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

// directWriteSize is a size that Queue and TryQueue write immediately if the queue is empty.
const directWriteSize = 20 << 10

// callsToForceYield exceeds the 1,024 calls that a fiber can make without yielding.
const callsToForceYield = 2000

// withoutTimeSlice uses virtual time, which computation does not advance, so that the
// 5 ms time slice cannot force a yield on a loaded machine.
var withoutTimeSlice = bartender.WithVirtualTime(time.Second)

func forEachQueueMethod(t *testing.T, transports []string, test func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn, queue func(...[]byte) error), opts ...bartender.Option) {
	for name, queue := range map[string]func(*fibernet.Conn, ...[]byte) error{
		"Queue": (*fibernet.Conn).Queue, "TryQueue": (*fibernet.Conn).TryQueue,
	} {
		t.Run(name, func(t *testing.T) {
			forEachTransport(t, transports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
				test(t, c, client, server, func(p ...[]byte) error { return queue(server, p...) })
			}, opts...)
		})
	}
}

func TestLargeAndSmallQueuedSlicesKeepTheirOrderAndAreCopied(t *testing.T) {
	forEachQueueMethod(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn, queue func(...[]byte) error) {
		remaining, scratch := largePayload, make([]byte, len(largePayload))
		for _, n := range []int{directWriteSize, 1, directWriteSize, 60 << 10, directWriteSize, 600 << 10, 1, directWriteSize} {
			p := scratch[:copy(scratch, remaining[:n])]
			require.NoError(t, queue(p))
			clear(p)
			remaining = remaining[n:]
		}
		require.NoError(t, server.Close())
		requireReadAll(t, client, string(largePayload[:len(largePayload)-len(remaining)]))
	})
}

func TestPartialDirectWriteQueuesRemainder(t *testing.T) {
	for name, errno := range map[string]syscall.Errno{"short": 0, "EAGAIN": syscall.EAGAIN, "ENOBUFS": syscall.ENOBUFS} {
		t.Run(name, func(t *testing.T) {
			forEachQueueMethod(t, tcpOnly, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn, queue func(...[]byte) error) {
				calls := 0
				removeFault := looptest.InjectFault(c, func(faults.Op, int, int) (int, syscall.Errno) { calls++; return 7, errno })
				assert.NoError(t, queue(largePayload[:directWriteSize]))
				assert.NoError(t, queue(largePayload[directWriteSize:2*directWriteSize]))
				removeFault()
				assert.Equal(t, 1, calls, "the second message must be queued without a system call")
				requireRead(t, client, string(largePayload[:2*directWriteSize]))
			}, withoutTimeSlice)
		})
	}
}

func TestDirectWriteErrorIsReturnedByEveryLaterCall(t *testing.T) {
	forEachQueueMethod(t, tcpAndTLS, func(t *testing.T, c *bartender.Context, _, server *fibernet.Conn, queue func(...[]byte) error) {
		removeFault := looptest.InjectFault(c, func(faults.Op, int, int) (int, syscall.Errno) { return 0, syscall.ECONNRESET })
		_, _ = queue(largePayload[:directWriteSize]), queue(largePayload[:3*directWriteSize])
		removeFault()
		for i, err := range []error{queue(largePayload[:1]), server.Flush(), server.Close()} {
			assert.ErrorIs(t, err, syscall.ECONNRESET, "call %d", i)
		}
	})
}

func TestFullBatchIsSentBeforeEndOfTurn(t *testing.T) {
	forEachQueueMethod(t, tcpOnly, func(t *testing.T, c *bartender.Context, client, _ *fibernet.Conn, queue func(...[]byte) error) {
		writes := countSyscalls(t, c, faults.Write)
		for i := range 70 {
			require.NoError(t, queue(largePayload[i<<10:(i+1)<<10]))
		}
		assert.EqualValues(t, 1, writes.Load())
		requireRead(t, client, string(largePayload[:70<<10]))
	}, withoutTimeSlice)
}

func TestWaitingWritersAreNotAllWokenByEachOthersProgress(t *testing.T) {
	looptest.SkipSimulation(t, "measures the memory of the process")
	skipUnlessExactAllocations(t) // each wait allocates, so allocations measure the number of waits
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		const writerCount = 1000
		var last func() error
		for range writerCount {
			last = startCall(c, func() error { return extractError(server.Write(largePayload[:32<<10])) })
		}
		before := readTotalAlloc()
		require.NoError(t, extractError(io.CopyN(io.Discard, client, writerCount*32<<10)))
		require.NoError(t, last())
		assert.Less(t, readTotalAlloc()-before, 500*writerCount)
	})
}

func TestRawWritersAndTheQueueCanWaitTogether(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		raw, err := server.SyscallConn()
		require.NoError(t, err)
		expected := 2 * len(largePayload)
		rawWrite := func() error {
			p := largePayload
			expected += len(p)
			return raw.Write(func(fd uintptr) bool {
				n, _ := syscall.Write(int(fd), p)
				p = p[max(n, 0):]
				return len(p) == 0
			})
		}
		waits := []func() error{startCall(c, rawWrite)}
		require.NoError(t, server.TryQueue(largePayload))
		waits = append(waits, startCall(c, func() error { return extractError(server.Write(largePayload)) }), startCall(c, rawWrite))
		require.NoError(t, server.TryQueue())
		require.NoError(t, extractError(io.CopyN(io.Discard, client, int64(expected))))
		for _, wait := range waits {
			assert.NoError(t, wait())
		}
	})
}

func TestRepeatedQueueYieldsButTryQueueDoesNot(t *testing.T) {
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, _, server *fibernet.Conn) {
		switched := false
		c.Go(func() { switched = true })
		for range callsToForceYield {
			require.NoError(t, server.TryQueue(largePayload[:1]))
		}
		assert.False(t, switched)
		for range callsToForceYield {
			require.NoError(t, server.Queue(largePayload[:1]))
		}
		assert.True(t, switched)
	})
}
