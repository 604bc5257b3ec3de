package fiberws_test

import (
	"context"
	"io"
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

// readPing requires that the next frame is a ping, and returns the matching pong.
func (p *rawPeer) readPing() (pong ws.Frame) {
	f := p.readFrame()
	require.Equal(p.t, ws.OpPing, f.Header.OpCode)
	return pongFrame(string(f.Payload))
}

// startPing calls Ping in a new fiber, and returns a channel for its error.
func startPing(conn *fiberws.Conn) *bartender.Chan[error] {
	result := bartender.NewChan[error](conn.Context(), 1)
	conn.Context().Go(func() {
		_, err := conn.Ping()
		result.TrySend(err)
	})
	return result
}

func TestPingReturnsRoundTripTimeOfItsOwnPong(t *testing.T) {
	forEachSimulatedServer(t, func(t *testing.T, c *bartender.Context, s *testServer) {
		p := s.connectRawPeer()
		c.Go(func() {
			pong := p.readPing()
			p.sendFrames(pongFrame(""), pongFrame("8 bytes!"))
			require.NoError(t, c.Sleep(time.Second))
			p.sendFrames(pong)
		})
		roundTrip, err := mustReceive(t, s.openedConns).Ping()
		require.NoError(t, err)
		assert.InDelta(t, time.Second, roundTrip, float64(50*time.Millisecond))
	})
}

func TestPingFindsPongBehindUnreadMessages(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		conn := startServer(t, c, fiberws.Handler{Message: echoMessage}).dial()
		for range 2 {
			require.NoError(t, conn.Send(fiberws.Text, []byte("first")))
			require.NoError(t, conn.Send(fiberws.Text, []byte(largePayload)))
			_, err := conn.Ping()
			require.NoError(t, err)
			requireMessage(t, conn, "first")
			roundTrip, err := conn.Ping()
			require.NoError(t, err)
			assert.Less(t, roundTrip, 100*time.Millisecond)
			requireMessage(t, conn, largePayload)
		}
	})
}

func TestPingInMessageKeepsItsArgumentValid(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		p := startServer(t, c, fiberws.Handler{Message: func(conn *fiberws.Conn, kind fiberws.Type, p []byte) error {
			if _, err := conn.Ping(); err != nil {
				return err
			}
			return conn.Send(kind, p)
		}}).connectRawPeer()
		p.sendFrames(textFrame("first"))
		p.sendFrames(textFrame("other"), p.readPing())
		p.expectFrames(textFrame("first"))
		p.sendFrames(p.readPing())
		p.expectFrames(textFrame("other"))
	})
}

func TestLatestPongAnswersEarlierPings(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		conn, p := dialRawPeer(t, c)
		first, second := startPing(conn), startPing(conn)
		p.readPing()
		p.readPing()
		p.sendFrames(p.readPing()) // the keep-alive ping, 20 s later
		assert.NoError(t, mustReceive(t, first))
		assert.NoError(t, mustReceive(t, second))
	})
}

func TestPingTimesOutAndIgnoresStalePong(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		conn, p := dialRawPeer(t, c, fiberws.WithPingInterval(-1))
		start := c.Now()
		assert.ErrorIs(t, mustReceive(t, startPing(conn)), bartender.ErrTimeout)
		assert.Equal(t, 30*time.Second, c.Now().Sub(start))
		result := startPing(conn)
		p.sendFrames(p.readPing())
		require.NoError(t, c.Sleep(time.Second))
		assert.Zero(t, result.Len())
		p.sendFrames(p.readPing())
		assert.NoError(t, mustReceive(t, result))
	})
}

func TestPingFailsWhenNoPongCanArrive(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		conn, p := dialRawPeer(t, c)
		result := startPing(conn)
		p.sendFrames(closeFrame(4000, ""))
		assert.Equal(t, &fiberws.CloseError{Code: 4000}, mustReceive(t, result))
		assert.Equal(t, &fiberws.CloseError{Code: 4000}, mustReceive(t, startPing(conn)))

		conn, p = dialRawPeer(t, c)
		p.sendFrames(textFrame("unread"))
		p.CloseWrite()
		assert.ErrorIs(t, mustReceive(t, startPing(conn)), io.ErrUnexpectedEOF)
		requireMessage(t, conn, "unread")

		conn, p = dialRawPeer(t, c, fiberws.WithMaxMessage(10))
		for range 1000 {
			p.sendFrames(textFrame("unread"))
		}
		assert.ErrorIs(t, mustReceive(t, startPing(conn)), fibernet.ErrTooLong)
		requireMessage(t, conn, "unread")
	})
}

func TestCloseDuringPingCompletesClosingHandshake(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		conn, p := dialRawPeer(t, c)
		result := startPing(conn)
		p.sendFrames(textFrame("unread"))
		require.NoError(t, c.Sleep(time.Second))
		require.NoError(t, conn.Close(fiberws.CloseNormal, ""))
		assert.ErrorIs(t, mustReceive(t, result), bartender.ErrClosed)
		start := c.Now()
		p.readPing()
		p.expectFrames(closeFrame(1000, ""))
		p.sendFrames(closeFrame(1000, ""))
		p.expectEOF()
		assert.Less(t, c.Now().Sub(start), time.Second)
	})
}

func TestPingFromAnotherGoroutine(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		conn := startServer(t, c, fiberws.Handler{Message: echoMessage}).dial()
		roundTrip, err := bartender.Offload(c, func(context.Context) (time.Duration, error) { return conn.Ping() })
		require.NoError(t, err)
		assert.Positive(t, roundTrip)
	})
}
