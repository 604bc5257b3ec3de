package fibernet_test

import (
	"net"
	"os"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/faults"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func skipUnlessIPv6(t *testing.T) {
	l, err := net.Listen("tcp6", "[::1]:0")
	if err != nil {
		t.Skip("no IPv6 loopback: ", err)
	}
	l.Close()
}

func formatPort(l net.Listener) string { return strconv.Itoa(l.Addr().(*net.TCPAddr).Port) }

func TestClientAndServerAddressesMatch(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	for _, tc := range []struct{ network, listen, dial, expected string }{
		{"tcp4", "127.0.0.1", "127.0.0.1", "127.0.0.1"},
		{"tcp4", "localhost", "localhost", "127.0.0.1"},
		{"tcp", "", "", "127.0.0.1"},
		{"tcp", "", "::1", "::1"},
		{"tcp6", "::1", "::1", "::1"},
	} {
		t.Run(tc.network+" "+tc.listen+" from "+tc.dial, func(t *testing.T) {
			if tc.expected == "::1" {
				skipUnlessIPv6(t)
			}
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
				l, err := fibernet.Listen(c, tc.network, net.JoinHostPort(tc.listen, "0"))
				require.NoError(t, err)
				client, err := fibernet.Dial(c, tc.network, net.JoinHostPort(tc.dial, formatPort(l)))
				require.NoError(t, err)
				server := mustAccept(t, l)
				assert.Equal(t, net.JoinHostPort(tc.expected, formatPort(l)), server.LocalAddr().(*net.TCPAddr).String())
				assert.Equal(t, server.LocalAddr().String(), client.RemoteAddr().String())
				assert.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String())
			})
		})
	}
}

func TestUnixListenerRemovesItsFile(t *testing.T) {
	looptest.SkipSimulation(t, "uses the real file system")
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := mustListen(t, c, "unix")
		path := l.Addr().(*net.UnixAddr).Name
		assert.Equal(t, path, mustDial(t, c, l).RemoteAddr().String())
		assert.Equal(t, path, mustAccept(t, l).LocalAddr().String())
		assert.ErrorIs(t, extractError(fibernet.Listen(c, "unix", path)), syscall.EADDRINUSE)
		require.NoError(t, extractError(os.Stat(path)))
		require.NoError(t, l.Close())
		assert.ErrorIs(t, extractError(os.Stat(path)), os.ErrNotExist)
	})
}

func TestSocketsHaveTheDefaultsOfPackageNet(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		for _, sc := range []syscall.Conn{client, server, mustListen(t, c, "tcp")} {
			runWithRawFD(t, sc, func(fd int) {
				assert.NotZero(t, must(unix.GetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY)))
				assert.NotZero(t, must(unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE)))
				assert.NotZero(t, must(unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0))&unix.FD_CLOEXEC)
			})
		}
	})
}

func TestRawConnWaitsForTheDescriptor(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		raw, p := must(server.SyscallConn()), make([]byte, 2)
		read := startCall(c, func() error {
			return raw.Read(func(fd uintptr) bool { return extractError(unix.Read(int(fd), p)) != unix.EAGAIN })
		})
		require.NoError(t, must(client.SyscallConn()).Write(func(fd uintptr) bool { return extractError(unix.Write(int(fd), []byte("ok"))) == nil }))
		require.NoError(t, read())
		assert.Equal(t, "ok", string(p))
		require.NoError(t, server.Close())
		assert.ErrorIs(t, raw.Control(func(uintptr) { t.Error("called on a closed socket") }), net.ErrClosed)
	})
}

func TestListenErrorsIncludeCause(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		assert.ErrorContains(t, extractError(fibernet.Listen(c, "udp", loopbackAddress)), "unknown network udp")
		assert.ErrorContains(t, extractError(fibernet.Listen(c, "tcp", "127.0.0.1")), "missing port")
		assert.ErrorIs(t, extractError(fibernet.Listen(c, "tcp", mustListen(t, c, "tcp").Addr().String())), syscall.EADDRINUSE)
		_ = c.Timeout(0, func() error {
			err := extractError(fibernet.Listen(c, "tcp", "localhost:0"))
			assert.ErrorIs(t, err, bartender.ErrCanceled)
			assert.IsType(t, &net.OpError{}, err)
			return nil
		})
	})
}

func TestConcurrentAcceptsQueueAndCloseEndsThem(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := mustListen(t, c, "tcp")
		acceptOne := func() error {
			conn, err := l.Accept()
			assert.Equal(t, err == nil, conn != nil)
			return err
		}
		first, second, third := startCall(c, acceptOne), startCall(c, acceptOne), startCall(c, acceptOne)
		mustDial(t, c, l)
		require.NoError(t, first())
		require.NoError(t, l.Close())
		for _, call := range []func() error{second, third, acceptOne, l.Close} {
			assert.ErrorIs(t, call(), net.ErrClosed)
		}
	}, withoutTimeSlice)
}

func TestAcceptBacksOffReportsOnceAndResumes(t *testing.T) {
	log, withLog := looptest.NewLog()
	runWithServer(t, "unix", func(l *fibernet.Listener) error { return l.Serve(echoStream) }, func(t *testing.T, c *bartender.Context, l *fibernet.Listener) {
		establishedConn := mustDial(t, c, l)
		defer establishedConn.Close()
		requireEcho(t, establishedConn, "before")
		errnos, attemptCount := []syscall.Errno{syscall.ECONNABORTED, syscall.EINTR, syscall.EMFILE, syscall.ENOBUFS}, 0
		removeFault := looptest.InjectFault(c, func(op faults.Op, _, n int) (int, syscall.Errno) {
			if op != faults.Accept {
				return n, 0
			}
			attemptCount++
			return 0, errnos[attemptCount%len(errnos)]
		})
		defer removeFault()
		pendingConn := mustDial(t, c, l)
		defer pendingConn.Close()
		require.NoError(t, c.Sleep(2*time.Second))
		requireEcho(t, establishedConn, "during")
		assert.InDelta(t, 20, attemptCount, 10)
		removeFault()
		requireEcho(t, pendingConn, "after")
		require.Len(t, log, 1)
		assert.Contains(t, <-log, "too many open files")
	}, bartender.WithVirtualTime(time.Millisecond), withLog)
}

func TestAdoptedSocketsOutliveTheOriginals(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		netListener := must(net.Listen("tcp", loopbackAddress))
		file := must(netListener.(*net.TCPListener).File())
		file.Fd() // makes it blocking, as an inherited socket may be
		l, err := fibernet.AdoptListener(c, file)
		require.NoError(t, err)
		file.Close()
		netListener.Close()
		assert.ErrorIs(t, c.Timeout(shortTimeout, func() error { return extractError(l.Accept()) }), bartender.ErrTimeout)

		original := dialWithNet(t, l.Addr().String())
		client, err := fibernet.Adopt(c, original.(syscall.Conn))
		require.NoError(t, err)
		original.Close()
		assert.Equal(t, original.LocalAddr().String(), client.LocalAddr().String())
		writeString(t, mustAccept(t, l), "hello")
		requireRead(t, client, "hello")
	})
}

func TestAdoptRejectsUnsupportedDescriptors(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, conn, _ *fibernet.Conn) {
		file := must(os.Open(os.DevNull))
		assert.ErrorIs(t, extractError(fibernet.Adopt(c, file)), syscall.ENOTSOCK)
		file.Close()
		assert.ErrorContains(t, extractError(fibernet.Adopt(c, file)), "closed")
		assert.ErrorContains(t, extractError(fibernet.Adopt(c, nil)), "nil")
		assert.ErrorIs(t, extractError(fibernet.Adopt(c, listenPacket(t, c))), syscall.EPROTOTYPE)
		assert.ErrorIs(t, extractError(fibernet.Adopt(c, mustListen(t, c, "tcp"))), syscall.ENOTCONN)
	})
}

// Output that was written before Adopt may still be in the kernel's send buffer.
func TestAdoptedConnClosesWithoutDestroyingEarlierOutput(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		peer, original := newConnWithNetPeer(t, c, "tcp")
		writeString(t, peer, "unread")
		require.NoError(t, original.SetWriteBuffer(largeSendBufferSize))
		writeString(t, original, kernelBufferedPayload)
		conn := must(fibernet.Adopt(c, original))
		original.Close()
		require.NoError(t, conn.Close())
		requireRead(t, peer, kernelBufferedPayload) // a reset follows, because the input was not consumed
	})
}

func TestInputOfUnixPeerThatClosesImmediatelyIsDelivered(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := mustListen(t, c, "unix")
		client := must(net.Dial("unix", l.Addr().String()))
		writeString(t, client, "accepted")
		client.Close()
		server := mustAccept(t, l)
		requireReadAll(t, server, "accepted")
		assert.IsType(t, &net.UnixAddr{}, server.RemoteAddr())

		client = must(net.Dial("unix", l.Addr().String()))
		defer client.Close()
		server = mustAccept(t, l)
		writeString(t, server, "adopted")
		require.NoError(t, server.Abort())
		requireReadAll(t, must(fibernet.Adopt(c, client.(syscall.Conn))), "adopted")
	})
}

// setBlocking clears O_NONBLOCK. Passing a socket to a child process does that
// for all of its descriptors.
func setBlocking(t *testing.T, sc syscall.Conn) {
	runWithRawFD(t, sc, func(fd int) { require.NoError(t, unix.SetNonblock(fd, false)) })
}

func TestListenerInBlockingModeDoesNotBlockLoop(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := mustListen(t, c, "tcp")
		setBlocking(t, l)
		assert.ErrorIs(t, c.Timeout(shortTimeout, func() error { return extractError(l.Accept()) }), bartender.ErrTimeout)

		// Two fibers wait in Accept, and one connection wakes both.
		secondListener := must(fibernet.AdoptListener(c, l))
		accepted := 0
		for _, l := range []*fibernet.Listener{l, secondListener} {
			startCall(c, func() error {
				if extractError(l.Accept()) == nil {
					accepted++
				}
				return nil
			})
		}
		setBlocking(t, l)
		mustDial(t, c, l)
		waitUntil(t, c, func() bool { return accepted > 0 })
		require.NoError(t, c.Sleep(shortTimeout))
		assert.Equal(t, 1, accepted)
	})
}

func TestSocketsInBlockingModeDoNotBlockLoop(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		p := listenPacket(t, c)
		setBlocking(t, server)
		setBlocking(t, p)
		writeString(t, client, "x")
		requireRead(t, server, "x") // fills the buffer, so the next read makes a system call
		for _, call := range []func() error{
			func() error { return extractError(server.Read(make([]byte, 1))) },
			func() error { return extractError(p.Read(make([]byte, 1))) },
			func() error { return extractError(server.Write(largePayload)) },
			func() error { return server.Queue(largePayload, largePayload) },
		} {
			assert.ErrorIs(t, c.Timeout(shortTimeout, call), bartender.ErrTimeout)
		}
		require.NoError(t, server.Abort())
	})
}

func TestSpuriouslyReadyListenerDoesNotBusyLoop(t *testing.T) {
	for _, errno := range []syscall.Errno{syscall.EAGAIN, syscall.EPERM, syscall.ECONNABORTED} {
		_, withLog := looptest.NewLog()
		looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
			l, attemptCount := mustListen(t, c, "tcp"), 0
			mustDial(t, c, l)
			removeFault := looptest.InjectFault(c, func(faults.Op, int, int) (int, syscall.Errno) {
				attemptCount++
				require.Less(t, attemptCount, 2000)
				return 0, errno
			})
			assert.ErrorIs(t, c.Timeout(200*time.Millisecond, func() error { return extractError(l.Accept()) }), bartender.ErrTimeout)
			removeFault()
			mustAccept(t, l)
		}, withLog, bartender.WithVirtualTime(0))
	}
}

// Linux allows a file in at most 100 epoll instances that are nested like the loop's.
func TestAnyNumberOfContextsMayShareAListener(t *testing.T) {
	looptest.CheckLeaks(t)
	shared := must(net.Listen("tcp", loopbackAddress))
	defer shared.Close()
	var loops []*bartender.Context
	var listeners []*fibernet.Listener
	for range 105 {
		c := looptest.New(t)
		looptest.RunInBackground(t, c)
		l := must(fibernet.AdoptListener(c, shared.(syscall.Conn)))
		require.NoError(t, c.Call(t.Context(), func() error {
			wait := startCall(c, func() error { return extractError(l.Accept()) })
			c.Go(func() { assert.ErrorIs(t, wait(), net.ErrClosed) })
			return c.Sleep(time.Microsecond)
		}))
		loops, listeners = append(loops, c), append(listeners, l)
	}
	last := must(fibernet.AdoptListener(loops[104], shared.(syscall.Conn)))
	require.NoError(t, loops[104].Call(t.Context(), func() error {
		c := loops[104]
		accepted := startCall(c, func() error { return extractError(last.Accept()) })
		for _, l := range listeners {
			runOffLoop(t, c, l.Close)
		}
		mustDial(t, c, last)
		return accepted()
	}))
}

func TestControlRunsBeforeBind(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	reusePortConfig := fibernet.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) {
			assert.NoError(t, unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1))
		})
	}}
	failingConfig := fibernet.ListenConfig{Control: func(string, string, syscall.RawConn) error { return syscall.EACCES }}
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		address := must(reusePortConfig.Listen(c, "tcp", loopbackAddress)).Addr().String()
		assert.NoError(t, extractError(reusePortConfig.Listen(c, "tcp", address)))
		assert.ErrorIs(t, extractError(fibernet.Listen(c, "tcp", address)), syscall.EADDRINUSE)
		address = must(reusePortConfig.ListenPacket(c, "udp", loopbackAddress)).LocalAddr().String()
		assert.NoError(t, extractError(reusePortConfig.ListenPacket(c, "udp", address)))
		assert.ErrorIs(t, extractError(fibernet.ListenPacket(c, "udp", address)), syscall.EADDRINUSE)
		assert.ErrorIs(t, extractError(failingConfig.Listen(c, "tcp", loopbackAddress)), syscall.EACCES)
	})
}
