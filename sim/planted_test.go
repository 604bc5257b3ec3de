package sim_test

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// plantedBugs are programs with a realistic bug, which is enabled if hasBug is true.
var plantedBugs = map[string]struct {
	test func(t *testing.T, w *sim.World, hasBug bool)
	// expectedFaults matches the faults that remain after shrinking.
	expectedFaults string
}{
	"lease":  {checkLeaseIsExclusive, `clock skew of `},
	"update": {checkNoDepositIsLost, `forced yields at planted_test\.go:\d+`},
}

const leaseDuration = time.Second

// serveLeases grants one lease at a time, and replies with its expiry time, or with 0 if it is taken.
func serveLeases(c *bartender.Context) error {
	isTaken := false
	return newServer(func(conn *fibernet.Conn) {
		for errorOf(conn.ReadLine()) == nil {
			var expiry int64
			if !isTaken {
				isTaken, expiry = true, c.Now().Add(leaseDuration).UnixNano()
				c.After(leaseDuration, func() { isTaken = false })
			}
			fmt.Fprintln(conn, expiry)
		}
	})(c)
}

// checkLeaseIsExclusive has three workers compete for a lease. With the bug, a worker compares the
// server's expiry time with its own clock. Without it, it uses a timer that starts before the
// request and allows for drift.
func checkLeaseIsExclusive(t *testing.T, w *sim.World, hasBug bool) {
	holderCount := 0
	hosts := []*sim.Host{w.Host("server", serveLeases)}
	useLease := func(c *bartender.Context, conn *fibernet.Conn) error {
		timerExpired := false
		c.After(leaseDuration*9/10, func() { timerExpired = true })
		var expiry int64
		fmt.Fprintln(conn, "acquire")
		if _, err := fmt.Fscanln(conn, &expiry); err != nil {
			return err
		}
		isValid := func() bool {
			if hasBug {
				return c.Now().Before(time.Unix(0, expiry).Add(-leaseDuration / 10))
			}
			return expiry != 0 && !timerExpired
		}
		if isValid() {
			holderCount++
			require.Equal(t, 1, holderCount, "two workers have the lease")
			for isValid() && c.Sleep(20*time.Millisecond) == nil {
			}
			holderCount--
		}
		return c.Sleep(100 * time.Millisecond)
	}
	for i := range 3 {
		hosts = append(hosts, w.Host(fmt.Sprint("worker", i), newClient(func(c *bartender.Context, conn *fibernet.Conn) (err error) {
			for err == nil {
				err = useLease(c, conn)
			}
			return err
		})))
	}
	w.Sleep(time.Second)
	w.Disturb(10*time.Second, sim.ClockSkew|sim.Partitions|sim.Delays, hosts...)
}

// checkNoDepositIsLost has three clients deposit into one account. With the bug, the server queues
// its reply, which rarely waits, between reading the balance and writing it.
func checkNoDepositIsLost(t *testing.T, w *sim.World, hasBug bool) {
	const clientCount, depositCount = 3, 20
	balance := 0
	w.Host("server", newServer(func(conn *fibernet.Conn) {
		for errorOf(conn.ReadLine()) == nil {
			newBalance := balance + 1
			if !hasBug {
				balance = newBalance
			}
			_ = conn.Queue(fmt.Appendln(nil, newBalance))
			if hasBug {
				balance = newBalance
			}
		}
	}))
	var clients []*sim.Host
	for i := range clientCount {
		clients = append(clients, w.Host(fmt.Sprint("client", i), newClient(func(_ *bartender.Context, conn *fibernet.Conn) (err error) {
			for n := 0; n < depositCount && err == nil; n++ {
				err = sendPing(conn)
			}
			return err
		})))
	}
	for _, client := range clients {
		require.NoError(t, client.Wait())
	}
	assert.Equal(t, clientCount*depositCount, balance, "deposits were lost")
}

// TestPlantedBug runs the correct programs, or with SIM_FAILING the ones that have the bug.
func TestPlantedBug(t *testing.T) {
	for name, program := range plantedBugs {
		t.Run(name, func(t *testing.T) {
			sim.Explore(t, 40, func(t *testing.T, w *sim.World) { program.test(t, w, os.Getenv("SIM_FAILING") != "") })
		})
	}
}

func TestEachPlantedBugIsFoundWithin40SeedsAndShrunkToItsCause(t *testing.T) {
	for name, program := range plantedBugs {
		for _, firstSeed := range []int{1, 1001, 2001, 3001, 4001} {
			t.Run(fmt.Sprint(name, "/", firstSeed), func(t *testing.T) {
				t.Parallel()
				output, _ := runFailingTest(t, "^TestPlantedBug$/^"+name+"$", fmt.Sprintf("SIM_SEEDS=%d-%d", firstSeed, firstSeed+39))
				match := regexp.MustCompile(`sim: seed (\d+) failed`).FindStringSubmatch(output)
				require.NotNil(t, match, output)
				seed, _ := strconv.Atoi(match[1])
				t.Logf("found after %d seeds", seed-firstSeed+1)
				assert.Contains(t, output, "and not if any one of those is omitted")
				_, faults, _ := strings.Cut(output, "the faults:")
				faults, _, _ = strings.Cut(faults, "earlier faults and logs:")
				assert.Regexp(t, program.expectedFaults, faults)
			})
		}
	}
}
