package sim_test

import (
	"io"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/sim"
)

type hostMain = func(*bartender.Context) error

// exploreSeeds is sim.Explore for 10 seeds, with the leak check.
func exploreSeeds(t *testing.T, test func(*testing.T, *sim.World)) {
	looptest.CheckLeaks(t)
	sim.Explore(t, 10, test)
}

func newServer(handler func(*fibernet.Conn)) hostMain {
	return func(c *bartender.Context) error {
		l, err := fibernet.Listen(c, "tcp", ":7")
		if err != nil {
			return err
		}
		return l.Serve(handler)
	}
}

func echoInput(conn *fibernet.Conn) { _, _ = io.Copy(conn, conn) }

// newClient returns a main function that connects to server:7 and calls session.
func newClient(session func(*bartender.Context, *fibernet.Conn) error) hostMain {
	return func(c *bartender.Context) error {
		conn, err := fibernet.Dial(c, "tcp", "server:7")
		if err != nil {
			return err
		}
		defer conn.Close()
		return session(c, conn)
	}
}

func parkForever(c *bartender.Context) error { return c.Park() }

func sendPing(conn *fibernet.Conn) error {
	if _, err := io.WriteString(conn, "ping\n"); err != nil {
		return err
	}
	return errorOf(conn.ReadLine())
}

func newPingClient(d time.Duration) hostMain {
	return newClient(func(c *bartender.Context, conn *fibernet.Conn) error {
		if err := c.Sleep(d); err != nil {
			return err
		}
		return sendPing(conn)
	})
}

var readByteClient = newClient(func(_ *bartender.Context, conn *fibernet.Conn) error { return errorOf(conn.ReadByte()) })

func errorOf[T any](_ T, err error) error { return err }

// measureWait returns the simulated duration and the result of h.Wait.
func measureWait(h *sim.Host) (time.Duration, error) {
	start := time.Now()
	err := h.Wait()
	return time.Since(start), err
}
