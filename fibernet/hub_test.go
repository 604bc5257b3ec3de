package fibernet_test

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/faults"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func publishString(t testing.TB, hub *fibernet.Hub, topic, message string) {
	t.Helper()
	require.NoError(t, hub.Publish(topic, []byte(message)))
}

// publishOffLoop publishes from a goroutine while the loop is blocked, so the message stays in
// the loop's inbox.
func publishOffLoop(hub *fibernet.Hub, topic string, p []byte) error {
	result := make(chan error)
	go func() { result <- hub.Publish(topic, p) }()
	return <-result
}

// startHubServer subscribes each connection to "topic".
func startHubServer(t *testing.T, c *bartender.Context, transport string, hub *fibernet.Hub) requestServer {
	return startRequestServer(t, c, transport, fibernet.Handler{Request: echoLine, Open: func(conn *fibernet.Conn) error {
		if transport != "unix" {
			limitSocketBuffers(t, conn)
		}
		return hub.Subscribe(conn, "topic")
	}})
}

// dialSubscribers returns count clients of a server from startHubServer, once they are subscribed.
func dialSubscribers(t *testing.T, c *bartender.Context, s requestServer, transport string, count int) (clients []*fibernet.Conn) {
	for range count {
		client := dialTransport(t, c, s, transport)
		limitSocketBuffers(t, client)
		requireEcho(t, client, "subscribed\n")
		clients = append(clients, client)
	}
	return clients
}

func TestSubscriberGetsExactlyTheMessagesOfItsSubscription(t *testing.T) {
	for name, publish := range map[string]func(*fibernet.Hub, string, []byte) error{"loop": (*fibernet.Hub).Publish, "goroutine": publishOffLoop} {
		t.Run(name, func(t *testing.T) {
			forEachTransport(t, streamTransports, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
				var hub fibernet.Hub
				require.NoError(t, hub.Subscribe(client, "a")) // so that the loop receives every message
				require.NoError(t, publish(&hub, "a", []byte("early ")))
				require.NoError(t, hub.Subscribe(server, "a"))
				require.NoError(t, hub.Subscribe(server, "a"))
				require.NoError(t, hub.Subscribe(server, "b"))
				assert.Equal(t, 2, hub.SubscriberCount("a"))
				require.NoError(t, server.TryQueue([]byte("history ")))
				for _, topic := range []string{"a", "b", "c", "a"} {
					p := []byte(topic)
					require.NoError(t, publish(&hub, topic, p))
					require.NoError(t, publish(&hub, topic, nil))
					clear(p)
				}
				hub.Unsubscribe(server, "a")
				hub.Unsubscribe(server, "a")
				hub.Unsubscribe(server, "c")
				require.NoError(t, publish(&hub, "a", []byte(" late")))
				require.NoError(t, publish(&hub, "b", []byte(" last")))
				require.NoError(t, server.Close())
				requireReadAll(t, client, "history aba last")
				assert.Equal(t, []int{1, 0}, []int{hub.SubscriberCount("a"), hub.SubscriberCount("b")})
				assert.ErrorIs(t, hub.Subscribe(server, "a"), net.ErrClosed)
			})
		})
	}
}

func TestSubscriptionEndsWithTheOutput(t *testing.T) {
	for name, end := range map[string]func(*fibernet.Conn) error{
		"Abort": (*fibernet.Conn).Abort, "CloseWrite": (*fibernet.Conn).CloseWrite,
		"Detach": func(conn *fibernet.Conn) error { return must(conn.Detach()).Close() },
	} {
		t.Run(name, func(t *testing.T) {
			forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, _, server *fibernet.Conn) {
				var hubs [2]fibernet.Hub
				for i := range hubs {
					require.NoError(t, hubs[i].Subscribe(server, "topic"))
				}
				require.NoError(t, end(server))
				for i := range hubs {
					assert.Zero(t, hubs[i].SubscriberCount("topic"))
					assert.Error(t, hubs[i].Subscribe(server, "topic"))
				}
			})
		})
	}
}

func TestSubscribeRejectsInvalidArguments(t *testing.T) {
	forEachTransport(t, tcpOnly, func(t *testing.T, c *bartender.Context, _, server *fibernet.Conn) {
		assert.ErrorContains(t, new(fibernet.Hub).Subscribe(nil, "topic"), "nil Conn")
		assert.ErrorContains(t, new(fibernet.Hub).SubscribeEncoded(server, "topic", fibernet.EncodingCount), "not less than EncodingCount")
		assert.ErrorContains(t, (&fibernet.Hub{MaxBacklog: -1}).Subscribe(server, "topic"), "MaxBacklog is -1")
	})
}

func TestHubMatchesModelForRandomOperations(t *testing.T) {
	forEachTransport(t, tcpAndTLS, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		var hub fibernet.Hub
		var expected []byte
		var subscribed [3]bool
		server.SetHighWater(1 << 30)
		reader := c.Go(func() {
			actual := must(io.ReadAll(client))
			requireEqualBytes(t, expected, actual)
		})
		random := rand.New(rand.NewPCG(1, 2))
		for range 3000 {
			index := random.IntN(len(subscribed))
			topic, p := fmt.Sprint(index), largePayload[random.IntN(1000):][:random.IntN(1<<random.IntN(18))]
			switch operation := random.IntN(100); {
			case operation < 4:
				subscribed[index] = true
				require.NoError(t, hub.Subscribe(server, topic))
			case operation < 5:
				subscribed[index] = false
				hub.Unsubscribe(server, topic)
			case operation < 7:
				require.NoError(t, c.Yield())
			case operation < 8:
				expected = append(expected, p...)
				require.NoError(t, extractError(server.Write(p)))
			case operation < 25:
				expected = append(expected, p...)
				require.NoError(t, server.TryQueue(p))
			default:
				require.NoError(t, hub.Publish(topic, p))
				if subscribed[index] {
					expected = append(expected, p...)
				}
			}
		}
		require.NoError(t, server.Close())
		require.NoError(t, reader.Wait())
	})
}

func TestEachNeededEncodingIsMadeOnce(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		var hub fibernet.Hub
		var clients []*fibernet.Conn
		encodings := []fibernet.Encoding{0, 2, 2, 3}
		subscribeNext := func() {
			client, server := newConnPair(t, c, "tcp")
			require.NoError(t, hub.SubscribeEncoded(server, "topic", encodings[len(clients)]))
			clients = append(clients, client)
		}
		for range 3 {
			subscribeNext()
		}
		var calls []fibernet.Encoding
		require.NoError(t, hub.PublishEncoded("topic", func(dst []byte, encoding fibernet.Encoding) []byte {
			if calls = append(calls, encoding); len(calls) == 1 {
				subscribeNext() // as another loop can, during Publish
			}
			return fmt.Append(dst, encoding)
		}))
		assert.Equal(t, []fibernet.Encoding{0, 2, 3}, calls)
		for i, client := range clients {
			requireRead(t, client, fmt.Sprint(encodings[i]))
		}
	})
}

func TestMessagesOfOneTurnAreSentInOneWrite(t *testing.T) {
	forEachTransport(t, tcpAndTLS, func(t *testing.T, c *bartender.Context, client, server *fibernet.Conn) {
		var hub fibernet.Hub
		require.NoError(t, hub.Subscribe(server, "topic"))
		writeCount, switched := countSyscalls(t, c, faults.Write), false
		c.Go(func() { switched = true })
		for i := range callsToForceYield {
			require.NoError(t, hub.Publish("topic", largePayload[4*i:][:4]))
		}
		assert.False(t, switched, "Publish must not yield")
		requireRead(t, client, string(largePayload[:4*callsToForceYield]))
		assert.EqualValues(t, 1, writeCount.Load())
	}, withoutTimeSlice)
}

func TestBurstIsStoredOnceAndDropsNoReader(t *testing.T) {
	looptest.SkipSimulation(t, "measures the memory of the process")
	const burstSize, subscriberCount = 4 << 20, 8
	burst := generateRandomBytes(burstSize)
	for _, messageSize := range []int{64, 32 << 10, burstSize} {
		for _, transport := range tcpAndTLS {
			t.Run(fmt.Sprint(transport, messageSize), func(t *testing.T) {
				looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
					hub := fibernet.Hub{StallTimeout: longTimeout}
					s := startHubServer(t, c, transport, &hub)
					s.SetBufferLimit(2 * burstSize)
					clients := dialSubscribers(t, c, s, transport, subscriberCount)
					before := looptest.MeasureLiveHeap()
					for i := 0; i < burstSize; i += messageSize {
						require.NoError(t, hub.Publish("topic", burst[i:][:messageSize]))
					}
					publishString(t, &hub, "topic", "hi")
					assert.Less(t, looptest.MeasureLiveHeap()-before, 2*burstSize)
					for _, client := range clients {
						require.True(t, bytes.Equal(burst, must(client.ReadN(burstSize))))
						requireRead(t, client, "hi")
						require.NoError(t, client.Close())
					}
					waitUntil(t, c, func() bool { return s.UsedBufferBytes() == 0 })
				})
			})
		}
	}
}

func TestSharedBytesCountAgainstTheBufferLimit(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		var hub fibernet.Hub
		s := startHubServer(t, c, "tcp", &hub)
		s.SetBufferLimit(smallBufferLimit)
		dialSubscribers(t, c, s, "tcp", 3)
		for range 8 {
			require.NoError(t, hub.Publish("topic", largePayload))
		}
		for range 3 {
			assert.ErrorIs(t, s.receiveCloseError(t), fibernet.ErrBufferLimit)
		}
	})
}

func TestSubscriberIsAbortedAtMaxBacklog(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		hub := fibernet.Hub{MaxBacklog: 3 << 20}
		s := startHubServer(t, c, "tcp", &hub)
		reader := dialSubscribers(t, c, s, "tcp", 2)[1]
		for range 6 {
			require.NoError(t, hub.Publish("topic", largePayload))
			requireRead(t, reader, string(largePayload))
		}
		closeErr := s.receiveCloseError(t)
		assert.ErrorIs(t, closeErr, fibernet.ErrSlowSubscriber)
		assert.ErrorContains(t, closeErr, "MaxBacklog is 3145728")
		assert.Equal(t, 1, hub.SubscriberCount("topic"))
		require.NoError(t, reader.Close())
	})
}

func TestStallTimeoutAbortsOnlyStalledSubscriberAboveHighWater(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		var hub fibernet.Hub
		s := startHubServer(t, c, "tcp", &hub)
		slowReader := dialSubscribers(t, c, s, "tcp", 2)[1]
		require.NoError(t, hub.Publish("topic", largePayload))
		require.NoError(t, c.Sleep(time.Minute))
		require.Equal(t, 2, hub.SubscriberCount("topic"), "below the high-water mark")

		for range 3 {
			require.NoError(t, hub.Publish("topic", largePayload))
		}
		for second := range 32 {
			if second == 9 || second == 11 {
				assert.Equal(t, second == 9, hub.SubscriberCount("topic") == 2, "after %d s", second)
			}
			require.NoError(t, extractError(slowReader.Discard(128<<10)))
			require.NoError(t, c.Sleep(time.Second))
		}
		closeErr := s.receiveCloseError(t)
		assert.ErrorIs(t, closeErr, fibernet.ErrSlowSubscriber)
		assert.ErrorContains(t, closeErr, "StallTimeout, 10s")
		assert.Equal(t, 1, hub.SubscriberCount("topic"))
	})
}

func TestSkipMessagesKeepsSlowSubscriber(t *testing.T) {
	for name, interval := range map[string]time.Duration{"MaxBacklog": 0, "StallTimeout": 6 * time.Second} {
		t.Run(name, func(t *testing.T) {
			looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
				hub := fibernet.Hub{MaxBacklog: 4 << 20, SkipMessages: true}
				client := dialSubscribers(t, c, startHubServer(t, c, "tcp", &hub), "tcp", 1)[0]
				for range 10 {
					require.NoError(t, hub.Publish("topic", largePayload))
					require.NoError(t, c.Sleep(interval))
				}
				expectedCount := map[string]int{"MaxBacklog": 5, "StallTimeout": 3}[name]
				requireRead(t, client, string(bytes.Repeat(largePayload, expectedCount)))
				publishString(t, &hub, "topic", "resumed")
				requireRead(t, client, "resumed")
			})
		})
	}
}

func TestPublishReturnsErrFullOnlyWhileAnotherLoopIsFarBehind(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		hub := fibernet.Hub{SkipMessages: true, MaxBacklog: 1}
		_, server := newConnPair(t, c, "tcp")
		defer server.Abort()
		require.NoError(t, hub.Subscribe(server, "topic"))
		for range 64 {
			require.NoError(t, publishOffLoop(&hub, "topic", largePayload))
		}
		assert.Equal(t, fibernet.ErrFull, publishOffLoop(&hub, "topic", largePayload))
		assert.NoError(t, publishOffLoop(&hub, "another topic", largePayload))
		assert.NoError(t, hub.Publish("topic", largePayload), "the loop itself")
		assert.NoError(t, publishOffLoop(&hub, "topic", largePayload))
	})
}

func TestLoopGetsOnePostForABatch(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		const messageCount = 5000 // more than the posts that one turn runs
		var hub fibernet.Hub
		client, server := newConnPair(t, c, "tcp")
		require.NoError(t, hub.Subscribe(server, "topic"))
		for i := range messageCount {
			require.NoError(t, publishOffLoop(&hub, "topic", largePayload[i:i+1]))
		}
		startTurn, elapsedTurns := c.Stats().Turns, bartender.NewChan[uint64](c, 1)
		require.NoError(t, c.Post(func() { _, _ = elapsedTurns.TrySend(uint64(c.Stats().Turns - startTurn)) }))
		assert.EqualValues(t, 1, must(elapsedTurns.Recv()))
		requireRead(t, client, string(largePayload[:messageCount]))
	})
}
