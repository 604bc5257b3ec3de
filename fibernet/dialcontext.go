package fibernet

import (
	"context"
	"net"

	"github.com/bartender/bartender"
)

// DialContext returns a function with the signature of net.Dialer.DialContext that
// dials on c, for libraries such as go-redis, pgx, gRPC and http.Transport. In a
// simulation, it connects them to the simulated hosts. It accepts the networks of
// Dial and DialPacket. ctx limits the dial only, not the connection.
//
// The connections have no SyscallConn method, because go-redis would read the
// descriptor through it, which bypasses the input buffer and fails in a simulation.
// Any goroutine, for DialContext and the function that it returns.
func DialContext(c *bartender.Context) func(ctx context.Context, network, address string) (net.Conn, error) {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		if isUDP(network) {
			p, err := Dialer{}.dialPacketContext(ctx, c, network, address)
			if err != nil {
				return nil, err
			}
			return libraryPacketConn{p}, nil
		}
		conn, err := Dialer{}.dialContext(ctx, c, network, address)
		if err != nil {
			return nil, err
		}
		return libraryConn{conn}, nil
	}
}

// libraryConn and libraryPacketConn hide the other methods of Conn and PacketConn.
type (
	libraryConn       struct{ halfCloser }
	libraryPacketConn struct{ connectedPacketConn }
)

// A connectedPacketConn is what net.Resolver needs in order to use UDP framing.
type connectedPacketConn interface {
	net.Conn
	net.PacketConn
}
