package fiberhttp_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"testing"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/internal/testcert"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// tunnelTo copies between client and target until either closes.
func tunnelTo(t *testing.T, client net.Conn, target *fibernet.Listener) {
	defer client.Close()
	server, err := fibernet.Dial(target.Context(), "tcp", target.Addr().String())
	require.NoError(t, err)
	target.Context().Go(func() {
		io.Copy(server, client)
		server.Close()
	})
	io.Copy(client, server)
}

func newProxyClient(c *bartender.Context, proxyURL *url.URL) *http.Client {
	transport := fiberhttp.NewTransport(c)
	transport.TLSConfig = testcert.Client()
	transport.Proxy = http.ProxyURL(proxyURL)
	transport.ProxyConnectHeader = http.Header{"Token": {"1"}}
	return &http.Client{Transport: transport}
}

func TestHTTPProxyForwardsHTTPAndTunnelsHTTPS(t *testing.T) {
	for _, scheme := range []string{"http", "https"} {
		t.Run(scheme, func(t *testing.T) {
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
				target := serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
					assert.Empty(t, r.Header["Proxy-Authorization"])
					assert.Empty(t, r.Header["Token"])
					io.WriteString(w, "server "+r.RequestURI)
				})
				require.NoError(t, target.UseTLS(testcert.Server()))
				tunnelCount := 0
				proxy := serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
					switch {
					case r.Header.Get("Proxy-Authorization") != "Basic dTpw":
						w.WriteHeader(http.StatusProxyAuthRequired)
					case r.Method != "CONNECT":
						io.WriteString(w, "proxy "+r.RequestURI)
					default:
						tunnelCount++
						assert.Equal(t, target.Addr().String(), r.RequestURI)
						assert.Equal(t, "1", r.Header.Get("Token"))
						w.WriteHeader(http.StatusOK)
						conn, _, err := http.NewResponseController(w).Hijack()
						require.NoError(t, err)
						tunnelTo(t, conn, target)
					}
				})
				if scheme == "https" {
					require.NoError(t, proxy.UseTLS(testcert.Server()))
				}
				proxyURL := &url.URL{Scheme: scheme, Host: proxy.Addr().String(), User: url.UserPassword("u", "p")}
				client, address := newProxyClient(c, proxyURL), target.Addr().String()
				for range 2 {
					assert.Equal(t, "proxy http://"+address+"/a", mustFetchBody(t, client, "http://"+address+"/a", nil))
					assert.Equal(t, "server /b", mustFetchBody(t, client, "https://"+address+"/b", nil))
				}
				assert.Equal(t, map[string]int{"http": 1, "https": 2}[scheme], tunnelCount)

				proxyURL.User = url.UserPassword("u", "secret")
				_, err := fetchBody(context.Background(), client, "https://"+address, nil)
				assert.ErrorContains(t, err, "407 Proxy Authentication Required", "the tunnel of other credentials is not reused")
				assert.NotContains(t, fmt.Sprint(err), "secret")

				proxyURL.Scheme = "ftp"
				_, err = fetchBody(context.Background(), client, "https://"+address, nil)
				assert.ErrorContains(t, err, `invalid proxy URL with scheme "ftp"`)
			})
		})
	}
}

func TestSOCKS5ProxyTunnels(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		target, proxy := serveHandler(t, c, writeHello), listen(t, c)
		port := target.Addr().(*net.TCPAddr).Port
		c.Go(func() {
			proxy.Serve(func(conn *fibernet.Conn) {
				for _, step := range []struct{ expected, reply []byte }{
					{[]byte{5, 1, 0}, []byte{5, 0}},
					{[]byte{5, 1, 0, 1, 127, 0, 0, 1, byte(port >> 8), byte(port)}, []byte{5, 0, 0, 1, 0, 0, 0, 0, 0, 0}},
				} {
					actual, _ := conn.ReadN(len(step.expected))
					assert.Equal(t, step.expected, actual)
					conn.Queue(step.reply)
				}
				tunnelTo(t, conn, target)
			})
		})
		client := newProxyClient(c, &url.URL{Scheme: "socks5", Host: proxy.Addr().String()})
		assert.Equal(t, "hello", mustFetchBody(t, client, formatURL(target), nil))
	})
}
