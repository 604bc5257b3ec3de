package fibernet_test

import (
	"bytes"
	"context"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/faults"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/internal/race"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestReadReturnsAllDataThenEOFAfterPeerCloses(t *testing.T) {
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		writeString(t, client, "final data")
		require.NoError(t, client.Close())
		requireReadAll(t, server, "final data")
		assert.Equal(t, io.EOF, extractError(server.Read(make([]byte, 1))))
		assert.Equal(t, io.EOF, extractError(server.ReadLine()))
	})
}

func TestFramingCallsShareOneStream(t *testing.T) {
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		writeString(t, client, "one\ntwo\r\r\nthreeskiprest")
		assert.Equal(t, "on", formatResult(server.Peek(2)))
		assert.Equal(t, 23, server.Buffered())
		assert.Equal(t, "one\n", formatResult(server.ReadLine()))
		assert.Equal(t, "two\r\r\n", formatResult(server.ReadUntil([]byte("\r\n"))))
		assert.Equal(t, "", formatResult(server.ReadN(0)))
		assert.NoError(t, extractError(server.Read(nil)))
		assert.Equal(t, "three", formatResult(server.ReadN(5)))
		n, err := server.Discard(4)
		assert.NoError(t, err)
		assert.Equal(t, 4, n)
		requireRead(t, server, "rest")
		assert.Zero(t, server.Buffered())
	})
}

func TestPartialMessageReturnsUnexpectedEOFAndStaysBuffered(t *testing.T) {
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		writeString(t, client, "part")
		require.NoError(t, client.CloseWrite())
		assert.Equal(t, io.ErrUnexpectedEOF, extractError(server.ReadLine()))
		assert.Equal(t, io.ErrUnexpectedEOF, extractError(server.ReadN(5)))
		view, err := server.Peek(5)
		assert.Equal(t, io.ErrUnexpectedEOF, err)
		assert.Equal(t, "part", string(view))
		n, err := server.Discard(9)
		assert.Equal(t, io.EOF, err)
		assert.Equal(t, 4, n)
	})
}

func TestFailedReadConsumesNothing(t *testing.T) {
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		writeString(t, client, "hal")
		require.NoError(t, server.SetReadDeadline(c.Now().Add(shortTimeout)))
		err := extractError(server.ReadLine())
		assert.ErrorIs(t, err, os.ErrDeadlineExceeded)
		assert.True(t, err.(*net.OpError).Timeout())
		require.NoError(t, server.SetReadDeadline(time.Time{}))
		assert.ErrorIs(t, c.Timeout(shortTimeout, func() error { return extractError(server.ReadN(9)) }), bartender.ErrTimeout)
		writeString(t, client, "ves\n")
		assert.Equal(t, "halves\n", formatResult(server.ReadLine()))
	})
}

func TestPastDeadlineOrCancellationFailsBeforeAnyIO(t *testing.T) {
	forEachTransport(t, tcpAndTLS, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		writeString(t, client, "waiting\n")
		require.NoError(t, extractError(server.Peek(1)))
		calls := map[string]func() error{
			"Read":     func() error { return extractError(server.Read(make([]byte, 1))) },
			"ReadLine": func() error { return extractError(server.ReadLine()) },
			"Discard":  func() error { return extractError(server.Discard(1)) },
			"WriteTo":  func() error { return extractError(server.WriteTo(io.Discard)) },
			"Write":    func() error { return extractError(server.Write([]byte("x"))) },
			"Queue":    func() error { return server.Queue([]byte("x")) },
			"Flush":    server.Flush,
		}
		for name, call := range calls {
			require.NoError(t, server.SetDeadline(c.Now().Add(-time.Second)))
			assert.ErrorIs(t, call(), bartender.ErrTimeout, name)
			require.NoError(t, server.SetDeadline(time.Time{}))
			var opErr *net.OpError
			require.ErrorAs(t, c.Timeout(0, call), &opErr, name)
			assert.Equal(t, bartender.ErrTimeout, opErr.Err, name)
		}
		requireRead(t, server, "waiting\n")
		require.NoError(t, server.CloseWrite())
		requireReadAll(t, client, "")
	})
}

func TestChangingDeadlineAffectsBlockedRead(t *testing.T) {
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		startTime := c.Now()
		wait := startCall(c, func() error { return extractError(server.ReadLine()) })
		require.NoError(t, server.SetReadDeadline(startTime.Add(time.Minute)))
		require.NoError(t, c.Sleep(time.Second))
		require.NoError(t, server.SetReadDeadline(startTime.Add(time.Hour)))
		assert.ErrorIs(t, wait(), bartender.ErrTimeout)
		assert.Equal(t, time.Hour, c.Now().Sub(startTime))
	}, bartender.WithVirtualTime(time.Millisecond))
}

func TestConcurrentReadersEachGetWholeMessages(t *testing.T) {
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		var lines []string
		read := func() error { lines = append(lines, formatResult(server.ReadLine())); return nil }
		first := startCall(c, read)
		canceledReader, waitForCanceledReader := startFiber(c, func() error { return extractError(server.ReadLine()) })
		last := startCall(c, read)
		canceledReader.Cancel()
		assert.ErrorIs(t, waitForCanceledReader(), bartender.ErrCanceled)
		for _, part := range []string{"a", "a\nb", "b\n"} {
			writeString(t, client, part)
			require.NoError(t, c.Yield())
		}
		require.NoError(t, first())
		require.NoError(t, last())
		assert.Equal(t, []string{"aa\n", "bb\n"}, lines)
	})
}

func TestResetIsReportedEveryTime(t *testing.T) {
	forEachTransport(t, tcpAndTLS, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		require.NoError(t, client.Abort())
		for range 2 {
			assert.ErrorIs(t, extractError(server.ReadLine()), syscall.ECONNRESET)
			assert.ErrorIs(t, extractError(server.Write([]byte("x"))), syscall.ECONNRESET)
		}
	})
}

func TestReadLimitRejectsOnlyLongerMessages(t *testing.T) {
	forEachTransport(t, tcpAndTLS, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		assert.ErrorIs(t, extractError(server.ReadN(16<<20+1)), fibernet.ErrTooLong)
		server.SetReadLimit(4)
		writeString(t, client, "abc\nabcd\nz\n")
		assert.Equal(t, "abc\n", formatResult(server.ReadLine()))
		err := extractError(server.ReadLine())
		assert.ErrorIs(t, err, fibernet.ErrTooLong)
		assert.ErrorContains(t, err, "4 bytes")
		assert.ErrorIs(t, extractError(server.Peek(5)), fibernet.ErrTooLong)
		require.NoError(t, extractError(server.Discard(5)))
		assert.Equal(t, "z\n", formatResult(server.ReadLine()))
	})
}

func TestUnterminatedLineFailsAtReadLimitWithBoundedAllocation(t *testing.T) {
	looptest.SkipSimulation(t, "measures the memory of the process")
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		const limit = 1 << 20
		server.SetReadLimit(limit)
		unterminatedLine := make([]byte, 2*limit)
		c.Go(func() { _, _ = client.Write(unterminatedLine) })
		defer looptest.InjectFault(c, func(op faults.Op, _, n int) (int, syscall.Errno) {
			if op == faults.Read {
				n = min(n, 200)
			}
			return n, 0
		})()
		before := readTotalAlloc()
		assert.ErrorIs(t, extractError(server.ReadLine()), fibernet.ErrTooLong)
		assert.Less(t, readTotalAlloc()-before, 16*limit)
		assert.Less(t, server.Buffered(), limit+200)
	})
}

func TestBufferGrowsWithReceivedBytesNotRequestedLength(t *testing.T) {
	looptest.SkipSimulation(t, "measures the memory of the process")
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		writeString(t, client, "little")
		before := readTotalAlloc()
		startCall(c, func() error { return extractError(server.ReadN(16 << 20)) })
		waitUntil(t, c, func() bool { return server.Buffered() == 6 })
		assert.Less(t, readTotalAlloc()-before, 1<<20)
	})
}

func TestInvalidArgumentErrorsIncludeCause(t *testing.T) {
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, conn, _ *fibernet.Conn) {
		assert.ErrorContains(t, extractError(conn.ReadN(-1)), "negative count")
		assert.ErrorContains(t, extractError(conn.Peek(-1)), "negative count")
		assert.ErrorContains(t, extractError(conn.Discard(-1)), "negative count")
		assert.ErrorContains(t, extractError(conn.ReadUntil(nil)), "empty separator")
		assert.ErrorContains(t, conn.WhileConnected(nil), "nil function")
		assert.PanicsWithError(t, "fibernet: SetReadLimit needs a positive size, not 0", func() { conn.SetReadLimit(0) })
		assert.PanicsWithError(t, "fibernet: SetHighWater needs a positive size, not -1", func() { conn.SetHighWater(-1) })
	})
}

// overwritePooledBuffers receives data into pooled buffers of every size class.
func overwritePooledBuffers(t *testing.T, c *bartender.Context) {
	client, server := newConnPair(t, c, "tcp")
	for size := 256; size <= 256<<10; size *= 2 {
		require.NoError(t, client.Queue(bytes.Repeat([]byte{'#'}, size)))
		require.NoError(t, extractError(server.ReadN(size)))
	}
}

func TestViewSurvivesCloseAndOtherTraffic(t *testing.T) {
	forEachTransport(t, tcpAndTLS, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		writeString(t, client, "mine\nnext")
		view, err := server.ReadLine()
		require.NoError(t, err)
		assert.Equal(t, len(view), cap(view), "appending must not overwrite input")
		require.NoError(t, server.Close())
		overwritePooledBuffers(t, c)
		assert.Equal(t, "mine\n", string(view))
	})
}

func TestExpiredViewIsPoisonedUnderTheRaceDetector(t *testing.T) {
	if !race.Enabled {
		t.Skip("needs -race")
	}
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		writeString(t, client, "a\nb\n")
		view, _ := server.ReadLine()
		assert.Equal(t, "b\n", formatResult(server.ReadLine()))
		assert.Equal(t, "\xdb\xdb", string(view))
	})
}

func TestWhileConnectedEndsAWaitOnHangUpAndKeepsInput(t *testing.T) {
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		writeString(t, client, "first\n")
		view, _ := server.ReadLine()
		server.SetReadAhead(2 * len(largePayload))
		c.Go(func() {
			writeString(t, client, string(largePayload))
			assert.NoError(t, client.Close())
		})
		assert.Equal(t, io.EOF, server.WhileConnected(func() error { return c.Sleep(longTimeout) }))
		assert.Equal(t, "first\n", string(view))
		requireReadAll(t, server, string(largePayload))
	})
}

func TestWhileConnectedPropagatesOtherResults(t *testing.T) {
	forEachTransport(t, tcpAndTLS, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		sleep := func() error { return server.WhileConnected(func() error { return c.Sleep(longTimeout) }) }
		assert.NoError(t, server.WhileConnected(c.Yield))
		assert.Equal(t, assert.AnError, server.WhileConnected(func() error { return assert.AnError }))
		assert.ErrorIs(t, c.Timeout(shortTimeout, sleep), bartender.ErrTimeout)
		c.After(0, func() { _ = client.Abort() })
		assert.ErrorIs(t, sleep(), syscall.ECONNRESET)
	})
}

// FuzzFraming checks that the results do not depend on how input is split into reads.
// Each byte of script selects one call, and each byte of splits the size of one read.
func FuzzFraming(f *testing.F) {
	f.Add([]byte("GET a\r\nb\r\r\n\nrest"), []byte{0}, []byte{1, 0, 12, 8, 9, 0})
	f.Add(bytes.Repeat([]byte("abc\r\n"), 900), []byte{3, 255, 0}, []byte{252, 1, 253, 254, 0, 255})
	f.Add(generateRandomBytes(5000), []byte{200, 17}, generateRandomBytes(60))
	f.Fuzz(func(t *testing.T, input, splits, script []byte) {
		looptest.CheckLeaks(t)
		require.NoError(t, bartender.Run(context.Background(), func(c *bartender.Context) error {
			client, server := newSocketPair(t, c)
			server.SetReadLimit(fuzzReadLimit)
			require.NoError(t, client.TryQueue(input))
			require.NoError(t, client.CloseWrite())
			reads := 0
			defer looptest.InjectFault(c, func(op faults.Op, _, n int) (int, syscall.Errno) {
				if reads++; op == faults.Read && len(splits) > 0 {
					n = min(n, 1+int(splits[reads%len(splits)]))
				}
				return n, 0
			})()
			for _, step := range script {
				input = input[checkFramingCall(t, server, input, int(step%5), int(step/5)*int(step/5)):]
			}
			requireReadAll(t, server, string(input))
			return nil
		}, faults.Option))
	})
}

const fuzzReadLimit = 2000

// checkFramingCall makes one call on conn, whose unread input is remaining, and
// returns the number of bytes that the call should have consumed.
func checkFramingCall(t *testing.T, conn *fibernet.Conn, remaining []byte, call, n int) int {
	var actual []byte
	var err error
	tooLong := n > fuzzReadLimit
	switch call {
	case 0, 1:
		sep := []byte("\r\n")[call:]
		actual, err = conn.ReadUntil(sep)
		if n = bytes.Index(remaining, sep) + len(sep); n < len(sep) {
			n = len(remaining) + 1
		}
		tooLong = n > fuzzReadLimit
	case 2:
		actual, err = conn.ReadN(n)
	case 3:
		actual, err = conn.Peek(n)
	default:
		skipped, _ := conn.Discard(n)
		require.Equal(t, min(n, len(remaining)), skipped)
		return skipped
	}
	switch {
	case tooLong:
		require.ErrorIs(t, err, fibernet.ErrTooLong)
	case n > len(remaining) && len(remaining) == 0:
		require.Equal(t, io.EOF, err)
	case n > len(remaining):
		require.Equal(t, io.ErrUnexpectedEOF, err)
	default:
		require.NoError(t, err)
		if requireEqualBytes(t, remaining[:n], actual); call != 3 {
			return n
		}
	}
	return 0
}
