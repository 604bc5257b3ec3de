package probe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/miekg/dns"

	"github.com/bartender/bartender/monitor"
	"github.com/bartender/bartender/monitor/internal/netconfig"
)

// DNS queries a record. If Server is set, it queries that server for exactly Name. Otherwise it
// resolves Name as other programs do: with the system's servers and search domains, and for
// addresses also the hosts file.
type DNS struct {
	Name   string
	Type   string // A, AAAA, CNAME, MX, NS, SOA or TXT; default both A and AAAA
	Server string // an IP address or a host name, with a port unless it is 53; default the system's servers
	Expect string // if set, one of the answers must equal it; for SOA, its primary server or its serial number may
}

var recordTypes = map[string][]uint16{
	"": {dns.TypeA, dns.TypeAAAA}, "A": {dns.TypeA}, "AAAA": {dns.TypeAAAA},
	"CNAME": {dns.TypeCNAME}, "MX": {dns.TypeMX}, "NS": {dns.TypeNS}, "SOA": {dns.TypeSOA}, "TXT": {dns.TypeTXT},
}

// Validate checks the name, the type and the server.
func (d DNS) Validate() error {
	if d.Name == "" {
		return errors.New("name is required")
	}
	if !isDomainName(d.Name) {
		return fmt.Errorf("%q is not a domain name", d.Name)
	}
	if recordTypes[strings.ToUpper(d.Type)] == nil {
		return fmt.Errorf("type %q is not A, AAAA, CNAME, MX, NS, SOA or TXT", d.Type)
	}
	if d.Server == "" {
		return nil
	}
	host, port := d.splitServer()
	_, ipErr := netip.ParseAddr(host)
	_, portErr := strconv.ParseUint(port, 10, 16)
	if portErr != nil || ipErr != nil && (!isDomainName(host) || strings.Contains(host, "/")) {
		return fmt.Errorf("server %q is not an IP address or a host name, with an optional port", d.Server)
	}
	return nil
}

func isDomainName(name string) bool {
	name = netconfig.ToASCII(name)
	_, wellFormed := dns.IsDomainName(name)
	return wellFormed && !strings.ContainsFunc(name, func(r rune) bool { return r <= ' ' || r > '~' || r == ':' })
}

func (d DNS) splitServer() (host, port string) {
	host, port, err := net.SplitHostPort(d.Server)
	if err != nil {
		return d.Server, "53"
	}
	return host, port
}

// Check queries the record and compares the answers with Expect.
func (d DNS) Check(ctx context.Context) monitor.Result {
	d.Type = strings.ToUpper(d.Type)
	answers, err := d.resolveName(ctx, netconfig.ToASCII(d.Name))
	if err != nil {
		return monitor.Failed(fmt.Errorf("lookup %s on %s: %w", d.Name, cmp.Or(d.Server, "this system"), err))
	}
	slices.Sort(answers)
	if d.Expect != "" && !slices.ContainsFunc(answers, d.matchesExpected) {
		return monitor.Critical.Resultf("expected %s, got %s", d.Expect, strings.Join(answers, ", "))
	}
	return monitor.Result{Cause: strings.Join(answers, ", ")}
}

func (d DNS) matchesExpected(answer string) bool {
	if d.Type == "TXT" {
		return answer == d.Expect
	}
	if d.Type == "SOA" {
		fields := strings.Fields(answer)
		if answer == d.Expect || fields[len(fields)-5] == d.Expect {
			return true
		}
		answer = fields[0]
	}
	if ip, err := netip.ParseAddr(d.Expect); err == nil {
		return answer == ip.Unmap().String()
	}
	return dns.CanonicalName(answer) == dns.CanonicalName(netconfig.ToASCII(d.Expect))
}

func (d DNS) resolveName(ctx context.Context, name string) ([]string, error) {
	if d.Server != "" {
		host, port := d.splitServer()
		ips, err := net.DefaultResolver.LookupHost(ctx, netconfig.ToASCII(host))
		if err != nil {
			return nil, err
		}
		return d.queryRecords(ctx, joinHostPorts(ips, port), dns.Fqdn(name))
	}
	if network := map[string]string{"": "ip", "A": "ip4", "AAAA": "ip6"}[d.Type]; network != "" {
		ips, err := net.DefaultResolver.LookupIP(ctx, network, name)
		return formatEach(ips, net.IP.String), err
	}
	resolverConfig, err := dns.ClientConfigFromFile("/etc/resolv.conf")
	if err != nil {
		return nil, err
	}
	servers := joinHostPorts(resolverConfig.Servers, resolverConfig.Port)
	if servers == nil { // The C library also defaults to the local server.
		servers = []string{"127.0.0.1:53"}
	}
	var firstErr error
	for _, fqdn := range resolverConfig.NameList(name) {
		answers, err := d.queryRecords(ctx, servers, fqdn)
		if err == nil {
			return answers, nil
		}
		firstErr = cmp.Or(firstErr, err)
	}
	return nil, firstErr
}

func joinHostPorts(ips []string, port string) []string {
	return formatEach(ips, func(ip string) string { return net.JoinHostPort(ip, port) })
}

// queryRecords returns the records of type d.Type for name, or an error if there are none.
func (d DNS) queryRecords(ctx context.Context, servers []string, name string) ([]string, error) {
	var answers []string
	var firstErr error
	for _, recordType := range recordTypes[d.Type] {
		if d.Expect == "" && answers != nil || slices.ContainsFunc(answers, d.matchesExpected) {
			break
		}
		reply, err := queryServers(ctx, servers, name, recordType)
		switch {
		case err != nil:
			firstErr = cmp.Or(firstErr, err)
		case reply.Rcode == dns.RcodeNameError:
			firstErr = cmp.Or(firstErr, errors.New("no such host"))
		default:
			answers = append(answers, extractRecords(reply.Answer, name, recordType)...)
		}
	}
	if answers == nil {
		return nil, cmp.Or(firstErr, fmt.Errorf("no %s record", cmp.Or(d.Type, "A or AAAA")))
	}
	return answers, nil
}

// extractRecords returns the values of the answers of recordType whose owner is name or is in its CNAME chain.
func extractRecords(answers []dns.RR, name string, recordType uint16) (values []string) {
	owners := map[string]bool{dns.CanonicalName(name): true}
	for changed := recordType != dns.TypeCNAME; changed; {
		previousCount := len(owners)
		for _, rr := range answers {
			if alias, ok := rr.(*dns.CNAME); ok && owners[dns.CanonicalName(alias.Hdr.Name)] {
				owners[dns.CanonicalName(alias.Target)] = true
			}
		}
		changed = len(owners) > previousCount
	}
	for _, rr := range answers {
		if rr.Header().Rrtype == recordType && owners[dns.CanonicalName(rr.Header().Name)] {
			values = append(values, formatRecord(rr))
		}
	}
	return values
}

func formatRecord(rr dns.RR) string {
	switch rr := rr.(type) {
	case *dns.AAAA:
		return rr.AAAA.String()
	case *dns.SOA:
		return fmt.Sprint(rr.Ns, " ", rr.Mbox, " ", rr.Serial, rr.Refresh, rr.Retry, rr.Expire, rr.Minttl)
	case *dns.TXT:
		return decodeTXT(rr)
	}
	return dns.Field(rr, dns.NumField(rr)) // The last field is the address or the host name.
}

// decodeTXT concatenates the strings of a TXT record. It reads them from the wire format, because
// package dns applies zone file escaping to rr.Txt.
func decodeTXT(rr *dns.TXT) string {
	wire := make([]byte, dns.Len(rr)+1)
	end, err := dns.PackRR(rr, wire, 0, nil, false)
	if err != nil {
		return strings.Join(rr.Txt, "")
	}
	var text []byte
	for data := wire[end-int(rr.Hdr.Rdlength) : end]; len(data) > 0; {
		next := 1 + int(data[0])
		text = append(text, data[1:next]...)
		data = data[next:]
	}
	return string(text)
}
