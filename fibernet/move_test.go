package fibernet_test

import (
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMoveToAnIdleCoreSucceedsDuringTheGracePeriod(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		address, stop := startCores(t, 2, func(c *bartender.Context, l *fibernet.Listener) error {
			return l.Serve(func(conn *fibernet.Conn) {
				if conn.Value != nil {
					assert.NoError(t, echoLine(conn))
					return
				}
				conn.Value = "moved"
				assert.NoError(t, echoLine(conn))
				for !conn.Draining() {
					assert.NoError(t, c.Sleep(time.Millisecond))
				}
				assert.NoError(t, c.Sleep(50*time.Millisecond)) // the other core has drained by now
				assert.NoError(t, conn.MoveTo(l.Cores()[1-l.Core()]))
			})
		}, backend, bartender.WithGrace(longTimeout))
		client := dialWithNet(t, address)
		writeString(t, client, "first\nsecond\n")
		requireRead(t, client, "first\n")
		go stop()
		requireReadAll(t, client, "second\n")
		client.Close()
		stop() // returns long before the grace period ends
	})
}

func TestFailedMoveToLeavesConnUsable(t *testing.T) {
	forEachTransport(t, []string{"tcp", "unix"}, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		var hub fibernet.Hub
		require.NoError(t, hub.Subscribe(server, "topic"))
		writeString(t, client, "first\nbuffered ")
		assert.Equal(t, "first\n", formatResult(server.ReadLine()))
		require.NoError(t, server.Queue([]byte("queued ")))
		assert.ErrorContains(t, server.MoveTo(mustListen(t, c, "tcp")), "not being served")
		writeString(t, client, "later\n")
		assert.Equal(t, "buffered later\n", formatResult(server.ReadLine()))
		publishString(t, &hub, "topic", "published")
		require.NoError(t, server.Close())
		requireReadAll(t, client, "queued published")
	})
}

func TestFailedMoveToLosesNoPublishedMessage(t *testing.T) {
	looptest.SkipSimulation(t, "runs a second Context on a goroutine")
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		hub := fibernet.Hub{MaxBacklog: 1}
		require.NoError(t, hub.Subscribe(server, "topic"))
		targetLoop := looptest.New(t)
		defer targetLoop.Close()
		target := mustListen(t, targetLoop, "tcp")
		waitForMove := startCall(c, func() error { return server.MoveTo(target) })
		waitUntil(t, c, func() bool { return server.TryQueue() != nil }) // the move waits for targetLoop to run
		publishString(t, &hub, "topic", "first ")
		publishString(t, &hub, "topic", "second")
		stopTarget := looptest.RunInBackground(t, targetLoop)
		assert.ErrorContains(t, waitForMove(), "not being served")
		require.NoError(t, stopTarget())
		require.NoError(t, server.Close())
		requireReadAll(t, client, "first second")
	})
}

func TestClosedSharedConnWithBacklogLeavesInputToTheOtherOwner(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	forEachTransport(t, []string{"tcp", "unix"}, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		file := duplicateSocket(t, server)
		writeString(t, client, "before ")
		require.NoError(t, server.Queue(largePayload))
		require.NoError(t, server.Close())
		writeString(t, client, "after")
		require.NoError(t, c.Sleep(time.Second))
		require.NoError(t, client.CloseWrite())
		requireReadAll(t, must(fibernet.Adopt(c, file)), "before after")
		requireRead(t, client, string(largePayload))
	}, withVirtualTime)
}
