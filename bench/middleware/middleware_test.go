package middleware

import (
	"bufio"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	chimiddleware "github.com/go-chi/chi/v5/middleware"
	"github.com/gorilla/websocket"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fiberws"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func constantHandler(h http.HandlerFunc) handlerFactory {
	return func(*bartender.Context) http.Handler { return h }
}

// summarizePost returns the outcome of a POST with a body of 700 kB.
func summarizePost(t *testing.T, url string) string {
	resp, err := newClient(t).Post(url, "text/plain", strings.NewReader(strings.Repeat("0123456", 100_000)))
	if err != nil {
		return "no response"
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return fmt.Sprintf("%d %q gzip=%t err=%v %d %x", resp.StatusCode, resp.Header["X-Handler"], resp.Uncompressed, err, len(body), sha256.Sum256(body))
}

func echoBody(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	w.Header().Set("Content-Type", "text/plain")
	w.Header().Set("X-Handler", "echo")
	w.WriteHeader(http.StatusCreated)
	io.Copy(w, io.LimitReader(strings.NewReader(string(body)), int64(len(body))))
}

func TestUploadAndDownload(t *testing.T) {
	compareWithStandard(t, allPlacements, constantHandler(echoBody), summarizePost)
}

func TestOptionalInterfaces(t *testing.T) {
	compareWithStandard(t, allPlacements[:1], constantHandler(reportInterfaces), getText)
	compareWithStandard(t, allPlacements[2:], constantHandler(reportInterfaces), getText)
}

func reportInterfaces(w http.ResponseWriter, _ *http.Request) {
	_, isFlusher := w.(http.Flusher)
	_, isHijacker := w.(http.Hijacker)
	_, isReaderFrom := w.(io.ReaderFrom)
	_, isStringWriter := w.(io.StringWriter)
	_, isCloseNotifier := w.(interface{ CloseNotify() <-chan bool })
	fmt.Fprint(w, isFlusher, isHijacker, isReaderFrom, isStringWriter, isCloseNotifier, http.NewResponseController(w).SetWriteDeadline(time.Time{}))
}

func getText(t *testing.T, url string) string {
	resp, err := newClient(t).Get(url)
	require.NoError(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return string(body)
}

func abortAfterFirstRow(w http.ResponseWriter, r *http.Request) {
	io.Copy(io.Discard, r.Body)
	io.WriteString(w, "row 1 of 2\n")
	http.NewResponseController(w).Flush()
	panic(http.ErrAbortHandler)
}

func TestPanics(t *testing.T) {
	compareWithStandard(t, allPlacements, constantHandler(abortAfterFirstRow), summarizePost)
	compareWithStandard(t, allPlacements, constantHandler(func(w http.ResponseWriter, r *http.Request) {
		io.Copy(io.Discard, r.Body)
		w.Header().Set("X-Handler", "panicked")
		panic("handler failure")
	}), summarizePost)
}

func newProxy(t *testing.T, backend http.HandlerFunc) handlerFactory {
	target, err := url.Parse(startStandardServer(t, backend))
	require.NoError(t, err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport, proxy.ErrorLog = newClient(t).Transport, discardLog
	return constantHandler(proxy.ServeHTTP)
}

func TestReverseProxy(t *testing.T) {
	compareWithStandard(t, blockingPlacements, newProxy(t, echoBody), summarizePost)
	compareWithStandard(t, blockingPlacements, newProxy(t, abortAfterFirstRow), summarizePost)
	compareWithStandard(t, blockingPlacements, newProxy(t, echoWithGorilla), exchangeMessage)
}

// readEventAndDisconnect returns the first line of the stream at url, once handlerDone has
// reported that the handler noticed the disconnect.
func readEventAndDisconnect(t *testing.T, url string, handlerDone <-chan error) string {
	resp, err := newClient(t).Get(url)
	require.NoError(t, err)
	line, err := bufio.NewReader(resp.Body).ReadString('\n')
	require.NoError(t, err)
	resp.Body.Close()
	select {
	case err := <-handlerDone:
		return fmt.Sprint(line, err)
	case <-time.After(testTimeout):
		require.FailNow(t, "the handler has not noticed the disconnect")
		return ""
	}
}

func TestStreamIsFlushedAndEndsOnDisconnect(t *testing.T) {
	handlerDone := make(chan error, 1)
	compareWithStandard(t, allPlacements, func(c *bartender.Context) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", "text/event-stream")
			io.WriteString(w, "data: 1\n\n")
			w.(http.Flusher).Flush()
			waitForDone(r.Context(), c)
			handlerDone <- r.Context().Err()
		})
	}, func(t *testing.T, url string) string { return readEventAndDisconnect(t, url, handlerDone) })
}

func TestGinStreamEndsOnDisconnect(t *testing.T) {
	for _, p := range []placement{allOnLoop, allBlocking} {
		handlerDone := make(chan error, 1)
		url := startFiberServer(t, func(c *bartender.Context) http.Handler {
			engine := gin.New()
			engine.GET("/", func(g *gin.Context) {
				clientDisconnected := g.Stream(func(io.Writer) bool {
					g.SSEvent("tick", 1)
					c.Call(context.Background(), func() error { return c.Sleep(time.Millisecond) })
					return true
				})
				assert.True(t, clientDisconnected)
				handlerDone <- nil
			})
			return p.compose(func(h http.Handler) http.Handler { return h }, engine)
		})
		assert.Equal(t, "event:tick\n<nil>", readEventAndDisconnect(t, url, handlerDone))
	}
}

func echoWithGorilla(w http.ResponseWriter, r *http.Request) {
	conn, err := (&websocket.Upgrader{Subprotocols: []string{"chat"}}).Upgrade(w, r, nil)
	if err != nil {
		return
	}
	defer conn.Close()
	if messageType, message, err := conn.ReadMessage(); err == nil {
		conn.WriteMessage(messageType, message)
	}
}

func exchangeMessage(t *testing.T, url string) string {
	dialer := websocket.Dialer{Subprotocols: []string{"chat"}, HandshakeTimeout: testTimeout}
	conn, _, err := dialer.Dial("ws"+strings.TrimPrefix(url, "http"), http.Header{"Accept-Encoding": {"gzip"}})
	require.NoError(t, err)
	defer conn.Close()
	require.NoError(t, conn.SetReadDeadline(time.Now().Add(testTimeout)))
	require.NoError(t, conn.WriteMessage(websocket.TextMessage, []byte("hello")))
	_, message, err := conn.ReadMessage()
	require.NoError(t, err)
	return conn.Subprotocol() + " " + string(message)
}

func TestGorillaWebSocket(t *testing.T) {
	compareWithStandard(t, allPlacements, constantHandler(echoWithGorilla), exchangeMessage)
}

func TestAcceptWorksWhereGorillaDoes(t *testing.T) {
	compareWithStandard(t, []placement{allOnLoop}, func(c *bartender.Context) http.Handler {
		if c == nil {
			return http.HandlerFunc(echoWithGorilla)
		}
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Sec-WebSocket-Protocol", "chat")
			assert.NoError(t, fiberws.Accept(w, r, fiberws.Handler{Message: (*fiberws.Conn).Send}))
		})
	}, exchangeMessage)
}

func TestOffloadContextSeesValuesAndTimeoutOfMiddleware(t *testing.T) {
	url := startFiberServer(t, func(c *bartender.Context) http.Handler {
		return chimiddleware.RequestID(chimiddleware.Timeout(100 * time.Millisecond)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			requestID, err := bartender.OffloadContext(r.Context(), c, func(ctx context.Context) (string, error) {
				<-ctx.Done()
				return chimiddleware.GetReqID(ctx), ctx.Err()
			})
			fmt.Fprint(w, requestID != "", err)
		})))
	})
	assert.Equal(t, "true context deadline exceeded", getText(t, url))
}

func TestMetricsEndpoint(t *testing.T) {
	url := startFiberServer(t, func(*bartender.Context) http.Handler { return fiberhttp.Blocking(promhttp.Handler()) })
	assert.Contains(t, getText(t, url), "go_goroutines")
}
