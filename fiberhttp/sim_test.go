package fiberhttp_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/testcert"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A simulationFixture has a server that echoes numbered POSTs, and clients that send them. The
// seed determines sizes, framing, delays, TLS and Blocking.
type simulationFixture struct {
	t              *testing.T
	w              *sim.World
	scheme         string
	server         *sim.Host
	loop           *bartender.Context // the server's Context
	paddingBytes   int                // approximate number of bytes added to every body
	sentBodies     map[string][]byte  // by path
	handleCounts   map[string]int     // by path
	completedPaths map[string]bool
}

func newSimulationFixture(t *testing.T, w *sim.World) *simulationFixture {
	s := &simulationFixture{t: t, w: w, scheme: "http", sentBodies: map[string][]byte{}, handleCounts: map[string]int{}, completedPaths: map[string]bool{}}
	if w.Rand().IntN(4) == 0 {
		s.scheme = "https"
	}
	s.server = w.Host("server", s.runServer)
	return s
}

func (s *simulationFixture) runServer(c *bartender.Context) error {
	l, err := fibernet.Listen(c, "tcp", ":80")
	if err == nil && s.scheme == "https" {
		err = l.UseTLS(testcert.Server())
	}
	if err != nil {
		return err
	}
	s.loop = c
	echoHandler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil {
			http.Error(w, "truncated body", http.StatusBadRequest)
			return
		}
		assert.True(s.t, bytes.Equal(s.sentBodies[r.URL.Path], body), "%s: the handler read a body of %d bytes that differs from the one sent", r.URL.Path, len(body))
		w.Header().Set("Path", r.URL.Path)
		_, _ = w.Write(body[:len(body)/2])
		if r.URL.Query().Get("flush") == "true" {
			_ = http.NewResponseController(w).Flush()
		}
		_, _ = w.Write(body[len(body)/2:])
	})
	return fiberhttp.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.handleCounts[r.URL.Path]++
		assert.Equal(s.t, 1, s.handleCounts[r.URL.Path], "a POST was sent again")
		_ = c.Sleep(s.randomDuration(20 * time.Millisecond))
		if s.w.Rand().IntN(3) == 0 {
			fiberhttp.Blocking(echoHandler).ServeHTTP(w, r)
		} else {
			echoHandler(w, r)
		}
	}))
}

func (s *simulationFixture) randomDuration(limit time.Duration) time.Duration {
	return time.Duration(s.w.Rand().Int64N(int64(limit)))
}

// checkPost sends one POST and checks that the response echoes it, or returns the request's
// error.
func (s *simulationFixture) checkPost(client *http.Client, timeout time.Duration) error {
	random := s.w.Rand()
	path := fmt.Sprint("/", len(s.sentBodies))
	sent := bytes.Repeat([]byte(path), s.paddingBytes/len(path)+random.IntN(200_000>>random.IntN(16)))
	s.sentBodies[path] = sent
	var body io.Reader = bytes.NewReader(sent)
	if random.IntN(2) == 0 {
		body = io.MultiReader(body) // hides the length from http.NewRequest
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	url := fmt.Sprintf("%s://server:80%s?flush=%v", s.scheme, path, random.IntN(2) == 0)
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, body)
	require.NoError(s.t, err)
	if random.IntN(5) == 0 {
		req.Header.Set("Expect", "100-continue")
	}
	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	response := io.Reader(resp.Body)
	if random.IntN(5) == 0 { // the rest is left unread, and must not reach the next request
		sent = sent[:len(sent)/2]
		response = io.LimitReader(response, int64(len(sent)))
	}
	actual, err := io.ReadAll(response)
	if err != nil || resp.StatusCode != http.StatusOK {
		return fmt.Errorf("status %d: %w", resp.StatusCode, err)
	}
	assert.Equal(s.t, path, resp.Header.Get("Path"))
	assert.True(s.t, bytes.Equal(sent, actual), "%s: the response differs: sent %d bytes, received %d", path, len(sent), len(actual))
	s.completedPaths[path] = true
	return nil
}

// addClientHost adds a host whose fibers share a Transport and call onResult after each
// request.
func (s *simulationFixture) addClientHost(name string, getTimeout func() time.Duration, onResult func(error)) *sim.Host {
	return s.w.Host(name, func(c *bartender.Context) error {
		transport := fiberhttp.NewTransport(c)
		transport.TLSConfig = testcert.Client()
		return c.Group(func(g *bartender.Group) error {
			for range 3 {
				g.Go(func() error {
					for range 5 {
						onResult(s.checkPost(&http.Client{Transport: transport}, getTimeout()))
						_ = c.Sleep(s.randomDuration(100*time.Millisecond) * time.Duration(s.w.Rand().IntN(2)))
					}
					return nil
				})
			}
			return nil
		})
	})
}

func getLongTimeout() time.Duration { return time.Minute }

func TestInSimulationEveryResponseIsCompleteAndMatchesItsRequest(t *testing.T) {
	sim.Explore(t, 20, func(t *testing.T, w *sim.World) {
		s := newSimulationFixture(t, w)
		shortTimeoutHost := s.addClientHost("short-timeout", func() time.Duration { return s.randomDuration(time.Second >> w.Rand().IntN(6)) }, func(error) {})
		w.Disturb(time.Second, sim.AllFaults, s.server)
		require.NoError(t, shortTimeoutHost.Wait())
		require.NoError(t, s.addClientHost("later", getLongTimeout, func(err error) { assert.NoError(t, err) }).Wait())
		w.Sleep(time.Hour)
		assert.EqualValues(t, 1, s.loop.Stats().Watches, "only the listener is left")
	})
}

// When a process is killed, its kernel sends a FIN, here in the middle of a body that is
// larger than the socket buffers.
func TestInSimulationBodyTruncatedByKillIsAnError(t *testing.T) {
	sim.Explore(t, 3, func(t *testing.T, w *sim.World) {
		s := newSimulationFixture(t, w)
		s.paddingBytes = 600_000
		hosts := []*sim.Host{s.server, s.addClientHost("client", getLongTimeout, func(error) {})}
		for range 8 {
			w.Sleep(s.randomDuration(80 * time.Millisecond))
			target := hosts[w.Rand().IntN(len(hosts))]
			target.Kill()
			target.Restart()
		}
		w.Sleep(50 * time.Millisecond)
		assert.NotEmpty(t, s.handleCounts)
	})
}

func TestInSimulationASlowNetworkFailsNoRequest(t *testing.T) {
	sim.Explore(t, 20, func(t *testing.T, w *sim.World) {
		client := newSimulationFixture(t, w).addClientHost("client", getLongTimeout, func(err error) { assert.NoError(t, err) })
		w.Disturb(time.Second, sim.Partitions|sim.Holds|sim.Delays|sim.Pauses)
		require.NoError(t, client.Wait())
	})
}

func TestInSimulationShutdownCompletesEveryHandledRequest(t *testing.T) {
	sim.Explore(t, 20, func(t *testing.T, w *sim.World) {
		s := newSimulationFixture(t, w)
		client := s.addClientHost("client", getLongTimeout, func(error) {})
		w.Sleep(time.Millisecond + s.randomDuration(300*time.Millisecond))
		s.server.Stop()
		assert.EqualError(t, s.server.Wait(), "accept tcp [::]:80: context canceled", "the error must not report lost output")
		require.NoError(t, client.Wait())
		for path := range s.handleCounts {
			assert.True(t, s.completedPaths[path], path)
		}
	})
}
