package fibernet_test

import (
	"crypto/tls"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/internal/testcert"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// runHandshake starts TLS on both ends of a new connection, and returns the error of each.
func runHandshake(t *testing.T, c *bartender.Context, clientConfig, serverConfig *tls.Config) (client, server *fibernet.Conn, clientErr, serverErr error) {
	client, server = newConnPair(t, c, "tcp")
	wait := startCall(c, func() error { return server.StartTLSServer(serverConfig) })
	clientErr = client.StartTLSClient(clientConfig)
	return client, server, clientErr, wait()
}

func TestALPNAndClientCertificatesAreNegotiated(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		for _, version := range []uint16{tls.VersionTLS12, tls.VersionTLS13} {
			clientConfig, serverConfig := testcert.Client(), testcert.Server()
			clientConfig.NextProtos, serverConfig.NextProtos = []string{"a", "b"}, []string{"b"}
			clientConfig.Certificates, serverConfig.ClientAuth = serverConfig.Certificates, tls.RequireAndVerifyClientCert
			clientConfig.MaxVersion = version
			client, server, clientErr, serverErr := runHandshake(t, c, clientConfig, serverConfig)
			require.NoError(t, clientErr)
			require.NoError(t, serverErr)
			for _, conn := range []*fibernet.Conn{client, server} {
				state := conn.TLS()
				assert.Equal(t, version, state.Version)
				assert.Equal(t, "b", state.NegotiatedProtocol)
				assert.Equal(t, testcert.Name, state.PeerCertificates[0].Subject.CommonName)
			}
			queueAndCloseWrite(t, client, []byte("secret"))
			requireReadAll(t, server, "secret")
		}
	})
}

func TestHandshakeErrorIncludesCauseAtBothEnds(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		serverConfig := testcert.Server()
		serverConfig.ClientAuth = tls.RequireAnyClientCert
		client, server, _, serverErr := runHandshake(t, c, testcert.Client(), serverConfig)
		for _, err := range []error{serverErr, extractError(server.ReadLine()), server.TryQueue(largePayload), server.Handshake(), server.Close()} {
			assert.ErrorContains(t, err, "didn't provide a certificate")
		}
		assert.Nil(t, server.TLS())
		assert.ErrorContains(t, extractError(client.ReadLine()), "certificate required")
	})
}

func TestDialTLSChecksTheHostOfTheAddress(t *testing.T) {
	runWithServer(t, "tls", func(l *fibernet.Listener) error { return l.Serve(echoStream) }, func(t *testing.T, c *bartender.Context, l *fibernet.Listener) {
		config := testcert.Client()
		config.ServerName = ""
		conn, err := fibernet.DialTLS(c, "tcp", l.Addr().String(), config)
		require.NoError(t, err)
		defer conn.Close()
		requireEcho(t, conn, "hello")
		assert.Empty(t, config.ServerName, "the caller's Config was changed")
		assert.NotImplements(t, (*interface{ ConnectionState() tls.ConnectionState })(nil), conn)

		config.ServerName = "other.test"
		var verificationErr *tls.CertificateVerificationError
		assert.ErrorAs(t, extractError(fibernet.DialTLS(c, "tcp", l.Addr().String(), config)), &verificationErr)
	})
}

func TestInvalidTLSCallsAreRejected(t *testing.T) {
	forEachTransport(t, []string{"tls"}, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		assert.ErrorContains(t, extractError(fibernet.ListenTLS(c, "tcp", loopbackAddress, nil)), "no Certificates")
		assert.ErrorContains(t, server.StartTLSServer(new(tls.Config)), "no Certificates")
		assert.ErrorContains(t, client.StartTLSClient(nil), "nil tls.Config")
		assert.ErrorContains(t, server.StartTLSServer(testcert.Server()), "uses TLS already")
		writeString(t, client, "fine")
		requireRead(t, server, "fine")
	})
}

func startTLSOnRequest(conn *fibernet.Conn) error {
	line, err := conn.ReadLine()
	if err != nil || string(line) != "STARTTLS\n" {
		_ = conn.Queue(line)
		return err
	}
	_ = conn.Queue([]byte("ready\n"))
	return conn.StartTLSServer(testcert.Server())
}

func TestStartTLSFlushesPlaintextAndRejectsPlaintextInjection(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startRequestServer(t, c, "tcp", fibernet.Handler{Request: startTLSOnRequest})
		conn := mustDial(t, c, s)
		assert.Nil(t, conn.TLS())
		assert.NoError(t, conn.Handshake())
		writeString(t, conn, "plain\nSTARTTLS\n")
		requireRead(t, conn, "plain\nready\n")
		require.NoError(t, conn.StartTLSClient(testcert.Client()))
		requireEcho(t, conn, "secret\n")

		injectingClient := mustDial(t, c, s)
		writeString(t, injectingClient, "STARTTLS\nsmuggled\n")
		assert.ErrorContains(t, s.receiveCloseError(t), "does not look like a TLS handshake")
		requireReadAll(t, injectingClient, "ready\n")
	})
}

func TestReadsAndWritesDuringTheHandshakeWaitForIt(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := mustListen(t, c, "tls")
		client, server := mustDial(t, c, l), mustAccept(t, l)
		require.NoError(t, server.SetDeadline(c.Now().Add(shortTimeout)))
		assert.ErrorIs(t, extractError(server.Write([]byte("withdrawn"))), bartender.ErrTimeout)
		assert.ErrorIs(t, extractError(server.ReadLine()), bartender.ErrTimeout)
		assert.ErrorIs(t, server.Handshake(), bartender.ErrTimeout)
		require.NoError(t, server.SetDeadline(time.Time{}))

		var lines []string
		read := func() error { lines = append(lines, formatResult(server.ReadLine())); return nil }
		write := func() error { return extractError(server.Write([]byte("written "))) }
		waits := []func() error{startCall(c, read), startCall(c, write), startCall(c, read), startCall(c, write), startCall(c, server.Handshake)}
		queueAndCloseWrite(t, server, []byte("queued"))
		require.NoError(t, client.StartTLSClient(testcert.Client()))
		writeString(t, client, "a\nb\n")
		requireReadAll(t, client, "written written queued")
		for _, wait := range waits {
			assert.NoError(t, wait())
		}
		assert.Equal(t, []string{"a\n", "b\n"}, lines)
	})
}

func TestCloseDuringTheHandshakeStillDeliversWhatIsQueued(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := mustListen(t, c, "tls")
		client, server := mustDial(t, c, l), mustAccept(t, l)
		require.NoError(t, server.Queue([]byte("busy, sorry")))
		require.NoError(t, server.Close())
		require.NoError(t, client.StartTLSClient(testcert.Client()))
		requireReadAll(t, client, "busy, sorry")

		client, server = mustDial(t, c, l), mustAccept(t, l)
		read := startCall(c, func() error { return extractError(server.ReadLine()) })
		require.NoError(t, server.Close())
		assert.ErrorIs(t, read(), net.ErrClosed)
		requireReadAll(t, client, "")
	})
}

func TestHandshakeWithUnresponsivePeerTimesOut(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startRequestServer(t, c, "tls", fibernet.Handler{Request: echoLine})
		startTime := c.Now()
		requireReadAll(t, mustDial(t, c, s), "")
		assert.Equal(t, 10*time.Second, c.Now().Sub(startTime))
		assert.Zero(t, s.closeErrors.Len(), "Handler.Close must not be called after a failed handshake")

		unresponsiveListener := mustListen(t, c, "tcp")
		assert.ErrorIs(t, extractError(fibernet.DialTLS(c, "tcp", unresponsiveListener.Addr().String(), nil)), bartender.ErrTimeout)
	}, bartender.WithVirtualTime(20*time.Millisecond))
}

func TestShutdownDoesNotWaitForAHandshakeOfServeRequests(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startRequestServer(t, c, "tls", fibernet.Handler{Request: echoLine})
		fibers := len(c.Fibers())
		idleClient := mustDial(t, c, s)
		waitUntil(t, c, func() bool { return len(c.Fibers()) > fibers })
		startTime := c.Now()
		require.NoError(t, s.Shutdown(longTimeout))
		assert.Equal(t, startTime, c.Now())
		requireReadAll(t, idleClient, "")
	}, bartender.WithVirtualTime(20*time.Millisecond))
}

func TestBlockedHandshakesDoNotDelayAcceptOrOtherConns(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		const handshakeCount = 24
		config, blocked, release := testcert.Server(), make(chan struct{}, handshakeCount), make(chan struct{})
		config.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			if len(hello.SupportedProtos) > 0 {
				blocked <- struct{}{}
				<-release
			}
			return nil, nil
		}
		l := mustListen(t, c, "tcp")
		require.NoError(t, l.UseTLS(config))
		startCall(c, func() error { return l.Serve(echoStream) })
		established := dialTransport(t, c, l, "tls")
		require.NoError(t, c.Group(func(g *bartender.Group) error {
			defer close(release)
			slow := testcert.Client()
			slow.NextProtos = []string{"slow"}
			for range handshakeCount {
				mustDial(t, c, l) // this client sends nothing
				g.Go(func() error {
					conn, err := fibernet.DialTLS(c, "tcp", l.Addr().String(), slow)
					if err == nil {
						requireEcho(t, conn, "at last")
					}
					return err
				})
			}
			for range handshakeCount {
				require.NoError(t, extractError(bartender.Recv(c, blocked)))
				requireEcho(t, established, "still served")
			}
			requireEcho(t, dialTransport(t, c, l, "tls"), "new client")
			return nil
		}))
	})
}

func TestPanicInConfigCallbackEndsOnlyItsConnection(t *testing.T) {
	log, withLog := looptest.NewLog()
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		client, server := newConnPair(t, c, "tcp")
		startCall(c, func() error { return client.StartTLSClient(testcert.Client()) })
		config := &tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { panic("no such site") }}
		assert.ErrorContains(t, server.StartTLSServer(config), "no such site")
		assert.Contains(t, <-log, "no such site")
	}, withLog)
}

func TestTwoReadersAndTwoWritersAtEachEndOfTLS(t *testing.T) {
	forEachTransport(t, []string{"tls"}, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		const size = 600 << 10
		actual := map[string]int{}
		require.NoError(t, c.Group(func(g *bartender.Group) error {
			for _, conn := range []*fibernet.Conn{client, server} {
				for _, letter := range []string{"a", "b"} {
					g.Go(func() error { return extractError(io.WriteString(conn, strings.Repeat(letter, size))) })
					g.Go(func() error { actual[formatResult(conn.ReadN(size))]++; return nil })
				}
			}
			return nil
		}))
		assert.Equal(t, 2, actual[strings.Repeat("a", size)])
		assert.Equal(t, 2, actual[strings.Repeat("b", size)])
	})
}
