// Redcon is the measured key-value server that is written with tidwall/redcon. It knows only GET and SET, and
// has no expiry.
package main

import (
	"bytes"
	"net"
	"sync"

	"github.com/tidwall/redcon"

	"github.com/bartender/bartender/bench/internal/child"
)

func main() { child.Main(map[string]func() error{"kv": serve}) }

func serve() error {
	ln, err := net.Listen("tcp", child.Addr)
	child.Check(err)
	child.Listening(ln.Addr().String())
	var mu sync.RWMutex
	items := map[string][]byte{}
	return redcon.Serve(ln, func(conn redcon.Conn, cmd redcon.Command) {
		switch args := cmd.Args; {
		case len(args) == 3 && bytes.EqualFold(args[0], []byte("set")):
			value := bytes.Clone(args[2])
			mu.Lock()
			items[string(args[1])] = value
			mu.Unlock()
			conn.WriteString("OK")
		case len(args) == 2 && bytes.EqualFold(args[0], []byte("get")):
			mu.RLock()
			value, ok := items[string(args[1])]
			mu.RUnlock()
			if ok {
				conn.WriteBulk(value)
			} else {
				conn.WriteNull()
			}
		default:
			conn.WriteError("ERR unknown command")
		}
	}, nil, nil)
}
