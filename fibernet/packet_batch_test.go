package fibernet_test

import (
	"bytes"
	"math/rand/v2"
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/faults"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func newBatch(count, size int) []fibernet.Datagram {
	batch := make([]fibernet.Datagram, count)
	for i := range batch {
		batch[i].Data = make([]byte, size)
	}
	return batch
}

// assertDatagrams reads len(expected) datagrams in batches, and checks their data and sender.
func assertDatagrams(t *testing.T, p *fibernet.PacketConn, from netip.AddrPort, expected ...string) {
	t.Helper()
	var actual []string
	for batch := newBatch(7, 4096); len(actual) < len(expected); {
		for _, d := range batch[:must(p.ReadBatch(batch))] {
			assert.Equal(t, from, d.Addr)
			actual = append(actual, string(d.Data))
		}
	}
	assert.Equal(t, expected, actual)
}

func TestQueuedDatagramsPreserveBoundariesAndOrder(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		random := rand.New(rand.NewPCG(1, 2))
		sender := listenPacket(t, c)
		peers := [...]*fibernet.PacketConn{listenPacket(t, c), listenPacket(t, c)}
		for round := range 30 {
			var expected [len(peers)][]string
			for range 5 { // sequences with the same size and peer
				peer, size := random.IntN(len(peers)), [...]int{0, 1, 2, 100, 1400}[random.IntN(5)]
				for range 1 + random.IntN(8) {
					b := bytes.Repeat([]byte{byte(random.Int())}, size)
					expected[peer] = append(expected[peer], string(b))
					if round%2 == 1 && random.IntN(4) == 0 {
						must(sender.WriteToAddrPort(b, getLocalAddrPort(peers[peer])))
					} else {
						require.NoError(t, sender.QueueTo(b, getLocalAddrPort(peers[peer])))
					}
					clear(b)
				}
			}
			for i, peer := range peers {
				assertDatagrams(t, peer, getLocalAddrPort(sender), expected[i]...)
			}
		}
	})
}

func TestQueuedDatagramsAreRetriedWhenSocketIsFull(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		peer := listenPacket(t, c)
		sender := must(fibernet.DialPacket(c, "udp", peer.LocalAddr().String()))
		calls := 0
		defer looptest.InjectFault(c, func(_ faults.Op, _, n int) (int, syscall.Errno) {
			calls++
			return min(n, 9), [...]syscall.Errno{0, syscall.EAGAIN, syscall.ENOBUFS}[calls%3]
		})()
		var expected []string
		for i := range 100 { // more than a batch
			expected = append(expected, string(rune(i)))
			require.NoError(t, sender.Queue([]byte(expected[i])))
		}
		assertDatagrams(t, peer, getLocalAddrPort(sender), expected...)
	})
}

func TestRejectedDatagramIsReportedOnceAndOthersAreSent(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		sender, peer := listenPacket(t, c), listenPacket(t, c)
		for _, b := range [][]byte{[]byte("a"), make([]byte, 65520), []byte("b")} {
			require.NoError(t, sender.QueueTo(b, getLocalAddrPort(peer)))
		}
		assertDatagrams(t, peer, getLocalAddrPort(sender), "a", "b")
		err := sender.Flush()
		assert.ErrorIs(t, err, syscall.EMSGSIZE)
		assert.ErrorContains(t, err, peer.LocalAddr().String())
		assert.NoError(t, sender.Flush())
	})
}

func TestCloseSendsQueuedDatagramsOrCountsThem(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		sender, blockedSender, peer := listenPacket(t, c), listenPacket(t, c), listenPacket(t, c)
		runOffLoop(t, c, func() error { return sender.QueueTo([]byte("first"), getLocalAddrPort(peer)) })
		require.NoError(t, sender.QueueTo([]byte("last"), getLocalAddrPort(peer)))
		require.NoError(t, sender.Close())
		assertDatagrams(t, peer, getLocalAddrPort(sender), "first", "last")
		assert.ErrorIs(t, sender.QueueTo(nil, getLocalAddrPort(peer)), bartender.ErrClosed)

		defer looptest.InjectFault(c, func(faults.Op, int, int) (int, syscall.Errno) { return 0, syscall.EAGAIN })()
		require.NoError(t, blockedSender.QueueTo(nil, getLocalAddrPort(peer)))
		assert.ErrorContains(t, blockedSender.Close(), "dropped 1 queued datagrams")
	})
}

func TestBatchCallsRejectInvalidArguments(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		p := listenPacket(t, c)
		connected := must(fibernet.DialPacket(c, "udp", p.LocalAddr().String()))
		assert.ErrorIs(t, p.QueueTo(largePayload, getLocalAddrPort(p)), syscall.EMSGSIZE)
		assert.ErrorContains(t, p.QueueTo(nil, netip.AddrPort{}), "missing address")
		assert.ErrorContains(t, p.Queue(nil), "missing address")
		assert.ErrorIs(t, connected.QueueTo(nil, getLocalAddrPort(p)), net.ErrWriteToConnected)
		assert.ErrorContains(t, extractError(p.ReadBatch(make([]fibernet.Datagram, 2))), "no capacity")
		assert.Zero(t, must(p.ReadBatch(nil)))
	})
}
