package fibernet_test

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/internal/race"
	"github.com/bartender/bartender/internal/testcert"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const (
	loopbackAddress = "127.0.0.1:0"
	// shortTimeout is only for timeouts that a test expects to expire.
	shortTimeout = 5 * time.Millisecond
	longTimeout  = time.Hour
)

// Every test also runs on the simulated network, unless it calls looptest.SkipSimulation.
func init() { looptest.EnableSimulation() }

// largePayload is more than the kernel accepts on a connection with
// limitSocketBuffers applied whose peer does not read.
var largePayload = generateRandomBytes(1 << 20)

func generateRandomBytes(n int) []byte {
	p := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(p)
	return p
}

// A connPairTest receives both ends of one connection, and runs in the main fiber.
type connPairTest func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn)

// forEachTransport runs test on each backend, for each of transports.
func forEachTransport(t *testing.T, transports []string, test connPairTest, opts ...bartender.Option) {
	for _, transport := range transports {
		t.Run(transport, func(t *testing.T) {
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
				client, server := newConnPair(t, c, transport)
				test(t, c, client, server)
			}, opts...)
		})
	}
}

var (
	tcpOnly          = []string{"tcp"}
	tcpAndTLS        = []string{"tcp", "tls"}
	streamTransports = []string{"tcp", "unix", "tls"}
)

// mustListen listens on "tcp", "unix" or "tls".
func mustListen(t testing.TB, c *bartender.Context, transport string) *fibernet.Listener {
	var l *fibernet.Listener
	var err error
	switch transport {
	case "tls":
		l, err = fibernet.ListenTLS(c, "tcp", loopbackAddress, testcert.Server())
	case "unix":
		l, err = fibernet.Listen(c, "unix", newSocketPath(t))
	default:
		l, err = fibernet.Listen(c, "tcp", loopbackAddress)
	}
	require.NoError(t, err)
	return l
}

// newSocketPath avoids t.TempDir, whose paths can be too long for a Unix socket.
func newSocketPath(t testing.TB) string {
	dir, err := os.MkdirTemp("", "fibernet")
	require.NoError(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	return filepath.Join(dir, "s")
}

func mustDial(t testing.TB, c *bartender.Context, l net.Listener) *fibernet.Conn {
	conn, err := fibernet.Dial(c, l.Addr().Network(), l.Addr().String())
	require.NoError(t, err)
	return conn
}

// dialTransport is dial, with a handshake if the transport is "tls".
func dialTransport(t testing.TB, c *bartender.Context, l net.Listener, transport string) *fibernet.Conn {
	conn := mustDial(t, c, l)
	if transport == "tls" {
		require.NoError(t, conn.StartTLSClient(testcert.Client()))
	}
	return conn
}

func mustAccept(t testing.TB, l *fibernet.Listener) *fibernet.Conn {
	conn, err := l.AcceptConn()
	require.NoError(t, err)
	return conn
}

// newConnPair returns both ends of a connection, with limitSocketBuffers applied.
func newConnPair(t testing.TB, c *bartender.Context, transport string) (client, server *fibernet.Conn) {
	l := mustListen(t, c, transport)
	defer l.Close()
	client, server = mustDial(t, c, l), mustAccept(t, l)
	if transport == "tls" {
		require.NoError(t, client.StartTLSClient(testcert.Client()))
		require.NoError(t, server.Handshake())
	}
	limitSocketBuffers(t, client)
	limitSocketBuffers(t, server)
	return client, server
}

// limitSocketBuffers sets SO_SNDBUF and SO_RCVBUF, which otherwise grow to megabytes.
func limitSocketBuffers(t testing.TB, sc syscall.Conn) {
	const sendBuffer, receiveBuffer = 96 << 10, 128 << 10
	if netConn, ok := sc.(*net.TCPConn); ok {
		assert.NoError(t, errors.Join(netConn.SetWriteBuffer(sendBuffer), netConn.SetReadBuffer(receiveBuffer)))
		return
	}
	conn := sc.(*fibernet.Conn)
	assert.NoError(t, conn.SetOption(unix.SOL_SOCKET, unix.SO_SNDBUF, sendBuffer))
	assert.NoError(t, conn.SetOption(unix.SOL_SOCKET, unix.SO_RCVBUF, receiveBuffer))
}

func runWithRawFD(t testing.TB, sc syscall.Conn, fn func(fd int)) {
	raw, err := sc.SyscallConn()
	require.NoError(t, err)
	require.NoError(t, raw.Control(func(fd uintptr) { fn(int(fd)) }))
}

func writeString(t testing.TB, w io.Writer, s string) {
	t.Helper()
	_, err := io.WriteString(w, s)
	require.NoError(t, err)
}

// requireRead reads len(expected) bytes from r, and compares them with expected.
func requireRead(t testing.TB, r io.Reader, expected string) {
	t.Helper()
	actual := make([]byte, len(expected))
	_, err := io.ReadFull(r, actual)
	require.NoError(t, err)
	requireEqualBytes(t, []byte(expected), actual)
}

// requireReadAll reads r until EOF, and compares the input with expected.
func requireReadAll(t testing.TB, r io.Reader, expected string) {
	t.Helper()
	actual, err := io.ReadAll(r)
	require.NoError(t, err)
	requireEqualBytes(t, []byte(expected), actual)
}

func requireEqualBytes(t testing.TB, expected, actual []byte) {
	t.Helper()
	if len(expected) < 200 && len(actual) < 200 {
		require.Equal(t, string(expected), string(actual))
	}
	require.Equal(t, len(expected), len(actual), "length")
	require.True(t, string(expected) == string(actual), "the bytes differ")
}

// extractError returns err and discards the first result of a call.
func extractError[T any](_ T, err error) error { return err }

// formatResult returns view, or err if it is not nil, as a string for one comparison.
func formatResult(view []byte, err error) string {
	if err != nil {
		return "error: " + err.Error()
	}
	return string(view)
}

// startCall runs fn in a new fiber until it first waits or yields. wait joins
// the fiber and returns the error of fn.
func startCall(c *bartender.Context, fn func() error) (wait func() error) {
	_, wait = startFiber(c, fn)
	return wait
}

func startFiber(c *bartender.Context, fn func() error) (f *bartender.Fiber, wait func() error) {
	var result error
	f = c.Go(func() { result = fn() })
	_ = c.Yield()
	return f, func() error {
		if err := f.Wait(); err != nil {
			return err
		}
		return result
	}
}

// runOffLoop runs fn on a goroutine while the calling fiber waits.
func runOffLoop(t testing.TB, c *bartender.Context, fn func() error) {
	t.Helper()
	require.NoError(t, extractError(bartender.Offload(c, func(context.Context) (struct{}, error) { return struct{}{}, fn() })))
}

// runInCallback runs fn as a callback while the calling fiber waits.
func runInCallback(t testing.TB, c *bartender.Context, fn func()) {
	waker := c.Waker()
	c.After(0, func() {
		defer waker.Wake()
		fn()
	})
	require.NoError(t, c.Park())
}

// waitUntil polls done while the loop runs, for conditions that have no event.
func waitUntil(t testing.TB, c *bartender.Context, done func() bool) {
	t.Helper()
	for startTime := time.Now(); !done(); {
		require.Less(t, time.Since(startTime), 20*time.Second)
		require.NoError(t, c.Sleep(100*time.Microsecond))
	}
}

func echoStream(conn *fibernet.Conn) { _, _ = io.Copy(conn, conn) }

func echoLine(conn *fibernet.Conn) error {
	line, err := conn.ReadLine()
	if err != nil {
		return err
	}
	return conn.Queue(line)
}

func requireEcho(t testing.TB, conn io.ReadWriter, s string) {
	t.Helper()
	writeString(t, conn, s)
	requireRead(t, conn, s)
}

func skipUnlessExactAllocations(t *testing.T) {
	if race.Enabled || runtime.GOARCH != "amd64" && runtime.GOARCH != "arm64" {
		t.Skip("the race detector and the portable goroutine check allocate")
	}
}

func readTotalAlloc() int {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.TotalAlloc)
}

// newSocketPair adopts both ends of a socketpair(2). It can be called outside a fiber.
func newSocketPair(t testing.TB, c *bartender.Context) (a, b *fibernet.Conn) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	require.NoError(t, err)
	adopt := func(fd int) *fibernet.Conn {
		file := os.NewFile(uintptr(fd), "socket")
		defer file.Close()
		conn, err := fibernet.Adopt(c, file)
		require.NoError(t, err)
		return conn
	}
	return adopt(fds[0]), adopt(fds[1])
}
