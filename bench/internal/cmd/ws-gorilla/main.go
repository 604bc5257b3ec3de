// Ws-gorilla holds the measured servers that are written with gorilla/websocket.
package main

import (
	"bufio"
	"bytes"
	"net"
	"net/http"
	"runtime"
	"sync"

	"github.com/gorilla/websocket"

	"github.com/bartender/bartender/bench/internal/child"
)

func main() {
	child.Main(map[string]func() error{
		"echo":      child.OnNetHTTP(accept(echo)),
		"broadcast": child.OnNetHTTP(accept(join)),
		"batched": func() error {
			return http.Serve(batchingListener{child.Listen()}, accept(join))
		},
	})
}

// accept returns from the HTTP handler, so that the request's memory can be collected.
func accept(serve func(*websocket.Conn)) http.HandlerFunc {
	pool := new(sync.Pool)
	return func(w http.ResponseWriter, r *http.Request) {
		upgrader := websocket.Upgrader{ReadBufferSize: *child.Buffer, WriteBufferSize: *child.Buffer, WriteBufferPool: pool, EnableCompression: *child.Compress}
		conn, err := upgrader.Upgrade(w, r, nil)
		child.Check(err)
		go serve(conn)
	}
}

// forEachMessage reads into one buffer, where ReadMessage would allocate for each.
func forEachMessage(conn *websocket.Conn, handle func(kind int, p []byte)) {
	defer conn.Close()
	var message bytes.Buffer
	for {
		kind, r, err := conn.NextReader()
		if err == nil {
			message.Reset()
			_, err = message.ReadFrom(r)
		}
		if err != nil {
			return
		}
		handle(kind, message.Bytes())
	}
}

// sendGreeting sends the greeting uncompressed, as the other libraries do with a small message.
func sendGreeting(conn *websocket.Conn) {
	conn.EnableWriteCompression(false)
	conn.WriteMessage(websocket.TextMessage, child.Greeting)
	conn.EnableWriteCompression(true) // no effect unless compression was negotiated
}

func echo(conn *websocket.Conn) {
	sendGreeting(conn)
	forEachMessage(conn, func(kind int, p []byte) { conn.WriteMessage(kind, p) })
}

var outboxes child.Members[chan *websocket.PreparedMessage]

func join(conn *websocket.Conn) {
	outbox := make(chan *websocket.PreparedMessage, child.OutboxSize)
	outboxes.Add(outbox)
	sendGreeting(conn)
	go write(conn, outbox)
	forEachMessage(conn, func(kind int, p []byte) {
		message, err := websocket.NewPreparedMessage(kind, p)
		child.Check(err)
		for _, outbox := range outboxes.FindRecipients(p) {
			outbox <- message
		}
	})
}

func write(conn *websocket.Conn, outbox chan *websocket.PreparedMessage) {
	socket, batching := conn.NetConn().(*batchingConn)
	if batching {
		socket.batch = bufio.NewWriterSize(socket.Conn, 16<<10)
	}
	for message := range outbox {
		conn.WritePreparedMessage(message)
		if batching && len(outbox) == 0 {
			runtime.Gosched() // other senders may be about to add to the batch
			if len(outbox) == 0 {
				socket.batch.Flush()
			}
		}
	}
}

// A batchingConn lets many frames share a write, which none of the libraries does by itself. It is enough for the
// benchmark; a real server would also have to flush, under a lock, the pongs and close frames that the reader writes.
type batchingConn struct {
	net.Conn
	batch *bufio.Writer // nil until the client has been greeted
}

func (c *batchingConn) Write(p []byte) (int, error) {
	if c.batch == nil {
		return c.Conn.Write(p)
	}
	return c.batch.Write(p)
}

type batchingListener struct{ net.Listener }

func (l batchingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return &batchingConn{Conn: conn}, err
}
