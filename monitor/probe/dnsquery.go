package probe

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/miekg/dns"

	"github.com/bartender/bartender/monitor/internal/netconfig"
)

const (
	// retransmitInterval is how long a UDP query waits for a response before it is sent again.
	retransmitInterval = 2 * time.Second
	// ednsBufferSize is the largest UDP response that avoids IP fragmentation on every IPv6 path.
	ednsBufferSize = 1232
)

// queryServers asks servers in order until one responds with NOERROR or NXDOMAIN. Each has an equal
// share of the time that is left in ctx.
func queryServers(ctx context.Context, servers []string, name string, recordType uint16) (reply *dns.Msg, err error) {
	for i, server := range servers {
		serverCtx, cancel := context.WithTimeout(ctx, timeUntilDeadline(ctx)/time.Duration(len(servers)-i))
		reply, err = queryServer(serverCtx, server, name, recordType)
		cancel()
		if err == nil && (reply.Rcode == dns.RcodeSuccess || reply.Rcode == dns.RcodeNameError) {
			return reply, nil
		}
		if err == nil {
			err = fmt.Errorf("the server answered %s", dns.RcodeToString[reply.Rcode])
		}
	}
	return nil, err
}

func queryServer(ctx context.Context, server, name string, recordType uint16) (*dns.Msg, error) {
	query := new(dns.Msg).SetQuestion(name, recordType).SetEdns0(ednsBufferSize, false)
	reply, err := exchangeQuery(ctx, "udp", server, query)
	if err == nil && (reply.Rcode == dns.RcodeFormatError || reply.Rcode == dns.RcodeNotImplemented) { // The server lacks EDNS: RFC 6891, section 7.
		query = new(dns.Msg).SetQuestion(name, recordType)
		reply, err = exchangeQuery(ctx, "udp", server, query)
	}
	if reply != nil && reply.Truncated {
		return exchangeQuery(ctx, "tcp", server, query)
	}
	return reply, err
}

// exchangeQuery waits for the response until ctx ends. Over UDP it retransmits query from the same
// socket, so that a late response to an earlier transmission is still accepted.
func exchangeQuery(ctx context.Context, network, server string, query *dns.Msg) (*dns.Msg, error) {
	client := dns.Client{Net: network, Timeout: timeUntilDeadline(ctx)}
	conn, err := client.DialContext(ctx, server)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if network == "udp" {
		client.Timeout = retransmitInterval
	}
	for {
		reply, _, err := client.ExchangeWithConnContext(ctx, query, conn)
		switch {
		case err != nil && (ctx.Err() != nil || timeUntilDeadline(ctx) <= 0):
			return nil, errors.New("no response from the server")
		case network != "udp" || !errors.Is(err, os.ErrDeadlineExceeded):
			return reply, netconfig.DescribeEOF(err)
		}
	}
}
