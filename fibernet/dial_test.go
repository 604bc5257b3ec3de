package fibernet_test

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/internal/sys"
	"github.com/bartender/bartender/internal/testcert"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// newDialerWithFakeDNS returns a Dialer whose DNS server runs on c, and resolves
// every name to the IPv4 addresses ips.
func newDialerWithFakeDNS(t *testing.T, c *bartender.Context, ips ...string) fibernet.Dialer {
	server := listenPacket(t, c)
	c.Go(func() {
		for p := make([]byte, 1500); ; {
			_, from, err := server.ReadFrom(p)
			if err != nil {
				return
			}
			_, _ = server.WriteTo(buildDNSReply(p, ips), from)
		}
	})
	return fibernet.Dialer{Resolver: &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "udp", server.LocalAddr().String())
	}}}
}

// buildDNSReply returns the reply to query, with an A record for each of ips
// (RFC 1035, section 4.1).
func buildDNSReply(query []byte, ips []string) []byte {
	end := 12
	for query[end] != 0 {
		end += 1 + int(query[end])
	}
	const typeA = 1
	if binary.BigEndian.Uint16(query[end+1:]) != typeA {
		ips = nil
	}
	reply := append([]byte{query[0], query[1], 0x85, 0x80, 0, 1, 0, byte(len(ips)), 0, 0, 0, 0}, query[12:end+5]...)
	for _, ip := range ips {
		reply = append(reply, 0xc0, 12, 0, typeA, 0, 1, 0, 0, 0, 60, 0, 4)
		reply = append(reply, netip.MustParseAddr(ip).AsSlice()...)
	}
	return reply
}

// listenWithFullBacklog listens on address and fills the backlog, so that Linux
// drops further SYN packets.
func listenWithFullBacklog(t *testing.T, c *bartender.Context, address string) *fibernet.Listener {
	l, err := fibernet.Listen(c, "tcp", address)
	require.NoError(t, err)
	runWithRawFD(t, l, func(fd int) { require.NoError(t, unix.Listen(fd, 0)) })
	mustDial(t, c, l)
	require.NoError(t, c.WaitIO(bartender.Readable, l.FD()))
	return l
}

func skipUnlessLinux(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("requires Linux")
	}
}

func TestDialFallsBackFromUnresponsiveFirstAddress(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	skipUnlessLinux(t)
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := mustListen(t, c, "tcp")
		listenWithFullBacklog(t, c, "127.0.0.2:"+formatPort(l))
		dialer := newDialerWithFakeDNS(t, c, "127.0.0.2", "127.0.0.1")
		startTime := c.Now()
		require.NoError(t, c.Timeout(20*time.Second, func() error {
			conn, err := dialer.Dial(c, "tcp", "service.test.:"+formatPort(l))
			if err == nil {
				assert.Equal(t, l.Addr().String(), conn.RemoteAddr().String())
			}
			return err
		}))
		assert.GreaterOrEqual(t, c.Now().Sub(startTime), 250*time.Millisecond, "the second address was tried before the fallback delay")
	})
}

// reserveClosedPort returns a port that the test has bound, with no listener.
func reserveClosedPort(t *testing.T, c *bartender.Context) string {
	client, _ := newConnPair(t, c, "tcp")
	_, port, _ := net.SplitHostPort(client.LocalAddr().String())
	return port
}

func TestDialErrorsIncludeCause(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		port := reserveClosedPort(t, c)
		for _, tc := range []struct {
			dialer                     fibernet.Dialer
			network, address, expected string
		}{
			{network: "tcp", address: "127.0.0.1:" + port, expected: "dial tcp 127.0.0.1:" + port + ": connect: connection refused"},
			{newDialerWithFakeDNS(t, c, "127.0.0.1", "127.0.0.1"), "tcp", "service.test.:" + port, "connection refused"},
			{newDialerWithFakeDNS(t, c), "tcp", "service.test.:" + port, "no such host"},
			{network: "unix", address: newSocketPath(t), expected: "no such file"},
			{network: "tcp6", address: "127.0.0.1:" + port, expected: "no suitable address"},
			{network: "tcp", address: "127.0.0.1", expected: "missing port"},
			{network: "tcp", address: "127.0.0.1:70000", expected: "invalid port"},
			{network: "udp", address: "127.0.0.1:" + port, expected: "unknown network udp"},
		} {
			err := extractError(tc.dialer.Dial(c, tc.network, tc.address))
			assert.ErrorContains(t, err, tc.expected)
			assert.IsType(t, &net.OpError{}, err)
		}
		assert.ErrorIs(t, extractError(fibernet.Dial(c, "tcp", "127.0.0.1:"+port)), syscall.ECONNREFUSED)
	})
}

func TestTimeoutCancelsDialWithoutLeakingSocket(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	skipUnlessLinux(t)
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		fullListener := listenWithFullBacklog(t, c, loopbackAddress)
		unresponsiveDNSDialer := fibernet.Dialer{Resolver: &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
			<-ctx.Done()
			return nil, errors.New("no name server")
		}}}
		for _, dialer := range []fibernet.Dialer{newDialerWithFakeDNS(t, c, "127.0.0.1"), newDialerWithFakeDNS(t, c, "127.0.0.1", "127.0.0.1"), unresponsiveDNSDialer} {
			before := countOpenDescriptors()
			err := c.Timeout(4*shortTimeout, func() error { return extractError(dialer.Dial(c, "tcp", "service.test.:"+formatPort(fullListener))) })
			assert.ErrorIs(t, err, bartender.ErrTimeout)
			waitUntil(t, c, func() bool { return countOpenDescriptors() <= before })
		}
	})
}

func countOpenDescriptors() (n int) {
	for fd := range uintptr(256) {
		if extractError(unix.FcntlInt(fd, unix.F_GETFD, 0)) == nil {
			n++
		}
	}
	return n
}

func TestDialerControlSetsOptionsOrFailsWithoutLeakingSocket(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := mustListen(t, c, "tls")
		dialer := fibernet.Dialer{Control: func(_, _ string, raw syscall.RawConn) error {
			return raw.Control(func(fd uintptr) { assert.NoError(t, unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_TTL, 7)) })
		}}
		startCall(c, func() error { return mustAccept(t, l).Handshake() })
		conn := must(dialer.DialTLS(c, "tcp", l.Addr().String(), testcert.Client()))
		assert.NotNil(t, conn.TLS())
		runWithRawFD(t, conn, func(fd int) { assert.Equal(t, 7, must(unix.GetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_TTL))) })

		dialer.Control = func(string, string, syscall.RawConn) error { return syscall.EACCES }
		assert.ErrorIs(t, extractError(dialer.Dial(c, "tcp", l.Addr().String())), syscall.EACCES)
		dialer.Control = func(string, string, syscall.RawConn) error { panic("in Control") }
		assert.Panics(t, func() { _, _ = dialer.Dial(c, "tcp", l.Addr().String()) })
	})
}

// earlyCloseKernel makes listener accept, write and close before Connect returns.
type earlyCloseKernel struct {
	sys.Kernel
	listener net.Listener
}

func (k earlyCloseKernel) Connect(fd int, to syscall.Sockaddr) error {
	err := k.Kernel.Connect(fd, to)
	conn := must(k.listener.Accept())
	must(conn.Write([]byte("busy")))
	conn.Close()
	return err
}

func TestDialReceivesDataFromUnixServerThatClosesImmediately(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	l := must(net.Listen("unix", newSocketPath(t)))
	defer l.Close()
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		conn := mustDial(t, c, l)
		assert.Equal(t, l.Addr(), conn.RemoteAddr())
		requireReadAll(t, conn, "busy")
	}, func(c *config.Config) { c.Kernel = earlyCloseKernel{c.Kernel, l} })
}
