package conformance

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/pprof"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/coder/websocket"
	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/internal/testcert"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// newTestMux returns handlers that work under both fiberhttp and net/http.
func newTestMux() *http.ServeMux {
	mux := http.NewServeMux()
	mux.HandleFunc("/echo", func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		w.Header().Set("Trailer", "Size")
		w.Write(body)
		w.Header().Set("Size", fmt.Sprint(len(body)))
	})
	mux.HandleFunc("/form", func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.FormValue("drink")) })
	mux.HandleFunc("/peer", func(w http.ResponseWriter, r *http.Request) { fmt.Fprintln(w, r.RemoteAddr) })
	mux.Handle("/moved", http.RedirectHandler("/echo", http.StatusTemporaryRedirect))
	return mux
}

// withFiberHTTP runs test against fiberhttp serving h, with and without TLS.
func withFiberHTTP(t *testing.T, h http.Handler, test func(t *testing.T, url string)) {
	for scheme, config := range map[string]*tls.Config{"http": nil, "https": testcert.Server()} {
		t.Run(scheme, func(t *testing.T) {
			withLoop(t, func(t *testing.T, c *bartender.Context) {
				l, serveResult := listen(t, c, config), make(chan error)
				go func() { serveResult <- fiberhttp.Serve(l, h) }()
				test(t, scheme+"://"+l.Addr().String())
				assert.NoError(t, l.Shutdown(c.Grace()))
				assert.NoError(t, <-serveResult)
			})
		})
	}
}

func newStandardClient(t *testing.T) *http.Client {
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: testcert.Client(), ForceAttemptHTTP2: true}}
	t.Cleanup(client.CloseIdleConnections)
	return client
}

func postBody(t *testing.T, client *http.Client, url string, body io.Reader) (text string, trailer http.Header) {
	resp, err := client.Post(url, "text/plain", body)
	if !assert.NoError(t, err) {
		return "", nil
	}
	defer resp.Body.Close()
	actual, err := io.ReadAll(resp.Body)
	assert.NoError(t, err)
	assert.Equal(t, "HTTP/1.1 200 OK", resp.Proto+" "+resp.Status)
	return string(actual), resp.Trailer
}

// checkEchoPosts posts a body of known length through a redirect, and a chunked body.
func checkEchoPosts(t *testing.T, client *http.Client, url string, size int) {
	text := strings.Repeat(rand.Text(), size)
	for path, body := range map[string]io.Reader{"/moved": strings.NewReader(text), "/echo": io.MultiReader(strings.NewReader(text))} {
		actual, trailer := postBody(t, client, url+path, body)
		assert.True(t, actual == text, "%s: the %d bytes received differ from those sent", path, len(actual))
		assert.Equal(t, fmt.Sprint(len(text)), trailer.Get("Size"))
	}
}

func checkKeepAlive(t *testing.T, client *http.Client, url string) {
	first, _ := postBody(t, client, url+"/peer", nil)
	second, _ := postBody(t, client, url+"/peer", nil)
	assert.Equal(t, first, second)
}

var bodySizes = []int{0, 1, 100, 1000, 20_000}

func TestStandardClientWithFiberHTTPServer(t *testing.T) {
	withFiberHTTP(t, newTestMux(), func(t *testing.T, url string) {
		client := newStandardClient(t)
		checkKeepAlive(t, client, url)
		var clients sync.WaitGroup
		for _, size := range bodySizes {
			clients.Go(func() { checkEchoPosts(t, client, url, size) })
		}
		clients.Wait()
	})
}

func TestFiberHTTPTransportWithStandardServer(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		plain, secure := httptest.NewServer(newTestMux()), httptest.NewUnstartedServer(newTestMux())
		t.Cleanup(plain.Close)
		secure.TLS = testcert.Server()
		secure.TLS.NextProtos = []string{"h2", "http/1.1"}
		secure.EnableHTTP2 = true
		secure.StartTLS()
		t.Cleanup(secure.Close)
		transport := fiberhttp.NewTransport(c)
		transport.TLSConfig = testcert.Client()
		transport.TLSConfig.NextProtos = secure.TLS.NextProtos
		client := &http.Client{Transport: transport}
		for _, url := range []string{plain.URL, secure.URL} {
			checkKeepAlive(t, client, url)
			assert.NoError(t, c.Group(func(g *bartender.Group) error {
				for _, size := range bodySizes {
					g.Go(func() error {
						checkEchoPosts(t, client, url, size)
						return nil
					})
				}
				return nil
			}))
		}
	})
}

func TestCurlWithFiberHTTPServer(t *testing.T) {
	if _, err := exec.LookPath("curl"); err != nil && os.Getenv("CI") != "true" {
		t.Skip("needs curl")
	}
	roots := filepath.Join(t.TempDir(), "roots.pem")
	certificate := &pem.Block{Type: "CERTIFICATE", Bytes: testcert.Server().Certificates[0].Certificate[0]}
	require.NoError(t, os.WriteFile(roots, pem.EncodeToMemory(certificate), 0o600))
	withFiberHTTP(t, newTestMux(), func(t *testing.T, url string) {
		curl := func(input string, args ...string) string {
			cmd := exec.Command("curl", append([]string{"-q", "-sS", "--noproxy", "*", "--max-time", "20", "--cacert", roots}, args...)...)
			cmd.Stdin = strings.NewReader(input)
			out, err := cmd.CombinedOutput()
			require.NoError(t, err, "%s", out)
			return string(out)
		}
		peers := strings.Fields(curl("", url+"/peer", url+"/peer"))
		require.Len(t, peers, 2)
		assert.Equal(t, peers[0], peers[1])
		assert.Equal(t, "tea", curl("", "-F", "drink=tea", url+"/form"))
		assert.Equal(t, "tea", curl("", "-L", "-d", "tea", url+"/moved"))
		assert.Equal(t, "tea", curl("", "--http1.0", "--no-alpn", "-d", "tea", url+"/echo"))
		assert.Contains(t, curl("", "--head", url+"/peer"), "Content-Length: ")
		// An upload from a pipe is chunked, and waits for 100 Continue.
		text := strings.Repeat(rand.Text(), 100_000)
		assert.True(t, curl(text, "-T", "-", "--expect100-timeout", "60", url+"/echo") == text)
	})
}

func TestLibrariesForGoroutinesWorkUnderBlocking(t *testing.T) {
	mux := http.NewServeMux()
	mux.HandleFunc("/debug/pprof/", pprof.Index)
	mux.HandleFunc("/socket", func(w http.ResponseWriter, r *http.Request) {
		socket, err := websocket.Accept(w, r, nil)
		if assert.NoError(t, err) {
			stream := websocket.NetConn(context.Background(), socket, websocket.MessageText)
			defer stream.Close()
			io.Copy(stream, stream)
		}
	})
	withFiberHTTP(t, fiberhttp.Blocking(mux), func(t *testing.T, url string) {
		client := newStandardClient(t)
		profile, _ := postBody(t, client, url+"/debug/pprof/goroutine?debug=1", nil)
		assert.Contains(t, profile, "fiberhttp.serveOffLoop")
		socket, _, err := websocket.Dial(t.Context(), url+"/socket", &websocket.DialOptions{HTTPClient: client})
		require.NoError(t, err)
		require.NoError(t, socket.Write(t.Context(), websocket.MessageText, []byte("hello")))
		_, actual, err := socket.Read(t.Context())
		require.NoError(t, err)
		assert.Equal(t, "hello", string(actual))
		assert.NoError(t, socket.Close(websocket.StatusNormalClosure, ""))
	})
}
