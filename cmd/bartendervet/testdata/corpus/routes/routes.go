package routes

import (
	"net/http"
	"net/http/httputil"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"
	"github.com/go-chi/chi/v5/middleware"

	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
)

func block() { time.Sleep(1) }

func handleOffLoop(http.ResponseWriter, *http.Request) { block() }

func logRequests(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { next.ServeHTTP(w, r) })
}

func authenticateOffLoop(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { block(); next.ServeHTTP(w, r) })
}

func requireUser(next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) { next(w, r) }
}

func chain(h http.Handler, layers ...func(http.Handler) http.Handler) http.Handler {
	for _, layer := range layers {
		h = layer(h)
	}
	return h
}

type application struct{ next http.Handler }

func (a *application) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	block() // expected: time.Sleep blocks
	a.next.ServeHTTP(w, r)
}

func handleBothWays(http.ResponseWriter, *http.Request) { block() } // expected: time.Sleep blocks

func serveMux(l *fibernet.Listener) {
	mux, admin := http.NewServeMux(), new(http.ServeMux)
	admin.HandleFunc("/", handleOffLoop)
	mux.Handle("/admin/", http.StripPrefix("/admin", fiberhttp.Blocking(logRequests(admin))))
	mux.Handle("/a", logRequests(fiberhttp.Blocking(authenticateOffLoop(http.HandlerFunc(handleOffLoop)))))
	mux.Handle("/b", chain(http.HandlerFunc(handleOffLoop), logRequests, fiberhttp.Blocking))
	mux.Handle("/c", fiberhttp.Blocking(requireUser(handleOffLoop)))
	mux.Handle("/d", fiberhttp.Blocking(http.HandlerFunc(handleBothWays)))
	mux.HandleFunc("/e", handleBothWays)
	mux.HandleFunc("/f", requireUser(func(http.ResponseWriter, *http.Request) { block() }))                      // expected: time.Sleep blocks
	mux.Handle("/g", chain(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { block() }), logRequests)) // expected: time.Sleep blocks
	mux.Handle("/h", http.TimeoutHandler(http.HandlerFunc(handleOffLoop), 1, ""))                                // expected: wrap the handler in fiberhttp.Blocking
	mux.Handle("/i", fiberhttp.Blocking(http.TimeoutHandler(http.HandlerFunc(handleOffLoop), 1, "")))
	mux.Handle("/j", &httputil.ReverseProxy{}) // expected: httputil.ReverseProxy blocks the loop; wrap the handler
	mux.Handle("/k", fiberhttp.Blocking(&httputil.ReverseProxy{}))
	(&fiberhttp.Server{Handler: &application{logRequests(mux)}}).Serve(l)
}

func serveZeroMux(l *fibernet.Listener) {
	var mux http.ServeMux
	mux.HandleFunc("/", func(http.ResponseWriter, *http.Request) { block() }) // expected: time.Sleep blocks
	fiberhttp.Serve(l, &mux)
}

func serveDefaultMux(l *fibernet.Listener) {
	http.HandleFunc("/", func(http.ResponseWriter, *http.Request) { block() }) // expected: time.Sleep blocks
	fiberhttp.Serve(l, nil)
}

func serveTable(l *fibernet.Listener) {
	mux := http.NewServeMux()
	for _, route := range []struct {
		handler http.HandlerFunc
		blocks  bool
	}{{http.NotFound, false}, {handleOffLoop, true}} {
		if route.blocks {
			mux.Handle("/", fiberhttp.Blocking(route.handler))
		} else {
			mux.Handle("/", route.handler)
		}
	}
	fiberhttp.Serve(l, mux)
}

func serveOnGoroutines() {
	mux := http.NewServeMux()
	mux.Handle("/", logRequests(http.HandlerFunc(handleOffLoop)))
	http.ListenAndServe(":0", mux)
}

func serveChi(l *fibernet.Listener) {
	r := chi.NewRouter()
	r.Use(middleware.RequestID, middleware.Recoverer, middleware.Timeout(time.Second), logRequests)
	r.Get("/a", func(http.ResponseWriter, *http.Request) { block() }) // expected: time.Sleep blocks
	r.With(fiberhttp.Blocking).Get("/b", handleOffLoop)
	r.Method("GET", "/c", fiberhttp.Blocking(http.HandlerFunc(handleOffLoop)))
	r.Group(func(r chi.Router) {
		r.Use(logRequests, fiberhttp.Blocking, authenticateOffLoop)
		r.Get("/d", handleOffLoop)
		r.Route("/e", func(r chi.Router) { r.Post("/", handleOffLoop) })
	})
	r.Route("/f", func(r chi.Router) {
		r.Get("/", func(http.ResponseWriter, *http.Request) { block() }) // expected: time.Sleep blocks
	})
	reports := chi.NewRouter()
	reports.Get("/", handleOffLoop)
	r.Mount("/g", fiberhttp.Blocking(reports))
	fiberhttp.Serve(l, r)
}

func serveGin(l *fibernet.Listener) {
	engine := gin.Default()
	engine.Use(func(c *gin.Context) { block(); c.Next() }) // expected: time.Sleep blocks
	engine.GET("/a", func(c *gin.Context) { c.JSON(200, c.ShouldBindJSON(nil)); c.String(200, c.ClientIP()) })
	engine.GET("/b", gin.WrapH(fiberhttp.Blocking(http.HandlerFunc(handleOffLoop))))
	engine.Group("/c").POST("/", func(*gin.Context) { block() }) // expected: time.Sleep blocks
	fiberhttp.Serve(l, engine.Handler())

	offLoop := gin.New()
	offLoop.GET("/", func(*gin.Context) { block() })
	fiberhttp.Serve(l, fiberhttp.Blocking(offLoop))
}
