// Http runs net/http handlers in fibers, so they share a counter without a lock. GET counts
// visits, and POST echoes the body. Try
//
//	curl http://127.0.0.1:8080/
//	curl -d hello http://127.0.0.1:8080/
//
// It accepts up to 10,000 connections, and bodies of up to 1 MiB.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"os/signal"
	"syscall"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
)

func main() {
	addr := flag.String("addr", "127.0.0.1:8080", "address to listen on")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once

	err := bartender.Run(ctx, func(c *bartender.Context) error {
		l, err := fibernet.Listen(c, "tcp", *addr)
		if err != nil {
			return err
		}
		fmt.Println("listening on", l.Addr())
		return serve(c, l)
	})
	if err != nil && !errors.Is(err, context.Canceled) {
		log.Fatal(err)
	}
}

const maxBodySize = 1 << 20

func serve(_ *bartender.Context, l *fibernet.Listener) error {
	visitCount := 0
	mux := http.NewServeMux()
	mux.HandleFunc("GET /", func(w http.ResponseWriter, r *http.Request) {
		visitCount++
		fmt.Fprintln(w, "hello, visitor", visitCount)
	})
	mux.HandleFunc("POST /", echoBody)
	l.SetMaxConns(10_000)
	return fiberhttp.Serve(l, mux)
}

func echoBody(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBodySize)) // only this fiber waits
	switch {
	case errors.As(err, new(*http.MaxBytesError)):
		http.Error(w, "the body is longer than 1 MiB", http.StatusRequestEntityTooLarge)
	case err != nil:
		http.Error(w, "the body is malformed or truncated", http.StatusBadRequest)
	default:
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Write(body)
	}
}
