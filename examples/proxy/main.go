// Proxy forwards TCP connections to another address, up to 4,000 at once. It propagates
// half-closes, resets and backpressure. With the echo example running, try
//
//	nc 127.0.0.1 7779
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
)

func main() {
	addr := flag.String("addr", "127.0.0.1:7779", "address to listen on")
	upstreamAddr := flag.String("to", "127.0.0.1:7777", "address to forward to")
	idleTimeout := flag.Duration("idle", 5*time.Minute, "reset a connection that transfers no data for this long")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once

	err := bartender.Run(ctx, func(c *bartender.Context) error {
		l, err := fibernet.Listen(c, "tcp", *addr)
		if err != nil {
			return err
		}
		fmt.Println("listening on", l.Addr())
		return serve(c, l, *upstreamAddr, *idleTimeout)
	})
	if err != nil && !errors.Is(err, context.Canceled) {
		log.Fatal(err)
	}
}

const dialTimeout = 10 * time.Second

func serve(loop *bartender.Context, l *fibernet.Listener, upstreamAddr string, idleTimeout time.Duration) error {
	l.SetMaxConns(4000)
	return l.Serve(func(client *fibernet.Conn) {
		var server *fibernet.Conn
		err := loop.Timeout(dialTimeout, func() (err error) {
			server, err = fibernet.Dial(loop, "tcp", upstreamAddr)
			return err
		})
		if err != nil {
			loop.Logger().Warn("cannot forward", "client", client.RemoteAddr(), "error", err)
			client.Abort()
			return
		}
		defer server.Close()
		if err := relayData(loop, client, server, idleTimeout); err != nil {
			// After a normal close, the peer could not tell that the stream was truncated.
			client.Abort()
			server.Abort()
		}
	})
}

// relayData copies in both directions until both reach EOF, one fails, or idleTimeout passes
// without a write.
func relayData(loop *bartender.Context, a, b *fibernet.Conn, idleTimeout time.Duration) error {
	var idleAlarm bartender.Alarm
	defer func() { loop.DeleteAlarm(idleAlarm) }()
	abortBoth := func() {
		a.Abort()
		b.Abort()
	}
	resetIdleAlarm := func() {
		loop.DeleteAlarm(idleAlarm)
		idleAlarm = loop.After(idleTimeout, abortBoth)
	}
	forwardStream := func(dst, src *fibernet.Conn) error {
		if _, err := io.Copy(notifyingWriter{dst, resetIdleAlarm}, src); err != nil {
			return err
		}
		return dst.CloseWrite()
	}
	resetIdleAlarm()
	return loop.Group(func(g *bartender.Group) error {
		g.Go(func() error { return forwardStream(a, b) })
		return forwardStream(b, a)
	})
}

// A notifyingWriter calls onWrite after each write. Write waits for the peer, and nothing more
// is read meanwhile, so no other backpressure is needed.
type notifyingWriter struct {
	io.Writer
	onWrite func()
}

func (w notifyingWriter) Write(p []byte) (int, error) {
	defer w.onWrite()
	return w.Writer.Write(p)
}
