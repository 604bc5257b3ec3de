package network_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/sys"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/require"
)

const (
	callsPerHistory = 60
	endpointCount   = 4
)

// A fixture runs a history of random calls on a client kernel and a server kernel.
type fixture struct {
	t               *testing.T
	client, server  sys.Kernel
	serverIP        netip.Addr
	socketDir       string
	waitForDelivery func() // waits until the packets of the last call are delivered

	rng             *rand.Rand
	listener        int
	address         syscall.Sockaddr
	refusingAddress syscall.Sockaddr        // an address that refuses connections and datagrams
	endpoints       [endpointCount]endpoint // the client's in the first half, the server's in the second
	toClose         []endpoint
}

// An endpoint is a descriptor and its kernel. It is unused if kernel is nil.
type endpoint struct {
	kernel sys.Kernel
	fd     int
}

// runHistory makes the calls that seed selects, and returns a description of each result.
func (f *fixture) runHistory(network string, seed uint64) (results []string) {
	f.rng = rand.New(rand.NewPCG(seed, 0))
	f.openSockets(network)
	defer func() {
		for _, e := range append(f.toClose, f.endpoints[:]...) {
			if e.kernel != nil {
				_ = e.kernel.Close(e.fd)
			}
		}
		_ = f.server.Remove(filepath.Join(f.socketDir, "s"))
	}()
	for range callsPerHistory {
		index := f.rng.IntN(endpointCount)
		var result string
		switch {
		case network == "udp":
			result = f.makeDatagramCall(index)
		case f.endpoints[index].kernel == nil:
			result = f.openEndpoint(index)
		default:
			result = f.makeStreamCall(&f.endpoints[index])
		}
		f.waitForDelivery()
		results = append(results, fmt.Sprintf("%d: %s; ready: %s", index, result, f.formatReadiness()))
	}
	return results
}

func (f *fixture) openListener(k sys.Kernel, network, address string) (int, syscall.Sockaddr) {
	fd, err := k.Listen(context.Background(), net.ListenConfig{}, network, address)
	require.NoError(f.t, err)
	addr, err := k.LocalAddr(fd)
	require.NoError(f.t, err)
	return fd, addr
}

func (f *fixture) openSockets(network string) {
	address := netip.AddrPortFrom(f.serverIP, 0)
	if network == "unix" {
		f.listener, f.address = f.openListener(f.server, network, filepath.Join(f.socketDir, "s"))
		f.refusingAddress = &syscall.SockaddrUnix{Name: filepath.Join(f.socketDir, "none")}
		f.toClose = []endpoint{{f.server, f.listener}}
		return
	}
	f.listener, f.address = f.openListener(f.server, network, address.String())
	sys.TuneTCP(f.server, f.listener)
	socketType := map[string]int{"tcp": syscall.SOCK_STREAM, "udp": syscall.SOCK_DGRAM}[network]
	// This socket reserves its port against other programs, and receives nothing.
	refusingFD, err := f.server.Socket(syscall.AF_INET, socketType)
	require.NoError(f.t, err)
	require.NoError(f.t, f.server.Bind(refusingFD, sys.SockaddrOf(address, syscall.AF_INET)))
	f.refusingAddress, err = f.server.LocalAddr(refusingFD)
	require.NoError(f.t, err)
	f.toClose = []endpoint{{f.server, f.listener}, {f.server, refusingFD}}
	if network != "udp" {
		return
	}
	require.NoError(f.t, f.server.Connect(refusingFD, f.address))
	for index, to := range []syscall.Sockaddr{f.address, f.address, f.refusingAddress} {
		fd, err := f.client.Socket(syscall.AF_INET, socketType)
		require.NoError(f.t, err)
		require.NoError(f.t, f.client.Connect(fd, to))
		f.endpoints[index] = endpoint{f.client, fd}
	}
	f.endpoints[endpointCount-1], f.toClose = f.toClose[0], f.toClose[1:]
}

func (f *fixture) formatReadiness() (text string) {
	for _, e := range append(f.endpoints[:], endpoint{f.server, f.listener}) {
		for i, ev := range []sys.Events{sys.Readable, sys.Writable} {
			if e.kernel != nil && e.kernel.Ready(e.fd, ev) {
				text += "rw"[i : i+1]
			}
		}
		text += ","
	}
	return text
}

// openEndpoint connects or accepts a socket for the endpoint at index.
func (f *fixture) openEndpoint(index int) string {
	if index >= endpointCount/2 {
		fd, _, err := f.server.Accept(f.listener)
		if err == nil {
			f.endpoints[index] = endpoint{f.server, fd}
		}
		return fmt.Sprint("accept: ", err)
	}
	family, to := syscall.AF_INET, f.address
	if _, ok := to.(*syscall.SockaddrUnix); ok {
		family = syscall.AF_UNIX
	}
	if f.rng.IntN(8) == 0 {
		to = f.refusingAddress
	}
	fd, err := f.client.Socket(family, syscall.SOCK_STREAM)
	require.NoError(f.t, err)
	sys.TuneTCP(f.client, fd)
	err = f.client.Connect(fd, to)
	if err == nil || err == syscall.EINPROGRESS {
		f.endpoints[index] = endpoint{f.client, fd}
	} else {
		require.NoError(f.t, f.client.Close(fd))
	}
	return fmt.Sprint("connect: ", err)
}

func (f *fixture) randomPayload() []byte {
	p := make([]byte, 1+f.rng.IntN(12))
	for i := range p {
		p[i] = 'a' + byte(f.rng.IntN(26))
	}
	return p
}

func (f *fixture) makeStreamCall(e *endpoint) string {
	k, fd := e.kernel, e.fd
	switch f.rng.IntN(14) {
	case 0, 1, 2:
		n, err := k.Send(fd, f.randomPayload())
		return fmt.Sprint("send: ", n, err)
	case 3:
		n, err := k.SendBuffers(fd, [][]byte{f.randomPayload(), f.randomPayload()})
		return fmt.Sprint("send buffers: ", n, err)
	case 4:
		return fmt.Sprint("close write: ", k.CloseWrite(fd))
	case 5:
		*e = endpoint{}
		return fmt.Sprint("close: ", k.Close(fd))
	case 6:
		*e = endpoint{}
		return fmt.Sprint("reset: ", k.ResetOnClose(fd), k.Close(fd))
	case 7:
		_, err := k.PeerAddr(fd)
		return fmt.Sprint("peer: ", err)
	case 8:
		errno, err := k.Option(fd, syscall.SOL_SOCKET, syscall.SO_ERROR)
		return fmt.Sprint("error: ", errno, err)
	}
	p := make([]byte, 1+f.rng.IntN(30))
	n, err := k.Recv(fd, p)
	return fmt.Sprintf("recv: %q %v", p[:n], err)
}

func (f *fixture) makeDatagramCall(index int) string {
	e, p := f.endpoints[index], f.randomPayload()
	switch choice := f.rng.IntN(10); {
	case choice < 5:
		n, from, err := e.kernel.RecvFrom(e.fd, p)
		return fmt.Sprintf("recvfrom: %q %v %v", p[:n], from.IsValid(), err)
	case choice == 5:
		p = make([]byte, 65508)
	case choice == 6:
		p = nil
	}
	if index < endpointCount-1 {
		n, err := e.kernel.Send(e.fd, p)
		return fmt.Sprint("send: ", n, err)
	}
	to, err := f.client.LocalAddr(f.endpoints[f.rng.IntN(endpointCount-1)].fd)
	require.NoError(f.t, err)
	return fmt.Sprint("sendto: ", e.kernel.SendTo(e.fd, syscall.AF_INET, p, sys.AddrPortOf(to)))
}

func runRealHistory(t *testing.T, socketDir, network string, seed uint64, deliveryDelay time.Duration) []string {
	k := new(sys.System)
	f := &fixture{t: t, client: k, server: k, serverIP: netip.MustParseAddr("127.0.0.1"), socketDir: socketDir, waitForDelivery: func() { time.Sleep(deliveryDelay) }}
	return f.runHistory(network, seed)
}

func runSimulatedHistory(t *testing.T, w *sim.World, socketDir, network string, twoHosts bool) []string {
	var kernels []sys.Kernel
	addHost := func(name string) *sim.Host {
		defer w.Sleep(0)
		return w.Host(name, func(c *bartender.Context) error {
			kernels = append(kernels, config.Of(c).Kernel)
			return c.Park()
		})
	}
	server := addHost("server")
	if twoHosts {
		addHost("client")
	}
	f := &fixture{t: t, server: kernels[0], client: kernels[len(kernels)-1], serverIP: server.Addr(), socketDir: socketDir, waitForDelivery: func() { w.Sleep(100 * time.Millisecond) }}
	return f.runHistory(network, w.Seed())
}

func TestRandomSocketCallsMatchLinux(t *testing.T) {
	socketDir := t.TempDir()
	for _, c := range []struct {
		name, network string
		twoHosts      bool
	}{{"tcp", "tcp", true}, {"loopback", "tcp", false}, {"unix", "unix", false}, {"udp", "udp", true}} {
		t.Run(c.name, func(t *testing.T) {
			results := map[uint64][]string{}
			sim.Explore(t, 150, func(t *testing.T, w *sim.World) {
				results[w.Seed()] = runSimulatedHistory(t, w, socketDir, c.network, c.twoHosts)
			})
			for seed, actual := range results {
				expected := runRealHistory(t, socketDir, c.network, seed, 0)
				if strings.Join(expected, "\n") != strings.Join(actual, "\n") {
					// A busy kernel may deliver a loopback packet after the call has returned.
					expected = runRealHistory(t, socketDir, c.network, seed, 20*time.Millisecond)
				}
				require.Equal(t, strings.Join(expected, "\n"), strings.Join(actual, "\n"), "seed %d", seed)
			}
		})
	}
}
