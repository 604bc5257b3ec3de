// Ws-nbio holds the measured servers that are written with nbio's WebSocket, on its own pollers.
package main

import (
	"net"
	"net/http"
	"runtime"

	"github.com/lesismal/nbio/logging"
	"github.com/lesismal/nbio/nbhttp"
	"github.com/lesismal/nbio/nbhttp/websocket"

	"github.com/bartender/bartender/bench/internal/child"
)

func main() {
	logging.SetLevel(logging.LevelError)
	var members child.Members[*websocket.Conn]
	child.Main(map[string]func() error{
		"echo": serve(func(*websocket.Conn) {}, func(conn *websocket.Conn, kind websocket.MessageType, p []byte) {
			conn.WriteMessage(kind, p)
		}),
		"broadcast": serve(members.Add, func(_ *websocket.Conn, kind websocket.MessageType, p []byte) {
			for _, member := range members.FindRecipients(p) {
				member.WriteMessage(kind, p)
			}
		}),
	})
}

func serve(join func(*websocket.Conn), message func(*websocket.Conn, websocket.MessageType, []byte)) func() error {
	return func() error {
		upgrader := websocket.NewUpgrader()
		upgrader.KeepaliveTime = 0 // otherwise it sets a timer after each message
		upgrader.OnMessage(message)
		engine := nbhttp.NewEngine(nbhttp.Config{
			Network: "tcp", Addrs: []string{child.Addr}, NPoller: runtime.GOMAXPROCS(0), ReleaseWebsocketPayload: true,
			Listen:         func(string, string) (net.Listener, error) { return child.Listen(), nil },
			ServerExecutor: func(handle func()) { handle() }, // the handlers never block, so they run on the poller
			Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				conn, err := upgrader.Upgrade(w, r, nil)
				child.Check(err)
				join(conn)
				conn.WriteMessage(websocket.TextMessage, child.Greeting)
			}),
		})
		child.Check(engine.Start())
		select {}
	}
}
