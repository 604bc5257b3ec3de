package network

import (
	"context"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/bartender/bartender/internal/sim/sched"
	"github.com/bartender/bartender/internal/sys"
)

// LookupIP implements sys.Kernel. It resolves the names of hosts and localhost, and ignores the
// resolver.
func (k *Kernel) LookupIP(_ context.Context, _ *net.Resolver, network, host string) ([]netip.Addr, error) {
	k.lock()
	defer k.unlock()
	return k.resolveHost(network, host)
}

func (k *Kernel) resolveHost(network, host string) ([]netip.Addr, error) {
	var ips []netip.Addr
	if ip, err := netip.ParseAddr(host); err == nil {
		ips = []netip.Addr{ip.Unmap()}
	} else if h := k.host.network.hostsByName[canonicalizeName(host)]; h != nil {
		ips = []netip.Addr{h.Addr}
	} else if canonicalizeName(host) == "localhost" {
		ips = []netip.Addr{loopbackIPv4, netip.IPv6Loopback()}
	} else {
		return nil, &net.DNSError{Err: "no such host", Name: host, IsNotFound: true}
	}
	ips = slices.DeleteFunc(ips, func(ip netip.Addr) bool {
		return strings.HasSuffix(network, "4") && ip.Is6() || strings.HasSuffix(network, "6") && ip.Is4()
	})
	if len(ips) == 0 {
		return nil, &net.AddrError{Err: "no suitable address found", Addr: host}
	}
	return ips, nil
}

// Listen implements sys.Kernel.
func (k *Kernel) Listen(_ context.Context, _ net.ListenConfig, network, address string) (fd int, err error) {
	k.lock()
	defer k.unlock()
	if k.process.Killed() {
		return -1, sched.ErrKilled
	}
	s := k.openSocket(syscall.AF_UNIX, syscall.SOCK_STREAM)
	if network == "unix" {
		err = os.NewSyscallError("bind", s.bindPath(address))
	} else {
		err = s.bindIP(network, address)
	}
	if err != nil {
		s.close()
		return -1, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	s.listening = s.socketType == syscall.SOCK_STREAM
	k.host.recordEvent("listens on", s.name)
	return s.fd, nil
}

// Bind implements sys.Kernel.
func (k *Kernel) Bind(fd int, to syscall.Sockaddr) error {
	return k.withSocket(fd, func(s *socket) error {
		if path, ok := to.(*syscall.SockaddrUnix); ok {
			return s.bindPath(path.Name)
		}
		return s.bindTo(sys.AddrPortOf(to))
	})
}

// Lstat implements sys.Kernel. A Unix socket has no file.
func (*Kernel) Lstat(string) (fs.FileInfo, error) { return nil, fs.ErrNotExist }

// Remove implements sys.Kernel.
func (*Kernel) Remove(string) error { return fs.ErrNotExist }

// Adopt implements sys.Kernel.
func (*Kernel) Adopt(syscall.Conn, int) (int, error) { return -1, errRealDescriptor }

func (s *socket) bindPath(path string) error {
	h := s.kernel.host
	if h.socketsByPath[path] != nil {
		return syscall.EADDRINUSE
	}
	// The trace omits path, since a temporary file's path differs in each run.
	s.unixPath, s.name, h.socketsByPath[path] = path, "a Unix socket", s
	return nil
}

func (s *socket) bindIP(network, address string) (err error) {
	var host, service string
	if address != "" {
		host, service, err = net.SplitHostPort(address)
	}
	if err != nil {
		return err
	}
	portNumber, err := net.LookupPort(network, service)
	if err != nil {
		return err
	}
	ip := netip.IPv6Unspecified()
	if host != "" {
		ips, err := s.kernel.resolveHost(network, host)
		if err != nil {
			return err
		}
		ip = ips[0]
	}
	s.acceptsIPv4, s.acceptsIPv6 = ip.Is4(), ip.Is6()
	if ip.IsUnspecified() {
		s.acceptsIPv4, s.acceptsIPv6 = !strings.HasSuffix(network, "6"), !strings.HasSuffix(network, "4")
		ip = netip.IPv4Unspecified()
		if s.acceptsIPv6 {
			ip = netip.IPv6Unspecified()
		}
	}
	s.family, s.localAddr = syscall.AF_INET, netip.AddrPortFrom(ip, uint16(portNumber))
	if s.acceptsIPv6 {
		s.family = syscall.AF_INET6
	}
	if strings.HasPrefix(network, "udp") {
		s.socketType = syscall.SOCK_DGRAM
	}
	if err := s.bindLocalAddr(); err != nil {
		return os.NewSyscallError("bind", err)
	}
	s.name = network + " " + s.kernel.host.network.formatAddr(s.localAddr)
	return nil
}
