package main

import (
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func runSimulatedServer(c *bartender.Context) error {
	l, err := fibernet.Listen(c, "tcp", ":6379")
	if err != nil {
		return err
	}
	return serve(c, l)
}

// addClientHost adds a host that connects to the server and calls session. roundTrip sends a
// command, unless it is empty, and returns the last line of the next reply.
func addClientHost(w *sim.World, name string, session func(roundTrip func(command ...string) (string, error)) error) *sim.Host {
	return w.Host(name, func(c *bartender.Context) error {
		conn, err := fibernet.Dial(c, "tcp", "server:6379")
		if err != nil {
			return err
		}
		return session(func(command ...string) (string, error) {
			if len(command) > 0 {
				if _, err := io.WriteString(conn, encodeCommand(command...)); err != nil {
					return "", err
				}
			}
			return readLastReplyLine(conn)
		})
	})
}

func readLastReplyLine(conn *fibernet.Conn) (last string, err error) {
	for remainingLines := 1; remainingLines > 0; remainingLines-- {
		line, err := conn.ReadLine()
		if err != nil {
			return "", err
		}
		last = strings.TrimSpace(string(line))
		var n int
		if _, err := fmt.Sscanf(last, "*%d", &n); err == nil {
			remainingLines += max(n, 0)
		} else if last[0] == '$' && last != "$-1" {
			remainingLines++
		}
	}
	return last, nil
}

func TestInSimulationEachItemIsPoppedOnce(t *testing.T) {
	sim.Explore(t, 20, func(t *testing.T, w *sim.World) {
		const itemCount = 30
		w.Host("server", runSimulatedServer)
		var pushed, popped []string
		hosts := []*sim.Host{addClientHost(w, "pusher", func(roundTrip func(...string) (string, error)) (err error) {
			for err == nil && len(pushed) < itemCount {
				number, _ := roundTrip("INCR", "n")
				assert.Equal(t, fmt.Sprint(":", len(pushed)+1), number)
				pushed = append(pushed, number)
				_, err = roundTrip("LPUSH", "jobs", number)
			}
			return err
		})}
		for i := range 3 {
			hosts = append(hosts, addClientHost(w, fmt.Sprint("popper", i), func(roundTrip func(...string) (string, error)) error {
				for start := time.Now(); len(popped) < itemCount && time.Since(start) < time.Minute; {
					item, err := roundTrip("BLPOP", "jobs", "0.02") // short, so that timeouts race with pushes
					if err != nil {
						return err
					}
					if item != "*-1" {
						popped = append(popped, item)
					}
				}
				return nil
			}))
		}
		w.Disturb(500*time.Millisecond, sim.Partitions|sim.Holds|sim.Pauses)
		for _, h := range hosts {
			require.NoError(t, h.Wait())
		}
		assert.ElementsMatch(t, pushed, popped)
	})
}

func TestInSimulationSubscribersReceiveEveryMessageUntilTheyFail(t *testing.T) {
	sim.Explore(t, 20, func(t *testing.T, w *sim.World) {
		w.Host("server", runSimulatedServer)
		var subscribers []*sim.Host
		for i := range 4 {
			subscribers = append(subscribers, addClientHost(w, fmt.Sprint("subscriber", i), func(roundTrip func(...string) (string, error)) error {
				_, err := roundTrip("SUBSCRIBE", "news")
				for next := 0; err == nil; next++ {
					var message string
					if message, err = roundTrip(); err == nil {
						assert.Equal(t, fmt.Sprint(next), message)
					}
				}
				return err
			}))
		}
		w.Sleep(time.Second)
		publisher := addClientHost(w, "publisher", func(roundTrip func(...string) (string, error)) (err error) {
			for i := 0; i < 30 && err == nil; i++ {
				_, err = roundTrip("PUBLISH", "news", fmt.Sprint(i))
			}
			return err
		})
		w.Disturb(200*time.Millisecond, sim.NetworkFaults|sim.Pauses, subscribers...)
		require.NoError(t, publisher.Wait())
		for _, h := range subscribers {
			w.Isolate(h)
			h.Crash()
		}
		w.Sleep(20 * time.Minute)
		require.NoError(t, addClientHost(w, "late", func(roundTrip func(...string) (string, error)) error {
			subscriberCountReply, err := roundTrip("PUBLISH", "news", "anyone?")
			assert.Equal(t, ":0", subscriberCountReply, "keep-alive must have closed the crashed subscribers' connections")
			return err
		}).Wait())
	})
}
