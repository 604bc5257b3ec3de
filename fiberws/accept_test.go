package fiberws_test

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fiberws"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAcceptUsesTheSubprotocolThatTheHandlerSet(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		for _, tc := range []struct{ headerName, headerValue, offers, expected string }{
			{"Sec-Websocket-Protocol", "ticket.1", "other, ticket.1", "ticket.1"},
			{"Sec-WebSocket-Protocol", "ticket.1", "ticket.1", "ticket.1"},
			{"Sec-Websocket-Protocol", "b, a", "b, a", "b"},
			{"Sec-Websocket-Protocol", "ticket.1", "ticket.1, listed", "listed"},
			{"Sec-WebSocket-Protocol", "ticket.1", "other", ""},
			{"Sec-Websocket-Protocol", "", "", ""},
		} {
			s := startHTTPServer(t, c, func(w http.ResponseWriter, r *http.Request) {
				w.Header()[tc.headerName] = []string{tc.headerValue}
				fiberws.Accept(w, r, fiberws.Handler{Subprotocols: []string{"listed"}, Open: func(conn *fiberws.Conn) error {
					assert.Equal(t, tc.expected, conn.Subprotocol())
					return nil
				}})
			})
			p, response := s.sendRequest(handshakePrefix + "Sec-WebSocket-Protocol: " + tc.offers + "\r\n\r\n")
			assert.Equal(t, tc.expected, strings.Join(response.Header.Values("Sec-WebSocket-Protocol"), "|"), "%+v", tc)
			p.Close()
		}
	})
}

func TestOriginsOfShellsAndNativeClients(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		unlisted := startServer(t, c, fiberws.Handler{Message: echoMessage})
		getStatus := func(s *testServer, origin string) int {
			p, response := s.sendRequest(handshakePrefix + "Origin: " + origin + "\r\n\r\n")
			defer p.Close()
			return response.StatusCode
		}
		for _, origin := range []string{"null", "file://", "file:///android_asset/", "capacitor://localhost", "app://.", "chrome-extension://abc"} {
			listed := startServer(t, c, fiberws.Handler{Message: echoMessage, Origins: []string{origin}})
			assert.Equal(t, 101, getStatus(listed, origin), origin)
			assert.Equal(t, 403, getStatus(listed, "https://other.test"), origin)
			assert.Equal(t, 403, getStatus(unlisted, origin), origin)
		}
		for _, origin := range []string{"http://server.example.com/", "ws://server.example.com", "wss://server.example.com"} {
			assert.Equal(t, 101, getStatus(unlisted, origin), origin)
		}
		assert.Equal(t, 403, getStatus(unlisted, "app://server.example.com"))
		listed := startServer(t, c, fiberws.Handler{Message: echoMessage, Origins: []string{"http://localhost"}})
		assert.Equal(t, 101, getStatus(listed, "http://localhost/"))
	})
}

func TestRejectionHasRFCSpellingAndOnlyTheStatusText(t *testing.T) {
	recorder := httptest.NewRecorder()
	assert.Error(t, fiberws.Accept(recorder, httptest.NewRequest("GET", "/", nil), fiberws.Handler{Message: echoMessage}))
	var header strings.Builder
	require.NoError(t, recorder.Header().Write(&header))
	assert.Contains(t, header.String(), "Sec-WebSocket-Version: 13\r\n")
	assert.Equal(t, "Upgrade Required\n", recorder.Body.String())
}

// A hijackOnlyWriter is a middleware ResponseWriter that has Hijack but no Unwrap.
type hijackOnlyWriter struct{ http.ResponseWriter }

func (w hijackOnlyWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return w.ResponseWriter.(http.Hijacker).Hijack()
}

// A connWrappingWriter is a middleware ResponseWriter whose Hijack wraps the connection.
type connWrappingWriter struct {
	http.ResponseWriter
	closeCount *int
}

func (w connWrappingWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := w.ResponseWriter.(http.Hijacker).Hijack()
	return closeCountingConn{conn, w.closeCount}, buffered, err
}

type closeCountingConn struct {
	net.Conn
	closeCount *int
}

func (c closeCountingConn) Close() error {
	*c.closeCount++
	return c.Conn.Close()
}

func TestAcceptWorksThroughAHijackThatWrapsTheConnection(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		closeCount := 0
		p := startHTTPServer(t, c, func(w http.ResponseWriter, r *http.Request) {
			assert.NoError(t, fiberws.Accept(connWrappingWriter{w, &closeCount}, r, fiberws.Handler{Message: echoMessage}))
		}).connectRawPeer()
		p.sendFrames(textFrame("tea"))
		p.expectFrames(textFrame("tea"))
		assert.Zero(t, closeCount)
		p.sendFrames(closeFrame(1000, ""))
		p.expectFrames(closeFrame(1000, ""))
		p.expectEOF()
		require.NoError(t, c.Sleep(time.Minute))
		assert.Equal(t, 1, closeCount)
	})
}

func TestDialSpellsItsHeadersAsTheRFCDoes(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		l := listen(t, c)
		defer l.Close()
		c.Go(func() {
			fiberws.Dial(c, "ws://"+l.Addr().String(), fiberws.WithSubprotocols("chat"), fiberws.WithCompression())
		})
		conn, err := l.AcceptConn()
		require.NoError(t, err)
		defer conn.Close()
		head, err := conn.ReadUntil([]byte("\r\n\r\n"))
		require.NoError(t, err)
		for _, name := range []string{"Key", "Version", "Protocol", "Extensions"} {
			assert.Contains(t, string(head), "\r\nSec-WebSocket-"+name+": ")
		}
	})
}

func TestAcceptWorksThroughHijackWithoutUnwrap(t *testing.T) {
	accept := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fiberws.Accept(hijackOnlyWriter{w}, r, fiberws.Handler{Message: echoMessage})
	})
	log, logOption := looptest.NewLog()
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		earlyFrame := (&rawPeer{isClient: true}).encodeFrames(textFrame("early"))
		p, response := startHTTPServer(t, c, accept).sendRequest(handshakePrefix + "\r\n" + string(earlyFrame))
		assert.Equal(t, 101, response.StatusCode)
		p.expectFrames(textFrame("early"))

		_, response = startHTTPServer(t, c, fiberhttp.Blocking(accept).ServeHTTP).sendRequest(handshakePrefix + "\r\n")
		assert.Equal(t, 500, response.StatusCode)
		body, _ := io.ReadAll(response.Body)
		assert.Empty(t, body)
		entry, err := bartender.Recv(c, log)
		require.NoError(t, err)
		assert.Contains(t, entry, "not under Blocking")
	}, logOption)
}
