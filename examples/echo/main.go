// Echo sends back whatever its clients send, until Ctrl-C.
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

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
)

func main() {
	addr := flag.String("addr", "127.0.0.1:7777", "address to listen on")
	backend := flag.String("backend", string(bartender.Backends()[0]), fmt.Sprint("one of ", bartender.Backends()))
	flag.Parse()

	// A signal cancels Serve, which gives its clients 5 s to finish.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second one ends the process at once

	err := bartender.Run(ctx, func(c *bartender.Context) error {
		l, err := fibernet.Listen(c, "tcp", *addr)
		if err != nil {
			return err
		}
		fmt.Println("listening on", l.Addr())
		return l.Serve(func(conn *fibernet.Conn) {
			io.Copy(conn, conn) // only this fiber waits
		})
	}, bartender.WithBackend(bartender.Backend(*backend)))
	if err != nil && !errors.Is(err, context.Canceled) {
		log.Fatal(err)
	}
}
