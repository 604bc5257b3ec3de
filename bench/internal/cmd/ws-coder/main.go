// Ws-coder holds the measured servers that are written with coder/websocket.
package main

import (
	"bytes"
	"context"
	"net/http"

	"github.com/coder/websocket"

	"github.com/bartender/bartender/bench/internal/child"
)

func main() {
	child.Main(map[string]func() error{"echo": child.OnNetHTTP(accept(echo)), "broadcast": child.OnNetHTTP(accept(join))})
}

// backgroundContext is the cheapest context for the library to watch.
var backgroundContext = context.Background()

// accept returns from the HTTP handler, so that the request's memory can be collected.
func accept(serve func(*websocket.Conn)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		conn, err := websocket.Accept(w, r, nil)
		child.Check(err)
		conn.SetReadLimit(16 << 20)
		go serve(conn)
	}
}

// forEachMessage reads into one buffer, where Read would allocate for each.
func forEachMessage(conn *websocket.Conn, handle func(websocket.MessageType, []byte)) {
	defer conn.CloseNow()
	var message bytes.Buffer
	for {
		kind, r, err := conn.Reader(backgroundContext)
		if err != nil {
			return
		}
		message.Reset()
		if _, err := message.ReadFrom(r); err != nil {
			return
		}
		handle(kind, message.Bytes())
	}
}

func echo(conn *websocket.Conn) {
	conn.Write(backgroundContext, websocket.MessageText, child.Greeting)
	forEachMessage(conn, func(kind websocket.MessageType, p []byte) { conn.Write(backgroundContext, kind, p) })
}

var outboxes child.Members[chan []byte]

func join(conn *websocket.Conn) {
	outbox := make(chan []byte, child.OutboxSize)
	outboxes.Add(outbox)
	outbox <- child.Greeting
	go func() {
		for message := range outbox {
			conn.Write(backgroundContext, websocket.MessageText, message)
		}
	}()
	forEachMessage(conn, func(_ websocket.MessageType, p []byte) {
		message := bytes.Clone(p)
		for _, outbox := range outboxes.FindRecipients(p) {
			outbox <- message
		}
	})
}
