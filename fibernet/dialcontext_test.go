package fibernet_test

import (
	"context"
	"io"
	"net"
	"syscall"
	"testing"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDialContextConnOutlivesItsContextAndHidesItsDescriptor(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := mustListen(t, c, "tcp")
		c.Go(func() { _ = l.Serve(func(conn *fibernet.Conn) { _, _ = io.Copy(conn, conn) }) })
		exchange := func(ctx context.Context) ([]byte, error) {
			ctx, cancel := context.WithCancel(ctx)
			conn, err := fibernet.DialContext(c)(ctx, "tcp", l.Addr().String())
			cancel()
			if err != nil {
				return nil, err
			}
			defer conn.Close()
			assert.NotImplements(t, (*syscall.Conn)(nil), conn)
			_, _ = io.WriteString(conn, "hello")
			assert.NoError(t, conn.(interface{ CloseWrite() error }).CloseWrite())
			return io.ReadAll(conn)
		}
		assert.Equal(t, "hello", formatResult(bartender.Offload(c, exchange)))
		assert.Equal(t, "hello", formatResult(exchange(c.Ctx())))
	})
}

func TestDialContextReturnsNilAndAnOpErrorOnFailure(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		ctx, cancel := context.WithCancel(context.Background())
		cancel()
		for _, network := range []string{"tcp", "udp"} {
			conn, err := fibernet.DialContext(c)(ctx, network, mustListen(t, c, "tcp").Addr().String())
			assert.True(t, conn == nil)
			assert.IsType(t, new(net.OpError), err)
			assert.ErrorIs(t, err, context.Canceled)
		}
	})
}

func TestDialContextReturnsAPacketConnForUDP(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		server, err := fibernet.ListenPacket(c, "udp", "127.0.0.1:0")
		require.NoError(t, err)
		conn, err := fibernet.DialContext(c)(c.Ctx(), "udp", server.LocalAddr().String())
		require.NoError(t, err)
		assert.Implements(t, (*net.PacketConn)(nil), conn)
		writeString(t, conn, "query")
		buffer := make([]byte, 10)
		n, _, err := server.ReadFrom(buffer)
		assert.Equal(t, "query", formatResult(buffer[:n], err))
	})
}
