package simclients

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/redcon"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
)

const seedCount = 10

type dialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

// startClient runs fn, which may block, on a new host.
func startClient(w *sim.World, fn func(context.Context, dialFunc) error) *sim.Host {
	w.AllowNondeterminism()
	return w.Host("client", func(c *bartender.Context) error {
		return offload(c, func(ctx context.Context) error { return fn(ctx, fibernet.DialContext(c)) })
	})
}

func offload(c *bartender.Context, fn func(context.Context) error) error {
	_, err := bartender.Offload(c, func(ctx context.Context) (struct{}, error) { return struct{}{}, fn(ctx) })
	return err
}

// startGoroutineServer runs a server of a goroutine-based library on port 80 of a new host.
func startGoroutineServer(w *sim.World, newServer func() (serve func(net.Listener) error, stop func())) *sim.Host {
	w.AllowNondeterminism()
	return w.Host("server", func(c *bartender.Context) error {
		l, err := fibernet.Listen(c, "tcp", ":80")
		if err != nil {
			return err
		}
		return offload(c, func(ctx context.Context) error {
			serve, stop := newServer()
			defer context.AfterFunc(ctx, stop)()
			return serve(l)
		})
	})
}

// serveRedis implements INCR, SUBSCRIBE, PUBLISH and PING.
func serveRedis(c *bartender.Context) error {
	l, err := fibernet.Listen(c, "tcp", ":6379")
	if err != nil {
		return err
	}
	var hub fibernet.Hub
	var counter int64
	return l.Serve(func(conn *fibernet.Conn) {
		reader := redcon.NewReader(conn)
		for command, err := reader.ReadCommand(); err == nil; command, err = reader.ReadCommand() {
			reply := redcon.AppendError(nil, "ERR unknown command")
			switch args := command.Args; strings.ToUpper(string(args[0])) {
			case "PING":
				reply = redcon.AppendString(nil, "PONG")
			case "INCR":
				counter++
				reply = redcon.AppendInt(nil, counter)
			case "SUBSCRIBE":
				_ = hub.Subscribe(conn, string(args[1]))
				reply = redcon.AppendInt(redcon.AppendBulk(redcon.AppendBulkString(redcon.AppendArray(nil, 3), "subscribe"), args[1]), 1)
			case "PUBLISH":
				_ = hub.Publish(string(args[1]), redcon.AppendAny(nil, []string{"message", string(args[1]), string(args[2])}))
				reply = redcon.AppendInt(nil, int64(hub.SubscriberCount(string(args[1]))))
			}
			_ = conn.Queue(reply) // an error also ends the next read
		}
	})
}

// newRedisClient uses the server's IP address, because go-redis resolves a host name in Addr itself.
func newRedisClient(server *sim.Host, dial dialFunc) *redis.Client {
	return redis.NewClient(&redis.Options{Addr: net.JoinHostPort(server.Addr().String(), "6379"), Dialer: dial, PoolSize: 4})
}

func TestRedisPoolIsSharedByGoroutines(t *testing.T) {
	sim.Explore(t, seedCount, func(t *testing.T, w *sim.World) {
		server := w.Host("server", serveRedis)
		require.NoError(t, startClient(w, func(ctx context.Context, dial dialFunc) error {
			client := newRedisClient(server, dial)
			var wg sync.WaitGroup
			for range 16 {
				wg.Go(func() {
					for range 5 {
						assert.NoError(t, client.Incr(ctx, "n").Err())
					}
				})
			}
			wg.Wait()
			assert.EqualValues(t, 81, client.Incr(ctx, "n").Val())
			return client.Close()
		}).Wait())
	})
}

func TestRedisPubSubDeliversInOrder(t *testing.T) {
	sim.Explore(t, seedCount, func(t *testing.T, w *sim.World) {
		server := w.Host("server", serveRedis)
		require.NoError(t, startClient(w, func(ctx context.Context, dial dialFunc) error {
			client := newRedisClient(server, dial)
			defer client.Close()
			subscription := client.Subscribe(ctx, "news")
			if _, err := subscription.Receive(ctx); err != nil {
				return err
			}
			messages := subscription.Channel()
			for i := range 20 {
				time.Sleep(time.Duration(i) * 250 * time.Millisecond) // some pauses are long enough for a health check
				assert.NoError(t, client.Publish(ctx, "news", i).Err())
				assert.Equal(t, fmt.Sprint(i), (<-messages).Payload)
			}
			return subscription.Close()
		}).Wait())
	})
}

func TestRedisPubSubResumesAfterServerRestart(t *testing.T) {
	sim.Explore(t, seedCount, func(t *testing.T, w *sim.World) {
		server := w.Host("server", serveRedis)
		var received []string
		client := startClient(w, func(ctx context.Context, dial dialFunc) error {
			client := newRedisClient(server, dial)
			defer client.Close()
			subscription := client.Subscribe(ctx, "news")
			// The health check would wait for a mutex that a redial holds, which stops simulated time.
			messages := subscription.Channel(redis.WithChannelHealthCheckInterval(0))
			for _, text := range []string{"before", "after"} {
				time.Sleep(10 * time.Second)
				assert.NoError(t, client.Publish(ctx, "news", text).Err())
				received = append(received, (<-messages).Payload)
			}
			return subscription.Close()
		})
		w.Sleep(12 * time.Second)
		server.Crash()
		w.Sleep(time.Second)
		server.Restart()
		require.NoError(t, client.Wait())
		assert.Equal(t, []string{"before", "after"}, received)
	})
}

func TestGRPCCallsAndStreamsSurviveAReset(t *testing.T) {
	sim.Explore(t, seedCount, func(t *testing.T, w *sim.World) {
		server := startGoroutineServer(w, func() (func(net.Listener) error, func()) {
			server := grpc.NewServer()
			healthpb.RegisterHealthServer(server, health.NewServer())
			return server.Serve, server.Stop
		})
		client := startClient(w, func(ctx context.Context, dial dialFunc) error {
			conn, err := grpc.NewClient("passthrough:///server:80", grpc.WithTransportCredentials(insecure.NewCredentials()),
				grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return dial(ctx, "tcp", address) }))
			if err != nil {
				return err
			}
			defer conn.Close()
			client := healthpb.NewHealthClient(conn)
			stream, err := client.Watch(ctx, &healthpb.HealthCheckRequest{}, grpc.WaitForReady(true))
			if err != nil {
				return err
			}
			response, _ := stream.Recv()
			assert.Equal(t, healthpb.HealthCheckResponse_SERVING, response.GetStatus())
			_, err = stream.Recv()
			assert.ErrorContains(t, err, "connection reset")
			_, err = client.Check(ctx, &healthpb.HealthCheckRequest{}, grpc.WaitForReady(true))
			return err
		})
		w.Sleep(10 * time.Second)
		w.Reset(client, server)
		require.NoError(t, client.Wait())
	})
}

func TestNetHTTPClientAndServerRecoverFromFaults(t *testing.T) {
	sim.Explore(t, seedCount, func(t *testing.T, w *sim.World) {
		server := startGoroutineServer(w, func() (func(net.Listener) error, func()) {
			server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { io.WriteString(w, r.URL.Path) })}
			return server.Serve, func() { server.Close() }
		})
		client := startClient(w, func(_ context.Context, dial dialFunc) error {
			client := http.Client{Transport: &http.Transport{DialContext: dial}, Timeout: time.Second}
			defer client.CloseIdleConnections()
			for successCount := 0; successCount < 50; time.Sleep(100 * time.Millisecond) {
				response, err := client.Get(fmt.Sprint("http://server/", successCount))
				if err != nil {
					continue
				}
				if body, err := io.ReadAll(response.Body); err == nil {
					assert.Equal(t, fmt.Sprint("/", successCount), string(body))
					successCount++
				}
				response.Body.Close()
			}
			return nil
		})
		w.Disturb(5*time.Second, sim.NetworkFaults|sim.Crashes, server)
		require.NoError(t, client.Wait())
	})
}
