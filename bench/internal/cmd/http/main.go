// Http serves one http.Handler with fiberhttp or with net/http.
package main

import (
	"context"
	"net"
	"net/http"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/bench/internal/child"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
)

func main() {
	child.Main(map[string]func() error{
		"fibers":   func() error { return serveOnFibers(child.Site()) },
		"blocking": func() error { return serveOnFibers(fiberhttp.Blocking(child.Site())) },
		"net":      serveOnGoroutines,
		"listener": serveOnLoopListener,
	})
}

func listen(c *bartender.Context) *fibernet.Listener {
	l, err := fibernet.Listen(c, "tcp", child.Addr)
	child.Check(err)
	child.Listening(l.Addr().String())
	return l
}

func serveOnFibers(h http.Handler) error {
	return bartender.Run(context.Background(), func(c *bartender.Context) error { return fiberhttp.Serve(listen(c), h) })
}

// serveOnLoopListener runs net/http on goroutines, with a listener of the loop.
func serveOnLoopListener() error {
	return bartender.Run(context.Background(), func(c *bartender.Context) error {
		l := listen(c)
		_, err := bartender.Offload(c, func(context.Context) (struct{}, error) { return struct{}{}, http.Serve(l, child.Site()) })
		return err
	})
}

// serveOnGoroutines sets no time limits, which is net/http at its fastest.
func serveOnGoroutines() error {
	l, err := net.Listen("tcp", child.Addr)
	child.Check(err)
	child.Listening(l.Addr().String())
	return http.Serve(l, child.Site())
}
