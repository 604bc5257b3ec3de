package fibernet_test

import (
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/faults"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

var (
	_ net.PacketConn = (*fibernet.PacketConn)(nil)
	_ net.Conn       = (*fibernet.PacketConn)(nil)
)

func listenPacket(t *testing.T, c *bartender.Context) *fibernet.PacketConn {
	p, err := fibernet.ListenPacket(c, "udp", loopbackAddress)
	require.NoError(t, err)
	return p
}

func getLocalAddrPort(p net.PacketConn) netip.AddrPort {
	return p.LocalAddr().(*net.UDPAddr).AddrPort()
}

func TestDatagramsPreserveBoundariesAndSenders(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	for name, tc := range map[string]struct{ server, client string }{
		"IPv4": {loopbackAddress, loopbackAddress}, "IPv6": {"[::1]:0", "[::1]:0"}, "IPv4 to any": {":0", loopbackAddress},
	} {
		t.Run(name, func(t *testing.T) {
			if name == "IPv6" {
				skipUnlessIPv6(t)
			}
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
				server, client := must(fibernet.ListenPacket(c, "udp", tc.server)), must(fibernet.ListenPacket(c, "udp", tc.client))
				to := netip.AddrPortFrom(getLocalAddrPort(client).Addr(), getLocalAddrPort(server).Port())
				for _, message := range []string{"one", "", "truncated"} {
					assert.Equal(t, len(message), must(client.WriteToAddrPort([]byte(message), to)))
				}
				p := make([]byte, 5)
				for _, expected := range []string{"one", "", "trunc"} {
					n, from, err := server.ReadFrom(p)
					require.NoError(t, err)
					assert.Equal(t, client.LocalAddr().String(), from.String())
					require.NoError(t, extractError(server.WriteTo(p[:n], from)))
					n, sender, err := client.ReadFromAddrPort(p)
					require.NoError(t, err)
					assert.Equal(t, expected, string(p[:n]))
					assert.Equal(t, to, sender)
				}
			})
		})
	}
}

func TestPacketConnRespectsDeadlinesAndClose(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		p := listenPacket(t, c)
		read := func() error { _, _, err := p.ReadFrom(make([]byte, 1)); return err }
		write := func() error { return extractError(p.WriteTo([]byte("x"), p.LocalAddr())) }
		require.NoError(t, p.SetDeadline(c.Now().Add(shortTimeout)))
		assert.ErrorIs(t, read(), bartender.ErrTimeout)
		assert.ErrorIs(t, write(), bartender.ErrTimeout)
		require.NoError(t, p.SetReadDeadline(time.Time{}))
		require.NoError(t, p.SetWriteDeadline(time.Time{}))
		first, second, third := startCall(c, read), startCall(c, read), startCall(c, read)
		runOffLoop(t, c, write)
		assert.NoError(t, first())
		require.NoError(t, p.Close())
		for _, call := range []func() error{second, third, read, write, p.Close} {
			assert.ErrorIs(t, call(), net.ErrClosed)
		}
	}, withVirtualTime)
}

func TestInvalidDatagramsAreRejectedAndTransientErrorsRetried(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		p := listenPacket(t, c)
		assert.ErrorContains(t, extractError(fibernet.ListenPacket(c, "tcp", loopbackAddress)), "unknown network")
		assert.ErrorContains(t, extractError(p.WriteTo(nil, nil)), "not a *net.UDPAddr")
		assert.ErrorContains(t, extractError(p.WriteToAddrPort(nil, netip.AddrPort{})), "missing address")
		assert.ErrorContains(t, extractError(p.WriteToAddrPort(nil, netip.AddrPortFrom(netip.IPv6Loopback(), getLocalAddrPort(p).Port()))), "non-IPv4")
		assert.ErrorIs(t, extractError(p.WriteTo(largePayload, p.LocalAddr())), syscall.EMSGSIZE)
		calls := 0
		defer looptest.InjectFault(c, func(_ faults.Op, _, n int) (int, syscall.Errno) {
			calls++
			return n, [...]syscall.Errno{0, syscall.ENOBUFS, syscall.EINTR, syscall.EAGAIN}[calls%4]
		})()
		require.NoError(t, extractError(p.WriteTo([]byte("abc"), p.LocalAddr())))
		runOffLoop(t, c, func() error {
			n, _, err := p.ReadFrom(make([]byte, 9))
			assert.Equal(t, 3, n)
			return err
		})
	})
}

func TestDatagramEchoAllocatesNothing(t *testing.T) {
	looptest.SkipSimulation(t, "measures the memory of the process")
	skipUnlessExactAllocations(t)
	skipUnlessLinux(t)
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		p, message := listenPacket(t, c), make([]byte, 64)
		localAddr := getLocalAddrPort(p)
		assert.Zero(t, testing.AllocsPerRun(100, func() {
			must(p.WriteToAddrPort(message, localAddr))
			if _, from, _ := p.ReadFromAddrPort(message); from != localAddr {
				t.Fail()
			}
		}))
	})
}

func TestConnectedSocketReceivesOnlyFromPeerAndReportsClosedPort(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		server, otherSender := listenPacket(t, c), listenPacket(t, c)
		client := must(fibernet.DialPacket(c, "udp", server.LocalAddr().String()))
		assert.Equal(t, server.LocalAddr(), client.RemoteAddr())
		assert.Nil(t, server.RemoteAddr())
		writeString(t, client, "")
		runOffLoop(t, c, func() error { return extractError(client.Write([]byte("ping"))) })
		assert.Zero(t, must(server.Read(make([]byte, 9))))
		requireRead(t, server, "ping")
		must(otherSender.WriteTo([]byte("junk"), client.LocalAddr()))
		must(server.WriteTo([]byte("pong"), client.LocalAddr()))
		requireRead(t, client, "pong")

		assert.ErrorIs(t, extractError(client.WriteTo(nil, server.LocalAddr())), net.ErrWriteToConnected)
		assert.ErrorIs(t, extractError(server.Write([]byte("x"))), syscall.EDESTADDRREQ)
		assert.ErrorContains(t, extractError(fibernet.DialPacket(c, "tcp", server.LocalAddr().String())), "unknown network")

		require.NoError(t, server.Close())
		writeString(t, client, "anyone?")
		assert.ErrorIs(t, extractError(client.Read(make([]byte, 9))), syscall.ECONNREFUSED)
	})
}

func TestAdoptedUDPSocketsOutliveTheOriginals(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, stream, _ *fibernet.Conn) {
		unconnected := must(net.ListenPacket("udp", loopbackAddress))
		connected := must(net.Dial("udp", unconnected.LocalAddr().String()))
		server := must(fibernet.AdoptPacketConn(c, unconnected.(syscall.Conn)))
		client := must(fibernet.AdoptPacketConn(c, connected.(syscall.Conn)))
		unconnected.Close()
		connected.Close()
		assert.Equal(t, connected.RemoteAddr().String(), client.RemoteAddr().String())
		writeString(t, client, "hello")
		requireRead(t, server, "hello")

		assert.ErrorIs(t, extractError(fibernet.AdoptPacketConn(c, stream)), syscall.EPROTOTYPE)
		local := must(net.ListenPacket("unixgram", newSocketPath(t)))
		defer local.Close()
		assert.ErrorContains(t, extractError(fibernet.AdoptPacketConn(c, local.(syscall.Conn))), "not a UDP socket")
	})
}

// assertBlocksWithoutSpinning checks that call, whose socket stays ready, neither returns nor spins.
func assertBlocksWithoutSpinning(t *testing.T, c *bartender.Context, call func() error) {
	t.Helper()
	before := c.Stats().Turns
	assert.ErrorIs(t, c.Timeout(50*time.Millisecond, call), bartender.ErrTimeout)
	assert.Less(t, c.Stats().Turns-before, int64(60))
}

func TestShutDownUDPSocketReturnsNoDatagramsAndDoesNotBusyLoop(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		p := must(fibernet.DialPacket(c, "udp", listenPacket(t, c).LocalAddr().String()))
		runWithRawFD(t, p, func(fd int) { require.NoError(t, unix.Shutdown(fd, unix.SHUT_RD)) })
		assertBlocksWithoutSpinning(t, c, func() error { return extractError(p.Read(make([]byte, 1))) })
	})
}
