//go:build linux

// Gnet holds the measured servers that are written with gnet.
package main

import (
	"errors"
	"net"
	"os"

	"github.com/panjf2000/gnet/v2"
	"github.com/panjf2000/gnet/v2/pkg/logging"

	"github.com/bartender/bartender/bench/internal/child"
)

func main() {
	child.Main(map[string]func() error{"echo": serve(new(echo)), "broadcast": serve(new(room))})
}

func serve(handler gnet.EventHandler) func() error {
	return func() error {
		return gnet.Run(handler, "tcp://"+child.Addr,
			gnet.WithMulticore(true), gnet.WithTCPNoDelay(gnet.TCPNoDelay), gnet.WithLogger(silentLogger{logging.GetDefaultLogger()}))
	}
}

// silentLogger keeps gnet's start-up messages off standard output, which the harness reads.
type silentLogger struct{ logging.Logger }

func (silentLogger) Infof(string, ...any) {}

type addressReporter struct{ gnet.BuiltinEventEngine }

func (*addressReporter) OnBoot(engine gnet.Engine) gnet.Action {
	fd, err := engine.Dup()
	child.Check(err)
	file := os.NewFile(uintptr(fd), "listener")
	ln, err := net.FileListener(file)
	child.Check(err)
	child.Check(errors.Join(ln.Close(), file.Close()))
	child.Listening(ln.Addr().String())
	return gnet.None
}

type echo struct{ addressReporter }

func (*echo) OnTraffic(conn gnet.Conn) gnet.Action {
	p, _ := conn.Next(-1)
	conn.Write(p)
	return gnet.None
}

// A room runs on one core, so all members share a loop and can be written to directly.
type room struct {
	addressReporter
	members []gnet.Conn
}

func (r *room) OnOpen(conn gnet.Conn) ([]byte, gnet.Action) {
	r.members = append(r.members, conn)
	return child.Greeting, gnet.None
}

// OnTraffic sends all the whole messages of one event in one write per member.
func (r *room) OnTraffic(conn gnet.Conn) gnet.Action {
	if n := conn.InboundBuffered() / child.MessageSize * child.MessageSize; n > 0 {
		p, _ := conn.Next(n)
		for _, member := range r.members {
			member.Write(p)
		}
	}
	return gnet.None
}
