package conformance

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/testcert"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// An httpFixture is a net/http server on a fibernet.Listener, with a client for it.
type httpFixture struct {
	url        string
	client     *http.Client
	protoMajor int // the major version of HTTP
	connCount  atomic.Int32
}

// withHTTPFixtures runs test against handler without TLS, with the Listener's TLS, with
// net/http's TLS and HTTP/2, and with a client that dials on the loop.
func withHTTPFixtures(t *testing.T, handler http.HandlerFunc, test func(*testing.T, *httpFixture)) {
	for _, mode := range []string{"plain", "tls", "http2", "dialled"} {
		t.Run(mode, func(t *testing.T) {
			withLoop(t, func(t *testing.T, c *bartender.Context) {
				transport := &http.Transport{TLSClientConfig: testcert.Client(), ForceAttemptHTTP2: mode == "http2"}
				s := &httpFixture{url: "http://", client: &http.Client{Transport: transport}, protoMajor: 1}
				server := &http.Server{Handler: handler, TLSConfig: testcert.Server(), ReadHeaderTimeout: time.Minute,
					ConnContext: func(ctx context.Context, _ net.Conn) context.Context { s.connCount.Add(1); return ctx }}
				serve := server.Serve
				var config *tls.Config
				switch mode {
				case "tls":
					s.url, config = "https://", testcert.Server()
				case "http2":
					s.url, s.protoMajor = "https://", 2
					serve = func(l net.Listener) error { return server.ServeTLS(l, "", "") }
				case "dialled":
					transport.DialContext = func(_ context.Context, network, address string) (net.Conn, error) {
						return fibernet.Dial(c, network, address)
					}
				}
				l, serveResult := listen(t, c, config), make(chan error)
				s.url += l.Addr().String()
				go func() { serveResult <- serve(l) }()
				test(t, s)
				transport.CloseIdleConnections()
				assert.NoError(t, server.Close())
				assert.Equal(t, http.ErrServerClosed, <-serveResult)
			})
		})
	}
}

func (s *httpFixture) checkPost(t *testing.T, body string) {
	resp, err := s.client.Post(s.url, "text/plain", strings.NewReader(body))
	if !assert.NoError(t, err) {
		return
	}
	defer resp.Body.Close()
	actual, err := io.ReadAll(resp.Body)
	assert.NoError(t, err)
	assert.Equal(t, s.protoMajor, resp.ProtoMajor)
	assert.True(t, string(actual) == body, "the %d bytes received differ from those sent", len(actual))
}

func TestHTTPKeepsConnectionsAliveAndServesManyAtOnce(t *testing.T) {
	withHTTPFixtures(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		w.Write(body)
	}, func(t *testing.T, s *httpFixture) {
		for range 20 {
			s.checkPost(t, rand.Text())
		}
		assert.Less(t, s.connCount.Load(), int32(10))
		var clients sync.WaitGroup
		for range 8 {
			clients.Go(func() { s.checkPost(t, strings.Repeat(rand.Text(), 20_000)) })
		}
		clients.Wait()
	})
}

func TestHTTPHandlerDetectsDisconnect(t *testing.T) {
	contextErrors := make(chan error)
	withHTTPFixtures(t, func(w http.ResponseWriter, r *http.Request) {
		w.(http.Flusher).Flush()
		<-r.Context().Done()
		contextErrors <- r.Context().Err()
	}, func(t *testing.T, s *httpFixture) {
		resp, err := s.client.Get(s.url)
		require.NoError(t, err)
		resp.Body.Close()
		assert.Equal(t, context.Canceled, <-contextErrors)
	})
}

func TestWebSocketExchange(t *testing.T) {
	handlerErrors := make(chan error)
	withHTTPFixtures(t, func(w http.ResponseWriter, r *http.Request) {
		socket, err := websocket.Accept(w, r, nil)
		for err == nil {
			socket.SetReadLimit(-1)
			messageType, message, readErr := socket.Read(context.Background())
			if err = readErr; err == nil {
				err = socket.Write(context.Background(), messageType, message)
			}
		}
		handlerErrors <- err
	}, func(t *testing.T, s *httpFixture) {
		socket, _, err := websocket.Dial(t.Context(), s.url, &websocket.DialOptions{HTTPClient: s.client})
		require.NoError(t, err)
		socket.SetReadLimit(-1)
		for _, message := range []string{"hello", "", strings.Repeat(rand.Text(), 20_000)} {
			require.NoError(t, socket.Write(t.Context(), websocket.MessageText, []byte(message)))
			messageType, actual, err := socket.Read(t.Context())
			require.NoError(t, err)
			assert.Equal(t, websocket.MessageText, messageType)
			assert.True(t, string(actual) == message, "the %d bytes received differ from those sent", len(actual))
		}
		assert.NoError(t, socket.Close(websocket.StatusNormalClosure, ""))
		assert.Equal(t, websocket.StatusNormalClosure, websocket.CloseStatus(<-handlerErrors))
	})
}
