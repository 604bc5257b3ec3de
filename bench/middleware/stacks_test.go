package middleware

import (
	"context"
	"io"
	"log"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"
	chimiddleware "github.com/go-chi/chi/v5/middleware"
	"github.com/klauspost/compress/gzhttp"
	"github.com/labstack/echo/v5"
	echomiddleware "github.com/labstack/echo/v5/middleware"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"
)

const testTimeout = 30 * time.Second

var discardLog = log.New(io.Discard, "", 0)

func init() { gin.SetMode(gin.TestMode) }

// stacks maps each library to a function that puts its usual middleware around a handler.
var stacks = map[string]func(http.Handler) http.Handler{
	"chi": func(h http.Handler) http.Handler {
		router := chi.NewRouter()
		router.Use(chimiddleware.RequestID, chimiddleware.RequestLogger(&chimiddleware.DefaultLogFormatter{Logger: discardLog}),
			chimiddleware.Recoverer, chimiddleware.Compress(5), chimiddleware.Timeout(testTimeout))
		router.Handle("/*", h)
		return router
	},
	"gin": func(h http.Handler) http.Handler {
		engine := gin.New()
		engine.Use(gin.LoggerWithWriter(io.Discard), gin.RecoveryWithWriter(io.Discard))
		engine.Any("/*path", gin.WrapH(h))
		return engine
	},
	"echo": func(h http.Handler) http.Handler {
		e := echo.New()
		e.Logger = slog.New(slog.DiscardHandler)
		e.Use(echomiddleware.RequestLogger(), echomiddleware.Recover(), echomiddleware.Gzip(), echomiddleware.BodyLimit(16<<20))
		e.Any("/*", echo.WrapHandler(h))
		return e
	},
	"gzhttp":   func(h http.Handler) http.Handler { return gzhttp.GzipHandler(h) },
	"otelhttp": func(h http.Handler) http.Handler { return otelhttp.NewHandler(h, "test") },
	"promhttp": func(h http.Handler) http.Handler {
		counter := prometheus.NewCounterVec(prometheus.CounterOpts{Name: "requests"}, []string{"code"})
		sizes := prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: "sizes"}, nil)
		return promhttp.InstrumentHandlerCounter(counter, promhttp.InstrumentHandlerResponseSize(sizes, h))
	},
}

// A handlerFactory returns the handler under test. c is nil under net/http.
type handlerFactory func(c *bartender.Context) http.Handler

// startFiberServer serves until the test ends, and returns the URL.
func startFiberServer(t *testing.T, newHandler handlerFactory) string {
	addresses, done := make(chan string, 1), make(chan struct{})
	go func() {
		defer close(done)
		defer close(addresses)
		bartender.Run(t.Context(), func(c *bartender.Context) error {
			l, err := fibernet.Listen(c, "tcp", "127.0.0.1:0")
			if err != nil {
				return err
			}
			addresses <- l.Addr().String()
			return fiberhttp.Serve(l, newHandler(c))
		}, bartender.WithLogger(slog.New(slog.DiscardHandler)))
	}()
	t.Cleanup(func() { <-done })
	address := <-addresses
	require.NotEmpty(t, address)
	return "http://" + address
}

func startStandardServer(t *testing.T, h http.Handler) string {
	server := httptest.NewUnstartedServer(h)
	server.Config.ErrorLog = discardLog
	server.Start()
	t.Cleanup(server.Close)
	return server.URL
}

// A placement says which part of a server runs under Blocking.
type placement string

const (
	allOnLoop       placement = "on the loop"
	handlerBlocking placement = "handler under Blocking"
	allBlocking     placement = "all under Blocking"
)

var (
	allPlacements      = []placement{allOnLoop, handlerBlocking, allBlocking}
	blockingPlacements = allPlacements[1:]
)

func (p placement) compose(wrap func(http.Handler) http.Handler, h http.Handler) http.Handler {
	switch p {
	case handlerBlocking:
		return wrap(fiberhttp.Blocking(h))
	case allBlocking:
		return fiberhttp.Blocking(wrap(h))
	}
	return wrap(h)
}

// compareWithStandard requires that probe has the same result as under net/http, for each stack
// and placement.
func compareWithStandard(t *testing.T, placements []placement, newHandler handlerFactory, probe func(t *testing.T, url string) string) {
	for name, wrap := range stacks {
		t.Run(name, func(t *testing.T) {
			expected := probe(t, startStandardServer(t, wrap(newHandler(nil))))
			t.Logf("net/http: %.100s", expected)
			for _, p := range placements {
				t.Run(string(p), func(t *testing.T) {
					url := startFiberServer(t, func(c *bartender.Context) http.Handler { return p.compose(wrap, newHandler(c)) })
					require.Equal(t, expected, probe(t, url))
				})
			}
		})
	}
}

func newClient(t *testing.T) *http.Client {
	client := &http.Client{Transport: &http.Transport{}, Timeout: testTimeout}
	t.Cleanup(client.CloseIdleConnections)
	return client
}

// waitForDone waits until ctx is done, without blocking the loop c.
func waitForDone(ctx context.Context, c *bartender.Context) {
	if c != nil && c.OnLoop() {
		c.Call(ctx, c.Park)
	} else {
		<-ctx.Done()
	}
}
