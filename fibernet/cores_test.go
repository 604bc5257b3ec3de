package fibernet_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// startCoreIDServer starts n Contexts that send each client their core number and
// then echo lines. It returns once each Context has its Listener.
func startCoreIDServer(ctx context.Context, n int, prepare func(core int32, l *fibernet.Listener), opts ...bartender.Option) (address string, result <-chan error) {
	addrs, done := make(chan string), make(chan error, 1)
	var cores atomic.Int32
	go func() {
		done <- fibernet.ServeCores(ctx, "tcp", loopbackAddress, n, func(c *bartender.Context, l *fibernet.Listener) error {
			core := cores.Add(1)
			addrs <- l.Addr().String()
			prepare(core, l)
			return l.ServeRequests(fibernet.Handler{
				Open:    func(conn *fibernet.Conn) error { return extractError(fmt.Fprint(conn, core)) },
				Request: echoLine,
			})
		}, opts...)
	}()
	for range n {
		address = <-addrs
	}
	return address, done
}

func readCoreID(t *testing.T, conn net.Conn) string {
	p := make([]byte, 1)
	require.NoError(t, extractError(io.ReadFull(conn, p)))
	return string(p)
}

func TestServeCoresDistributesConnsEvenlyAndDrainsAllCores(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		address, result := startCoreIDServer(ctx, 3, func(int32, *fibernet.Listener) {}, backend)
		counts := map[string]int{}
		var conns []net.Conn
		for range 12 {
			conn := dialWithNet(t, address)
			counts[readCoreID(t, conn)]++
			writeString(t, conn, "a\nunfin")
			requireRead(t, conn, "a\n")
			conns = append(conns, conn)
		}
		assert.Equal(t, map[string]int{"1": 4, "2": 4, "3": 4}, counts)
		cancel()
		for _, conn := range conns {

			writeString(t, conn, "ished\n")
			requireRead(t, conn, "unfinished\n")
			conn.Close()
		}
		assert.Equal(t, context.Canceled, <-result)
	})
}

func TestServeCoresSkipsContextThatStoppedAccepting(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		var listeners [3]atomic.Pointer[fibernet.Listener]
		address, result := startCoreIDServer(ctx, 2, func(core int32, l *fibernet.Listener) { listeners[core].Store(l) }, backend)
		first, second := dialWithNet(t, address), dialWithNet(t, address)
		firstCoreID, secondCoreID := readCoreID(t, first), readCoreID(t, second)
		require.NoError(t, listeners[firstCoreID[0]-'0'].Load().Close())
		third := dialWithNet(t, address)
		assert.Equal(t, secondCoreID, readCoreID(t, third))
		second.Close()
		third.Close()
		first.Close()
		assert.ErrorIs(t, <-result, net.ErrClosed)
	})
}

func TestServeCoresQueuesConnsForBlockedContext(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		resume := make(chan struct{})
		address, result := startCoreIDServer(ctx, 1, func(int32, *fibernet.Listener) { <-resume }, backend)
		var conns []net.Conn
		for range 150 {
			conns = append(conns, dialWithNet(t, address))
		}
		close(resume)
		for _, conn := range conns {
			assert.Equal(t, "1", readCoreID(t, conn))
			conn.Close()
		}
		cancel()
		assert.Equal(t, context.Canceled, <-result)
	})
}

func TestServeCoresStopsAllWhenOneFails(t *testing.T) {
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		var cores atomic.Int32
		err := fibernet.ServeCores(context.Background(), "unix", newSocketPath(t), 3, func(c *bartender.Context, l *fibernet.Listener) error {
			if cores.Add(1) == 3 {
				return assert.AnError
			}
			return l.Serve(echoStream)
		}, backend)
		assert.EqualError(t, err, assert.AnError.Error())
	})
}

func TestServeCoresErrorsIncludeCause(t *testing.T) {
	looptest.CheckLeaks(t)
	existingListener := must(net.Listen("tcp", loopbackAddress))
	defer existingListener.Close()
	ctx, serve := context.Background(), func(*bartender.Context, *fibernet.Listener) error { return nil }
	assert.ErrorIs(t, fibernet.ServeCores(ctx, "tcp", existingListener.Addr().String(), 0, serve), syscall.EADDRINUSE)
	assert.ErrorContains(t, fibernet.ServeCores(ctx, "tcp", loopbackAddress, -1, serve), "negative")
	assert.ErrorContains(t, fibernet.ServeCores(ctx, "tcp", loopbackAddress, 1, nil), "nil function")
}
