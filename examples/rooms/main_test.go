package main

import (
	"errors"
	"io"
	"math"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/examples/internal/exampletest"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/fiberws"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A fixture is the server, with its clients on the same loop.
type fixture struct {
	*fibernet.Listener
	t *testing.T
}

func newFixture(t *testing.T, c *bartender.Context) fixture {
	l, err := fibernet.Listen(c, "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	c.Go(func() { serve(c, l) })
	return fixture{l, t}
}

func (f fixture) dialRoom() *fiberws.Conn {
	conn, err := fiberws.Dial(f.Context(), "ws://"+f.Addr().String()+"/join")
	require.NoError(f.t, err)
	return conn
}

func (f fixture) getBody(path string) string {
	client := http.Client{Transport: fiberhttp.NewTransport(f.Context())}
	defer client.CloseIdleConnections()
	response, err := client.Get("http://" + f.Addr().String() + path)
	require.NoError(f.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(f.t, err)
	return string(body)
}

// waitForMessage reads from conn until a message equals expected.
func waitForMessage(conn *fiberws.Conn, expected string) error {
	return conn.Context().Timeout(exampletest.Timeout, func() error {
		for {
			_, actual, err := conn.Read()
			if err != nil || string(actual) == expected {
				return err
			}
		}
	})
}

func TestJoinsMovesAndDisconnectsAreBroadcast(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		f := newFixture(t, c)
		assert.Contains(t, f.getBody("/"), "<title>Rooms</title>")
		first, second := f.dialRoom(), f.dialRoom()
		require.NoError(t, waitForMessage(second, "2"))
		require.NoError(t, second.Send(fiberws.Text, []byte(`{"X":1,"Y":2}`)))
		const bothPointers = `{"1":{"X":629,"Y":685},"2":{"X":1,"Y":2}}`
		require.NoError(t, waitForMessage(first, bothPointers))
		assert.JSONEq(t, bothPointers, f.getBody("/pointers"))
		require.NoError(t, second.Close(fiberws.CloseNormal, ""))
		require.NoError(t, waitForMessage(first, `{"1":{"X":629,"Y":685}}`))
	})
}

func TestAnInvalidMoveDisconnectsOnlyItsSenderAndPositionsAreClamped(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		f := newFixture(t, c)
		observer := f.dialRoom()
		for _, move := range []string{`{"X":"<b>"}`, `{"X":-1}`, strings.Repeat(" ", 300) + "{}"} {
			conn := f.dialRoom()
			require.NoError(t, conn.Send(fiberws.Text, []byte(move)))
			assert.ErrorAs(t, waitForMessage(conn, "never"), new(*fiberws.CloseError))
		}
		require.NoError(t, observer.Send(fiberws.Text, []byte(`{"X":7,"Y":65535}`)))
		require.NoError(t, waitForMessage(observer, `{"1":{"X":7,"Y":1000}}`))
	})
}

func TestInitialPositionsDoNotOverlap(t *testing.T) {
	for first := 1; first <= 20; first++ {
		for second := 1; second < first; second++ {
			a, b := newPointer(first), newPointer(second)
			assert.Greater(t, math.Hypot(float64(a.X)-float64(b.X), float64(a.Y)-float64(b.Y)), 50.0, "visitors %d and %d", first, second)
		}
	}
}

// Explore runs the seed twice, and fails if the two runs differ.
func TestInSimulationAVisitorThatDoesNotReadIsDisconnectedDeterministically(t *testing.T) {
	sim.Explore(t, 1, func(t *testing.T, w *sim.World) {
		require.NoError(t, w.Host("site", func(c *bartender.Context) error {
			const readerCount = 40 // many visitors make each broadcast large, so MaxBacklog is reached sooner
			f := newFixture(t, c)
			stalled := f.dialRoom()
			for range readerCount {
				conn := f.dialRoom()
				c.Go(func() {
					for errors.Is(waitForMessage(conn, "never"), bartender.ErrTimeout) {
					}
				})
			}
			for stalled.Send(fiberws.Text, []byte("{}")) == nil { // it keeps sending, so the keep-alive does not close it
				require.NoError(t, c.Sleep(time.Second))
			}
			state := f.getBody("/pointers")
			assert.NotContains(t, state, `"1":`)
			assert.Equal(t, readerCount, strings.Count(state, "X"))
			return nil
		}).Wait())
	})
}
