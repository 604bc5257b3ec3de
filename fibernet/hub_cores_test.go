package fibernet_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"testing"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/internal/testcert"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// newRoomHandler greets each client with an empty line, and publishes its lines to all.
func newRoomHandler(hub *fibernet.Hub) fibernet.Handler {
	return fibernet.Handler{
		Open: func(conn *fibernet.Conn) error {
			if err := hub.Subscribe(conn, "room"); err != nil {
				return err
			}
			return conn.TryQueue([]byte("\n"))
		},
		Request: func(conn *fibernet.Conn) error {
			line, err := conn.ReadLine()
			if err != nil {
				return err
			}
			return hub.Publish("room", line)
		},
	}
}

// formatRoomLine returns a line of a sender. Some exceed the size that is copied to each loop.
func formatRoomLine(sender, index int) string {
	padding := index % 7
	if index%50 == 25 {
		padding = 70 << 10
	}
	return fmt.Sprintln(sender, index, strings.Repeat("x", padding))
}

// readRoomLines reads lineCount lines of each sender, checks their order, and returns the
// sequence of senders.
func readRoomLines(t *testing.T, r io.Reader, senderCount, lineCount int) (senders []int) {
	lines, nextIndex := bufio.NewReader(r), make([]int, senderCount)
	for range senderCount * lineCount {
		line, err := lines.ReadString('\n')
		if !assert.NoError(t, err) {
			break
		}
		sender := int(line[0] - '0')
		assert.True(t, line == formatRoomLine(sender, nextIndex[sender]), "line %d of sender %d", nextIndex[sender], sender)
		nextIndex[sender]++
		senders = append(senders, sender)
	}
	return senders
}

func TestSubscribersOnAllCoresSeeOneOrder(t *testing.T) {
	looptest.SkipSimulation(t, "uses a real socket")
	const clientCount, lineCount = 6, 200
	for _, transport := range tcpAndTLS {
		t.Run(transport, func(t *testing.T) {
			looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
				var hub fibernet.Hub
				ctx, cancel := context.WithCancel(context.Background())
				defer cancel()
				addresses, result := make(chan string, 3), make(chan error, 1)
				go func() {
					result <- fibernet.ServeCores(ctx, "tcp", loopbackAddress, 3, func(_ *bartender.Context, l *fibernet.Listener) error {
						if transport == "tls" {
							assert.NoError(t, l.UseTLS(testcert.Server()))
						}
						addresses <- l.Addr().String()
						return l.ServeRequests(newRoomHandler(&hub))
					}, backend)
				}()
				address, clients := <-addresses, make([]net.Conn, clientCount)
				for i := range clients {
					clients[i] = dialWithNet(t, address)
					if transport == "tls" {
						clients[i] = tls.Client(clients[i], testcert.Client())
					}
					requireRead(t, clients[i], "\n")
				}
				assert.Equal(t, clientCount, hub.SubscriberCount("room"))

				var goroutines sync.WaitGroup
				orders := make([][]int, clientCount)
				for i, client := range clients {
					goroutines.Go(func() { orders[i] = readRoomLines(t, client, clientCount+1, lineCount) })
					goroutines.Go(func() {
						for index := range lineCount {
							assert.NoError(t, extractError(io.WriteString(client, formatRoomLine(i, index))))
						}
					})
				}
				for index := range lineCount {
					publishString(t, &hub, "room", formatRoomLine(clientCount, index))
				}
				goroutines.Wait()
				for i, client := range clients {
					assert.Equal(t, orders[0], orders[i])
					client.Close()
				}
				cancel()
				assert.Equal(t, context.Canceled, <-result)
				assert.Zero(t, hub.SubscriberCount("room"))
			})
		})
	}
}

func TestHistoryAndSubscriptionHaveNoGapDuringConcurrentPublishing(t *testing.T) {
	looptest.SkipSimulation(t, "uses a goroutine that the simulation does not schedule")
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		var hub fibernet.Hub
		var mu sync.Mutex // guards history
		var history []byte
		var clients []*fibernet.Conn
		for round := range 20 {
			client, server := newConnPair(t, c, "unix")
			clients = append(clients, client)
			var publisher sync.WaitGroup
			started := make(chan struct{}, 1)
			publisher.Go(func() {
				for i := range 200 {
					mu.Lock()
					line := fmt.Appendln(nil, round, i)
					history = append(history, line...)
					assert.NoError(t, hub.Publish("topic", line))
					mu.Unlock()
					if i == round {
						started <- struct{}{}
					}
				}
			})
			<-started
			mu.Lock()
			assert.NoError(t, hub.Subscribe(server, "topic"))
			assert.NoError(t, server.TryQueue(history))
			mu.Unlock()
			publisher.Wait()
		}
		for _, client := range clients {
			requireRead(t, client, string(history))
		}
	})
}

func TestHubOnSeveralCoresRepeatsInSimulation(t *testing.T) {
	const clientCount, lineCount = 5, 30
	sim.Explore(t, 5, func(t *testing.T, w *sim.World) { // Explore compares the traces of repeated runs
		var hub fibernet.Hub
		var server *sim.Host
		server = w.Host("server", func(c *bartender.Context) error {
			return extractError(bartender.Offload(c, func(ctx context.Context) (struct{}, error) {
				return struct{}{}, fibernet.ServeCores(ctx, "tcp", ":7000", 3, func(_ *bartender.Context, l *fibernet.Listener) error {
					return l.ServeRequests(newRoomHandler(&hub))
				}, server.Option())
			}))
		})
		orders := make([][]int, clientCount)
		require.NoError(t, w.Host("clients", func(c *bartender.Context) error {
			require.NoError(t, c.Sleep(shortTimeout*100))
			clients := make([]*fibernet.Conn, clientCount)
			for i := range clients {
				clients[i] = must(fibernet.Dial(c, "tcp", "server:7000"))
				requireRead(t, clients[i], "\n")
			}
			for index := range lineCount {
				for i, client := range clients {
					writeString(t, client, formatRoomLine(i, index))
				}
			}
			for i, client := range clients {
				orders[i] = readRoomLines(t, client, clientCount, lineCount)
				assert.Equal(t, orders[0], orders[i])
			}
			return nil
		}).Wait())
	})
}
