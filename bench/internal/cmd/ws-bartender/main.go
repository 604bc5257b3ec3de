// Ws-bartender holds the measured WebSocket servers that are written with fiberws, under its default settings.
package main

import (
	"context"
	"errors"
	"net/http"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/bench/internal/child"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/fiberws"
)

func main() {
	var r room
	child.Main(map[string]func() error{
		"echo":      serve(fiberws.Handler{Open: greet, Message: (*fiberws.Conn).Send}),
		"read":      serve(fiberws.Handler{Open: echoLoop}),
		"broadcast": serve(fiberws.Handler{Open: r.join, Message: r.broadcast}),
		"hub":       serve(newHubHandler()),
		"hub-cores": func() error { return serveOnTwoLoops(newHubHandler()) },
		"topics":    serve(newTopicHandler()),
	})
}

func serve(h fiberws.Handler) func() error {
	accept := func(w http.ResponseWriter, r *http.Request) { fiberws.Accept(w, r, h) }
	return func() error {
		h.Compression = *child.Compress
		return bartender.Run(context.Background(), func(c *bartender.Context) error {
			l, err := fibernet.Listen(c, "tcp", child.Addr)
			child.Check(err)
			child.Listening(l.Addr().String())
			return fiberhttp.Serve(l, http.HandlerFunc(accept))
		})
	}
}

func serveOnTwoLoops(h fiberws.Handler) error {
	return fibernet.ServeCores(context.Background(), "tcp", child.Addr, 2, func(_ *bartender.Context, l *fibernet.Listener) error {
		if l.Core() == 0 {
			child.Listening(l.Addr().String())
		}
		return fiberhttp.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fiberws.Accept(w, r, h) }))
	})
}

func greet(conn *fiberws.Conn) error { return conn.Send(fiberws.Text, child.Greeting) }

func echoLoop(conn *fiberws.Conn) error {
	for t, p := fiberws.Text, child.Greeting; ; {
		err := conn.Send(t, p)
		if err == nil {
			t, p, err = conn.Read()
		}
		if err != nil {
			return err
		}
	}
}

func newHubHandler() fiberws.Handler {
	hub := new(fiberws.Hub)
	return fiberws.Handler{
		Open:    func(conn *fiberws.Conn) error { return errors.Join(hub.Subscribe(conn, "all"), greet(conn)) },
		Message: func(_ *fiberws.Conn, t fiberws.Type, p []byte) error { return hub.Publish("all", t, p) },
	}
}

func newTopicHandler() fiberws.Handler {
	hub, clientCount := new(fiberws.Hub), 0
	return fiberws.Handler{
		Open: func(conn *fiberws.Conn) error {
			for _, topic := range child.ListTopics(clientCount) {
				child.Check(hub.Subscribe(conn, topic))
			}
			clientCount++
			return greet(conn)
		},
		Message: func(_ *fiberws.Conn, t fiberws.Type, p []byte) error {
			return hub.Publish(string(child.ExtractTopic(p)), t, p)
		},
	}
}

// A room's members never leave: the process ends with the measurement.
type room struct{ members []*fiberws.Conn }

func (r *room) join(conn *fiberws.Conn) error {
	r.members = append(r.members, conn)
	return greet(conn)
}

// broadcast leaves it to the load generator to notice a message that a full queue refused.
func (r *room) broadcast(_ *fiberws.Conn, t fiberws.Type, p []byte) error {
	for _, member := range r.members {
		member.TrySend(t, p)
	}
	return nil
}
