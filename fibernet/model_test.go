package fibernet_test

import (
	"bytes"
	"flag"
	"io"
	"math/rand/v2"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/faults"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/internal/testcert"
	"github.com/stretchr/testify/require"
)

var seedCount = flag.Uint64("seeds", 8, "number of random call sequences for each transport")

// With concurrent writes, cancellations and Close, the peer receives exactly the
// bytes that each call accepted, in call order.
func TestRandomWriteSequencesDeliverAcceptedBytes(t *testing.T) {
	for _, transport := range streamTransports {
		t.Run(transport, func(t *testing.T) {
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
				l := mustListen(t, c, transport)
				for seed := range *seedCount {
					client, server := mustDial(t, c, l), mustAccept(t, l)
					limitSocketBuffers(t, client)
					limitSocketBuffers(t, server)
					random := rand.New(rand.NewPCG(seed, 0))
					removeFault := looptest.InjectFault(c, func(_ faults.Op, _, n int) (int, syscall.Errno) {
						return n - random.IntN(n), [8]syscall.Errno{syscall.EAGAIN, syscall.EINTR}[random.IntN(8)]
					})
					var actual []byte
					read := startCall(c, func() (err error) {
						if transport == "tls" {
							err = client.StartTLSClient(testcert.Client())
						}
						if err == nil {
							actual, err = io.ReadAll(client)
						}
						return err
					})
					expected := runRandomWrites(c, server, random)
					err := read()
					removeFault()
					if len(expected) > 0 { // Close completes a handshake only if output is queued
						require.NoError(t, err, "seed %d", seed)
					}
					require.True(t, bytes.Equal(expected, actual), "seed %d: accepted %d bytes, delivered %d", seed, len(expected), len(actual))
					_ = client.Close()
				}
			})
		})
	}
}

// runRandomWrites makes concurrent calls on conn, closes it, and returns the accepted bytes.
func runRandomWrites(c *bartender.Context, conn *fibernet.Conn, random *rand.Rand) []byte {
	conn.SetHighWater(1 << random.IntN(20))
	if random.IntN(2) == 0 {
		_ = conn.Handshake()
	}
	accepted, writeClosed := make([][]byte, 30), false
	var calls []*bartender.Fiber
	for i := range accepted {
		p := largePayload[i:][:random.IntN(1<<random.IntN(20))]
		call, _ := startFiber(c, func() error {
			switch choice := random.IntN(40); {
			case choice < 15:
				n, _ := conn.Write(p)
				accepted[i] = p[:n]
			case choice < 24 && !writeClosed:
				accepted[i] = p
				_ = conn.Queue(p[:len(p)/2], p[len(p)/2:])
			case choice < 32:
				if conn.TryQueue(p) == nil {
					accepted[i] = p
				}
			case choice < 36:
				_ = conn.Flush()
			case choice < 39:
				_ = c.Timeout(time.Microsecond, func() error { return extractError(conn.ReadLine()) })
			default:
				writeClosed = true
				_ = conn.CloseWrite()
			}
			return nil
		})
		if calls = append(calls, call); random.IntN(3) == 0 {
			calls[max(0, i-random.IntN(3))].Cancel()
		}
	}
	_ = conn.Close()
	for _, call := range calls {
		_ = call.Wait()
	}
	return bytes.Join(accepted, nil)
}
