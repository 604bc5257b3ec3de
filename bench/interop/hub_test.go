package interop_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/gorilla/websocket"
	"github.com/redis/go-redis/v9"
	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/fiberws"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// startRedisRoomServer starts a server on two cores whose room is a Redis channel, and returns its URL.
func startRedisRoomServer(t *testing.T, redisAddress string) string {
	const room = "room:lobby"
	var hub fiberws.Hub
	client := redis.NewClient(&redis.Options{Addr: redisAddress})
	subscription := client.PSubscribe(t.Context(), "room:*")
	_, err := subscription.Receive(t.Context()) // the confirmation
	require.NoError(t, err)
	go func() {
		for m := range subscription.Channel() {
			assert.NoError(t, hub.Publish(m.Channel, fiberws.Text, []byte(m.Payload)))
		}
	}()

	handler := fiberws.Handler{
		Open: func(conn *fiberws.Conn) error {
			return errors.Join(hub.Subscribe(conn, room), conn.TrySend(fiberws.Text, []byte("subscribed")))
		},
		Message: func(conn *fiberws.Conn, _ fiberws.Type, p []byte) error {
			text := string(p)
			_, err := bartender.Offload(conn.Context(), func(ctx context.Context) (int64, error) { return client.Publish(ctx, room, text).Result() })
			return err
		},
	}
	addresses, result := make(chan string, 2), make(chan error)
	go func() {
		result <- fibernet.ServeCores(t.Context(), "tcp", "127.0.0.1:0", 2, func(_ *bartender.Context, l *fibernet.Listener) error {
			addresses <- l.Addr().String()
			return fiberhttp.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fiberws.Accept(w, r, handler) }))
		})
	}()
	t.Cleanup(func() {
		assert.ErrorIs(t, <-result, context.Canceled)
		assert.NoError(t, errors.Join(subscription.Close(), client.Close()))
	})
	return "ws://" + <-addresses
}

func TestHubsJoinedThroughRedisDeliverOneOrder(t *testing.T) {
	const clientCount, messageCount = 4, 50
	redisAddress := "127.0.0.1:" + startRedis(t)
	urls := []string{startRedisRoomServer(t, redisAddress), startRedisRoomServer(t, redisAddress)}
	readText := func(conn *websocket.Conn) string {
		_, p, err := conn.ReadMessage()
		require.NoError(t, err)
		return string(p)
	}
	var clients []*websocket.Conn
	for i := range clientCount {
		conn, _, err := websocket.DefaultDialer.Dial(urls[i%len(urls)], nil)
		require.NoError(t, err)
		defer conn.Close()
		require.NoError(t, conn.SetReadDeadline(time.Now().Add(time.Minute)))
		require.Equal(t, "subscribed", readText(conn))
		clients = append(clients, conn)
	}
	var sent []string
	for i := range clientCount * messageCount {
		sent = append(sent, fmt.Sprint("message ", i))
		require.NoError(t, clients[i%clientCount].WriteMessage(websocket.TextMessage, []byte(sent[i])))
	}
	received := make([][]string, clientCount)
	for i, conn := range clients {
		for range sent {
			received[i] = append(received[i], readText(conn))
		}
		assert.Equal(t, received[0], received[i])
	}
	assert.ElementsMatch(t, sent, received[0])
}
