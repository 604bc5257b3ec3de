package fibernet_test

import (
	"bytes"
	"io"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// connectToServer returns count connections of a server with the given buffer limit.
func connectToServer(t *testing.T, c *bartender.Context, limit, count int) (s requestServer, clients, conns []*fibernet.Conn) {
	s = startRequestServer(t, c, "tcp", fibernet.Handler{Request: echoLine, Open: func(conn *fibernet.Conn) error {
		limitSocketBuffers(t, conn)
		conns = append(conns, conn)
		return nil
	}})
	s.SetBufferLimit(limit)
	clients = dialSubscribers(t, c, s, "tcp", count)
	return s, clients, conns
}

// readSlowly reads expected from every client at 128 KiB/s.
func readSlowly(t *testing.T, c *bartender.Context, clients []*fibernet.Conn, expected []byte) {
	for len(expected) > 0 {
		n := min(len(expected), 64<<10)
		for _, client := range clients {
			requireRead(t, client, string(expected[:n]))
		}
		expected = expected[n:]
		require.NoError(t, c.Sleep(time.Second/2))
	}
}

func TestQueueWaitsEarlierSoThatSlowReadersAreNotEvicted(t *testing.T) {
	for name, messageSize := range map[string]int{"small messages": 1 << 10, "one message": len(largePayload)} {
		t.Run(name, func(t *testing.T) {
			looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
				s, clients, conns := connectToServer(t, c, smallBufferLimit, 12)
				for _, conn := range conns {
					c.Go(func() {
						for p := largePayload; len(p) > 0; p = p[messageSize:] {
							require.NoError(t, conn.Queue(p[:messageSize]))
						}
					})
				}
				require.NoError(t, c.Sleep(time.Second))
				if messageSize < len(largePayload) {
					assert.Less(t, s.UsedBufferBytes(), smallBufferLimit/2)
				}
				readSlowly(t, c, clients, largePayload)
			})
		})
	}
}

func TestTryQueueChecksTheBufferLimitBeforeCopying(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		const limit = 8 << 20
		s, clients, conns := connectToServer(t, c, limit, 20)
		var readers []*fibernet.Conn
		for i, conn := range conns {
			if err := conn.TryQueue(largePayload); err == nil {
				readers = append(readers, clients[i])
			} else {
				require.Equal(t, fibernet.ErrFull, err)
				requireEcho(t, clients[i], "small messages are accepted\n")
			}
			require.LessOrEqual(t, s.UsedBufferBytes(), limit+len(largePayload))
		}
		assert.InDelta(t, 9, len(readers), 1)
		readSlowly(t, c, readers, largePayload)
		assert.NoError(t, conns[len(conns)-1].TryQueue(largePayload))
		requireRead(t, clients[len(conns)-1], string(largePayload))
	})
}

func TestOversizeMessageIsCopiedOnceWhileItsContentsAreUnchanged(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		s, clients, conns := connectToServer(t, c, 1<<30, 10)
		original := generateRandomBytes(2 << 20)
		message := bytes.Clone(original)
		for _, conn := range conns[1:] {
			require.NoError(t, conn.TryQueue([]byte("head"), message))
			require.NoError(t, conn.TryQueue([]byte("hi")))
		}
		assert.Less(t, s.UsedBufferBytes(), 3<<20)
		message[len(message)-1]++
		require.NoError(t, conns[0].TryQueue(message))
		requireRead(t, clients[0], string(message))
		for _, client := range clients[1:] {
			requireRead(t, client, "head"+string(original)+"hi")
		}
		assert.Zero(t, s.UsedBufferBytes())
	})
}

func TestOversizeMessageOfManyPartsFollowsAndPrecedesSmallOnes(t *testing.T) {
	forEachTransport(t, tcpAndTLS, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		require.NoError(t, server.TryQueue(largePayload[:900<<10]))
		require.NoError(t, server.TryQueue(largePayload, largePayload, largePayload))
		require.NoError(t, server.TryQueue([]byte("hi")))
		require.NoError(t, server.Close())
		requireEqualBytes(t, bytes.Join([][]byte{largePayload[:900<<10], bytes.Repeat(largePayload, 3), []byte("hi")}, nil), must(io.ReadAll(client)))
	})
}

func TestTryQueueFromAnotherLoopIsLoggedOnce(t *testing.T) {
	looptest.CheckLeaks(t)
	log, withLog := looptest.NewLog()
	owner := looptest.New(t, withLog)
	a, b := newSocketPair(t, owner)
	looptest.RunInBackground(t, owner)
	require.NoError(t, bartender.Run(t.Context(), func(*bartender.Context) error {
		for _, conn := range []*fibernet.Conn{a, b, a} {
			assert.ErrorIs(t, conn.TryQueue([]byte("lost")), bartender.ErrWrongGoroutine)
		}
		return nil
	}))
	require.Len(t, log, 1)
	assert.Regexp(t, "TryQueue was called from the wrong loop.*backpressure_test.go", <-log)
}
