// Rooms is examples/rooms on net/http, a mutex and coder/websocket, for comparison. It serves the same page, and
// has the same behaviour: limits, pings, disconnection of slow visitors, and close code 1001 at shutdown.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/coder/websocket"
	"github.com/coder/websocket/wsjson"
	"golang.org/x/net/netutil"
)

var page = os.DirFS("../examples/rooms")

func main() {
	addr := flag.String("addr", "127.0.0.1:8080", "address to listen on")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	l, err := net.Listen("tcp", *addr)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("listening on http://%s/\n", l.Addr())
	r := &room{outboxes: map[*websocket.Conn]chan []byte{}, pointers: map[int]pointer{}, closing: ctx}
	mux := http.NewServeMux()
	mux.Handle("GET /", http.FileServerFS(page))
	mux.HandleFunc("GET /join", r.join)
	mux.HandleFunc("GET /pointers", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		w.Write(r.encodeState())
	})
	server := &http.Server{Handler: mux, ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: time.Minute}
	go r.broadcastState()
	go func() {
		if err := server.Serve(netutil.LimitListener(l, 500)); err != http.ErrServerClosed {
			log.Fatal(err)
		}
	}()

	<-ctx.Done()
	grace, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	server.Shutdown(grace)
	r.handlers.Wait() // Shutdown does not wait for WebSockets
}

// A pointer is a position on the page, in thousandths of its width and height.
type pointer struct{ X, Y uint16 }

// newPointer returns a visitor's initial position. The multipliers separate consecutive IDs.
func newPointer(visitorID int) pointer {
	return pointer{uint16(100 + visitorID*529%701), uint16(400 + visitorID*285%499)}
}

type room struct {
	closing  context.Context
	handlers sync.WaitGroup

	mu            sync.Mutex
	outboxes      map[*websocket.Conn]chan []byte
	pointers      map[int]pointer
	lastVisitorID int
}

func (r *room) encodeState() []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	state, _ := json.Marshal(r.pointers) // cannot fail for integers
	return state
}

func (r *room) broadcastState() {
	for range time.Tick(time.Second / 20) {
		state := r.encodeState()
		r.mu.Lock()
		for conn, outbox := range r.outboxes {
			select {
			case outbox <- state:
			default:
				go conn.CloseNow()
			}
		}
		r.mu.Unlock()
	}
}

func (r *room) join(w http.ResponseWriter, req *http.Request) {
	r.handlers.Add(1)
	defer r.handlers.Done()
	conn, err := websocket.Accept(w, req, nil)
	if err != nil {
		return
	}
	defer conn.CloseNow()
	conn.SetReadLimit(256)
	defer context.AfterFunc(r.closing, func() { conn.Close(websocket.StatusGoingAway, "") })()

	outbox := make(chan []byte, 64)
	r.mu.Lock()
	r.lastVisitorID++
	visitorID := r.lastVisitorID
	outbox <- fmt.Append(nil, visitorID)
	r.outboxes[conn], r.pointers[visitorID] = outbox, newPointer(visitorID)
	r.mu.Unlock()

	go writeOutbox(req.Context(), conn, outbox)
	for p := (pointer{}); wsjson.Read(req.Context(), conn, &p) == nil; {
		r.mu.Lock()
		r.pointers[visitorID] = pointer{min(p.X, 1000), min(p.Y, 1000)}
		r.mu.Unlock()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.outboxes, conn)
	delete(r.pointers, visitorID)
}

// writeOutbox sets no timeout on a ping, because outbox overflows while it waits for the pong.
func writeOutbox(ctx context.Context, conn *websocket.Conn, outbox chan []byte) {
	for pings := time.Tick(2 * time.Second); ctx.Err() == nil; {
		select {
		case state := <-outbox:
			conn.Write(ctx, websocket.MessageText, state)
		case <-pings:
			conn.Ping(ctx)
		case <-ctx.Done():
		}
	}
}
