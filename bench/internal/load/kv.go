//go:build linux

package load

import (
	"bytes"
	"math/rand/v2"
	"time"

	"golang.org/x/sys/unix"
)

// KV describes clients of a Redis-protocol server. Each alternates between a pipeline of SET and one of GET commands
// on random keys, and waits for all replies before it sends the next. Keys and values have the sizes that
// redis-benchmark uses: 16 B and 3 B.
type KV struct{ Conns, Pipeline, KeyCount int }

type kvClients struct {
	KV
	requestScheduler
	conns       []kvConn
	random      *rand.Rand
	commands    []byte
	storedCount int  // the keys below this index have been sent in a SET
	isPopulated bool // every key has been stored, so GET may be sent
}

type kvConn struct {
	isSet     bool   // whether the current pipeline has SET commands
	expected  []byte // the replies to the current pipeline
	offset    int    // how many bytes of expected have been received
	startTime time.Duration
}

// Dial connects the clients to addr, and stores every key.
func (k KV) Dial(addr string) (Generator, error) {
	l, err := newLoop(addr, k.Conns, true)
	if err != nil {
		return nil, err
	}
	g := &kvClients{KV: k, conns: make([]kvConn, k.Conns), random: rand.New(rand.NewPCG(1, 2))}
	g.requestScheduler = newRequestScheduler(l, 0, g.sendPipeline)
	for id := 0; id < k.Conns && err == nil; id++ {
		err = l.dial(id, unix.SOCK_STREAM, nil)
	}
	for err == nil && g.storedCount < k.KeyCount {
		_, err = g.run(0, g.handleEvent)
	}
	if err != nil {
		l.Close()
		return nil, err
	}
	g.isPopulated = true
	return g, nil
}

func (g *kvClients) Run(d time.Duration) (Result, error) {
	result, err := g.run(d, g.handleEvent)
	result.Count *= g.Pipeline
	return result, err
}

func (g *kvClients) sendPipeline(id int, startTime time.Duration) error {
	c := &g.conns[id]
	*c = kvConn{isSet: !c.isSet || !g.isPopulated, expected: c.expected[:0], startTime: startTime}
	g.commands = g.commands[:0]
	for range g.Pipeline {
		index := g.random.IntN(g.KeyCount)
		if g.storedCount < g.KeyCount {
			index = g.storedCount
			g.storedCount++
		}
		key := formatKey(index)
		value := key[len(key)-len("000\r\n"):]
		if c.isSet {
			g.commands = append(append(g.commands, "*3\r\n$3\r\nSET\r\n$16\r\n"...), key[:]...)
			g.commands = append(append(g.commands, "$3\r\n"...), value...)
			c.expected = append(c.expected, "+OK\r\n"...)
		} else {
			g.commands = append(append(g.commands, "*2\r\n$3\r\nGET\r\n$16\r\n"...), key[:]...)
			c.expected = append(append(c.expected, "$3\r\n"...), value...)
		}
	}
	return g.write(id, g.commands)
}

// formatKey returns the key with the given index, followed by CRLF. A key's value is its last three digits.
func formatKey(index int) [18]byte {
	key := [18]byte([]byte("key:000000000000\r\n"))
	for i := 15; index > 0; i, index = i-1, index/10 {
		key[i] = byte('0' + index%10)
	}
	return key
}

func (g *kvClients) handleEvent(id int, _ uint32) error {
	if isComplete, err := g.receiveReplies(id); !isComplete {
		return err
	}
	return g.completeRequest(id, g.conns[id].startTime)
}

// receiveReplies checks the input of connection id, and reports whether its pipeline has been answered.
func (g *kvClients) receiveReplies(id int) (isComplete bool, err error) {
	n, err := receive(g.fds[id], g.buf)
	if err != nil {
		return false, err
	}
	c := &g.conns[id]
	if !bytes.HasPrefix(c.expected[c.offset:], g.buf[:n]) {
		return false, errWrongBytes
	}
	c.offset += n
	return c.offset == len(c.expected), nil
}
