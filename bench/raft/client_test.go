package raft

import (
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
)

// A request is a PUT of value, or a GET if value is empty.
type request struct{ key, value string }

// registerModel specifies one register for each key.
var registerModel = porcupine.Model{
	Partition: func(history []porcupine.Operation) [][]porcupine.Operation {
		byKey := map[string][]porcupine.Operation{}
		for _, op := range history {
			key := op.Input.(request).key
			byKey[key] = append(byKey[key], op)
		}
		return slices.Collect(maps.Values(byKey))
	},
	Init: func() any { return "" },
	Step: func(state, input, output any) (bool, any) {
		if value := input.(request).value; value != "" {
			return true, value
		}
		return output == state, state
	},
}

// A history records the operations of all clients, on a logical clock.
type history struct {
	clock          int64
	requestIDs     []string
	completed      []porcupine.Operation
	unacknowledged []porcupine.Operation // PUTs that may take effect at any later time
}

func (h *history) nextTime() int64 {
	h.clock++
	return h.clock
}

// isLinearizable omits the unacknowledged PUTs that no GET has seen. They can be ordered last, and
// each would double the search.
func (h *history) isLinearizable() bool {
	operations := slices.Clone(h.completed)
	for _, put := range h.unacknowledged {
		if slices.ContainsFunc(h.completed, func(op porcupine.Operation) bool { return op.Output == put.Input.(request).value }) {
			operations = append(operations, put)
		}
	}
	return porcupine.CheckOperations(registerModel, operations)
}

// runClient sends random requests to the node id until it is cancelled.
func runClient(c *bartender.Context, id uint64, random *rand.Rand, h *history) error {
	var conn *fibernet.Conn
	for c.Sleep(time.Duration(random.IntN(60))*time.Millisecond) == nil {
		if conn == nil {
			conn, _ = dialWithTimeout(c, formatHostName(id)+clientPort)
			continue
		}
		r := request{key: fmt.Sprint("k", random.IntN(2))}
		line := "GET " + r.key
		if random.IntN(3) == 0 {
			r.value = fmt.Sprint("v", h.nextTime())
			line = "PUT " + r.key + " " + r.value
		}
		op := porcupine.Operation{Input: r, Call: h.nextTime(), Return: math.MaxInt64}
		var reply []byte
		err := c.Timeout(2*requestTimeout, func() (err error) {
			if err = conn.Queue([]byte(line + "\n")); err == nil {
				reply, err = conn.ReadLine()
			}
			return err
		})
		requestID, output, _ := strings.Cut(strings.TrimSpace(string(reply)), " ")
		if err == nil {
			h.requestIDs = append(h.requestIDs, requestID)
		}
		switch {
		case err != nil:
			conn.Abort()
			conn = nil
			if r.value != "" {
				h.unacknowledged = append(h.unacknowledged, op)
			}
		case output != replyRefused:
			op.Output, op.Return = output, h.nextTime()
			h.completed = append(h.completed, op)
		}
	}
	return nil
}
