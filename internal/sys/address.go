package sys

import (
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

// AddrPortOf converts an IPv4 or IPv6 socket address. For any other sa it returns the zero
// AddrPort.
func AddrPortOf(sa syscall.Sockaddr) netip.AddrPort {
	switch sa := sa.(type) {
	case *syscall.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *syscall.SockaddrInet6:
		return newAddrPort6(sa.Addr, sa.ZoneId, uint16(sa.Port))
	}
	return netip.AddrPort{}
}

// SockaddrOf converts a to a socket address of the given family.
func SockaddrOf(a netip.AddrPort, family int) syscall.Sockaddr {
	if family == unix.AF_INET {
		return &syscall.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	return &syscall.SockaddrInet6{Addr: a.Addr().As16(), ZoneId: lookupZoneIndex(a.Addr().Zone()), Port: int(a.Port())}
}

func newAddrPort6(ip [16]byte, zone uint32, port uint16) netip.AddrPort {
	addr := netip.AddrFrom16(ip).Unmap()
	if zone != 0 {
		addr = addr.WithZone(lookupZoneName(zone))
	}
	return netip.AddrPortFrom(addr, port)
}
