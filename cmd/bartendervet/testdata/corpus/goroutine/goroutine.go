package goroutine

import (
	"context"
	"net/http"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberfs"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
)

func pause(c *bartender.Context) { c.Sleep(1) }

func callOffLoop(c *bartender.Context, l *fibernet.Listener, conn *fibernet.Conn, jobs *bartender.Chan[int]) {
	bartender.Offload(c, func(context.Context) (int, error) {
		c.Logger().Info(c.Now().String())
		conn.Write(nil)
		c.Post(func() { jobs.TrySend(1) })
		c.Call(context.Background(), func() error { return jobs.Send(1) })
		return jobs.Recv() // expected: bartender.Chan.Recv works only on the loop
	})
	go func() {
		defer c.Stop()
		c.Go(func() {}) // expected: Context.Go works only on the loop
		pause(c)        // expected: goroutine.pause → bartender.Context.Sleep works only
	}()
	go jobs.Close()                               // expected: Chan.Close works only
	time.AfterFunc(1, func() { jobs.TrySend(1) }) // expected: Chan.TrySend works only
	fiberhttp.Serve(l, fiberhttp.Blocking(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		jobs.Send(1) // expected: Chan.Send works only
	})))
}

func waitInCallbacks(c *bartender.Context, conn *fibernet.Conn, jobs *bartender.Chan[int]) {
	c.After(1, func() {
		pause(c)     // expected: pause → bartender.Context.Sleep needs a fiber
		jobs.Send(1) // expected: Chan.Send needs a fiber
		jobs.TrySend(1)
		c.Read(0, nil)
		conn.Queue(nil)
		c.Go(func() { pause(c) })
	})
}

func runLoopsOnGoroutines(c *bartender.Context) {
	go c.Run()
	go func() {
		c.After(1, c.Stop)
		c.Run()
	}()
	go bartender.Run(context.Background(), func(c *bartender.Context) error { return c.Sleep(1) })
	go func() {
		own, _ := bartender.New()
		own.Go(func() {})
	}()
}

func notify(cond *bartender.Cond) { cond.Broadcast() }

func startDeclaredFunction(c *bartender.Context, cond *bartender.Cond) {
	c.Go(func() { notify(cond) })
	go notify(cond) // expected: goroutine.notify → bartender.Cond.Broadcast works only
}

func useFileOutsideFibers(c *bartender.Context, file *fiberfs.File) {
	c.Every(1, func() {
		file.Queue(nil)
		file.Sync() // expected: fiberfs.File.Sync needs a fiber
	})
	go func() {
		fiberfs.Remove(c, file.Name()) // expected: fiberfs.Remove works only on the loop
	}()
}

// Which handlers of a table get Blocking is unknown.
func buildRoutes(c *bartender.Context) http.HandlerFunc {
	mux := http.NewServeMux()
	for _, route := range []struct {
		handler http.HandlerFunc
		blocks  bool
	}{
		{func(http.ResponseWriter, *http.Request) { c.Sleep(1) }, false},
		{func(http.ResponseWriter, *http.Request) { time.Sleep(1) }, true},
	} {
		var handler http.Handler = route.handler
		if route.blocks {
			handler = fiberhttp.Blocking(handler)
		}
		mux.Handle("/", handler)
	}
	return func(w http.ResponseWriter, r *http.Request) { mux.ServeHTTP(w, r) }
}
