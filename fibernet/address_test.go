package fibernet_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// These tests pass the same addresses to packages net and fibernet, and compare the
// results. Every address refers to a socket that the test has opened.

// localHostForms are valid and malformed notations of the local host.
var localHostForms = []string{
	"", "0.0.0.0", "[::]", "127.0.0.1", "[::1]", "[::ffff:127.0.0.1]", "[::ffff:7f00:1]", "[::ffff:0.0.0.0]",
	"[0:0:0:0:0:0:0:1]", "[127.0.0.1]", "[::1%1]", "[::1%lo]", "[::1%none]", "::1", "[::1",
}

// A dualStackPort is one port, bound on both loopback addresses for TCP and UDP.
type dualStackPort struct {
	port        int
	listeners   [2]net.Listener // IPv4, IPv6
	packetConns [2]net.PacketConn
}

func newDualStackPort(t *testing.T) *dualStackPort {
	skipUnlessIPv6(t)
	for {
		p := new(dualStackPort)
		var errs [3]error
		p.listeners[0] = must(net.Listen("tcp4", loopbackAddress))
		p.port = p.listeners[0].Addr().(*net.TCPAddr).Port
		p.listeners[1], errs[0] = net.Listen("tcp6", fmt.Sprint("[::1]:", p.port))
		p.packetConns[0], errs[1] = net.ListenPacket("udp4", fmt.Sprint("127.0.0.1:", p.port))
		p.packetConns[1], errs[2] = net.ListenPacket("udp6", fmt.Sprint("[::1]:", p.port))
		for _, socket := range []io.Closer{p.listeners[0], p.listeners[1], p.packetConns[0], p.packetConns[1]} {
			if socket != nil {
				t.Cleanup(func() { socket.Close() })
			}
		}
		err := errors.Join(errs[:]...)
		if !errors.Is(err, syscall.EADDRINUSE) {
			require.NoError(t, err)
			return p
		}
	}
}

// discardClients accepts and closes connections until l is closed.
func discardClients(l net.Listener) {
	for {
		conn, err := l.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			_, _ = io.Copy(io.Discard, conn)
		}()
	}
}

// formatAddrWithoutPort formats a without its port, which is ephemeral.
func formatAddrWithoutPort(a net.Addr) string {
	host, _, err := net.SplitHostPort(a.String())
	if err != nil {
		host = a.String()
	}
	return fmt.Sprintf("%T %s %q", a, a.Network(), host)
}

// formatDialResult formats err or the addresses of conn, and closes conn.
func formatDialResult(conn net.Conn, err error) string {
	if err != nil {
		return err.Error()
	}
	defer conn.Close()
	return fmt.Sprintf("%s to %T %v", formatAddrWithoutPort(conn.LocalAddr()), conn.RemoteAddr(), conn.RemoteAddr())
}

// compareDials compares the results of net.Dialer and fibernet.Dialer, and the
// arguments of Control. Control fails for refusedNetwork.
func compareDials(t *testing.T, c *bartender.Context, local net.Addr, network, address, refusedNetwork string) {
	t.Helper()
	var controlCalls []string
	recordControl := func(network, address string, _ syscall.RawConn) error {
		controlCalls = append(controlCalls, network+" "+address)
		if network == refusedNetwork {
			return syscall.ECONNREFUSED
		}
		return nil
	}
	netDialer := net.Dialer{LocalAddr: local, Control: recordControl, FallbackDelay: -1}
	expected, expectedControlCalls := formatDialResult(netDialer.Dial(network, address)), controlCalls
	controlCalls = nil
	fiberDialer := fibernet.Dialer{LocalAddr: local, Control: recordControl}
	var actual string
	if strings.HasPrefix(network, "udp") {
		actual = formatDialResult(fiberDialer.DialPacket(c, network, address))
	} else {
		actual = formatDialResult(fiberDialer.Dial(c, network, address))
	}
	if assert.Equal(t, expected, actual, "%s %q from %v", network, address, local) && !strings.HasPrefix(expected, "dial ") {
		assert.Equal(t, expectedControlCalls[0], controlCalls[0], "Control for %s %q from %v", network, address, local)
	}
}

func TestDialResultsMatchPackageNet(t *testing.T) {
	p := newDualStackPort(t)
	go discardClients(p.listeners[0])
	go discardClients(p.listeners[1])
	port := strconv.Itoa(p.port)
	require.NoError(t, bartender.Run(t.Context(), func(c *bartender.Context) error {
		for _, network := range []string{"tcp", "tcp4", "tcp6", "udp", "udp4", "udp6"} {
			localAddrs := []net.Addr{nil, &net.UnixAddr{Net: "unix"}}
			for _, ip := range []net.IP{nil, net.IPv4zero, net.IPv6zero, net.IPv4(127, 0, 0, 1), net.IPv6loopback} {
				localAddrs = append(localAddrs, &net.TCPAddr{IP: ip}, &net.UDPAddr{IP: ip})
			}
			for _, host := range localHostForms {
				for _, local := range localAddrs {
					compareDials(t, c, local, network, host+":"+port, "")
				}
				compareDials(t, c, nil, network, host+":"+port, "tcp4")
				compareDials(t, c, nil, network, host+":"+port, "tcp6")
			}
			for _, service := range []string{"+" + port, "00" + port, "-" + port, "65536", "99999999999", port + ":" + port} {
				compareDials(t, c, nil, network, "127.0.0.1:"+service, "")
			}
			for _, address := range []string{"", "127.0.0.1", "[::1]"} {
				compareDials(t, c, nil, network, address, "")
			}
		}
		// The test does not own these ports, so Control fails before any packet is sent.
		for _, service := range []string{"", "0", "http"} {
			compareDials(t, c, nil, "tcp", "127.0.0.1:"+service, "tcp4")
		}
		return nil
	}))
}

func TestListenerAddressesMatchPackageNet(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	skipUnlessIPv6(t)
	formatListenResult := func(socket io.Closer, err error) string {
		if err != nil {
			return err.Error()
		}
		defer socket.Close()
		if l, isListener := socket.(net.Listener); isListener {
			return formatAddrWithoutPort(l.Addr())
		}
		return formatAddrWithoutPort(socket.(net.PacketConn).LocalAddr())
	}
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		for _, version := range []string{"", "4", "6"} {
			for _, host := range localHostForms {
				for _, address := range []string{host + ":0", host + ":", host} {
					tcp, udp := "tcp"+version, "udp"+version
					assert.Equal(t, formatListenResult(net.Listen(tcp, address)), formatListenResult(fibernet.Listen(c, tcp, address)), "%s %q", tcp, address)
					assert.Equal(t, formatListenResult(net.ListenPacket(udp, address)), formatListenResult(fibernet.ListenPacket(c, udp, address)), "%s %q", udp, address)
				}
			}
		}
	})
}

func TestUnixAddressesMatchPackageNet(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		names := []string{newSocketPath(t)}
		if runtime.GOOS == "linux" {
			abstract := fmt.Sprint("bartender-test-", os.Getpid())
			names = append(names, "@"+abstract, "\x00"+abstract)
		}
		for _, name := range names {
			localAddrs := []net.Addr{nil, &net.UnixAddr{Net: "unix"}, &net.UnixAddr{Net: "unix", Name: name + "-client"}}
			collectAddrs := func(l net.Listener, dial func(local net.Addr) net.Conn) (addrs []net.Addr) {
				defer l.Close()
				for _, local := range localAddrs {
					client, server := dial(local), must(l.Accept())
					addrs = append(addrs, l.Addr(), client.LocalAddr(), client.RemoteAddr(), server.LocalAddr(), server.RemoteAddr())
					client.Close()
					server.Close()
				}
				_ = os.Remove(names[0] + "-client")
				return addrs
			}
			expected := collectAddrs(must(net.Listen("unix", name)), func(local net.Addr) net.Conn {
				return must((&net.Dialer{LocalAddr: local}).Dial("unix", name))
			})
			actual := collectAddrs(must(fibernet.Listen(c, "unix", name)), func(local net.Addr) net.Conn {
				return must(fibernet.Dialer{LocalAddr: local}.Dial(c, "unix", name))
			})
			assert.Equal(t, expected, actual, "%q", name)
		}
		for _, name := range []string{"", newSocketPath(t), newSocketPath(t) + strings.Repeat("x", 200)} {
			compareDials(t, c, nil, "unix", name, "")
			compareDials(t, c, &net.TCPAddr{}, "unix", name, "")
		}
	})
}

func TestWriteToDestinationsMatchPackageNet(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	p := newDualStackPort(t)
	targets := []net.Addr{nil, (*net.UDPAddr)(nil), &net.TCPAddr{Port: p.port}, &net.UDPAddr{IP: net.IPv6loopback, Port: p.port, Zone: "1"}}
	for _, ip := range []net.IP{nil, {}, {0, 0, 0, 0}, net.IPv4zero, net.IPv6zero, {127, 0, 0, 1}, net.IPv4(127, 0, 0, 1), net.IPv6loopback, {127}} {
		targets = append(targets, &net.UDPAddr{IP: ip, Port: p.port}, &net.UDPAddr{IP: ip, Port: p.port + 1<<16})
	}
	receivedAddrs := make(chan string)
	for _, server := range p.packetConns {
		go func() {
			for {
				_, from, err := server.ReadFrom(make([]byte, 1))
				if err != nil {
					return
				}
				receivedAddrs <- fmt.Sprint(formatAddrWithoutPort(from), " to ", server.LocalAddr())
			}
		}()
	}
	sendDatagram := func(from net.PacketConn, to net.Addr) string {
		defer from.Close()
		if _, err := from.WriteTo([]byte("x"), to); err != nil {
			assert.IsType(t, &net.OpError{}, err)
			return "an error"
		}
		return <-receivedAddrs
	}
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		for _, network := range []string{"udp", "udp4", "udp6"} {
			for _, to := range targets {
				expected := sendDatagram(must(net.ListenPacket(network, ":0")), to)
				assert.Equal(t, expected, sendDatagram(must(fibernet.ListenPacket(c, network, ":0")), to), "%s to %#v", network, to)
			}
		}
	})
}

// findLinkLocalAddr returns a local IPv6 address that requires a zone.
func findLinkLocalAddr(t *testing.T) (ip netip.Addr, ifi net.Interface) {
	for _, ifi := range must(net.Interfaces()) {
		for _, a := range must(ifi.Addrs()) {
			ip := netip.MustParsePrefix(a.String()).Addr()
			if ip.Is6() && ip.IsLinkLocalUnicast() && ifi.Flags&net.FlagUp != 0 {
				return ip, ifi
			}
		}
	}
	t.Skip("this host has no link-local address")
	return ip, ifi
}

func TestZonesAreReportedByName(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	ip, ifi := findLinkLocalAddr(t)
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		for _, zone := range []string{ifi.Name, strconv.Itoa(ifi.Index)} {
			host := ip.WithZone(zone).String()
			l := must(fibernet.Listen(c, "tcp", net.JoinHostPort(host, "0")))
			compareDials(t, c, nil, "tcp", net.JoinHostPort(host, formatPort(l)), "")
			client := must(net.Dial("tcp", l.Addr().String()))
			server := mustAccept(t, l)
			assert.Equal(t, client.RemoteAddr().String(), l.Addr().String())
			assert.Equal(t, client.RemoteAddr().String(), server.LocalAddr().String())
			assert.Equal(t, formatAddrWithoutPort(client.LocalAddr()), formatAddrWithoutPort(server.RemoteAddr()))
			client.Close()

			p := must(fibernet.ListenPacket(c, "udp", net.JoinHostPort(host, "0")))
			must(p.WriteToAddrPort(nil, netip.AddrPortFrom(ip.WithZone(zone), getLocalAddrPort(p).Port())))
			_, from, err := p.ReadFromAddrPort(nil)
			require.NoError(t, err)
			assert.Equal(t, ip.WithZone(ifi.Name), from.Addr())
		}
	})
}
