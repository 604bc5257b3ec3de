// Rooms serves a page on which every visitor's pointer moves live. Open
//
//	http://127.0.0.1:8080/
//
// in two windows, and /pointers for the same state as JSON. It accepts up to 500 connections,
// and disconnects a visitor with more than 64 KiB of unsent output, or with no pong for 6 s.
package main

import (
	"context"
	"embed"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/fiberws"
)

//go:embed index.html
var page embed.FS

func main() {
	addr := flag.String("addr", "127.0.0.1:8080", "address to listen on")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	err := bartender.Run(ctx, func(c *bartender.Context) error {
		l, err := fibernet.Listen(c, "tcp", *addr)
		if err != nil {
			return err
		}
		fmt.Printf("listening on http://%s/\n", l.Addr())
		return serve(c, l)
	})
	if !errors.Is(err, context.Canceled) {
		log.Fatal(err)
	}
}

// A pointer is a position on the page, in thousandths of its width and height.
type pointer struct{ X, Y uint16 }

// newPointer returns a visitor's initial position. The multipliers separate consecutive IDs.
func newPointer(visitorID int) pointer {
	return pointer{uint16(100 + visitorID*529%701), uint16(400 + visitorID*285%499)}
}

func serve(c *bartender.Context, l *fibernet.Listener) error {
	// The handlers and the tick all run on one loop, so this state needs no lock.
	pointers, lastVisitorID := map[int]pointer{}, 0
	hub := fiberws.Hub{MaxBacklog: 64 << 10}

	c.Every(time.Second/20, func() {
		state, _ := json.Marshal(pointers) // cannot fail for integers
		hub.Publish("pointers", fiberws.Text, state)
	})
	room := fiberws.Handler{
		MaxMessage:   256,
		PingInterval: 2 * time.Second,
		Open: func(conn *fiberws.Conn) error {
			lastVisitorID++
			conn.Value = lastVisitorID
			pointers[lastVisitorID] = newPointer(lastVisitorID)
			conn.TrySend(fiberws.Text, fmt.Append(nil, lastVisitorID)) // Subscribe reports a closed conn
			return hub.Subscribe(conn, "pointers")
		},
		Message: func(conn *fiberws.Conn, _ fiberws.Type, move []byte) error {
			var p pointer
			if err := json.Unmarshal(move, &p); err != nil {
				return err
			}
			pointers[conn.Value.(int)] = pointer{min(p.X, 1000), min(p.Y, 1000)}
			return nil
		},
		Close: func(conn *fiberws.Conn, _ error) { delete(pointers, conn.Value.(int)) },
	}

	mux := http.NewServeMux()
	mux.Handle("GET /", http.FileServerFS(page))
	mux.HandleFunc("GET /join", func(w http.ResponseWriter, r *http.Request) { fiberws.Accept(w, r, room) })
	mux.HandleFunc("GET /pointers", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		json.NewEncoder(w).Encode(pointers)
	})
	l.SetMaxConns(500)
	return fiberhttp.Serve(l, mux)
}
