//go:build linux

package load

import (
	"bytes"
	"encoding/binary"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bartender/bartender/bench/internal/child"
)

// Broadcast describes clients whose messages go to all, the sender included. Each sends its next message when it
// has received its last, and checks that it gets every message of every sender, in order.
type Broadcast struct{ Conns int }

// A message is its sender's number in two bytes, and then text that depends on the sender and the sequence.
const senderSize = 2

type broadcastClients struct {
	*loop
	clients   []broadcastClient
	end       time.Duration
	sent      int
	delivered int
}

type broadcastClient struct {
	next      []int  // by sender, the sequence number of the message expected
	partial   []byte // the start of a message
	startTime time.Duration
}

// Dial connects the clients to addr, and waits until each has been greeted.
func (b Broadcast) Dial(addr string) (Generator, error) {
	l, err := newLoop(addr, b.Conns, true)
	if err != nil {
		return nil, err
	}
	g := &broadcastClients{loop: l, clients: make([]broadcastClient, b.Conns)}
	for id := range g.clients {
		g.clients[id].next = make([]int, b.Conns)
		err := l.dial(id, unix.SOCK_STREAM, nil)
		if err == nil {
			err = awaitInput(l.fds[id])
			_, greetErr := receive(l.fds[id], l.buf[:len(child.Greeting)])
			err = errors.Join(err, greetErr)
		}
		if err != nil {
			l.Close()
			return nil, err
		}
	}
	return g, nil
}

func (g *broadcastClients) Run(d time.Duration) (Result, error) {
	start := g.beginRun()
	g.end, g.sent, g.delivered = start+d, 0, 0
	for id := range g.clients {
		if err := g.send(id); err != nil {
			return Result{}, err
		}
	}
	for handle := g.handleEvent; g.delivered < g.sent*len(g.clients); {
		if err := g.poll(handle); err != nil {
			return Result{}, err
		}
	}
	return g.buildResult(g.delivered, start), nil
}

func (g *broadcastClients) send(id int) error {
	m := &g.clients[id]
	var p [child.MessageSize]byte
	binary.BigEndian.PutUint16(p[:], uint16(id))
	copy(p[senderSize:], getPayload(id, m.next[id], len(p)-senderSize))
	m.startTime = g.now()
	g.sent++
	_, err := unix.Write(g.fds[id], p[:])
	return err
}

func (g *broadcastClients) handleEvent(id int, _ uint32) error {
	m := &g.clients[id]
	kept := copy(g.buf, m.partial)
	n, err := receive(g.fds[id], g.buf[kept:])
	if err != nil {
		return err
	}
	p := g.buf[:kept+n]
	for ; len(p) >= child.MessageSize; p = p[child.MessageSize:] {
		from, body := int(binary.BigEndian.Uint16(p)), p[senderSize:child.MessageSize]
		if from >= len(m.next) || !bytes.Equal(body, getPayload(from, m.next[from], len(body))) {
			return errWrongBytes
		}
		m.next[from]++
		g.delivered++
		if from != id {
			continue
		}
		now := g.now()
		g.latencies = append(g.latencies, now-m.startTime)
		if now < g.end {
			if err := g.send(id); err != nil {
				return err
			}
		}
	}
	m.partial = append(m.partial[:0], p...)
	return nil
}
