// Bartender holds the measured servers that are written with this library.
package main

import (
	"context"
	"flag"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/bench/internal/child"
	"github.com/bartender/bartender/fibernet"
)

var (
	useSelect = flag.Bool("select", false, "use the select backend")
	busyPoll  = flag.Duration("busy-poll", 0, "poll for this long before sleeping")
	useTLS    = flag.Bool("tls", false, "serve TLS")
)

func main() {
	child.Main(map[string]func() error{
		"echo":        serve(func(_ *bartender.Context, conn *fibernet.Conn) { child.Echo(conn) }),
		"lines":       serve(func(_ *bartender.Context, conn *fibernet.Conn) { child.EchoLines(conn, conn.ReadLine) }),
		"proxy":       serve(proxy),
		"broadcast":   serve(new(room).join),
		"requests":    run(serveRequests),
		"udp":         run(serveUDP),
		"udp-batches": run(serveUDPBatches),
	})
}

func run(main func(*bartender.Context) error) func() error {
	return func() error {
		backend := bartender.Backends()[0]
		if *useSelect {
			backend = bartender.Select
		}
		return bartender.Run(context.Background(), main, bartender.WithBackend(backend), bartender.WithBusyPoll(*busyPoll))
	}
}

func listen(c *bartender.Context) (ln *fibernet.Listener) {
	var err error
	if *useTLS {
		ln, err = fibernet.ListenTLS(c, "tcp", child.Addr, child.TLSConfig())
	} else {
		ln, err = fibernet.Listen(c, "tcp", child.Addr)
	}
	child.Check(err)
	child.Listening(ln.Addr().String())
	return ln
}

func serve(handler func(*bartender.Context, *fibernet.Conn)) func() error {
	return run(func(c *bartender.Context) error {
		return listen(c).Serve(func(conn *fibernet.Conn) { handler(c, conn) })
	})
}

func serveRequests(c *bartender.Context) error {
	return listen(c).ServeRequests(fibernet.Handler{Request: func(conn *fibernet.Conn) error {
		p, err := conn.ReadN(conn.Buffered())
		if err != nil {
			return err
		}
		return conn.Queue(p)
	}})
}

func proxy(c *bartender.Context, client *fibernet.Conn) {
	backend, err := fibernet.Dial(c, "tcp", *child.To)
	child.Check(err)
	defer backend.Close()
	replies := c.Go(func() { child.Forward(client, backend) })
	child.Forward(backend, client)
	replies.Wait()
}

func serveUDP(c *bartender.Context) error {
	conn, err := fibernet.ListenPacket(c, "udp", child.Addr)
	child.Check(err)
	return child.EchoPackets(conn.LocalAddr(), conn.ReadFromAddrPort, conn.WriteToAddrPort)
}

func serveUDPBatches(c *bartender.Context) error {
	conn, err := fibernet.ListenPacket(c, "udp", child.Addr)
	child.Check(err)
	child.Listening(conn.LocalAddr().String())
	batch := make([]fibernet.Datagram, 32)
	for i := range batch {
		batch[i].Data = make([]byte, *child.Buffer)
	}
	for {
		n, err := conn.ReadBatch(batch)
		child.Check(err)
		for _, d := range batch[:n] {
			for range *child.Replies {
				child.Check(conn.QueueTo(d.Data, d.Addr))
			}
		}
	}
}

// A room sends each member's messages to all. Members never leave: the process ends with the measurement.
type room struct{ members []*fibernet.Conn }

// join leaves it to the load generator to notice a message that a full queue refused.
func (r *room) join(_ *bartender.Context, conn *fibernet.Conn) {
	r.members = append(r.members, conn)
	conn.TryQueue(child.Greeting)
	for {
		message, err := conn.ReadN(child.MessageSize)
		if err != nil {
			return
		}
		for _, member := range r.members {
			member.TryQueue(message)
		}
	}
}
