package fiberws_test

import (
	"io"
	"net/http"
	"net/url"
	"testing"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/fiberws"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDialTunnelsThroughAProxyEvenWithoutTLS(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		server, proxy := startServer(t, c, fiberws.Handler{Message: echoMessage}), listen(t, c)
		var requestLine string
		c.Go(func() {
			fiberhttp.Serve(proxy, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				requestLine = r.Method + " " + r.RequestURI
				upstream, err := fibernet.Dial(c, "tcp", server.Addr().String())
				require.NoError(t, err)
				w.WriteHeader(http.StatusOK)
				client, _, err := http.NewResponseController(w).Hijack()
				require.NoError(t, err)
				defer client.Close()
				c.Go(func() {
					io.Copy(upstream, client)
					upstream.Close()
				})
				io.Copy(client, upstream)
			}))
		})
		conn, err := fiberws.Dial(c, server.url, fiberws.WithProxy(http.ProxyURL(&url.URL{Scheme: "http", Host: proxy.Addr().String()})))
		require.NoError(t, err)
		assert.Equal(t, "CONNECT "+server.Addr().String(), requestLine)
		require.NoError(t, conn.Send(fiberws.Text, []byte("tea")))
		_, message, err := conn.Read()
		require.NoError(t, err)
		assert.Equal(t, "tea", string(message))
	})
}
