package fibernet_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
)

// A server and its client on one loop. The handlers share a counter with no lock.
func Example() {
	err := bartender.Run(context.Background(), func(c *bartender.Context) error {
		l, err := fibernet.Listen(c, "tcp", "127.0.0.1:0")
		if err != nil {
			return err
		}
		visitors := 0
		c.Go(func() {
			l.Serve(func(conn *fibernet.Conn) {
				visitors++
				fmt.Fprintln(conn, "you are visitor", visitors)
			})
		})
		for range 2 {
			conn, err := fibernet.Dial(c, "tcp", l.Addr().String())
			if err != nil {
				return err
			}
			line, err := conn.ReadLine()
			conn.Close() // line remains valid after Close
			if err != nil {
				return err
			}
			fmt.Printf("%s", line)
		}
		return l.Shutdown(time.Second)
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output:
	// you are visitor 1
	// you are visitor 2
}

// Messages with a two-byte length. Request reads one message sequentially,
// and the replies to pipelined requests are sent in one write.
func ExampleListener_ServeRequests() {
	handler := fibernet.Handler{
		IdleTimeout: time.Minute,
		Request: func(conn *fibernet.Conn) error {
			header, err := conn.ReadN(2)
			if err != nil {
				return err
			}
			body, err := conn.ReadN(int(binary.BigEndian.Uint16(header)))
			if err != nil {
				return err
			}
			return conn.Queue([]byte("got "), body, []byte("\n"))
		},
	}
	err := bartender.Run(context.Background(), func(c *bartender.Context) error {
		l, err := fibernet.Listen(c, "tcp", "127.0.0.1:0")
		if err != nil {
			return err
		}
		c.Go(func() { l.ServeRequests(handler) })

		conn, err := fibernet.Dial(c, "tcp", l.Addr().String())
		if err != nil {
			return err
		}
		conn.Queue([]byte("\x00\x03gin"), []byte("\x00\x05tonic"))
		conn.CloseWrite()
		replies, err := io.ReadAll(conn)
		fmt.Printf("%s", replies)
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output:
	// got gin
	// got tonic
}

// A client that disconnects while it waits for a job does not consume one.
func ExampleConn_WhileConnected() {
	err := bartender.Run(context.Background(), func(c *bartender.Context) error {
		l, err := fibernet.Listen(c, "tcp", "127.0.0.1:0")
		if err != nil {
			return err
		}
		client, err := fibernet.Dial(c, "tcp", l.Addr().String())
		if err != nil {
			return err
		}
		conn, err := l.AcceptConn()
		if err != nil {
			return err
		}
		client.Close()

		jobs := bartender.NewChan[string](c, 0)
		fmt.Println(conn.WhileConnected(func() error {
			job, err := jobs.Recv()
			if err != nil {
				return err
			}
			return conn.Queue([]byte(job))
		}))
		return nil
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output: EOF
}

func ExampleListenPacket() {
	err := bartender.Run(context.Background(), func(c *bartender.Context) error {
		socket, err := fibernet.ListenPacket(c, "udp", "127.0.0.1:0")
		if err != nil {
			return err
		}
		if _, err := socket.WriteTo([]byte("a note to self"), socket.LocalAddr()); err != nil {
			return err
		}
		p := make([]byte, 1500)
		n, from, err := socket.ReadFromAddrPort(p)
		fmt.Printf("%s from %v\n", p[:n], from.Addr())
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output: a note to self from 127.0.0.1
}
