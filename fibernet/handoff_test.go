package fibernet_test

import (
	"io"
	"net"
	"os"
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

// duplicateSocket returns a duplicate descriptor of sc, like one that a child process inherits.
func duplicateSocket(t *testing.T, sc syscall.Conn) (file *os.File) {
	runWithRawFD(t, sc, func(fd int) {
		file = os.NewFile(uintptr(must(unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0))), "duplicate")
	})
	t.Cleanup(func() { file.Close() })
	return file
}

func TestCloseDoesNotShutDownSharedSocket(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	forEachTransport(t, []string{"tcp", "unix"}, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		writeString(t, client, "unread ")
		require.NoError(t, server.Queue([]byte("hello ")))
		file := duplicateSocket(t, server)
		require.NoError(t, server.Close())
		requireRead(t, client, "hello ")
		writeString(t, client, "and more")
		require.NoError(t, c.Sleep(time.Minute))

		for _, reply := range []string{"from the second owner ", "from the third owner"} {
			newOwner := must(fibernet.Adopt(c, file))
			writeString(t, newOwner, reply)
			require.NoError(t, newOwner.Close())
			requireRead(t, client, reply)
		}
		requireRead(t, must(fibernet.Adopt(c, file)), "unread and more")
	}, withVirtualTime)
}

func TestConnDeliversFinalReplyAfterSyscallConn(t *testing.T) {
	forEachTransport(t, []string{"tcp", "unix"}, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		runWithRawFD(t, server, func(int) {})
		require.NoError(t, server.Queue(largePayload))
		require.NoError(t, server.Close())
		writeString(t, client, "unread input")
		requireRead(t, client, string(largePayload))
		assert.Error(t, extractError(client.ReadByte()))
	})
}

func TestCloseKeepsReplacedOrSharedSocketFile(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		old := mustListen(t, c, "unix")
		path := old.Addr().String()
		require.NoError(t, os.Remove(path))
		replacement := must(fibernet.Listen(c, "unix", path))
		require.NoError(t, old.Close())
		mustDial(t, c, replacement)

		file := duplicateSocket(t, replacement)
		require.NoError(t, replacement.Close())
		mustDial(t, c, must(fibernet.AdoptListener(c, file)))

		unsharedListener := mustListen(t, c, "unix")
		runWithRawFD(t, unsharedListener, func(int) {})
		require.NoError(t, unsharedListener.Close())
		assert.NoFileExists(t, unsharedListener.Addr().String())
	})
}

func TestUrgentDataDoesNotStallOrEndCopy(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	skipUnlessLinux(t)
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		c.Go(func() {
			assert.NoError(t, extractError(io.Copy(server, server)))
			assert.NoError(t, server.Close())
		})
		for _, closeWrite := range []bool{false, true} {
			require.NoError(t, client.Queue(largePayload))
			requireRead(t, client, string(largePayload))
			require.NoError(t, unix.Sendto(client.FD(), []byte("!"), unix.MSG_OOB, nil))
			writeString(t, client, "tail")
			if closeWrite {
				require.NoError(t, client.CloseWrite())
			}
			requireRead(t, client, "tail")
		}
		requireReadAll(t, client, "")
	})
}

func TestSpuriouslyReadySocketDoesNotBusyLoop(t *testing.T) {
	for name, op := range map[string]faults.Op{"input": faults.Read, "output": faults.Write} {
		for mode, serve := range map[string]func(*fibernet.Listener) error{
			"Serve":         func(l *fibernet.Listener) error { return l.Serve(echoStream) },
			"ServeRequests": func(l *fibernet.Listener) error { return l.ServeRequests(fibernet.Handler{Request: echoLine}) },
		} {
			t.Run(name+" "+mode, func(t *testing.T) {
				runWithServer(t, "unix", serve, func(t *testing.T, c *bartender.Context, l *fibernet.Listener) {
					client, attemptCount := mustDial(t, c, l), 0
					defer client.Close()
					writeString(t, client, "late\n")
					removeFault := looptest.InjectFault(c, func(kind faults.Op, _, n int) (int, syscall.Errno) {
						if kind != op {
							return n, 0
						}
						attemptCount++
						return 0, syscall.EAGAIN
					})
					require.NoError(t, c.Sleep(time.Second))
					removeFault()
					assert.InDelta(t, 75, attemptCount, 20)
					requireRead(t, client, "late\n")
				}, bartender.WithVirtualTime(0))
			})
		}
	}
}

func TestIdleCopyReleasesPipe(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	skipUnlessLinux(t)
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		before := countOpenDescriptors()
		c.Go(func() { echoStream(server) })
		for range 2 {
			require.NoError(t, client.Queue(largePayload))
			requireRead(t, client, string(largePayload))
			waitUntil(t, c, func() bool { return countOpenDescriptors() == before })
		}
	})
}

func TestDetachedConnLosesNoData(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	for name, reattach := range map[string]func(*bartender.Context, *fibernet.Detached) (net.Conn, error){
		"Attach":  func(c *bartender.Context, d *fibernet.Detached) (net.Conn, error) { return d.Attach(c) },
		"NetConn": func(_ *bartender.Context, d *fibernet.Detached) (net.Conn, error) { return d.NetConn() },
	} {
		t.Run(name, func(t *testing.T) {
			forEachTransport(t, []string{"tcp", "unix"}, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
				writeString(t, client, "first\nbuffered ")
				assert.Equal(t, "first\n", formatResult(server.ReadLine()))
				require.NoError(t, server.Queue(largePayload))
				server.Value = "state"
				waitForDiscard := startCall(c, func() error { return extractError(client.Discard(len(largePayload))) })
				d := must(server.Detach())
				require.NoError(t, waitForDiscard())
				assert.Equal(t, "state", d.Value)
				assert.ErrorIs(t, extractError(server.ReadByte()), fibernet.ErrDetached)
				assert.ErrorIs(t, server.TryQueue(largePayload), net.ErrClosed)

				conn := must(reattach(c, d))
				defer conn.Close()
				assert.ErrorIs(t, d.Close(), net.ErrClosed)
				assert.Equal(t, server.LocalAddr().String(), conn.LocalAddr().String())
				queueAndCloseWrite(t, client, []byte("later"))
				runOffLoop(t, c, func() error {
					assert.Equal(t, "buffered later", formatResult(io.ReadAll(conn)))
					return extractError(conn.Write([]byte("reply")))
				})
				requireRead(t, client, "reply")
			})
		})
	}
}

func TestFailedDetachLeavesConnUsable(t *testing.T) {
	forEachTransport(t, tcpAndTLS, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		require.NoError(t, server.Queue(largePayload))
		detach := func() error { return extractError(server.Detach()) }
		if server.TLS() != nil {
			assert.ErrorContains(t, detach(), "under TLS")
		} else {
			assert.ErrorIs(t, c.Timeout(shortTimeout, detach), bartender.ErrTimeout)
		}
		requireRead(t, client, string(largePayload))
		writeString(t, client, "x")
		assert.EqualValues(t, 'x', must(server.ReadByte()))
	})
}

func TestCopyToStalledPeerReleasesPipe(t *testing.T) {
	looptest.SkipSimulation(t, "the simulated kernel has no splice")
	skipUnlessLinux(t) // only Linux has splice, and FreeBSD's /dev/fd lists only descriptors 0 to 2
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		countDescriptors := func() int { return len(must(os.ReadDir("/dev/fd"))) }
		const clientCount = 10
		l := mustListen(t, c, "tcp")
		startCall(c, func() error { return l.Serve(echoStream) })
		before := countDescriptors()
		var conns []*fibernet.Conn
		for range clientCount {
			client := mustDial(t, c, l)
			conns = append(conns, client)
			limitSocketBuffers(t, client)
			startCall(c, func() error {
				for {
					if _, err := client.Write(largePayload); err != nil {
						return err
					}
				}
			})
		}
		require.NoError(t, c.Sleep(time.Minute))
		assert.Equal(t, before+2*clientCount, countDescriptors())
		for _, client := range conns {
			_ = client.Abort()
		}
	}, bartender.WithVirtualTime(50*time.Millisecond), withoutLogOutput)
}
