package view

import (
	"bytes"
	"context"
	"io"
	"sync"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/events"
	"github.com/bartender/bartender/fibernet"
)

func transferViews(conn *fibernet.Conn, jobs chan []byte, queue *events.Queue, cache *sync.Map) {
	conn.Context().Go(func() {
		line, _ := conn.ReadLine()
		queue.Emit("line", line) // expected: passed to events.Queue.Emit
		queue.Emit("line", string(line))
		cache.Store("line", line) // expected: passed to sync.Map.Store
		select {
		case jobs <- line: // expected: passed to the receiver of a channel
		case jobs <- bytes.Clone(line):
		default:
		}
	})
}

type call struct {
	argument []byte
	reply    *bartender.Chan[int]
}

func joinBeforeNextRead(c *bartender.Context, l *fibernet.Listener, calls *bartender.Chan[call]) {
	l.Serve(func(conn *fibernet.Conn) {
		line, _ := conn.ReadLine()
		task := bartender.StartTask(c, func(context.Context) (int, error) { return bytes.IndexByte(line, 0), nil })
		task.Value()
	})
	l.Serve(func(conn *fibernet.Conn) {
		line, _ := conn.ReadLine()
		reply := bartender.NewChan[int](c, 1)
		calls.Send(call{line, reply})
		reply.Recv()
	})
}

func readAfterView(l *fibernet.Listener) {
	l.Serve(func(conn *fibernet.Conn) {
		header, _ := conn.ReadN(4)
		io.ReadFull(conn, make([]byte, header[0]))
		print(header[1]) // expected: is used after fibernet.Conn.Read at line
	})
	l.Serve(func(conn *fibernet.Conn) {
		key, _ := conn.ReadLine()
		conn.RetainView()
		value, _ := conn.ReadLine()
		conn.Queue(key, value)
	})
}

func startGroupFibers(c *bartender.Context, conn, peer *fibernet.Conn) {
	c.Group(func(g *bartender.Group) error {
		line, err := conn.ReadLine()
		g.Go(func() error { return peer.Queue(line) })
		return err
	})
	c.Group(func(g *bartender.Group) error {
		for {
			line, _ := conn.ReadLine()
			g.Go(func() error { return peer.Queue(line) }) // expected: passed to bartender.Group.Go
		}
	})
}
