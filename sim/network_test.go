package sim_test

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/events"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/testcert"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestHostsHaveNamesAddressesAndTheirOwnLoopback(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		server := w.Host("server", newServer(func(conn *fibernet.Conn) { fmt.Fprintln(conn, conn.RemoteAddr().(*net.TCPAddr).IP) }))
		var observedIP string
		client := w.Host("client", newClient(func(c *bartender.Context, conn *fibernet.Conn) error {
			assert.Equal(t, netip.AddrPortFrom(server.Addr(), 7).String(), conn.RemoteAddr().String())
			assert.ErrorIs(t, errorOf(fibernet.Dial(c, "tcp", "localhost:7")), syscall.ECONNREFUSED)
			assert.ErrorIs(t, errorOf(fibernet.Dial(c, "tcp", "server:8")), syscall.ECONNREFUSED)
			assert.ErrorIs(t, errorOf(fibernet.Dial(c, "tcp", "192.0.2.1:7")), syscall.ENETUNREACH)
			assert.ErrorContains(t, errorOf(fibernet.Dial(c, "tcp", "unknown:7")), "no such host")
			assert.ErrorIs(t, errorOf(fibernet.Listen(c, "tcp", "server:7")), syscall.EADDRNOTAVAIL)
			assert.NoError(t, errorOf(fibernet.Listen(c, "tcp", "client:7")))
			return errorOf(fmt.Fscanln(conn, &observedIP))
		}))
		require.NoError(t, client.Wait())
		assert.Equal(t, client.Addr().String(), observedIP)
	})
}

func TestTheExamplePasses(t *testing.T) { exploreSeeds(t, testEchoAcrossPartition) }

func TestEventsRunOnTheSimulatedClock(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		pingCount := 0
		w.Host("server", newServer(echoInput))
		w.Host("client", func(c *bartender.Context) error {
			q := events.New(c)
			q.Bind("tick", bartender.Normal, func(events.Event) error { return newPingClient(0)(c) }, func(events.Event) error {
				pingCount++
				return nil
			})
			q.Every(time.Minute, "tick")
			return c.Park()
		})
		w.Sleep(time.Hour + time.Second)
		assert.Equal(t, 60, pingCount)
	})
}

func TestARealDescriptorIsRejectedWithADescriptiveError(t *testing.T) {
	r, wr, err := os.Pipe()
	require.NoError(t, err)
	defer r.Close()
	defer wr.Close()
	sim.Run(t, 1, func(t *testing.T, w *sim.World) {
		h := w.Host("h", func(c *bartender.Context) error { return errorOf(c.Write(int(wr.Fd()), []byte("x"))) })
		assert.ErrorContains(t, h.Wait(), "package sim does not support real file descriptors")
	})
}

func TestDataIsIntactAfterFaultsThatDoNotResetTheConnection(t *testing.T) {
	sim.Explore(t, 60, func(t *testing.T, w *sim.World) {
		sent := make([]byte, 1<<20)
		for i := range sent {
			sent[i] = byte(i * i >> 8)
		}
		var received []byte
		w.Host("server", newServer(echoInput))
		client := w.Host("client", newClient(func(c *bartender.Context, conn *fibernet.Conn) (err error) {
			c.Go(func() {
				for part := range slices.Chunk(sent, 300<<10) {
					assert.NoError(t, errorOf(conn.Write(part)))
					assert.NoError(t, c.Sleep(50*time.Millisecond))
				}
				assert.NoError(t, conn.CloseWrite())
			})
			received, err = io.ReadAll(conn)
			return err
		}))
		w.Disturb(300*time.Millisecond, sim.Partitions|sim.Holds|sim.Delays|sim.Pauses)
		require.NoError(t, client.Wait())
		assert.True(t, bytes.Equal(sent, received))
	})
}

func TestTheSeedSplitsWritesIntoSegments(t *testing.T) {
	sizes := map[int]bool{}
	sim.Explore(t, 60, func(t *testing.T, w *sim.World) {
		w.Host("server", newServer(func(conn *fibernet.Conn) { _, _ = io.WriteString(conn, "0123456789") }))
		require.NoError(t, w.Host("client", newClient(func(_ *bartender.Context, conn *fibernet.Conn) error {
			n, err := conn.Read(make([]byte, 100))
			sizes[n] = true
			return err
		})).Wait())
	})
	assert.Greater(t, len(sizes), 2)
}

func TestAPeerThatDoesNotReadBlocksTheWriter(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		server := w.Host("server", newServer(func(conn *fibernet.Conn) { _, _ = io.Copy(io.Discard, conn) }))
		w.Sleep(0)
		server.Pause()
		written := 0
		client := w.Host("client", newClient(func(_ *bartender.Context, conn *fibernet.Conn) error {
			for ; written < 4<<20; written += 4 << 10 {
				if _, err := conn.Write(make([]byte, 4<<10)); err != nil {
					return err
				}
			}
			return nil
		}))
		w.Sleep(time.Hour)
		assert.InDelta(t, 448<<10, written, 64<<10, "the send and receive buffers have 256 KiB each")
		server.Resume()
		assert.NoError(t, client.Wait())
	})
}

func TestADialWaitsWhileTheBacklogIsFull(t *testing.T) {
	sim.Run(t, 1, func(t *testing.T, w *sim.World) {
		server := w.Host("server", newServer(echoInput))
		w.Sleep(0)
		server.Pause()
		connectedCount := 0
		client := w.Host("client", func(c *bartender.Context) error {
			for ; connectedCount < 4100; connectedCount++ {
				if _, err := fibernet.Dial(c, "tcp", server.Addr().String()+":7"); err != nil {
					return err
				}
			}
			return nil
		})
		w.Sleep(time.Minute)
		assert.Equal(t, 4096, connectedCount)
		server.Resume()
		assert.NoError(t, client.Wait())
	})
}

func TestDataIsDeliveredOnlyAfterALinkFaultIsRepaired(t *testing.T) {
	for name, fault := range map[string]struct {
		inject, repair func(*sim.World, *sim.Host, *sim.Host)
	}{
		"partition": {(*sim.World).Partition, (*sim.World).Heal},
		"one way":   {(*sim.World).PartitionOneWay, (*sim.World).Heal},
		"hold":      {(*sim.World).Hold, (*sim.World).Release},
	} {
		t.Run(name, func(t *testing.T) {
			exploreSeeds(t, func(t *testing.T, w *sim.World) {
				server, replied := w.Host("server", newServer(echoInput)), false
				client := w.Host("client", func(c *bartender.Context) error {
					defer func() { replied = true }()
					return newPingClient(2 * time.Second)(c)
				})
				w.Sleep(time.Second)
				fault.inject(w, client, server)
				w.Sleep(time.Minute)
				require.False(t, replied)
				fault.repair(w, client, server)
				w.Sleep(1100 * time.Millisecond)
				assert.True(t, replied)
				assert.NoError(t, client.Wait())
			})
		})
	}
}

func TestAOneWayPartitionDeliversInTheOppositeDirection(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		received := ""
		server := w.Host("server", newServer(func(conn *fibernet.Conn) { _, _ = fmt.Fscanln(conn, &received) }))
		client := w.Host("client", newPingClient(2*time.Second))
		w.Sleep(time.Second)
		w.PartitionOneWay(server, client)
		assert.ErrorIs(t, client.Wait(), syscall.ETIMEDOUT)
		assert.Equal(t, "ping", received)
	})
}

func TestConnectionsTimeOutInAPartitionAsOnLinux(t *testing.T) {
	for timeout, main := range map[time.Duration]hostMain{127 * time.Second: nil, 150 * time.Second: readByteClient, 924 * time.Second: newPingClient(time.Second)} {
		sim.Run(t, 1, func(t *testing.T, w *sim.World) {
			server := w.Host("server", newServer(echoInput))
			var client *sim.Host
			if main == nil {
				client = w.Host("client", readByteClient)
			} else {
				client = w.Host("client", main)
				w.Sleep(500 * time.Millisecond)
			}
			w.Partition(client, server)
			elapsed, err := measureWait(client)
			assert.ErrorIs(t, err, syscall.ETIMEDOUT)
			assert.InDelta(t, timeout.Seconds(), elapsed.Seconds(), 2)
		})
	}
}

func TestResetFailsBothEnds(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		var serverErr error
		server := w.Host("server", newServer(func(conn *fibernet.Conn) { _, serverErr = conn.ReadByte() }))
		client := w.Host("client", readByteClient)
		w.Sleep(time.Second)
		w.Reset(client, server)
		assert.ErrorIs(t, client.Wait(), syscall.ECONNRESET)
		w.Sleep(time.Second)
		assert.ErrorIs(t, serverErr, syscall.ECONNRESET)
	})
}

func TestLatencyIsThatOfTheLink(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		var elapsed time.Duration
		server := w.Host("server", newServer(echoInput))
		client := w.Host("client", newClient(func(c *bartender.Context, conn *fibernet.Conn) error {
			defer func(start time.Time) { elapsed = time.Since(start) }(time.Now())
			return sendPing(conn)
		}))
		w.SetLink(client, server, sim.Link{MinLatency: time.Second, MaxLatency: time.Second})
		require.NoError(t, client.Wait())
		assert.InDelta(t, 2, elapsed.Seconds(), 0.01)
	})
}

func TestDatagramsAreLostDuplicatedAndReordered(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		const sentCount = 200
		w.SetLinks(sim.Link{MinLatency: time.Millisecond, MaxLatency: 10 * time.Millisecond, Loss: 0.25, Duplication: 0.2})
		var received []byte
		w.Host("server", func(c *bartender.Context) error {
			socket, err := fibernet.ListenPacket(c, "udp", ":53")
			for p := make([]byte, 1); err == nil; {
				if _, err = socket.Read(p); err == nil {
					received = append(received, p[0])
				}
			}
			return err
		})
		w.Host("client", func(c *bartender.Context) error {
			socket, err := fibernet.DialPacket(c, "udp", "server:53")
			for i := 0; i < sentCount && err == nil; i++ {
				_, err = socket.Write([]byte{byte(i)})
			}
			return err
		})
		w.Sleep(time.Second)
		assert.False(t, slices.IsSorted(received))
		slices.Sort(received)
		distinctCount := len(slices.Compact(slices.Clone(received)))
		assert.InDelta(t, 150, distinctCount, 25)
		assert.InDelta(t, 30, len(received)-distinctCount, 20)
	})
}

func TestConcurrentTLSHandshakesAreDeterministic(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		w.Host("server", func(c *bartender.Context) error {
			l, err := fibernet.ListenTLS(c, "tcp", ":7", testcert.Server())
			if err != nil {
				return err
			}
			return l.Serve(echoInput)
		})
		require.NoError(t, w.Host("client", func(c *bartender.Context) error {
			return c.Group(func(g *bartender.Group) error {
				for range 4 {
					g.Go(func() error {
						conn, err := fibernet.DialTLS(c, "tcp", "server:7", testcert.Client())
						if err != nil {
							return err
						}
						return sendPing(conn)
					})
				}
				return nil
			})
		}).Wait())
	})
}
