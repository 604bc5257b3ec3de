package conformance

import (
	"crypto/rand"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/internal/testcert"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/nettest"
)

// withLoop runs test on each backend, with a Context that runs on another goroutine.
func withLoop(t *testing.T, test func(t *testing.T, c *bartender.Context)) {
	looptest.RunWithContext(t, func(t *testing.T, c *bartender.Context) {
		looptest.RunInBackground(t, c)
		test(t, c)
	})
}

// listen listens on loopback, under TLS unless config is nil.
func listen(t *testing.T, c *bartender.Context, config *tls.Config) *fibernet.Listener {
	l, err := fibernet.Listen(c, "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	if config != nil {
		require.NoError(t, l.UseTLS(config))
	}
	return l
}

func TestConnPassesNettest(t *testing.T) {
	for _, transport := range []string{"tcp", "unix", "tls"} {
		t.Run(transport, func(t *testing.T) {
			withLoop(t, func(t *testing.T, c *bartender.Context) {
				var l *fibernet.Listener
				switch transport {
				case "tcp":
					l = listen(t, c, nil)
				case "tls":
					l = listen(t, c, testcert.Server())
				case "unix":
					dir, err := os.MkdirTemp("", "nettest") // t.TempDir can exceed the length limit of a socket path
					require.NoError(t, err)
					defer os.RemoveAll(dir)
					l, err = fibernet.Listen(c, "unix", filepath.Join(dir, "s"))
					require.NoError(t, err)
				}
				nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) {
					client, err := fibernet.Dial(c, l.Addr().Network(), l.Addr().String())
					if err != nil {
						return nil, nil, nil, err
					}
					server, err := l.AcceptConn()
					if err == nil && transport == "tls" {
						err = errors.Join(client.StartTLSClient(testcert.Client()), server.Handshake())
					}
					return client, server, func() { client.Close(); server.Close() }, err
				})
			})
		})
	}
}

// checkEcho sends 1 MiB and half-closes, and expects the same bytes followed by EOF.
func checkEcho(t *testing.T, conn interface {
	net.Conn
	CloseWrite() error
}) {
	defer conn.Close()
	sent, writeResult := make([]byte, 1<<20), make(chan error)
	rand.Read(sent)
	go func() {
		_, err := conn.Write(sent)
		writeResult <- errors.Join(err, conn.CloseWrite())
	}()
	actual, err := io.ReadAll(conn)
	assert.NoError(t, err)
	assert.NoError(t, <-writeResult)
	assert.True(t, string(actual) == string(sent), "the %d bytes received differ from those sent", len(actual))
}

func TestStandardTLSClientWithFibernetServer(t *testing.T) {
	withLoop(t, func(t *testing.T, c *bartender.Context) {
		serverConfig := testcert.Server()
		serverConfig.NextProtos, serverConfig.ClientAuth = []string{"echo"}, tls.RequireAndVerifyClientCert
		l, serveResult := listen(t, c, serverConfig), make(chan error)
		go func() { serveResult <- l.Serve(func(conn *fibernet.Conn) { io.Copy(conn, conn) }) }()
		for _, version := range []uint16{tls.VersionTLS12, tls.VersionTLS13} {
			config := testcert.Client()
			config.NextProtos, config.Certificates = []string{"echo"}, serverConfig.Certificates
			config.MaxVersion, config.CurvePreferences = version, nil
			config.ClientSessionCache = tls.NewLRUClientSessionCache(1)
			for _, resumed := range []bool{false, true} {
				conn, err := tls.Dial("tcp", l.Addr().String(), config)
				require.NoError(t, err)
				state := conn.ConnectionState()
				assert.Equal(t, version, state.Version)
				assert.Equal(t, "echo", state.NegotiatedProtocol)
				assert.Equal(t, resumed, state.DidResume)
				checkEcho(t, conn)
			}
		}
		require.NoError(t, l.Shutdown(c.Grace()))
		assert.NoError(t, <-serveResult)
	})
}

func TestFibernetTLSClientWithStandardServer(t *testing.T) {
	withLoop(t, func(t *testing.T, c *bartender.Context) {
		l, err := tls.Listen("tcp", "127.0.0.1:0", testcert.Server())
		require.NoError(t, err)
		defer l.Close()
		go func() {
			if conn, err := l.Accept(); err == nil {
				io.Copy(conn, conn)
				conn.Close()
			}
		}()
		conn, err := fibernet.DialTLS(c, "tcp", l.Addr().String(), testcert.Client())
		require.NoError(t, err)
		checkEcho(t, conn)
	})
}
