package sim_test

import (
	"bytes"
	"fmt"
	"io"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/testcert"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// These tests run fibernet itself under simulated faults.

var payload = bytes.Repeat([]byte("0123456789abcdefghijklmnopqrstuvwxyz."), 30_000)

// A downloadFixture has a server that reads a size, sends that many bytes and closes, and
// clients that keep writing while they download. The seed selects the settings.
type downloadFixture struct {
	t             *testing.T
	w             *sim.World
	useTLS        bool
	readDelay     time.Duration      // how long a client waits before it reads, in half of the downloads
	serverLoop    *bartender.Context // the server's
	openConnCount int
}

func (d *downloadFixture) serve(c *bartender.Context) error {
	rng := d.w.Rand()
	l, err := fibernet.Listen(c, "tcp", ":7")
	if err == nil && d.useTLS {
		err = l.UseTLS(testcert.Server())
	}
	if err != nil {
		return err
	}
	d.serverLoop = c
	return l.ServeRequests(fibernet.Handler{
		IdleTimeout: time.Minute,
		Open: func(conn *fibernet.Conn) error {
			conn.SetHighWater(1 << (10 + rng.IntN(12)))
			d.openConnCount++
			return nil
		},
		Close: func(*fibernet.Conn, error) { d.openConnCount-- },
		Request: func(conn *fibernet.Conn) error {
			line, err := conn.ReadLine()
			if err != nil {
				return err
			}
			size, err := strconv.Atoi(strings.TrimSpace(string(line)))
			assert.NoError(d.t, err)
			if rng.IntN(2) == 0 {
				splitIndex := rng.IntN(size)
				err = conn.Queue(payload[:splitIndex], payload[splitIndex:size])
			} else {
				_, err = conn.Write(payload[:size])
			}
			if err != nil {
				return conn.Abort()
			}
			return conn.Close()
		},
	})
}

// download returns an error, or else has verified that it received every byte.
func (d *downloadFixture) download(c *bartender.Context) error {
	rng := d.w.Rand()
	conn, err := fibernet.Dial(c, "tcp", "server:7")
	if err != nil {
		return err
	}
	defer conn.Close()
	if d.useTLS {
		if err := conn.StartTLSClient(testcert.Client()); err != nil {
			return err
		}
	}
	size := 1 + rng.IntN(len(payload)>>(4*rng.IntN(3)))
	if _, err := fmt.Fprintln(conn, size); err != nil {
		return err
	}
	var writeErr error
	writer := c.Go(func() {
		for i := rng.IntN(8); i > 0 && writeErr == nil && c.Sleep(time.Duration(rng.IntN(20))*time.Millisecond) == nil; i-- {
			writeErr = conn.Queue([]byte("more\n"))
		}
	})
	defer writer.Cancel()
	_ = c.Sleep(d.readDelay * time.Duration(rng.IntN(2)))
	received, err := io.ReadAll(conn)
	assert.True(d.t, bytes.HasPrefix(payload[:size], received), "the bytes differ")
	if err == nil && len(received) > 0 {
		assert.Equal(d.t, size, len(received), "a truncated download ended without an error")
	}
	if err == nil && len(received) == 0 {
		return io.ErrUnexpectedEOF // the server aborted the request
	}
	return err
}

func (d *downloadFixture) startClients(handleResult func(error)) *sim.Host {
	return d.w.Host("client", func(c *bartender.Context) error {
		return c.Group(func(g *bartender.Group) error {
			for range 3 {
				g.Go(func() error {
					for range 3 {
						handleResult(d.download(c))
					}
					return nil
				})
			}
			return nil
		})
	})
}

func TestAClosedConnectionDeliversItsOutputToAPeerThatKeepsWriting(t *testing.T) {
	sim.Explore(t, 20, func(t *testing.T, w *sim.World) {
		d := &downloadFixture{t: t, w: w, useTLS: w.Seed()%3 == 0}
		w.Host("server", d.serve)
		client := d.startClients(func(err error) { assert.NoError(t, err) })
		w.Disturb(200*time.Millisecond<<w.Rand().IntN(4), sim.Partitions|sim.Holds|sim.Pauses)
		require.NoError(t, client.Wait())
	})
}

func TestATruncatedStreamNeverEndsWithACleanEOF(t *testing.T) {
	sim.Explore(t, 20, func(t *testing.T, w *sim.World) {
		d := &downloadFixture{t: t, w: w, useTLS: w.Seed()%3 == 0}
		if w.Seed()%2 == 0 {
			d.readDelay = 5 * time.Minute // the server times out after one minute
		}
		server := w.Host("server", d.serve)
		w.Sleep(0)
		initialStats := d.serverLoop.Stats()
		client := d.startClients(func(error) {})
		w.Sleep(time.Duration(w.Rand().IntN(50)) * time.Millisecond)
		w.Partition(client, server)
		w.Sleep(time.Second << w.Rand().IntN(11) >> 4)
		w.Heal(client, server)
		w.Disturb(200*time.Millisecond<<w.Rand().IntN(4), sim.NetworkFaults|sim.Pauses)
		require.NoError(t, client.Wait())
		w.Sleep(time.Hour)
		assert.Zero(t, d.openConnCount, "connections that were never closed")
		assert.Equal(t, initialStats.Watches, d.serverLoop.Stats().Watches)
		server.Stop()
		assert.EqualError(t, server.Wait(), "accept tcp [::]:7: context canceled", "the error must not report lost output")
	})
}
