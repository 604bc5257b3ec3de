package probe

import (
	"net"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"

	"github.com/bartender/bartender/monitor"
)

// startDNSServer starts a server that responds with all records in zone[name], regardless of the
// query type. Over UDP it truncates a long response. For dropped.test it requires TCP, and then closes the connection.
func startDNSServer(t *testing.T, zone map[string][]string) string {
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, q *dns.Msg) {
		reply := new(dns.Msg).SetReply(q)
		if q.Question[0].Name == "dropped.test." {
			if reply.Truncated = true; w.LocalAddr().Network() == "udp" {
				w.WriteMsg(reply)
			} else {
				w.Close()
			}
			return
		}
		lines, known := zone[q.Question[0].Name]
		if !known {
			reply.Rcode = dns.RcodeNameError
		} else if lines == nil {
			reply.Rcode = dns.RcodeRefused
		}
		for _, line := range lines {
			rr, err := dns.NewRR(line)
			assert.NoError(t, err)
			reply.Answer = append(reply.Answer, rr)
		}
		if w.LocalAddr().Network() == "udp" {
			reply.Truncate(dns.MinMsgSize)
		}
		w.WriteMsg(reply)
	})
	for {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		t.Cleanup(func() { l.Close() })
		conn, err := net.ListenPacket("udp", l.Addr().String())
		if err != nil { // The UDP port is in use.
			continue
		}
		t.Cleanup(func() { conn.Close() })
		go dns.ActivateAndServe(l, nil, handler)
		go dns.ActivateAndServe(nil, conn, handler)
		return l.Addr().String()
	}
}

func TestDNSQueriesConfiguredServerAndRecordType(t *testing.T) {
	long := strings.Repeat("k", 250)
	server := startDNSServer(t, map[string][]string{
		"shop.test.": {"shop.test. A 127.0.0.9", "shop.test. MX 10 mx.shop.test.", "shop.test. NS ns.shop.test.", "shop.test. SOA ns.shop.test. admin.shop.test. 2027 1 2 3 4", `shop.test. TXT "Say \"hi\"" "; ü"`},
		"www.test.":  {"cdn.test. AAAA ::1", "edge.test. CNAME cdn.test.", "www.test. CNAME edge.test."},
		"odd.test.":  {"other.test. A 127.0.0.9"},
		"_key.test.": {"_key.test. TXT " + long + " " + long + " " + long},
		"shut.test.": nil,

		"xn--bcher-kva.test.": {"xn--bcher-kva.test. A 127.0.0.7"},
	})
	for _, tc := range [][4]string{
		{"shop.test", "", "127.0.0.9", "ok: 127.0.0.9$"},
		{"shop.test.", "A", "127.0.0.8", "critical: expected 127.0.0.8, got 127.0.0.9"},
		{"shop.test", "mx", "MX.shop.test", "ok: mx.shop.test.$"},
		{"shop.test", "soa", "", "ok: ns.shop.test. admin.shop.test. 2027 1 2 3 4$"},
		{"shop.test", "SOA", "NS.shop.test", "ok"},
		{"shop.test", "SOA", "2027", "ok"},
		{"shop.test", "SOA", "2026", "critical: expected 2026"},
		{"shop.test", "NS", "", "ok: ns.shop.test.$"},
		{"shop.test", "TXT", `Say "hi"; ü`, "ok"},
		{"shop.test", "TXT", `say "hi"; ü`, "critical"},
		{"shop.test", "AAAA", "", "critical: .*no AAAA record"},
		{"shop.test", "CNAME", "", "critical: .*no CNAME record"},
		{"www.test", "CNAME", "", "ok: edge.test.$"},
		{"www.test", "", "0::1", "ok: ::1$"},
		{"odd.test", "", "", "critical: .*no A or AAAA record"},
		{"_key.test", "TXT", long + long + long, "ok"},
		{"shut.test", "", "", "critical: .*answered REFUSED"},
		{"dropped.test", "", "", "critical: .*the server closed the connection$"},
		{"Bücher.test", "", "", "ok: 127.0.0.7"},
		{"localhost", "", "", "critical: lookup localhost on " + server + ": no such host"}, // The hosts file must not be used.
	} {
		assertResult(t, DNS{Name: tc[0], Type: tc[1], Server: server, Expect: tc[2]}, tc[3])
	}
	assertResult(t, DNS{Name: "shop.test", Server: strings.Replace(server, "127.0.0.1", "localhost", 1)}, "ok: 127.0.0.9$")
	assertResult(t, DNS{Name: "localhost", Type: "A"}, "ok: 127.0.0.1")
}

// startUDPOnlyDNSServer starts a server that responds with textLength bytes of TXT data, after
// prepare has seen the query and the reply.
func startUDPOnlyDNSServer(t *testing.T, textLength int, prepare func(query, reply *dns.Msg)) string {
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	go dns.ActivateAndServe(nil, conn, dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		reply := new(dns.Msg).SetReply(query)
		header := dns.RR_Header{Name: query.Question[0].Name, Rrtype: dns.TypeTXT, Class: dns.ClassINET}
		reply.Answer = []dns.RR{&dns.TXT{Hdr: header, Txt: slices.Repeat([]string{"123456789."}, textLength/10)}}
		prepare(query, reply)
		w.WriteMsg(reply)
	}))
	return conn.LocalAddr().String()
}

func TestDNSAcceptsResponseToEarlierTransmission(t *testing.T) {
	t.Parallel()
	var queryCount atomic.Int32
	retransmitted := make(chan struct{})
	server := startUDPOnlyDNSServer(t, 10, func(_, _ *dns.Msg) {
		switch queryCount.Add(1) {
		case 1:
			<-retransmitted
			return
		case 2:
			close(retransmitted)
		}
		<-t.Context().Done()
	})
	assertResult(t, DNS{Name: "a.test", Type: "TXT", Server: server}, "ok")
}

func TestDNSUsesEDNSWhereSupported(t *testing.T) {
	server := startUDPOnlyDNSServer(t, 900, func(query, reply *dns.Msg) {
		if query.IsEdns0() == nil {
			reply.Truncate(dns.MinMsgSize)
		}
	})
	assertResult(t, DNS{Name: "a.test", Type: "TXT", Server: server}, "ok")
	server = startUDPOnlyDNSServer(t, 10, func(query, reply *dns.Msg) {
		if query.IsEdns0() != nil {
			reply.Rcode, reply.Answer = dns.RcodeFormatError, nil
		}
	})
	assertResult(t, DNS{Name: "a.test", Type: "TXT", Server: server}, "ok")
}

func TestUnixSocket(t *testing.T) {
	t.Chdir(t.TempDir())
	assertResult(t, TCP{Address: "./sock"}, "critical: dial unix")
	l, err := net.Listen("unix", "sock")
	require.NoError(t, err)
	defer l.Close()
	assertResult(t, TCP{Address: "./sock"}, "ok: connected")
	assertResult(t, TCP{Address: "unix:sock"}, "ok: connected")
}

func TestPingOfLoopback(t *testing.T) {
	for _, host := range []string{"127.0.0.1", "localhost"} {
		if err := (Ping{Host: host}).Validate(); err != nil {
			t.Skip(err)
		}
		assertResult(t, Ping{Host: host}, "ok: 127.0.0.1 answered")
	}
}

// unresponsiveConn returns each request and an echo reply with a different payload, and then times out.
type unresponsiveConn struct {
	net.PacketConn
	unread [][]byte
}

func (d *unresponsiveConn) SetReadDeadline(time.Time) error { return nil }

func (d *unresponsiveConn) WriteTo(p []byte, _ net.Addr) (int, error) {
	unrelatedReply, err := (&icmp.Message{Type: ipv4.ICMPTypeEchoReply, Body: &icmp.Echo{Data: []byte("other")}}).Marshal(nil)
	d.unread = append(d.unread, p, unrelatedReply)
	return len(p), err
}

func (d *unresponsiveConn) ReadFrom(p []byte) (int, net.Addr, error) {
	if len(d.unread) == 0 {
		return 0, nil, os.ErrDeadlineExceeded
	}
	n := copy(p, d.unread[0])
	d.unread = d.unread[1:]
	return n, nil, nil
}

func TestPingIgnoresUnrelatedPackets(t *testing.T) {
	r := sendEchoRequests(new(unresponsiveConn), &net.IPAddr{IP: net.IPv4(127, 0, 0, 1)}, ipv4.ICMPTypeEcho, ipv4.ICMPTypeEchoReply)
	assert.Equal(t, monitor.Critical.Resultf("127.0.0.1 answered none of 5 pings"), r)
}

func TestFileAgeAndSize(t *testing.T) {
	path := writeFile(t, t.TempDir()+"/backup", strings.Repeat("x", 1500))
	require.NoError(t, os.Chtimes(path, time.Time{}, time.Now().Add(-3*time.Hour)))
	assertResult(t, File{Path: path, MaxAge: day, MinSize: 1500, MaxSize: 1500}, "ok: 1.5 kB, modified 3h0")
	assertResult(t, File{Path: path, MaxAge: time.Hour}, "critical: modified 3h0.m ago; the limit is 60m")
	assertResult(t, File{Path: path, MinSize: 2e6}, "critical: 1.5 kB; min_size is 2 MB")
	assertResult(t, File{Path: path, MaxSize: 100}, "critical: 1.5 kB; max_size is 100 B")
	assertResult(t, File{Path: path + "-gone"}, "critical: stat")
	require.NoError(t, os.Chtimes(path, time.Time{}, time.Now().Add(400*day)))
	assertResult(t, File{Path: path, MaxAge: day}, "critical: the modification time is .* in the future")
	require.NoError(t, os.Chtimes(path, time.Time{}, time.Now().Add(time.Minute)))
	assertResult(t, File{Path: path, MaxAge: day}, "ok")
	for text, expected := range map[string]Size{"512": 512, "10 kB": 10_000, "1.5GiB": 3 << 29, "2mb": 2e6, "1M": 0, "99999999TB": 0} {
		var actual Size
		assert.Equal(t, expected == 0, actual.UnmarshalText([]byte(text)) != nil, text)
		assert.Equal(t, expected, actual, text)
	}
}
