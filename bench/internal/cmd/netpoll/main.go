//go:build linux && (amd64 || arm64)

// Netpoll is the measured echo server that is written with cloudwego/netpoll.
package main

import (
	"context"

	"github.com/cloudwego/netpoll"

	"github.com/bartender/bartender/bench/internal/child"
)

func main() { child.Main(map[string]func() error{"echo": serve}) }

func serve() error {
	ln, err := netpoll.CreateListener("tcp", child.Addr)
	child.Check(err)
	loop, err := netpoll.NewEventLoop(echo)
	child.Check(err)
	child.Listening(ln.Addr().String())
	return loop.Serve(ln)
}

func echo(_ context.Context, conn netpoll.Connection) error {
	r, w := conn.Reader(), conn.Writer()
	defer r.Release()
	p, err := r.Next(r.Len())
	if err != nil {
		return err
	}
	if _, err := w.WriteBinary(p); err != nil {
		return err
	}
	return w.Flush()
}
