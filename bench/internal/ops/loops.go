//go:build linux

package ops

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"runtime"
	"sync"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/bench/internal/child"
	"github.com/bartender/bartender/fibernet"
)

var loopOps = []Op{{
	Name: "send-recv", Unit: "slots", Sizes: []int{16, 1024}, Against: "two goroutines on the same channel",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		measureCrossLoopMessages(c, m, size, func(i int) int { return i }, assertEqual)
	},
	runStd: func(m *meter, size int) { measureReceives(m, size, func(ch <-chan int) int { return <-ch }) },
}, {
	Name: "send-recv-json", Unit: "slots", Sizes: []int{16, 1024}, Against: "the same; one end encodes a small message as JSON, and the other decodes it",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		measureCrossLoopMessages(c, m, size, encodeMove, decodeMove)
	},
	runStd: func(m *meter, size int) {
		ch := make(chan []byte, size)
		m.measureBatches(1, func(n int) {
			go func() {
				for i := range n {
					ch <- encodeMove(i)
				}
			}()
			for i := range n {
				decodeMove(<-ch, i)
			}
		})
	},
}, {
	Name: "call-on", Unit: "callers", Sizes: []int{1, 100}, Against: "request and reply channels to an owning goroutine",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		other, stop := startLoop(noopSetup)
		defer stop()
		m.measureConcurrent(newFiberRunner(c), size, func() { panicOnError(c.CallOn(other, returnNil)) })
	},
	runStd: func(m *meter, size int) { m.measureConcurrent(runGoroutines, size, newOwnerCaller()) },
}, {
	Name: "offload-saturated", Unit: "conns", Sizes: []int{64}, Percentile: 99, Against: "a goroutine and a channel under the same load on `net`; the 99th percentile",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		defer saturateLoops(c, size)()
		m.measureAfterPause(func() { panicOnError(c.Sleep(probePause)) }, func() { assertEqual(must(bartender.Offload(c, returnConstant)), 42) })
	},
	runStd: func(m *meter, size int) {
		saturateNet(size)
		m.measureAfterPause(func() { time.Sleep(probePause) }, func() {
			result := make(chan int, 1)
			go func() { result <- must(returnConstant(context.Background())) }()
			assertEqual(<-result, 42)
		})
	},
}, {
	Name: "offload-io-saturated", Unit: "conns", Sizes: []int{64}, Percentile: 99, Against: "the same for a round trip on a `net.Conn`",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		defer saturateLoops(c, size)()
		client, p := dialEchoGoroutine(), make([]byte, 64)
		m.measureAfterPause(func() { panicOnError(c.Sleep(probePause)) }, func() {
			must(bartender.Offload(c, func(context.Context) (int, error) { return 0, roundTrip(client, p) }))
		})
	},
	runStd: func(m *meter, size int) {
		saturateNet(size)
		client, p := dialEchoGoroutine(), make([]byte, 64)
		m.measureAfterPause(func() { time.Sleep(probePause) }, func() { panicOnError(roundTrip(client, p)) })
	},
}}

// measureCrossLoopMessages measures messages that a fiber of another loop creates, and the caller receives.
func measureCrossLoopMessages[T any](c *bartender.Context, m *meter, slots int, create func(i int) T, take func(message T, i int)) {
	other, stop := startLoop(noopSetup)
	defer stop()
	ch := make(chan T, slots)
	m.measureBatches(1, func(n int) {
		panicOnError(other.Post(func() {
			other.Go(func() {
				for i := range n {
					panicOnError(bartender.Send(other, ch, create(i)))
				}
			})
		}))
		for i := range n {
			take(must(bartender.Recv(c, ch)), i)
		}
	})
}

// A move is a message of a game.
type move struct {
	Player string
	Turn   int
}

func encodeMove(turn int) []byte { return must(json.Marshal(move{"north", turn})) }

func decodeMove(p []byte, turn int) {
	var m move
	panicOnError(json.Unmarshal(p, &m))
	assertEqual(m.Turn, turn)
}

// probePause is the time between two measurements under load.
const probePause = 200 * time.Microsecond

func noopSetup(*bartender.Context) {}

// startLoop runs a Context on a goroutine of its own, with setUp in its first fiber.
func startLoop(setUp func(*bartender.Context)) (loop *bartender.Context, stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	ready := make(chan *bartender.Context)
	var running sync.WaitGroup
	running.Go(func() {
		_ = bartender.Run(ctx, func(c *bartender.Context) error { // it ends by being cancelled
			setUp(c)
			ready <- c
			return c.Park()
		}, bartender.WithStallReport(0))
	})
	return <-ready, func() {
		cancel()
		running.Wait()
	}
}

// saturateLoops has c, and a further loop for each further P, echo on conns connections of its own without a pause.
func saturateLoops(c *bartender.Context, conns int) (stop func()) {
	saturate := func(c *bartender.Context) {
		ln := must(fibernet.Listen(c, "tcp", child.Addr))
		defer ln.Close()
		for range conns {
			client, server := must(fibernet.Dial(c, "tcp", ln.Addr().String())), must(ln.AcceptConn())
			c.Go(func() { child.Echo(server) })
			c.Go(func() { repeatRoundTrips(client) })
		}
	}
	var stops []func()
	for range runtime.GOMAXPROCS(0) - 1 {
		_, stop := startLoop(saturate)
		stops = append(stops, stop)
	}
	saturate(c)
	return func() {
		for _, stop := range stops {
			stop()
		}
	}
}

func saturateNet(conns int) {
	for range conns * runtime.GOMAXPROCS(0) {
		go repeatRoundTrips(dialEchoGoroutine())
	}
}

// dialEchoGoroutine returns a connection to a goroutine that echoes.
func dialEchoGoroutine() net.Conn {
	ln := must(net.Listen("tcp", child.Addr))
	defer ln.Close()
	client := must(net.Dial("tcp", ln.Addr().String()))
	go child.Echo(must(ln.Accept()))
	return client
}

func repeatRoundTrips(conn net.Conn) {
	for p := make([]byte, 64); roundTrip(conn, p) == nil; {
	}
}

func roundTrip(conn net.Conn, p []byte) error {
	if _, err := conn.Write(p); err != nil {
		return err
	}
	_, err := io.ReadFull(conn, p)
	return err
}
