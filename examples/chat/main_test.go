package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/examples/internal/exampletest"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// startLobby starts a server on four cores, with two guests in its lobby.
func startLobby(t *testing.T) (first, second exampletest.Peer) {
	looptest.CheckLeaks(t)
	s := newServer(0)
	addrs, result := make(chan string, 4), make(chan error)
	go func() {
		result <- fibernet.ServeCores(t.Context(), "tcp", "127.0.0.1:0", 4, func(_ *bartender.Context, l *fibernet.Listener) error {
			addrs <- l.Addr().String()
			return s.serve(l)
		})
	}()
	t.Cleanup(func() { assert.ErrorIs(t, <-result, context.Canceled) })
	addr := <-addrs
	first = exampletest.Dial(t, addr)
	first.Expect("* guest 1 has joined lobby\n")
	second = exampletest.Dial(t, addr)
	first.Expect("* guest 2 has joined lobby\n")
	second.Expect("* guest 2 has joined lobby\n")
	return first, second
}

func TestMessagesAreDeliveredOnlyWithinARoom(t *testing.T) {
	first, second := startLobby(t)
	for _, room := range []string{"a", "b", "c", "d", "e", "f"} {
		first.Send("/join " + room + "\nalone\n")
		first.Expect("* guest 1 has joined " + room + "\nguest 1: alone\n")
		second.Expect("* guest 1 has left\n")
		second.Send("/join " + room + "\nhello\n")
		for _, guest := range []exampletest.Peer{first, second} {
			guest.Expect("* guest 2 has joined " + room + "\nguest 2: hello\n")
		}
	}
}

func TestLinesAreBroadcastAsPlainText(t *testing.T) {
	first, second := startLobby(t)
	second.Send("grüß %d\x1b[2J\r\nbye")
	require.NoError(t, second.Conn.CloseWrite())
	const expected = "guest 2: grüß %d[2J\nguest 2: bye\n"
	assert.Equal(t, expected, second.ReadToEOF())
	first.Expect(expected + "* guest 2 has left\n")
}

func TestAnOversizedLineDisconnectsItsSender(t *testing.T) {
	first, second := startLobby(t)
	second.Send(strings.Repeat("x", 5000))
	assert.Equal(t, "* that line is longer than 1 KiB\n", second.ReadToEOF())
	first.Expect("* guest 2 has left\n")
}

func TestAGuestThatDoesNotReadIsDisconnected(t *testing.T) {
	sender, stalled := startLobby(t)
	line := strings.Repeat("x", 1000) + "\n"
	for disconnected := false; !disconnected; {
		sender.Send(strings.Repeat(line, 32))
		for range 32 {
			disconnected = disconnected || sender.NextLine() == "* guest 2 has left\n"
		}
	}
	_, err := io.Copy(io.Discard, stalled)
	assert.ErrorIs(t, err, syscall.ECONNRESET)
}

// Explore runs each of these seeds twice, and fails if the two runs differ.
func TestInSimulationAllGuestsReceiveOneDeterministicOrder(t *testing.T) {
	sim.Explore(t, 8, func(t *testing.T, w *sim.World) {
		const guestCount = 5
		w.Host("server", func(c *bartender.Context) error {
			l, err := fibernet.Listen(c, "tcp", ":7")
			require.NoError(t, err)
			return newServer(0).serve(l)
		})
		var received [guestCount][]string
		for i := range guestCount {
			w.Host(fmt.Sprint("guest", i), func(c *bartender.Context) error {
				conn, err := fibernet.Dial(c, "tcp", "server:7")
				require.NoError(t, err)
				c.After(time.Second, func() { conn.TryQueue([]byte("hello\n")) })
				for lines := bufio.NewScanner(conn); lines.Scan(); {
					if strings.HasSuffix(lines.Text(), "hello") {
						received[i] = append(received[i], lines.Text())
					}
				}
				return nil
			})
		}
		w.Sleep(time.Minute)
		assert.Len(t, received[0], guestCount)
		for _, lines := range received {
			assert.Equal(t, received[0], lines)
		}
	})
}
