package fibernet

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/sys"
	"golang.org/x/sys/unix"
)

// This file converts a Dialer's arguments to socket addresses, by the rules of package
// net.

var errMissingAddress = errors.New("missing address")

func isTCP(network string) bool { return network == "tcp" || network == "tcp4" || network == "tcp6" }

func isUDP(network string) bool { return network == "udp" || network == "udp4" || network == "udp6" }

// splitNetwork splits a TCP or UDP network, such as "tcp6" into "tcp" and "6".
func splitNetwork(network string) (protocol, version string) { return network[:3], network[3:] }

// resolveAddrs returns at least one address, in the order in which to try them. For an
// empty host it returns one with a port and no IP.
func (d Dialer) resolveAddrs(c *bartender.Context, network, address string) ([]netip.AddrPort, error) {
	if address == "" {
		return nil, errMissingAddress
	}
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	port, err := d.lookupPort(c, network, service)
	if err != nil {
		return nil, err
	}
	ips := []netip.Addr{{}}
	if host != "" {
		ips, err = d.lookupHost(c, network, host)
	}
	if err != nil {
		return nil, err
	}
	local, err := d.getLocalAddr(network)
	if err != nil {
		return nil, err
	}
	if local != nil && len(local.IP) > 0 && !local.IP.IsUnspecified() {
		ips = slices.DeleteFunc(ips, func(ip netip.Addr) bool {
			return ip.IsValid() && !ip.IsUnspecified() && ip.Is4() != (local.IP.To4() != nil)
		})
	}
	if len(ips) == 0 {
		return nil, d.newLocalAddrError("no suitable address found")
	}
	return interleaveFamilies(ips, port), nil
}

func (d Dialer) lookupPort(c *bartender.Context, network, service string) (uint16, error) {
	if port, err := strconv.ParseUint(service, 10, 16); err == nil {
		return uint16(port), nil
	}
	port, err := bartender.Offload(c, func(ctx context.Context) (int, error) { return d.Resolver.LookupPort(ctx, network, service) })
	return uint16(port), err
}

// lookupHost returns the addresses of host that match network's IP version, with
// IPv4-mapped addresses unmapped.
func (d Dialer) lookupHost(c *bartender.Context, network, host string) ([]netip.Addr, error) {
	_, version := splitNetwork(network)
	literal, err := netip.ParseAddr(host)
	ips := []netip.Addr{literal}
	if err != nil {
		ips, err = bartender.Offload(c, func(ctx context.Context) ([]netip.Addr, error) {
			return config.Of(c).Kernel.LookupIP(ctx, d.Resolver, "ip"+version, host)
		})
	}
	if err != nil {
		return nil, err
	}
	if len(ips) == 1 && ips[0].WithZone("") == netip.IPv6Unspecified() {
		ips = append(ips, netip.IPv4Unspecified()) // a host may be able to listen on "::" but not connect to it
	}
	var matching []netip.Addr
	for _, ip := range ips {
		ip = ip.Unmap()
		if version == "" || ip.Is4() == (version == "4") {
			matching = append(matching, ip)
		}
	}
	if len(matching) == 0 {
		return nil, &net.AddrError{Err: "no suitable address found", Addr: host}
	}
	return matching, nil
}

// interleaveFamilies returns ips with port, reordered to alternate between IPv4 and IPv6.
// It overwrites ips.
func interleaveFamilies(ips []netip.Addr, port uint16) (addrs []netip.AddrPort) {
	for next := 0; len(ips) > 0; {
		ip := ips[next]
		addrs = append(addrs, netip.AddrPortFrom(ip, port))
		ips = slices.Delete(ips, next, next+1)
		next = max(slices.IndexFunc(ips, func(other netip.Addr) bool { return other.Is4() != ip.Is4() }), 0)
	}
	return addrs
}

// getLocalAddr returns d.LocalAddr for TCP or UDP, whose addresses have the same fields.
func (d Dialer) getLocalAddr(network string) (*net.UDPAddr, error) {
	switch a := d.LocalAddr.(type) {
	case nil:
		return nil, nil
	case *net.TCPAddr:
		if isTCP(network) {
			return (*net.UDPAddr)(a), nil
		}
	case *net.UDPAddr:
		if isUDP(network) {
			return a, nil
		}
	}
	return nil, d.newLocalAddrError("mismatched local address type")
}

func (d Dialer) newLocalAddrError(message string) error {
	return &net.AddrError{Err: message, Addr: d.LocalAddr.String()}
}

// dialParams are the arguments of socket, bind and connect for one connection attempt.
type dialParams struct {
	network               string
	family, socketType    int
	localAddr, remoteAddr syscall.Sockaddr // localAddr is nil if the kernel chooses it
	target                netip.AddrPort   // remoteAddr before conversion, for Dialer.Control
}

func (d Dialer) newUnixParams(path string) (dialParams, error) {
	r := dialParams{network: "unix", family: unix.AF_UNIX, socketType: unix.SOCK_STREAM, remoteAddr: &syscall.SockaddrUnix{Name: path}}
	local, isUnix := d.LocalAddr.(*net.UnixAddr)
	switch {
	case path == "":
		return r, errMissingAddress
	case d.LocalAddr != nil && !isUnix, local != nil && local.Net != "unix":
		return r, d.newLocalAddrError("mismatched local address type")
	case local != nil && local.Name != "":
		r.localAddr = &syscall.SockaddrUnix{Name: local.Name}
	}
	return r, nil
}

// replaceUnspecified returns target with a loopback IP if its IP is missing or
// unspecified, on the systems where package net does so. OpenBSD and FreeBSD 15
// reject a connect to an unspecified address.
func replaceUnspecified(network string, target netip.AddrPort) netip.AddrPort {
	ip := target.Addr()
	if runtime.GOOS != "freebsd" && runtime.GOOS != "openbsd" || ip.IsValid() && !ip.IsUnspecified() {
		return target
	}
	if strings.HasSuffix(network, "6") {
		return netip.AddrPortFrom(netip.IPv6Loopback(), target.Port())
	}
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), target.Port())
}

func (d Dialer) newIPParams(network string, target netip.AddrPort) (dialParams, error) {
	target = replaceUnspecified(network, target)
	r := dialParams{network: network, family: unix.AF_INET, socketType: unix.SOCK_STREAM, target: target}
	if isUDP(network) {
		r.socketType = unix.SOCK_DGRAM
	}
	local, err := d.getLocalAddr(network)
	if err != nil {
		return r, err
	}
	_, version := splitNetwork(network)
	fromIPv6 := local != nil && len(local.IP) > net.IPv4len && local.IP.To4() == nil
	if version == "6" || version == "" && (fromIPv6 || target.Addr().Is6()) {
		r.family = unix.AF_INET6
	}
	if local != nil {
		r.localAddr, err = r.toSockaddr(local)
		if err != nil {
			return r, err
		}
	}
	r.remoteAddr, err = r.toSockaddr(net.UDPAddrFromAddrPort(target))
	return r, err
}

func (r dialParams) toSockaddr(a *net.UDPAddr) (syscall.Sockaddr, error) {
	addr, err := toAddrPort(r.family, a)
	if err != nil {
		return nil, err
	}
	return sys.SockaddrOf(addr, r.family), nil
}

// setDefaultOptions sets the options that package net sets on a new socket. It ignores
// errors: the connect or write that needs the option reports the failure.
func (r dialParams) setDefaultOptions(kernel sys.Kernel, fd int) {
	if r.family == unix.AF_INET6 {
		v6Only := 0
		if strings.HasSuffix(r.network, "6") {
			v6Only = 1
		}
		_ = kernel.SetOption(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, v6Only)
	}
	if r.socketType == unix.SOCK_DGRAM {
		_ = kernel.SetOption(fd, unix.SOL_SOCKET, unix.SO_BROADCAST, 1)
	}
}

// controlArgs returns the arguments of Dialer.Control.
func (r dialParams) controlArgs() (network, address string) {
	if r.family == unix.AF_UNIX {
		return r.network, toUnixAddr(r.remoteAddr).String()
	}
	protocol, _ := splitNetwork(r.network)
	address = net.UDPAddrFromAddrPort(r.target).String()
	if r.family == unix.AF_INET {
		return protocol + "4", address
	}
	return protocol + "6", address
}
