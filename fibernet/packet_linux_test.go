package fibernet_test

import (
	"testing"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/fakebsd"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// The socket remains ready until a read with MSG_ERRQUEUE empties its error queue.
func TestUnreadErrorQueueDoesNotBusyLoop(t *testing.T) {
	looptest.SkipSimulation(t, "the simulated kernel has no IP_RECVERR")
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		p, peer := listenPacket(t, c), listenPacket(t, c)
		// This socket reserves its port, and rejects datagrams from p because it is connected to peer.
		rejectingSocket := must(fibernet.DialPacket(c, "udp", peer.LocalAddr().String()))
		require.NoError(t, p.SetOption(unix.IPPROTO_IP, unix.IP_RECVERR, 1))
		must(p.WriteTo([]byte("x"), rejectingSocket.LocalAddr()))
		read := func() error { return extractError(p.Read(make([]byte, 1))) }
		fakebsd.SkipOnGVisor(t, "it reports ECONNREFUSED only to connected sockets")
		assert.ErrorIs(t, read(), unix.ECONNREFUSED)
		assertBlocksWithoutSpinning(t, c, read)
		must(peer.WriteTo([]byte("later"), p.LocalAddr()))
		requireRead(t, p, "later")
	})
}
