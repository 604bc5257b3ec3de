package fiberws_test

import (
	"io"
	"testing"
	"time"

	"github.com/gobwas/ws"
	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberws"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestInactivePeerTimesOutWithinAMinute(t *testing.T) {
	forEachSimulatedServer(t, func(t *testing.T, c *bartender.Context, s *testServer) {
		s.connectRawPeer()
		start := c.Now()
		assert.ErrorIs(t, mustReceive(t, s.closeErrors), bartender.ErrTimeout)
		assert.Equal(t, time.Minute, c.Now().Sub(start))
	})
}

func TestPeerThatSendsPongsStaysConnected(t *testing.T) {
	forEachSimulatedServer(t, func(t *testing.T, c *bartender.Context, s *testServer) {
		p := s.connectRawPeer()
		for range 6 {
			p.expectFrames(pingFrame(""))
			p.sendFrames(pongFrame(""))
		}
		assert.Zero(t, s.closeErrors.Len())
	})
}

func TestPingsCanBeDisabled(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		p := startServer(t, c, fiberws.Handler{Message: echoMessage, PingInterval: -1}).connectRawPeer()
		require.NoError(t, c.Sleep(24*time.Hour))
		p.sendFrames(textFrame("still here"))
		p.expectFrames(textFrame("still here"))
	})
}

func TestClientDetectsUnresponsiveServerWithoutRead(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		conn, _ := dialRawPeer(t, c, fiberws.WithPingInterval(time.Second))
		require.NoError(t, c.Sleep(4*time.Second))
		assert.ErrorIs(t, conn.Send(fiberws.Text, nil), bartender.ErrTimeout)
	})
}

func TestConnectionsThatOnlySendStayAlive(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		s := startServer(t, c, fiberws.Handler{Open: func(conn *fiberws.Conn) error {
			_, topic, err := conn.Read()
			require.NoError(t, err)
			require.NoError(t, c.Sleep(3*time.Minute))
			return conn.Send(fiberws.Text, topic)
		}})
		conn := s.dial(fiberws.WithPingInterval(-1)) // the client sends no pings, so its pongs are the only activity
		require.NoError(t, conn.Send(fiberws.Text, []byte("the view outlasts the pongs")))
		require.NoError(t, c.Sleep(2*time.Minute))
		requireMessage(t, conn, "the view outlasts the pongs")
	})
}

func TestSendOnlyConnectionDetectsCloseFrame(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		conn, p := dialRawPeer(t, c)
		p.sendFrames(pingFrame("p"), closeFrame(4000, "enough"))
		p.expectFrames(pongFrame("p"), closeFrame(4000, "enough"))
		assert.Equal(t, &fiberws.CloseError{Code: 4000, Reason: "enough"}, conn.Send(fiberws.Text, nil))
	})
}

func TestPongsBehindUnreadMessagesCauseNoTimeout(t *testing.T) {
	for name, h := range map[string]fiberws.Handler{
		"in Open": {Open: func(conn *fiberws.Conn) error { return conn.Context().Sleep(2 * time.Minute) }, Message: echoMessage},
		"in Message": {Message: func(conn *fiberws.Conn, t fiberws.Type, p []byte) error {
			conn.Context().Sleep(2 * time.Minute)
			return conn.Send(t, p)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
				conn := startServer(t, c, h).dial()
				require.NoError(t, conn.Send(fiberws.Text, []byte("slow")))
				requireMessage(t, conn, "slow")
			})
		})
	}
}

func TestPartialFrameCountsAsActivity(t *testing.T) {
	forEachSimulatedServer(t, func(t *testing.T, c *bartender.Context, s *testServer) {
		p := s.connectRawPeer()
		for _, b := range p.encodeFrames(textFrame("slow")) {
			p.expectFrames(pingFrame(""))
			p.writeBytes([]byte{b})
		}
		p.expectFrames(textFrame("slow"))
	})
}

func TestSlowReaderTimesOutOnlyAfterItStopsReading(t *testing.T) {
	forEachSimulatedServer(t, func(t *testing.T, c *bartender.Context, s *testServer) {
		p := s.connectRawPeer()
		conn := mustReceive(t, s.openedConns)
		c.Go(func() {
			for conn.Send(fiberws.Binary, []byte(largePayload)) == nil {
			}
		})
		for range 6 { // the peer never reads far enough to reach a ping
			require.NoError(t, c.Sleep(20*time.Second))
			_, err := io.CopyN(io.Discard, p, 1<<20)
			require.NoError(t, err)
		}
		assert.NoError(t, conn.Err())
		assert.ErrorIs(t, mustReceive(t, s.closeErrors), bartender.ErrTimeout)
	})
}

func TestSlowReaderTimesOutOnceItsKernelHasAcknowledgedEverything(t *testing.T) {
	forEachSimulatedServer(t, func(t *testing.T, c *bartender.Context, s *testServer) {
		p := s.connectRawPeer()
		require.NoError(t, mustReceive(t, s.openedConns).Send(fiberws.Binary, make([]byte, 1000)))
		for range 61 {
			_, err := p.Read(make([]byte, 1))
			if err != nil {
				break
			}
			require.NoError(t, c.Sleep(time.Second))
		}
		require.Equal(t, 1, s.closeErrors.Len())
		assert.ErrorIs(t, mustReceive(t, s.closeErrors), bartender.ErrTimeout)
	})
}

func TestPeerThatBlocksHandlerSendTimesOut(t *testing.T) {
	forEachSimulatedServer(t, func(t *testing.T, c *bartender.Context, s *testServer) {
		p := s.connectRawPeer()
		wire := p.encodeFrames(newFrame(ws.OpBinary, true, largePayload))
		c.Go(func() {
			for p.Queue(wire) == nil {
			}
		})
		assert.ErrorIs(t, mustReceive(t, s.closeErrors), bartender.ErrTimeout)
	})
}
