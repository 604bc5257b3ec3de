package fiberws_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/fiberws"
	"github.com/bartender/bartender/internal/testcert"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A simulatedRoom is a server that numbers each message and broadcasts it to every member.
type simulatedRoom struct {
	t       *testing.T
	w       *sim.World
	scheme  string
	server  *sim.Host
	members []*fiberws.Conn
	history [][]byte
}

func newSimulatedRoom(t *testing.T, w *sim.World) *simulatedRoom {
	r := &simulatedRoom{t: t, w: w, scheme: "ws"}
	if w.Rand().IntN(4) == 0 {
		r.scheme = "wss"
	}
	r.server = w.Host("server", r.runServer)
	return r
}

func (r *simulatedRoom) runServer(c *bartender.Context) error {
	l, err := fibernet.Listen(c, "tcp", ":80")
	if err == nil && r.scheme == "wss" {
		err = l.UseTLS(testcert.Server())
	}
	if err != nil {
		return err
	}
	handler := fiberws.Handler{
		HighWater: 16 << 20,
		Open: func(conn *fiberws.Conn) error {
			r.members = append(r.members, conn)
			return nil
		},
		Message: func(_ *fiberws.Conn, _ fiberws.Type, p []byte) error {
			message := fmt.Appendf(nil, "%d %s", len(r.history), p)
			r.history = append(r.history, message)
			for _, member := range r.members {
				assert.NotErrorIs(r.t, member.TrySend(fiberws.Text, message), fibernet.ErrFull)
			}
			return nil
		},
		Close: func(conn *fiberws.Conn, _ error) {
			i := slices.Index(r.members, conn)
			require.GreaterOrEqual(r.t, i, 0, "Close was called twice, or without Open")
			r.members = slices.Delete(r.members, i, i+1)
		},
	}
	return fiberhttp.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) { _ = fiberws.Accept(w, req, handler) }))
}

func (r *simulatedRoom) dial(c *bartender.Context) (*fiberws.Conn, error) {
	return fiberws.Dial(c, r.scheme+"://server:80/", fiberws.WithTLS(testcert.Client()))
}

// runClient sends messages with delays of up to maxDelay, checks that it receives the room's
// history without gaps up to its own last message, and closes.
func (r *simulatedRoom) runClient(c *bartender.Context, name string, maxDelay time.Duration) error {
	random := r.w.Rand()
	conn, err := r.dial(c)
	if err != nil {
		return err
	}
	finalMessage := []byte(name + " leaves")
	sender := c.Go(func() {
		for range 5 {
			_ = conn.Send(fiberws.Text, bytes.Repeat([]byte("é"), random.IntN(100_000>>random.IntN(16))))
			_ = c.Sleep(time.Duration(random.Int64N(int64(maxDelay))))
		}
		_ = conn.Send(fiberws.Text, finalMessage)
	})
	defer sender.Cancel()
	for last := -1; ; {
		_, p, err := conn.Read()
		if errors.Is(err, bartender.ErrClosed) {
			return nil
		}
		if err != nil {
			return err
		}
		var number int
		_, err = fmt.Sscan(string(p[:min(len(p), 10)]), &number)
		require.NoError(r.t, err)
		assert.True(r.t, last < 0 || number == last+1, "message %d came after %d", number, last)
		assert.True(r.t, bytes.Equal(r.history[number], p), "message %d differs", number)
		last = number
		if bytes.HasSuffix(p, finalMessage) {
			_ = conn.Close(fiberws.CloseNormal, "")
		}
	}
}

// runSubscriber reads the room's messages, and never closes.
func (r *simulatedRoom) runSubscriber(c *bartender.Context) error {
	conn, err := r.dial(c)
	for err == nil {
		_, _, err = conn.Read()
	}
	return err
}

func (r *simulatedRoom) addClientHosts(maxDelay time.Duration) (hosts []*sim.Host) {
	for _, name := range []string{"ann", "bob", "cy"} {
		hosts = append(hosts, r.w.Host(name, func(c *bartender.Context) error { return r.runClient(c, name, maxDelay) }))
	}
	return hosts
}

func TestInSimulationMembersReceiveOneOrderAndAllAreClosed(t *testing.T) {
	sim.Explore(t, 20, func(t *testing.T, w *sim.World) {
		r := newSimulatedRoom(t, w)
		scale := 100 * time.Millisecond << w.Rand().IntN(11)
		clients := r.addClientHosts(scale)
		subscriber := w.Host("listener", r.runSubscriber)
		w.Disturb(4*scale, sim.NetworkFaults|sim.Pauses)
		clients[0].Crash()
		for _, h := range clients {
			assert.NotErrorIs(t, h.Wait(), sim.ErrStuck)
		}
		w.Isolate(subscriber) // only pings can detect the partition
		w.Sleep(2 * time.Minute)
		assert.Empty(t, r.members)
	})
}

func TestInSimulationShortFaultsAndIdlePeriodsCauseNoDisconnect(t *testing.T) {
	sim.Explore(t, 20, func(t *testing.T, w *sim.World) {
		clients := newSimulatedRoom(t, w).addClientHosts(100 * time.Millisecond << w.Rand().IntN(12))
		for range 10 {
			w.Disturb(3*time.Second, sim.Partitions|sim.Holds|sim.Delays|sim.Pauses)
			w.Sleep(15 * time.Second)
		}
		for _, h := range clients {
			assert.NoError(t, h.Wait())
		}
	})
}

func TestInSimulationShutdownSendsCloseGoingAway(t *testing.T) {
	sim.Explore(t, 20, func(t *testing.T, w *sim.World) {
		r := newSimulatedRoom(t, w)
		clients := r.addClientHosts(50 * time.Millisecond)
		for len(r.members) < len(clients) && len(r.history) < 6 {
			w.Sleep(time.Millisecond)
		}
		allConnected := len(r.members) == len(clients)
		w.Sleep(time.Duration(w.Rand().IntN(100)) * time.Millisecond)
		r.server.Stop()
		assert.EqualError(t, r.server.Wait(), "accept tcp [::]:80: context canceled", "the error must not report lost output")
		assert.Empty(t, r.members)
		for _, h := range clients {
			if err := h.Wait(); err != nil && allConnected {
				assert.ErrorIs(t, err, io.EOF)
			}
		}
	})
}

// newServerMain returns the main function of a host that serves h on port 80.
func newServerMain(h fiberws.Handler) func(*bartender.Context) error {
	return func(c *bartender.Context) error {
		l, err := fibernet.Listen(c, "tcp", ":80")
		if err != nil {
			return err
		}
		return fiberhttp.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fiberws.Accept(w, r, h) }))
	}
}

// addServerAndClient serves h on one host, and calls runClient with a connection from another.
func addServerAndClient(w *sim.World, h fiberws.Handler, runClient func(*fiberws.Conn) error) (client *sim.Host) {
	w.Host("server", newServerMain(h))
	return w.Host("client", func(c *bartender.Context) error {
		conn, err := fiberws.Dial(c, "ws://server")
		if err != nil {
			return err
		}
		defer conn.Close(fiberws.CloseNormal, "")
		return runClient(conn)
	})
}

func TestInSimulationTheMessagesOfAClientThatHasClosedWaitForASlowHandler(t *testing.T) {
	sim.Explore(t, 10, func(t *testing.T, w *sim.World) {
		var actual []byte
		closeErr := errors.New("Close has not been called")
		h := fiberws.Handler{
			Message: func(conn *fiberws.Conn, _ fiberws.Type, p []byte) error {
				actual = append(actual, p[0])
				return conn.Context().Sleep(2 * time.Minute)
			},
			Close: func(_ *fiberws.Conn, err error) { closeErr = err },
		}
		addServerAndClient(w, h, func(conn *fiberws.Conn) error {
			for _, job := range []byte("abc") {
				assert.NoError(t, conn.Send(fiberws.Text, bytes.Repeat([]byte{job}, 10_000)))
			}
			return nil
		})
		w.Sleep(time.Hour)
		assert.Equal(t, "abc", string(actual))
		assert.NoError(t, closeErr)
	})
}

func TestInSimulationTheMessagesOfAServerThatHasClosedWaitForASlowReader(t *testing.T) {
	sim.Explore(t, 10, func(t *testing.T, w *sim.World) {
		h := fiberws.Handler{Open: func(conn *fiberws.Conn) error { return conn.Send(fiberws.Text, []byte("result")) }}
		client := addServerAndClient(w, h, func(conn *fiberws.Conn) error {
			assert.ErrorIs(t, conn.WhileConnected(conn.Context().Park), bartender.ErrTimeout)
			assert.Error(t, conn.Send(fiberws.Text, nil))
			requireMessage(t, conn, "result")
			_, _, err := conn.Read()
			return err
		})
		assert.Equal(t, &fiberws.CloseError{Code: fiberws.CloseNormal}, client.Wait())
	})
}

func TestDialResolvesInternationalNameAsPunycode(t *testing.T) {
	sim.Run(t, 1, func(t *testing.T, w *sim.World) {
		w.Host("xn--bcher-kva.test", newServerMain(fiberws.Handler{Message: echoMessage}))
		assert.NoError(t, w.Host("client", func(c *bartender.Context) error {
			_, err := fiberws.Dial(c, "ws://bücher.test")
			return err
		}).Wait())
	})
}
