package fiberhttp_test

import (
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestBlockingHandlerDoesNotBlockLoopAndDetectsDisconnect(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		mux := http.NewServeMux()
		mux.HandleFunc("GET /", writeHello)
		mux.Handle("POST /{name}", fiberhttp.Blocking(fiberhttp.Blocking(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.(http.Flusher).Flush()
			<-r.Context().Done()
			fmt.Fprintln(w, r.PathValue("name"), c.OnLoop())
		}))))
		l := serveHandler(t, c, mux.ServeHTTP)
		blocked, other := dialRawClient(t, l), dialRawClient(t, l)
		blocked.sendText("POST /x HTTP/1.1\r\nHost: a\r\n\r\n")
		resp := blocked.readHead()
		other.sendText(getPrefix + "\r\n")
		assert.Equal(t, "200 hello", other.readResponse())
		require.NoError(t, blocked.CloseWrite())
		assert.Equal(t, "200 x false", summarizeResponse(t, resp))
	})
}

func TestMiddlewareReadsBodyLeftUnreadByBlockingHandler(t *testing.T) {
	copyThreeBytes := fiberhttp.Blocking(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { io.CopyN(w, r.Body, 3) }))
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			copyThreeBytes.ServeHTTP(w, r.WithContext(r.Context()))
			rest, err := io.ReadAll(r.Body)
			fmt.Fprintf(w, "|%s|%v", rest, err)
		}))
		p.sendText(postPrefix + "Content-Length: 10\r\n\r\n0123456789")
		assert.Equal(t, "200 012|3456789|<nil>", p.readResponse())
	})
}

func TestHijackUnderBlockingKeepsUnreadBody(t *testing.T) {
	h := fiberhttp.Blocking(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		io.CopyN(io.Discard, r.Body, 3)
		conn, rw, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		line, _ := rw.ReadString('\n')
		io.WriteString(conn, line)
	}))
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		p := dialRawClient(t, serveHandler(t, c, h.ServeHTTP))
		p.sendText(postPrefix + "Content-Length: 10\r\n\r\n0123456789after\n")
		assert.Equal(t, "3456789after\n", p.readToEOF())
	})
}

// A countingWriter is a middleware ResponseWriter that has no Unwrap method and uses the
// loop's state.
type countingWriter struct {
	http.ResponseWriter
	onWrite func(int)
}

func (w countingWriter) Write(p []byte) (int, error) {
	w.onWrite(len(p))
	return w.ResponseWriter.Write(p)
}

func TestFilesAreServedThroughMiddlewareThatStaysOnTheLoop(t *testing.T) {
	dir, text := t.TempDir(), strings.Repeat("0123456789", 300_000)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "f"), []byte(text), 0o600))
	files := fiberhttp.Blocking(http.TimeoutHandler(http.FileServer(http.Dir(dir)), time.Minute, ""))
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		total := 0
		p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Outer", "kept")
			files.ServeHTTP(countingWriter{w, func(n int) {
				assert.True(t, c.OnLoop())
				total += n
			}}, r)
		}))
		p.sendText("GET /f HTTP/1.1\r\nHost: a\r\n\r\nGET /f HTTP/1.1\r\nHost: a\r\nRange: bytes=2-4\r\n\r\n")
		resp := p.readHead()
		assert.Equal(t, "kept", resp.Header.Get("Outer"))
		assert.True(t, summarizeResponse(t, resp) == "200 "+text)
		assert.Equal(t, "206 234", p.readResponse())
		assert.Equal(t, len(text)+3, total)
	})
}

func TestReverseProxyStreamsFullDuplexAndPropagatesAbort(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		backend := serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			buffer := make([]byte, 10)
			for n, _ := r.Body.Read(buffer); n > 0; n, _ = r.Body.Read(buffer) {
				w.Write(buffer[:n])
				w.(http.Flusher).Flush()
			}
			panic(http.ErrAbortHandler)
		})
		proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: backend.Addr().String()})
		proxy.Transport = &http.Transport{DisableKeepAlives: true}
		proxy.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, 0)
		p := dialRawClient(t, serveHandler(t, c, fiberhttp.Blocking(proxy).ServeHTTP))
		p.sendText(postPrefix + "Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n")
		body := p.readHead().Body
		p.sendText("1\r\nb\r\n")
		echo := make([]byte, 2)
		_, err := io.ReadFull(body, echo)
		require.NoError(t, err)
		assert.Equal(t, "ab", string(echo))
		p.sendText("0\r\n\r\n")
		_, err = io.ReadAll(body)
		assert.Equal(t, io.ErrUnexpectedEOF, err)
	})
}

func TestUploadedFilesAreRemovedAfterTheHandler(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	count := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		assert.NoError(t, r.ParseMultipartForm(0))
		files, _ := os.ReadDir(dir)
		fmt.Fprint(w, len(files))
	})
	const form = "--b\r\nContent-Disposition: form-data; name=f; filename=f\r\n\r\ntext\r\n--b--\r\n"
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		for _, h := range []http.Handler{count, fiberhttp.Blocking(count), count} {
			p := dialRawClient(t, serveHandler(t, c, h.ServeHTTP))
			p.sendText(fmt.Sprintf("%sContent-Type: multipart/form-data; boundary=b\r\nContent-Length: %d\r\n\r\n%s", postPrefix, len(form), form))
			assert.Equal(t, "200 1", p.readResponse())
		}
	})
}

func TestAGoroutineThatOutlivesABlockingHandlerGetsErrors(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		resume, results := make(chan struct{}), make(chan error, 2)
		p := dialRawClient(t, serveHandler(t, c, fiberhttp.Blocking(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			go func() {
				<-resume
				_, err := io.WriteString(w, "stale")
				results <- err
				_, err = io.ReadAll(r.Body)
				results <- err
			}()
		})).ServeHTTP))
		p.sendText(postPrefix + "Content-Length: 1\r\n\r\nx")
		assert.Equal(t, "200", p.readResponse())
		close(resume)
		for _, expected := range []string{"after its handler had returned", http.ErrBodyReadAfterClose.Error()} {
			actual, err := bartender.Recv(c, results)
			require.NoError(t, err)
			assert.ErrorContains(t, actual, expected)
		}
	})
}

func TestResponseControllerWorksUnderBlockingAndUpgradeFails(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		p := dialRawClient(t, serveHandler(t, c, fiberhttp.Blocking(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, err := fiberhttp.Upgrade(w, fibernet.Handler{})
			assert.ErrorContains(t, err, "not under Blocking")
			rc := http.NewResponseController(w)
			assert.NoError(t, rc.EnableFullDuplex())
			assert.NoError(t, rc.Flush())
			assert.NoError(t, rc.SetReadDeadline(time.Now().Add(time.Millisecond)))
			_, err = io.ReadAll(r.Body)
			assert.ErrorIs(t, err, os.ErrDeadlineExceeded)
			assert.NoError(t, r.Body.Close())
			assert.NoError(t, rc.SetWriteDeadline(time.Now()))
			assert.ErrorIs(t, rc.Flush(), os.ErrDeadlineExceeded)
		})).ServeHTTP))
		p.sendText(postPrefix + "Content-Length: 1000000\r\n\r\n")
		resp := p.readHead()
		assert.False(t, resp.Close, "full duplex keeps a connection whose long body is unread")
		_, err := io.ReadAll(resp.Body)
		assert.Equal(t, io.ErrUnexpectedEOF, err)
	})
}

func TestMiddlewareSeesThePathValuesAndFormOfABlockingHandler(t *testing.T) {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /{id}/{rest...}", func(_ http.ResponseWriter, r *http.Request) { r.ParseForm() })
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			fiberhttp.Blocking(mux).ServeHTTP(w, r)
			fmt.Fprintln(w, r.PathValue("id"), r.PathValue("rest"), r.PostFormValue("drink"))
		}))
		p.sendText("POST /7/a/b HTTP/1.1\r\nHost: a\r\nContent-Type: application/x-www-form-urlencoded\r\nContent-Length: 9\r\n\r\ndrink=tea")
		assert.Equal(t, "200 7 a/b tea", p.readResponse())
	})
}

func TestBlockingPropagatesTrailerAndPattern(t *testing.T) {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /", func(w http.ResponseWriter, r *http.Request) {
		io.ReadAll(r.Body)
		fmt.Fprintln(w, r.Trailer)
	})
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			fiberhttp.Blocking(mux).ServeHTTP(w, r)
			io.WriteString(w, r.Pattern)
		}))
		p.sendText(postPrefix + "Transfer-Encoding: chunked\r\n\r\n0\r\nUndeclared: 1\r\n\r\n")
		assert.Equal(t, "200 map[Undeclared:[1]]\nPOST /", p.readResponse())
	})
}
