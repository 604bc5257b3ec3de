package sim_test

import (
	"fmt"
	"io"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/sim"
)

func ExampleExplore() {
	var t *testing.T // the argument of a Test function
	sim.Explore(t, 100, testEchoAcrossPartition)
}

func testEchoAcrossPartition(t *testing.T, w *sim.World) {
	server := w.Host("server", func(c *bartender.Context) error {
		l, err := fibernet.Listen(c, "tcp", ":7000")
		if err != nil {
			return err
		}
		return l.Serve(func(conn *fibernet.Conn) { io.Copy(conn, conn) })
	})
	var reply string
	client := w.Host("client", func(c *bartender.Context) error {
		conn, err := fibernet.Dial(c, "tcp", "server:7000")
		if err != nil {
			return err
		}
		fmt.Fprintln(conn, "hello")
		_, err = fmt.Fscanln(conn, &reply)
		return err
	})
	w.Partition(client, server)
	w.Sleep(time.Minute)
	w.Heal(client, server)
	if err := client.Wait(); err != nil || reply != "hello" {
		t.Errorf("reply=%q, err=%v", reply, err)
	}
}
