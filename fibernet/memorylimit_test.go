package fibernet_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const smallBufferLimit = 4 << 20

// lineLengthHandler replies to each line with its length.
var lineLengthHandler = fibernet.Handler{Request: func(conn *fibernet.Conn) error {
	line, err := conn.ReadLine()
	if err != nil {
		return err
	}
	return conn.Queue(fmt.Appendln(nil, len(line)))
}}

// sendPartialLine writes n bytes with no newline, and ignores write errors.
func sendPartialLine(conn io.Writer, n int) { _, _ = conn.Write(bytes.Repeat([]byte("a"), n)) }

func TestBufferLimitAbortsStalledConnsButNotActiveUpload(t *testing.T) {
	log, withLog := looptest.NewLog()
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startRequestServer(t, c, "unix", lineLengthHandler)
		s.SetBufferLimit(smallBufferLimit)
		activeClient, smallClient := mustDial(t, c, s), mustDial(t, c, s)
		writeString(t, smallClient, "a little")
		const stalledCount, chunkSize = 30, 20_000
		for range stalledCount {
			sendPartialLine(mustDial(t, c, s), 400<<10)
			sendPartialLine(activeClient, chunkSize)
			require.NoError(t, c.Sleep(time.Second))
		}
		writeString(t, activeClient, "\n")
		requireRead(t, activeClient, fmt.Sprintln(stalledCount*chunkSize+1))
		writeString(t, smallClient, "\n")
		requireRead(t, smallClient, "9\n")

		assert.GreaterOrEqual(t, s.closeErrors.Len(), stalledCount-smallBufferLimit/(400<<10))
		assert.Less(t, s.closeErrors.Len(), stalledCount-2)
		closeErr := s.receiveCloseError(t)
		assert.ErrorIs(t, closeErr, fibernet.ErrBufferLimit)
		assert.ErrorContains(t, closeErr, fmt.Sprint(smallBufferLimit, " bytes"))
		assert.Contains(t, <-log, "SetBufferLimit")
	}, withVirtualTime, withLog, bartender.WithGrace(time.Second))
}

func TestTheBufferLimitCountsQueuedOutputEvenAfterClose(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := mustListen(t, c, "unix")
		l.SetBufferLimit(smallBufferLimit)
		startCall(c, func() error { return l.Serve(func(conn *fibernet.Conn) { _ = conn.TryQueue(largePayload) }) })
		var clients []*fibernet.Conn
		for range 12 {
			clients = append(clients, mustDial(t, c, l))
			require.NoError(t, c.Sleep(time.Second))
		}
		var isComplete []bool
		for _, client := range clients {
			actual, _ := io.ReadAll(client)
			isComplete = append(isComplete, len(actual) == len(largePayload))
		}
		assert.Equal(t, []bool{false, false, false, false, false, false}, isComplete[:6], "the oldest")
		assert.Equal(t, []bool{true, true}, isComplete[10:], "the newest")
	}, withVirtualTime, withoutLogOutput)
}

func TestTheBufferLimitBoundsStalledHandshakes(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startRequestServer(t, c, "tls", lineLengthHandler)
		s.SetBufferLimit(10 * 32 << 10)
		const stalledCount = 30
		for range stalledCount {
			mustDial(t, c, s)
		}
		countHandshakes := func() (n int) {
			for _, f := range c.Fibers() {
				if strings.HasPrefix(f.Name, "TLS handshake with 127.0.0.1:") {
					n++
				}
			}
			return n
		}
		conn := dialTransport(t, c, s, "tls")
		writeString(t, conn, "served\n")
		requireRead(t, conn, "7\n")
		assert.InDelta(t, 5, countHandshakes(), 5)
	}, withoutLogOutput)
}

func TestCoresShareOneBufferLimit(t *testing.T) {
	looptest.CheckLeaks(t)
	ctx, cancel := context.WithCancel(context.Background())
	addrs, aborted, done := make(chan string, 2), make(chan error, 100), make(chan error)
	go func() {
		done <- fibernet.ServeCores(ctx, "tcp", loopbackAddress, 2, func(_ *bartender.Context, l *fibernet.Listener) error {
			l.SetBufferLimit(smallBufferLimit)
			addrs <- l.Addr().String()
			h := lineLengthHandler
			h.Close = func(_ *fibernet.Conn, err error) { aborted <- err }
			return l.ServeRequests(h)
		}, withoutLogOutput, bartender.WithGrace(shortTimeout))
	}()
	address, _ := <-addrs, <-addrs
	for range 6 { // neither core alone reaches the limit
		sendPartialLine(dialWithNet(t, address), 900<<10)
	}
	assert.ErrorIs(t, <-aborted, fibernet.ErrBufferLimit)
	cancel()
	<-done
}

func TestBufferLimitCountsBytesReportedBySetHeld(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startRequestServer(t, c, "unix", fibernet.Handler{Request: echoLine, Open: func(conn *fibernet.Conn) error {
			conn.SetHeld(2 * smallBufferLimit)
			return nil
		}})
		s.SetBufferLimit(smallBufferLimit)
		mustDial(t, c, s)
		assert.ErrorIs(t, s.receiveCloseError(t), fibernet.ErrBufferLimit)
	}, withoutLogOutput)
}

func TestUnsentFallsToZeroAsThePeerReads(t *testing.T) {
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		require.NoError(t, server.Queue(largePayload))
		assert.Greater(t, server.Unsent(), len(largePayload)/2)
		requireRead(t, client, string(largePayload))
		waitUntil(t, c, func() bool { return server.Unsent() == 0 })
	})
}

func TestBufferLimitCountsInputOfSleepingHandler(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		const limit, messageSize, clients = 1 << 20, 100 << 10, 60
		l := mustListen(t, c, "unix")
		l.SetBufferLimit(limit)
		var conns []*fibernet.Conn
		startCall(c, func() error {
			return l.Serve(func(conn *fibernet.Conn) {
				conns = append(conns, conn)
				_, _ = conn.Peek(messageSize)
				_ = c.Sleep(longTimeout) // simulates a slow upstream
			})
		})
		for range clients {
			sendPartialLine(mustDial(t, c, l), messageSize)
			require.NoError(t, c.Sleep(time.Second))
		}
		bufferedBytes := 0
		for _, conn := range conns {
			bufferedBytes += conn.Buffered()
		}
		assert.LessOrEqual(t, bufferedBytes, 2*limit)
	}, withVirtualTime, withoutLogOutput)
}
