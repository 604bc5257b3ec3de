package fibernet_test

import (
	"io"
	"net"
	"os"
	"syscall"
	"testing"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/internal/sys"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const unreadInput = "unread input"

// A disconnectedSocket is closed in both directions or reset, with unreadInput left to read.
type disconnectedSocket struct {
	conn interface {
		net.Conn
		syscall.Conn
		CloseWrite() error
		File() (*os.File, error)
	}
	expectedErr error // of io.ReadAll
}

// forEachDisconnectedSocket runs test on each backend, for each way that a connection can end.
func forEachDisconnectedSocket(t *testing.T, test func(*testing.T, *bartender.Context, disconnectedSocket)) {
	for _, kind := range []string{"tcp closed", "tcp reset", "unix closed"} {
		t.Run(kind, func(t *testing.T) {
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
				var socket disconnectedSocket
				var listener *fibernet.Listener
				if kind == "unix closed" {
					listener = mustListen(t, c, "unix")
					socket.conn = must(net.Dial("unix", listener.Addr().String())).(*net.UnixConn)
				} else {
					listener = mustListen(t, c, "tcp")
					socket.conn = must(net.Dial("tcp", listener.Addr().String())).(*net.TCPConn)
				}
				defer listener.Close()
				defer socket.conn.Close()
				peer := mustAccept(t, listener)
				writeString(t, peer, unreadInput)
				if kind == "tcp reset" {
					socket.expectedErr = syscall.ECONNRESET
					require.NoError(t, peer.Abort())
				} else {
					require.NoError(t, socket.conn.CloseWrite())
					require.NoError(t, peer.Close())
				}
				waitUntil(t, c, func() (disconnected bool) {
					runWithRawFD(t, socket.conn, func(fd int) { disconnected = sys.IsDisconnected(fd) })
					return disconnected || kind == "unix closed" // that is synchronous, and gVisor sets no POLLHUP for it
				})
				test(t, c, socket)
			})
		})
	}
}

func (s disconnectedSocket) assertInput(t *testing.T, r io.Reader) {
	t.Helper()
	input, err := io.ReadAll(r)
	assert.Equal(t, unreadInput, string(input))
	assert.ErrorIs(t, err, s.expectedErr)
}

func (s disconnectedSocket) assertTCPPeer(t *testing.T, conn net.Conn) {
	t.Helper()
	require.NotNil(t, conn.RemoteAddr())
	if expected, isTCP := s.conn.RemoteAddr().(*net.TCPAddr); isTCP {
		assert.Equal(t, expected.String(), conn.RemoteAddr().String())
	}
}

func TestAdoptDeliversInputOfDisconnectedSocket(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	forEachDisconnectedSocket(t, func(t *testing.T, c *bartender.Context, socket disconnectedSocket) {
		conn, err := fibernet.Adopt(c, socket.conn)
		require.NoError(t, err)
		socket.assertTCPPeer(t, conn)
		socket.assertInput(t, conn)
		assert.Error(t, extractError(conn.Write([]byte("x"))))
	})
}

func TestAdoptedFileOfDisconnectedSocketHasRemoteAddr(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	forEachDisconnectedSocket(t, func(t *testing.T, c *bartender.Context, socket disconnectedSocket) {
		file := must(socket.conn.File())
		defer file.Close()
		conn, err := fibernet.Adopt(c, file)
		require.NoError(t, err)
		require.NotNil(t, conn.RemoteAddr())
		assert.Equal(t, socket.conn.LocalAddr().Network(), conn.RemoteAddr().Network())
		socket.assertInput(t, conn)
	})
}

func TestNetConnDeliversInputOfDisconnectedSocket(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	forEachDisconnectedSocket(t, func(t *testing.T, c *bartender.Context, socket disconnectedSocket) {
		conn := must(must(must(fibernet.Adopt(c, socket.conn)).Detach()).NetConn())
		defer conn.Close()
		socket.assertTCPPeer(t, conn)
		socket.assertInput(t, conn)
	})
}

func TestNetConnDeliversBufferedInputAfterReadReachedDisconnection(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	forEachDisconnectedSocket(t, func(t *testing.T, c *bartender.Context, socket disconnectedSocket) {
		adopted := must(fibernet.Adopt(c, socket.conn))
		require.Error(t, extractError(adopted.ReadLine()), "the input has no newline, so it stays buffered")
		conn := must(must(adopted.Detach()).NetConn())
		defer conn.Close()
		socket.assertInput(t, conn)
	})
}

func TestMoveToDeliversBufferedInputAfterReadReachedDisconnection(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	forEachDisconnectedSocket(t, func(t *testing.T, c *bartender.Context, socket disconnectedSocket) {
		conn := must(fibernet.Adopt(c, socket.conn))
		require.Error(t, extractError(conn.ReadLine()), "the input has no newline, so it stays buffered")
		target := mustListen(t, c, "tcp")
		handled := false
		wait := startCall(c, func() error {
			return target.Serve(func(moved *fibernet.Conn) {
				socket.assertTCPPeer(t, moved)
				socket.assertInput(t, moved)
				handled = true
			})
		})
		assert.NoError(t, conn.MoveTo(target))
		require.NoError(t, target.Shutdown(longTimeout))
		require.NoError(t, wait())
		assert.True(t, handled)
	})
}

func TestAcceptDeliversInputOfClientThatHasClosed(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	for _, network := range []string{"tcp", "unix"} {
		t.Run(network, func(t *testing.T) {
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
				listener := mustListen(t, c, network)
				defer listener.Close()
				client := must(net.Dial(network, listener.Addr().String()))
				writeString(t, client, unreadInput)
				require.NoError(t, client.Close())
				conn := mustAccept(t, listener)
				assert.NotNil(t, conn.RemoteAddr())
				requireReadAll(t, conn, unreadInput)
			})
		})
	}
}

func TestAcceptDeliversInputOfClientThatHasReset(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	skipUnlessLinux(t) // the BSDs remove such a connection from the accept queue
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		listener := mustListen(t, c, "tcp")
		defer listener.Close()
		client := must(net.Dial("tcp", listener.Addr().String())).(*net.TCPConn)
		writeString(t, client, unreadInput)
		require.NoError(t, client.SetLinger(0))
		require.NoError(t, client.Close())
		conn := mustAccept(t, listener)
		assert.Equal(t, client.LocalAddr().String(), conn.RemoteAddr().String())
		disconnectedSocket{expectedErr: syscall.ECONNRESET}.assertInput(t, conn)
	})
}

func TestAdoptRejectsSocketThatWasNeverConnected(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		for _, family := range []int{unix.AF_INET, unix.AF_UNIX} {
			file := os.NewFile(uintptr(must(unix.Socket(family, unix.SOCK_STREAM, 0))), "socket")
			assert.ErrorIs(t, extractError(fibernet.Adopt(c, file)), syscall.ENOTCONN)
			require.NoError(t, file.Close())
		}
	})
}
