package fiberws_test

import (
	"crypto/tls"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/fiberws"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/internal/testcert"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAcceptRespondsToRFCExampleHandshake(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startHTTPServer(t, c, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Set-Cookie", "id=1\r\nInjected: yes")
			w.Header().Set("Sec-WebSocket-Extensions", "permessage-deflate")
			fiberws.Accept(w, r, fiberws.Handler{Message: echoMessage, Subprotocols: []string{"v3", "superchat", "chat"}})
		})
		earlyFrame := (&rawPeer{isClient: true}).encodeFrames(textFrame("sent with the handshake"))
		p, response := s.sendRequest(strings.Replace(handshakePrefix, "Upgrade\r", "keep-alive, upgrade\r", 1) +
			"Sec-WebSocket-Protocol: chat, superchat\r\nSec-WebSocket-Extensions: permessage-deflate\r\n\r\n" + string(earlyFrame))
		assert.Equal(t, http.Header{
			"Connection": {"Upgrade"}, "Upgrade": {"websocket"}, "Set-Cookie": {"id=1  Injected: yes"},
			"Sec-Websocket-Accept": {"s3pPLMBiTxaQ9kYGzzhZRbK+xOo="}, "Sec-Websocket-Protocol": {"superchat"},
		}, response.Header)
		p.expectFrames(textFrame("sent with the handshake"))
	})
}

func TestAcceptRejectsInvalidHandshake(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startServer(t, c, fiberws.Handler{Message: echoMessage})
		for _, tc := range []struct {
			old, new string
			status   int
			cause    string
		}{
			{"GET", "POST", 405, "POST"},
			{"HTTP/1.1", "HTTP/1.0", 426, "HTTP/1.1"},
			{"Upgrade: websocket", "Upgrade: h2c", 426, "upgrade"},
			{"Connection: Upgrade", "Connection: keep-alive", 426, "upgrade"},
			{"Version: 13", "Version: 8", 426, "version 13"},
			{"-Key", "-Other", 400, "Key"},
			{"dGhlIHNh", "", 400, "Key"},
			{"dGhl", "????", 400, "Key"},
			{"13\r\n", "13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n", 400, "Key"},
			{"13\r\n", "13\r\nContent-Length: 2\r\n\r\n", 400, "body"},
		} {
			p, response := s.sendRequest(strings.Replace(handshakePrefix, tc.old, tc.new, 1) + "\r\n")
			assert.Equal(t, tc.status, response.StatusCode, tc.new)
			assert.Equal(t, tc.status == 426, response.Header.Get("Sec-WebSocket-Version") == "13", tc.new)
			assert.ErrorContains(t, mustReceive(t, s.acceptResults), tc.cause)
			p.Close()
		}
		assert.Zero(t, s.openedConns.Len()+s.closeErrors.Len(), "calls of the Handler")
	})
}

func TestOnlyTheSameOriginAndThoseListedMayConnect(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		same := startServer(t, c, fiberws.Handler{Message: echoMessage})
		listed := startServer(t, c, fiberws.Handler{Message: echoMessage, Origins: []string{"https://App.test", "https://*.friend.test"}})
		all := startServer(t, c, fiberws.Handler{Message: echoMessage, Origins: []string{"*"}})
		for origin, expected := range map[string][3]int{
			"http://server.example.com":            {101, 101, 101},
			"https://SERVER.example.com":           {101, 101, 101},
			"http://server.example.com:81":         {403, 403, 101},
			"http://server.example.com.other.test": {403, 403, 101},
			"null":                                 {403, 403, 101},
			"":                                     {403, 403, 101},
			"https://app.test":                     {403, 101, 101},
			"http://app.test":                      {403, 403, 101},
			"https://app.test.other.test":          {403, 403, 101},
			"https://a.friend.test":                {403, 101, 101},
			"https://unfriend.test":                {403, 403, 101},
		} {
			for i, s := range []*testServer{same, listed, all} {
				p, response := s.sendRequest(handshakePrefix + "Origin: " + origin + "\r\n\r\n")
				assert.Equal(t, expected[i], response.StatusCode, "%q at server %d", origin, i)
				p.Close()
			}
		}
	})
}

func TestServerMisconfigurationIsLoggedAndNotSentToTheClient(t *testing.T) {
	log, logOption := looptest.NewLog()
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		accept := func(h fiberws.Handler) http.HandlerFunc {
			return func(w http.ResponseWriter, r *http.Request) { fiberws.Accept(w, r, h) }
		}
		for cause, handler := range map[string]http.HandlerFunc{
			"neither Open nor Message":  accept(fiberws.Handler{}),
			`"app.test" in Handler`:     accept(fiberws.Handler{Message: echoMessage, Origins: []string{"app.test"}}),
			`"https://app.test/" in Ha`: accept(fiberws.Handler{Message: echoMessage, Origins: []string{"https://app.test/"}}),
			"MaxMessage is -1":          accept(fiberws.Handler{Message: echoMessage, MaxMessage: -1}),
			"not under Blocking":        fiberhttp.Blocking(accept(fiberws.Handler{Message: echoMessage})).ServeHTTP,
		} {
			_, err := fiberws.Dial(c, startHTTPServer(t, c, handler).url)
			status, body := requireHandshakeError(t, err)
			assert.Equal(t, 500, status)
			assert.Equal(t, "Internal Server Error\n", body)
			assert.Contains(t, strings.ReplaceAll(<-log, `\"`, `"`), cause)
		}
	}, logOption)
}

func requireHandshakeError(t *testing.T, err error) (status int, body string) {
	var handshakeErr *fiberws.HandshakeError
	require.ErrorAs(t, err, &handshakeErr)
	p, err := io.ReadAll(handshakeErr.Response.Body)
	require.NoError(t, err)
	return handshakeErr.Response.StatusCode, string(p)
}

func TestDialSendsItsOptionsOverTLS(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		var request *http.Request
		s := startHTTPServer(t, c, func(w http.ResponseWriter, r *http.Request) {
			request = r.Clone(t.Context())
			fiberws.Accept(w, r, fiberws.Handler{Message: echoMessage, Subprotocols: []string{"b"}})
		})
		require.NoError(t, s.UseTLS(testcert.Server()))
		s.url = "wss://ann:secret@" + s.Addr().String() + "/a%20b?q=1#part"
		tlsOption := fiberws.WithTLS(testcert.Client())
		conn := s.dial(tlsOption, fiberws.WithSubprotocols("a", "b"), fiberws.WithHeader("Host", "named.test"), fiberws.WithHeader("Cookie", "id=1"))
		user, password, _ := request.BasicAuth()
		assert.Equal(t, []string{"/a%20b?q=1", "named.test", "id=1", "ann", "secret", "b"},
			[]string{request.RequestURI, request.Host, request.Header.Get("Cookie"), user, password, conn.Subprotocol()})
		require.NoError(t, conn.Send(fiberws.Text, []byte("hello")))
		requireMessage(t, conn, "hello")

		_, err := fiberws.Dial(c, s.url, tlsOption, fiberws.WithHeader("Origin", "http://"+s.Addr().String()))
		status, _ := requireHandshakeError(t, err)
		assert.Equal(t, 403, status, "an http origin differs from that of a TLS server")
		assert.NotRegexp(t, "secret|q=1", err.Error())

		_, err = fiberws.Dial(c, s.url)
		assert.ErrorAs(t, err, new(*tls.CertificateVerificationError))
	})
}

func TestDialKeepsFramesSentWithHandshakeResponse(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		_, conn, err := dialWithResponse(t, c, func(r *http.Request) string {
			return "HTTP/1.1 103 Early Hints\r\n\r\n" + formatAcceptResponse(r) + "\r\n\x81\x02hi"
		})
		require.NoError(t, err)
		requireMessage(t, conn, "hi")
	})
}

func TestDialRejectsInvalidResponse(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		for _, tc := range [][3]string{
			{"101 Switching Protocols", "302 Found\r\nContent-Length: 0", "302 Found"},
			{"WebSocket\r", "h2c\r", "other than WebSocket"},
			{"Connection: upgrade\r\n", "", "other than WebSocket"},
			{"Accept: ", "Accept: x", "does not match"},
			{"Upgrade:", "Sec-WebSocket-Extensions: permessage-deflate\r\nUpgrade:", "extension"},
			{"Upgrade:", "Sec-WebSocket-Protocol: other\r\nUpgrade:", `"other"`},
			{"HTTP/1.1", "SSH-2.0", "malformed response"},
			{"Upgrade:", strings.Repeat("A: b\r\n", 20_000) + "Upgrade:", "65536 bytes"},
		} {
			p, _, err := dialWithResponse(t, c, func(r *http.Request) string {
				return strings.Replace(formatAcceptResponse(r), tc[0], tc[1], 1) + "\r\n"
			}, fiberws.WithSubprotocols("chat"))
			assert.ErrorContains(t, err, tc[2])
			p.Abort()
		}
	})
}

func TestHandshakeErrorContainsBodyPrefix(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		for sent, expected := range map[string]string{
			"Transfer-Encoding: chunked\r\n\r\n2\r\nno\r\n0\r\n\r\n": "no",
			"Content-Length: 100\r\n\r\nit stalls":                   "it stalls",
			"\r\n" + strings.Repeat("x", 70_000):                     strings.Repeat("x", 64<<10),
		} {
			p, _, err := dialWithResponse(t, c, func(*http.Request) string { return "HTTP/1.1 401 Unauthorized\r\n" + sent })
			status, body := requireHandshakeError(t, err)
			assert.Equal(t, 401, status)
			assert.Equal(t, expected, body)
			p.Abort()
		}
	})
}

func TestDialTimesOutWithoutResponse(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		start := c.Now()
		_, _, err := dialWithResponse(t, c, func(*http.Request) string { return "" })
		assert.ErrorIs(t, err, bartender.ErrTimeout)
		assert.Equal(t, 30*time.Second, c.Now().Sub(start))
	})
}

func TestDialRejectsInvalidArgumentBeforeConnecting(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l, err := fibernet.Listen(c, "tcp", "127.0.0.1:0")
		require.NoError(t, err)
		addr := l.Addr().String()
		for url, cause := range map[string]string{addr: "invalid URL", "ftp://" + addr: "ws://", "ws:///path": "host"} {
			_, err := fiberws.Dial(c, url)
			assert.ErrorContains(t, err, cause)
		}
		for cause, opt := range map[string]fiberws.DialOption{
			`invalid value for header "Cookie"`: fiberws.WithHeader("Cookie", "a\r\nInjected: yes"),
			"is reserved for the handshake":     fiberws.WithHeader("Sec-WebSocket-Extensions", "permessage-deflate"),
			`"a, b" is not`:                     fiberws.WithSubprotocols("a, b"),
			"HighWater is -1":                   fiberws.WithHighWater(-1),
		} {
			_, err := fiberws.Dial(c, "ws://"+addr, opt)
			assert.ErrorContains(t, err, cause)
		}
	})
}

func TestRejectedDialClosesKeepAliveConnection(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		p, _, err := dialWithResponse(t, c, func(*http.Request) string {
			return "HTTP/1.1 401 Unauthorized\r\nContent-Length: 2\r\n\r\nno"
		})
		_, body := requireHandshakeError(t, err)
		assert.Equal(t, "no", body)
		require.NoError(t, p.SetDeadline(c.Now().Add(testTimeout)))
		_, err = p.ReadByte()
		assert.ErrorIs(t, err, io.EOF)
	})
}
