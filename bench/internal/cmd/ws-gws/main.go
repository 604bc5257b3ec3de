// Ws-gws holds the measured servers that are written with lxzan/gws, on its own HTTP server.
package main

import (
	"github.com/lxzan/gws"

	"github.com/bartender/bartender/bench/internal/child"
)

func main() {
	child.Main(map[string]func() error{"echo": serve(new(echo)), "broadcast": serve(new(room))})
}

func serve(handler gws.Event) func() error {
	return func() error {
		options := &gws.ServerOption{ReadBufferSize: *child.Buffer, PermessageDeflate: gws.PermessageDeflate{Enabled: *child.Compress}}
		return gws.NewServer(handler, options).RunListener(child.Listen())
	}
}

type echo struct{ gws.BuiltinEventHandler }

func (*echo) OnOpen(conn *gws.Conn) { conn.WriteMessage(gws.OpcodeText, child.Greeting) }

func (*echo) OnMessage(conn *gws.Conn, message *gws.Message) {
	defer message.Close()
	conn.WriteMessage(message.Opcode, message.Bytes())
}

type room struct {
	echo
	members child.Members[*gws.Conn]
}

func (r *room) OnOpen(conn *gws.Conn) {
	r.members.Add(conn)
	r.echo.OnOpen(conn)
}

func (r *room) OnMessage(_ *gws.Conn, message *gws.Message) {
	defer message.Close()
	broadcaster := gws.NewBroadcaster(message.Opcode, message.Bytes())
	defer broadcaster.Close()
	for _, member := range r.members.FindRecipients(message.Bytes()) {
		broadcaster.Broadcast(member, nil)
	}
}
