// Fasthttp serves the measured page with valyala/fasthttp.
package main

import (
	"net"

	"github.com/valyala/fasthttp"

	"github.com/bartender/bartender/bench/internal/child"
)

func main() { child.Main(map[string]func() error{"http": serve}) }

func serve() error {
	l, err := net.Listen("tcp", child.Addr)
	child.Check(err)
	child.Listening(l.Addr().String())
	page := child.Page(*child.PageSize)
	return fasthttp.Serve(l, func(ctx *fasthttp.RequestCtx) {
		if !ctx.IsGet() && !ctx.IsPost() || string(ctx.Path()) != child.PagePath {
			ctx.NotFound()
			return
		}
		ctx.SetContentType("text/plain; charset=utf-8")
		ctx.Response.SetBodyRaw(page)
	})
}
