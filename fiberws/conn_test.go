package fiberws_test

import (
	"bytes"
	"context"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/gobwas/ws"
	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/fiberws"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var largePayload = strings.Repeat("x", 32<<10)

// fillWriteQueue sends largePayload until the socket buffer and the write queue are full, and
// returns the message count.
func fillWriteQueue(t *testing.T, conn *fiberws.Conn) (sent int) {
	for ; ; sent++ {
		if err := conn.TrySend(fiberws.Binary, []byte(largePayload)); err != nil {
			require.ErrorIs(t, err, fibernet.ErrFull)
			return sent
		}
	}
}

func TestManyFibersSendWholeMessagesInTheirOwnOrder(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		const senderCount, messagesPerSender = 20, 20
		conn := startServer(t, c, fiberws.Handler{Message: echoMessage, HighWater: 1}).dial(fiberws.WithHighWater(1))
		message := func(sender, n int) []byte { return bytes.Repeat([]byte{byte(sender), byte(n)}, 1+n*n*50) }
		for sender := range senderCount {
			c.Go(func() {
				for n := range messagesPerSender {
					assert.NoError(t, conn.Send(fiberws.Binary, message(sender, n)))
				}
			})
		}
		var next [senderCount]int
		for range senderCount * messagesPerSender {
			_, p, err := conn.Read()
			require.NoError(t, err)
			require.True(t, bytes.Equal(message(int(p[0]), next[p[0]]), p))
			next[p[0]]++
		}
	})
}

func TestFullQueueFailsTrySendAndBlocksSend(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		conn, p := dialRawPeer(t, c)
		sent := fillWriteQueue(t, conn)
		var err error
		for ; err == nil; sent++ {
			err = c.Timeout(time.Second, func() error { return conn.Send(fiberws.Binary, []byte(largePayload)) })
		}
		assert.ErrorIs(t, err, bartender.ErrTimeout)
		require.NoError(t, conn.Close(fiberws.CloseNormal, "behind the queue"))
		for range sent {
			p.expectFrames(binaryFrame(largePayload))
		}
		p.expectFrames(closeFrame(1000, "behind the queue"))
	})
}

func TestInvalidOutgoingMessageIsRejectedWithoutClosing(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		conn, p := dialRawPeer(t, c)
		for _, size := range []int{1, 7, 8, 9, 16, 63, 64, 256, 257} {
			for index := range size {
				bad := []byte(largePayload[:size])
				bad[index] = "é"[0]
				require.ErrorContains(t, conn.Send(fiberws.Text, bad), "UTF-8", "at %d of %d", index, size)
			}
		}
		assert.ErrorContains(t, conn.TrySend(fiberws.Type(ws.OpClose), nil), "Type(8)")
		good := []byte("good")
		require.NoError(t, conn.Send(fiberws.Text, good))
		assert.Equal(t, "good", string(good), "masking must not touch the caller's bytes")
		p.expectFrames(textFrame("good"))
	})
}

func TestAClientUsesANewMaskForEachFrame(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		conn, p := dialRawPeer(t, c)
		masks := map[[4]byte]bool{}
		for range 10 {
			require.NoError(t, conn.Send(fiberws.Text, nil))
			h, err := ws.ReadHeader(p)
			require.NoError(t, err)
			masks[h.Mask] = true
		}
		assert.GreaterOrEqual(t, len(masks), 9)
	})
}

func TestAReadThatTimesOutLosesNothing(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		conn, p := dialRawPeer(t, c)
		wire := p.encodeFrames(firstFragment("ab"), pingFrame("p"), lastFragment("cd"))
		for i := range len(wire) - 1 {
			p.writeBytes(wire[i : i+1])
			err := c.Timeout(time.Millisecond, func() error {
				_, _, err := conn.Read()
				return err
			})
			require.ErrorIs(t, err, bartender.ErrTimeout)
		}
		p.writeBytes(wire[len(wire)-1:])
		requireMessage(t, conn, "abcd")
		p.expectFrames(pongFrame("p"))
	})
}

func TestOpenMayReadBeforeMessageIsCalled(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startServer(t, c, fiberws.Handler{
			Open: func(conn *fiberws.Conn) error {
				_, name, err := conn.Read()
				conn.Value = string(name)
				return err
			},
			Message: func(conn *fiberws.Conn, _ fiberws.Type, p []byte) error {
				_, _, err := conn.Read()
				assert.ErrorIs(t, err, bartender.ErrBusy)
				return conn.Send(fiberws.Text, fmt.Appendf(nil, "%s: %s", conn.Value, p))
			},
		})
		p := s.connectRawPeer()
		p.sendFrames(textFrame("ann"), textFrame("hello"))
		p.expectFrames(textFrame("ann: hello"))
	})
}

func TestConcurrentReadReturnsErrBusy(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		conn, p := dialRawPeer(t, c)
		reader := c.Go(func() { requireMessage(t, conn, "for the first") })
		require.NoError(t, c.Yield())
		_, _, err := conn.Read()
		assert.ErrorIs(t, err, bartender.ErrBusy)
		p.sendFrames(textFrame("for the first"))
		require.NoError(t, reader.Wait())
	})
}

func TestReadThatOutlivesOpenClosesConnection(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startServer(t, c, fiberws.Handler{Message: echoMessage, Open: func(conn *fiberws.Conn) error {
			c.Go(func() { runEchoLoop(conn) })
			return c.Yield()
		}})
		p := s.connectRawPeer()
		p.expectFrames(closeFrame(1011, ""))
		p.Close()
		assert.ErrorContains(t, mustReceive(t, s.closeErrors), "messages go to Handler.Message")
	})
}

func TestACancelledFiberSendsNothing(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		conn, p := dialRawPeer(t, c)
		sender := c.Go(func() { assert.ErrorIs(t, conn.Send(fiberws.Text, []byte("no")), bartender.ErrCanceled) })
		sender.Cancel()
		require.NoError(t, sender.Wait())
		require.NoError(t, conn.Send(fiberws.Text, []byte("yes")))
		p.expectFrames(textFrame("yes"))
	})
}

func TestAnotherGoroutineCanUseAConn(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startServer(t, c, fiberws.Handler{Message: echoMessage})
		conn := s.dial()
		_, err := bartender.Offload(c, func(context.Context) (struct{}, error) {
			assert.NoError(t, conn.Send(fiberws.Text, []byte("one")))
			assert.NoError(t, conn.TrySend(fiberws.Text, []byte("two")))
			requireMessage(t, conn, "one")
			requireMessage(t, conn, "two")
			return struct{}{}, conn.Close(fiberws.CloseNormal, "")
		})
		assert.NoError(t, err)
		assert.NoError(t, mustReceive(t, s.closeErrors))
	})
}

func TestAnIdleConnectionHasNoFiber(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		s := startServer(t, c, fiberws.Handler{Message: echoMessage})
		require.NoError(t, c.Yield())
		before := len(c.Fibers())
		p := s.connectRawPeer()
		p.sendFrames(textFrame("whole"), firstFragment("part"), pingFrame(""))
		p.expectFrames(textFrame("whole"), pongFrame(""))
		require.NoError(t, c.Sleep(time.Second))
		assert.Len(t, c.Fibers(), before)
	})
}

func TestEachMessageHasSeparateCtx(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		var previousCtx context.Context
		p := startServer(t, c, fiberws.Handler{Message: func(conn *fiberws.Conn, _ fiberws.Type, _ []byte) error {
			state := fmt.Sprint(previousCtx != nil && previousCtx.Err() != nil, c.Ctx().Err())
			previousCtx = c.Ctx()
			return conn.Send(fiberws.Text, []byte(state))
		}}).connectRawPeer()
		p.sendFrames(textFrame("1"), textFrame("2"))
		p.expectFrames(textFrame("false <nil>"), textFrame("true <nil>"))
	})
}

func TestTheSizeLimitCountsFragmentsAndNeedsOnlyTheHeader(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startServer(t, c, fiberws.Handler{Message: echoMessage, MaxMessage: 4})
		p := s.connectRawPeer()
		p.sendFrames(textFrame("1234"), firstFragment("12"), pingFrame("a longer ping"), lastFragment("34"), firstFragment("123"))
		p.writeBytes(p.encodeFrames(lastFragment("45"))[:6])
		p.expectFrames(textFrame("1234"), pongFrame("a longer ping"), textFrame("1234"), closeFrame(1009, "the limit is 4 bytes"))
		assert.ErrorIs(t, mustReceive(t, s.closeErrors), fibernet.ErrTooLong)

		conn, p := dialRawPeer(t, c, fiberws.WithMaxMessage(4))
		p.writeBytes([]byte("\x82\x7f\x7f\xff\xff\xff\xff\xff\xff\xff"))
		_, _, err := conn.Read()
		assert.ErrorIs(t, err, fibernet.ErrTooLong)
	})
}

func TestFragmentsCountTowardsTheServersBufferLimit(t *testing.T) {
	_, logOption := looptest.NewLog()
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startServer(t, c, fiberws.Handler{Message: ignoreMessage})
		s.SetBufferLimit(2 << 20)
		normalClient, oversizedClient := s.connectRawPeer(), s.connectRawPeer()
		for range 100 {
			normalClient.sendFrames(newFrame(ws.OpBinary, false, largePayload), lastFragment(""), pingFrame(""))
			normalClient.expectFrames(pongFrame(""))
		}
		oversizedClient.sendFrames(newFrame(ws.OpBinary, false, ""))
		for range 100 {
			oversizedClient.Write(oversizedClient.encodeFrames(middleFragment(largePayload))) // it fails once the server has aborted
		}
		assert.ErrorIs(t, mustReceive(t, s.closeErrors), fibernet.ErrBufferLimit)
		normalClient.sendFrames(pingFrame(""))
		normalClient.expectFrames(pongFrame(""))
	}, logOption)
}

func TestAPeerThatPingsAndDoesNotReadGetsOnlyTheLatestPong(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		const pingCount = 5000
		read := bartender.NewChan[bool](c, 1)
		s := startServer(t, c, fiberws.Handler{HighWater: 1, Message: func(*fiberws.Conn, fiberws.Type, []byte) error {
			return read.Send(true)
		}})
		p := s.connectRawPeer()
		messageCount := fillWriteQueue(t, mustReceive(t, s.openedConns))
		var pingFrames frames
		for i := 1; i <= pingCount; i++ {
			pingFrames = append(pingFrames, pingFrame(strconv.Itoa(i)))
		}
		p.sendFrames(append(pingFrames, textFrame("the server reads on"))...)
		mustReceive(t, read)
		for range messageCount {
			p.expectFrames(binaryFrame(largePayload))
		}
		pongCount := 1
		for string(p.readFrame().Payload) != strconv.Itoa(pingCount) {
			pongCount++
		}
		assert.Less(t, pongCount, pingCount)
	})
}

func TestMessageSliceStaysValidAfterAbort(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		other := startServer(t, c, fiberws.Handler{Message: echoMessage}).dial()
		for _, size := range []int{10, 100_000} {
			expected := strings.Repeat("a", size)
			s := startServer(t, c, fiberws.Handler{Message: func(conn *fiberws.Conn, _ fiberws.Type, p []byte) error {
				conn.Abort()
				otherPayload := strings.Repeat("b", size)
				assert.NoError(t, other.Send(fiberws.Text, []byte(otherPayload)))
				requireMessage(t, other, otherPayload)
				assert.True(t, expected == string(p), "got %.20q", p)
				return nil
			}})
			s.connectRawPeer().sendFrames(textFrame(expected))
			assert.NoError(t, mustReceive(t, s.closeErrors))
		}
	})
}
