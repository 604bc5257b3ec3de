package probe

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"github.com/bartender/bartender/monitor"
)

// An echo request without a reply within echoTimeout is retried, up to maxEchoRequests requests in total.
const echoTimeout, maxEchoRequests = time.Second, 5

// Ping sends ICMP echo requests, and is OK as soon as one is answered. On Linux
// it needs a group in net.ipv4.ping_group_range, or CAP_NET_RAW.
type Ping struct {
	Host string // a host name or an IP address; a name's first IPv4 address is preferred
}

// Validate checks the host, and that this process may ping.
func (p Ping) Validate() error {
	ip, err := netip.ParseAddr(p.Host)
	if err != nil && (p.Host == "" || strings.ContainsAny(p.Host, ":/ ")) {
		return fmt.Errorf("host must be a name or an IP address, not %q", p.Host)
	}
	conn, _, err := listenICMP(ip.Unmap())
	if errors.Is(err, os.ErrPermission) {
		return errors.New("this process may not ping: give it CAP_NET_RAW, or put its group in net.ipv4.ping_group_range")
	}
	if err != nil {
		return wrapUnsupported(err)
	}
	return conn.Close()
}

// listenICMP opens an unprivileged ICMP datagram socket, or else a raw one. It also returns ip as
// the net.Addr type that the socket's WriteTo requires.
func listenICMP(ip netip.Addr) (*icmp.PacketConn, net.Addr, error) {
	datagram, raw, local := "udp4", "ip4:icmp", "0.0.0.0"
	if ip.Is6() {
		datagram, raw, local = "udp6", "ip6:ipv6-icmp", "::"
	}
	conn, err := icmp.ListenPacket(datagram, local)
	if err == nil {
		return conn, &net.UDPAddr{IP: ip.AsSlice(), Zone: ip.Zone()}, nil
	}
	conn, err = icmp.ListenPacket(raw, local)
	return conn, &net.IPAddr{IP: ip.AsSlice(), Zone: ip.Zone()}, err
}

// Check pings the host.
func (p Ping) Check(ctx context.Context) monitor.Result {
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", hostToASCII(p.Host))
	if err != nil {
		return monitor.Failed(err)
	}
	ipv4Index := slices.IndexFunc(ips, func(ip netip.Addr) bool { return ip.Unmap().Is4() })
	ip := ips[max(ipv4Index, 0)].Unmap()
	conn, peer, err := listenICMP(ip)
	if err != nil {
		return monitor.Failed(err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	var request, reply icmp.Type = ipv4.ICMPTypeEcho, ipv4.ICMPTypeEchoReply
	if ip.Is6() {
		request, reply = ipv6.ICMPTypeEchoRequest, ipv6.ICMPTypeEchoReply
	}
	return sendEchoRequests(conn, peer, request, reply)
}

func sendEchoRequests(conn net.PacketConn, peer net.Addr, request, reply icmp.Type) monitor.Result {
	// A raw socket receives every echo reply on the machine, so a random payload identifies the replies to this call.
	payload := []byte(rand.Text())
	host := strings.Trim(strings.TrimSuffix(peer.String(), ":0"), "[]")
	for seq := range maxEchoRequests {
		packet, err := (&icmp.Message{Type: request, Body: &icmp.Echo{ID: os.Getpid() & 0xffff, Seq: seq, Data: payload}}).Marshal(nil)
		if err != nil {
			return monitor.Failed(err)
		}
		if _, err := conn.WriteTo(packet, peer); err != nil {
			return monitor.Failed(err)
		}
		err = waitForEchoReply(conn, reply, payload)
		if err == nil {
			return monitor.OK.Resultf("%s answered", host)
		}
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return monitor.Failed(err)
		}
	}
	return monitor.Critical.Resultf("%s answered none of %d pings", host, maxEchoRequests)
}

func waitForEchoReply(conn net.PacketConn, reply icmp.Type, payload []byte) error {
	if err := conn.SetReadDeadline(time.Now().Add(echoTimeout)); err != nil {
		return err
	}
	buf := make([]byte, 1500)
	for {
		n, _, err := conn.ReadFrom(buf)
		if err != nil {
			return err
		}
		message, err := icmp.ParseMessage(reply.Protocol(), buf[:n])
		if err != nil || message.Type != reply {
			continue
		}
		if echo, ok := message.Body.(*icmp.Echo); ok && bytes.Equal(echo.Data, payload) {
			return nil
		}
	}
}
