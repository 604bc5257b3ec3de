package fiberws_test

import (
	"bytes"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/fiberws"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// newHubRoom returns the Handler of a room in which every message goes to every member.
func newHubRoom(hub *fiberws.Hub) fiberws.Handler {
	return fiberws.Handler{
		Open:    func(conn *fiberws.Conn) error { return hub.Subscribe(conn, "room") },
		Message: func(_ *fiberws.Conn, t fiberws.Type, p []byte) error { return hub.Publish("room", t, p) },
	}
}

func TestHubFramesMessagesForServerAndClientConns(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		var hub fiberws.Hub
		peers := []*rawPeer{startServer(t, c, newHubRoom(&hub)).connectRawPeer()}
		for range 2 {
			client, peer := dialRawPeer(t, c)
			require.NoError(t, hub.Subscribe(client, "room"))
			peers = append(peers, peer)
		}
		assert.Equal(t, 3, hub.SubscriberCount("room"))
		for _, size := range []int{0, 1, 125, 126, 65535, 65536, 2 << 20} {
			message := strings.Repeat("x", size)
			require.NoError(t, hub.Publish("room", fiberws.Binary, []byte(message)))
			require.NoError(t, hub.Publish("room", fiberws.Text, []byte("hi")))
			for _, peer := range peers {
				peer.expectFrames(binaryFrame(message), textFrame("hi")) // also checks whether they are masked
			}
		}
		for _, peer := range peers {
			require.NoError(t, peer.Abort())
		}
	})
}

func TestHubRejectsInvalidArguments(t *testing.T) {
	var hub fiberws.Hub
	assert.ErrorContains(t, hub.Publish("room", fiberws.Text, []byte{0xff}), "UTF-8")
	assert.ErrorContains(t, hub.Publish("room", 9, nil), "Type(9)")
	assert.ErrorContains(t, hub.Subscribe(nil, "room"), "nil Conn")
}

func TestPublishedMessagesPrecedeTheCloseFrameAndNoneFollows(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		var hub fiberws.Hub
		s := startServer(t, c, newHubRoom(&hub))
		peer, conn := s.connectRawPeer(), mustReceive(t, s.openedConns)
		require.NoError(t, hub.Subscribe(conn, "other"))
		hub.Unsubscribe(conn, "other")
		require.NoError(t, hub.Publish("other", fiberws.Text, []byte("unsubscribed")))
		published := make(chan error)
		go func() { published <- hub.Publish("room", fiberws.Text, []byte("last")) }()
		require.NoError(t, <-published) // blocks the loop, so that it has not delivered the message
		require.NoError(t, conn.Close(fiberws.CloseNormal, ""))
		assert.Zero(t, hub.SubscriberCount("room"))
		assert.ErrorIs(t, hub.Subscribe(conn, "room"), bartender.ErrClosed)
		require.NoError(t, hub.Publish("room", fiberws.Text, []byte("late")))
		peer.expectFrames(textFrame("last"), closeFrame(fiberws.CloseNormal, ""))
		peer.sendFrames(closeFrame(fiberws.CloseNormal, ""))
		peer.expectEOF()
	})
}

func TestHandlerCloseReportsSlowSubscriber(t *testing.T) {
	for expected, hub := range map[string]*fiberws.Hub{"MaxBacklog is 2097152": {MaxBacklog: 2 << 20}, "StallTimeout, 1s": {StallTimeout: time.Second}} {
		t.Run(expected, func(t *testing.T) {
			looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
				s := startServer(t, c, newHubRoom(hub))
				s.connectRawPeer()
				for range 16 {
					require.NoError(t, hub.Publish("room", fiberws.Binary, make([]byte, 1<<20)))
				}
				closeErr := mustReceive(t, s.closeErrors)
				assert.ErrorIs(t, closeErr, fibernet.ErrSlowSubscriber)
				assert.ErrorContains(t, closeErr, expected)
			})
		})
	}
}

func TestAbortCauseIsReportedWhileInputIsUnread(t *testing.T) {
	waitForDisconnect := func(conn *fiberws.Conn) error { return conn.WhileConnected(conn.Context().Park) }
	handlers := map[string]fiberws.Handler{
		"Open":    {Open: waitForDisconnect},
		"Message": {Message: func(conn *fiberws.Conn, _ fiberws.Type, _ []byte) error { return waitForDisconnect(conn) }},
	}
	for name, handler := range handlers {
		for expected, bufferLimit := range map[error]int{fibernet.ErrSlowSubscriber: 1 << 30, fibernet.ErrBufferLimit: 1 << 20} {
			t.Run(name+"/"+expected.Error(), func(t *testing.T) {
				looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
					var hub fiberws.Hub
					s := startServer(t, c, handler)
					s.SetBufferLimit(bufferLimit)
					s.connectRawPeer().sendFrames(textFrame("unread"))
					require.NoError(t, hub.Subscribe(mustReceive(t, s.openedConns), "room"))
					require.NoError(t, c.Sleep(time.Second))
					require.NoError(t, hub.Publish("room", fiberws.Binary, make([]byte, 16<<20)))
					assert.ErrorIs(t, mustReceive(t, s.closeErrors), expected)
				})
			})
		}
	}
}

func TestPingDoesNotWaitForLaterMessages(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		hub := fiberws.Hub{StallTimeout: time.Hour}
		s := startServer(t, c, newHubRoom(&hub))
		peer, conn := s.connectRawPeer(), mustReceive(t, s.openedConns)
		defer peer.Abort()
		message := make([]byte, 8<<20)
		for range 2 {
			require.NoError(t, hub.Publish("room", fiberws.Binary, message))
		}
		result := startPing(conn)
		require.NoError(t, c.Sleep(time.Second))
		require.NoError(t, hub.Publish("room", fiberws.Binary, make([]byte, 16<<20)))
		for range 2 {
			require.Len(t, peer.readFrame().Payload, len(message))
		}
		peer.sendFrames(peer.readPing())
		assert.NoError(t, mustReceive(t, result))
	})
}

func TestSubscriberThatReadsBacklogSlowlyDoesNotFailPings(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		var hub fiberws.Hub
		room := newHubRoom(&hub)
		room.PingInterval = time.Second
		peer := startServer(t, c, room).connectRawPeer()
		defer peer.Abort()
		message := bytes.Repeat([]byte("x"), 1<<20)
		for range 20 { // the backlog grows in every interval
			require.NoError(t, hub.Publish("room", fiberws.Binary, message))
			require.NoError(t, hub.Publish("room", fiberws.Binary, message))
			_, err := peer.Discard(len(message))
			require.NoError(t, err)
			require.NoError(t, c.Sleep(time.Second/2))
		}
		assert.Equal(t, 1, hub.SubscriberCount("room"))
	})
}

func TestTrySendFromAnotherLoopIsLoggedOnce(t *testing.T) {
	log, withLog := looptest.NewLog()
	require.NoError(t, bartender.Run(t.Context(), func(c *bartender.Context) error {
		conn, peer := dialRawPeer(t, c)
		defer peer.Abort()
		result := make(chan error)
		go func() {
			result <- bartender.Run(t.Context(), func(*bartender.Context) error {
				assert.ErrorIs(t, conn.TrySend(fiberws.Text, nil), bartender.ErrWrongGoroutine)
				return conn.TrySend(fiberws.Text, nil)
			})
		}()
		assert.ErrorIs(t, <-result, bartender.ErrWrongGoroutine)
		require.Len(t, log, 1)
		assert.Contains(t, <-log, "TrySend was called from the wrong loop")
		return nil
	}, withLog))
}
