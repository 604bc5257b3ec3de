package simload

import (
	"flag"
	"fmt"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/sim"
)

var (
	hosts       = flag.Int("hosts", 3, "hosts in the ring")
	senderCount = flag.Int("talkers", 3, "how many of them send")
	seconds     = flag.Int("seconds", 10, "simulated seconds")
)

// TestRing has each talker send a line a second to the next host, and read its echo.
func TestRing(t *testing.T) {
	sim.Run(t, 1, func(t *testing.T, w *sim.World) {
		echoes := 0
		for i := range *hosts {
			w.Host(fmt.Sprint("h", i), func(c *bartender.Context) error {
				l, err := fibernet.Listen(c, "tcp", ":7")
				if err != nil {
					return err
				}
				if i < *senderCount {
					c.Go(func() { _ = sendLines(c, fmt.Sprintf("h%d:7", (i+1)%*hosts), &echoes) })
				}
				return l.ServeRequests(fibernet.Handler{Request: echoLine})
			})
		}
		w.Sleep(time.Duration(*seconds) * time.Second)
		if expected := *senderCount * *seconds; echoes != expected {
			t.Errorf("%d echoes, expected %d", echoes, expected)
		}
	})
}

func echoLine(conn *fibernet.Conn) error {
	line, err := conn.ReadLine()
	if err != nil {
		return err
	}
	return conn.Queue(line)
}

func sendLines(c *bartender.Context, addr string, echoes *int) error {
	const message = "are you there?\n"
	conn, err := fibernet.Dial(c, "tcp", addr)
	if err != nil {
		return err
	}
	for next := c.Now(); ; {
		if err := conn.Queue([]byte(message)); err != nil {
			return err
		}
		line, err := conn.ReadLine()
		if err != nil || string(line) != message {
			return err
		}
		*echoes++
		next = next.Add(time.Second)
		if err := c.Sleep(next.Sub(c.Now())); err != nil {
			return err
		}
	}
}
