//go:build linux

package load

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/gobwas/ws"
	"golang.org/x/sys/unix"

	"github.com/bartender/bartender/bench/internal/child"
)

// WebSocket describes clients that send text messages. Each sends its next when its last has come back, and checks
// that it gets every message that is meant for it, in order.
type WebSocket struct {
	Conns, Size int
	ToAll       bool // the server sends each message to every client, and not only back
	Topics      bool // with ToAll, only to the subscribers of its topic; each client sends to its topics in turn
	Compressed  bool // the messages are JSON, and both directions must use permessage-deflate

	// Tick, if not zero, has only the first client send, once in each Tick. Latency then counts every delivery.
	Tick time.Duration
}

type wsClients struct {
	WebSocket
	*loop
	clients            []wsClient
	payload            []byte       // of the message being sent
	frameBuffer        bytes.Buffer // its frame
	end                time.Duration
	expectedDeliveries int // deliveries that the messages sent so far call for
	delivered          int
	deflated, inflated payloadCache
}

type wsClient struct {
	next      []int  // by sender, the sequence number of the message expected
	partial   []byte // the start of a frame
	message   []byte // the fragments so far
	sent      int
	startTime time.Duration
}

// Dial connects the clients to addr, and waits until each has been greeted.
func (w WebSocket) Dial(addr string) (Generator, error) {
	l, err := newLoop(addr, w.Conns, true)
	if err != nil {
		return nil, err
	}
	l.buf = make([]byte, max(len(l.buf), 2*w.Size)) // it must hold a whole frame
	g := &wsClients{WebSocket: w, loop: l, clients: make([]wsClient, w.Conns), deflated: payloadCache{}, inflated: payloadCache{}}
	senders := 1
	if w.ToAll && w.Tick == 0 {
		senders = w.Conns
	}
	for id := range g.clients {
		g.clients[id].next = make([]int, senders)
		if err := g.connectClient(id, addr); err != nil {
			l.Close()
			return nil, err
		}
	}
	return g, nil
}

func (g *wsClients) connectClient(id int, addr string) error {
	if err := g.dial(id, unix.SOCK_STREAM, nil); err != nil {
		return err
	}
	extensions := ""
	if g.Compressed {
		extensions = deflateOffer
	}
	err := g.write(id, []byte("GET / HTTP/1.1\r\nHost: "+addr+"\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"+
		"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n"+extensions+"\r\n"))
	greeting := ws.MustCompileFrame(ws.NewTextFrame(child.Greeting))
	for receivedCount := 0; err == nil && !bytes.HasSuffix(g.buf[:receivedCount], greeting); {
		if err := awaitInput(g.fds[id]); err != nil {
			return fmt.Errorf("%w, after %q", err, g.buf[:receivedCount])
		}
		var n int
		n, err = receive(g.fds[id], g.buf[receivedCount:])
		receivedCount += n
	}
	return err
}

func (g *wsClients) Run(d time.Duration) (Result, error) {
	start := g.beginRun()
	g.end, g.expectedDeliveries, g.delivered = start+d, 0, 0
	senders := g.Conns
	if g.Tick > 0 {
		senders = 1
	}
	handle := g.handleEvent
	for at := start; ; at += g.Tick {
		for id := range senders {
			if err := g.send(id); err != nil {
				return Result{}, err
			}
		}
		for g.delivered < g.expectedDeliveries || g.now() < at+g.Tick {
			if err := g.poll(handle); err != nil {
				return Result{}, err
			}
		}
		if g.Tick == 0 || at+g.Tick >= g.end {
			return g.buildResult(g.delivered, start), nil
		}
	}
}

// send begins a message with its sender's number, in two bytes of seven bits.
func (g *wsClients) send(id int) error {
	c := &g.clients[id]
	g.payload = append(g.payload[:0], byte(id>>7), byte(id&0x7f))
	g.payload = append(g.payload, g.getBody(id, c.sent)...)
	switch {
	case g.Topics:
		topic := child.ComputeTopic(id, c.sent%child.TopicsPerClient)
		copy(child.ExtractTopic(g.payload), topic[:])
		g.expectedDeliveries += child.SubscribersPerTopic
	case g.ToAll:
		g.expectedDeliveries += g.Conns
	default:
		g.expectedDeliveries++
	}
	c.sent++
	c.startTime = g.now()
	if g.Compressed {
		return g.sendCompressed(id)
	}
	return g.sendFrame(id, ws.NewTextFrame(g.payload))
}

func (g *wsClients) sendFrame(id int, f ws.Frame) error {
	g.frameBuffer.Reset()
	ws.MustWriteFrame(&g.frameBuffer, ws.MaskFrameInPlace(f))
	return g.write(id, g.frameBuffer.Bytes())
}

func (g *wsClients) handleEvent(id int, _ uint32) error {
	c := &g.clients[id]
	kept := copy(g.buf, c.partial)
	n, err := receive(g.fds[id], g.buf[kept:])
	if err != nil {
		return err
	}
	p := g.buf[:kept+n]
	for {
		payload, size := parseServerFrame(p)
		if size == 0 {
			c.partial = append(c.partial[:0], p...)
			return nil
		}
		if err := g.handleFrame(id, p[0], payload); err != nil {
			return err
		}
		p = p[size:]
	}
}

// parseServerFrame returns the payload and the size of the first frame, or zero if that is not all there.
func parseServerFrame(p []byte) (payload []byte, size int) {
	var head, length int
	switch {
	case len(p) >= 2 && p[1] < 126:
		head, length = 2, int(p[1])
	case len(p) >= 4 && p[1] == 126:
		head, length = 4, int(binary.BigEndian.Uint16(p[2:]))
	case len(p) >= 10 && p[1] == 127:
		head, length = 10, int(binary.BigEndian.Uint32(p[6:]))
	}
	if head+length > len(p) {
		return nil, 0
	}
	return p[head : head+length], head + length
}

func (g *wsClients) handleFrame(id int, first byte, payload []byte) error {
	const fin, rsv1 = 0x80, 0x40
	c := &g.clients[id]
	switch ws.OpCode(first) {
	case fin | rsv1 | ws.OpText:
		return g.handleCompressed(id, payload)
	case fin | ws.OpText:
		if g.Compressed {
			return errors.New("the server sent an uncompressed message")
		}
		return g.handleMessage(id, payload)
	case ws.OpText, ws.OpContinuation:
		c.message = append(c.message, payload...)
		return nil
	case fin | ws.OpContinuation:
		whole := append(c.message, payload...)
		c.message = whole[:0]
		return g.handleMessage(id, whole)
	case fin | ws.OpPing:
		return g.sendFrame(id, ws.NewPongFrame(payload))
	}
	return fmt.Errorf("a frame that begins with %#x: %.100q", first, payload)
}

func (g *wsClients) handleMessage(id int, p []byte) error {
	if len(p) != g.Size {
		return errWrongBytes
	}
	from, next := int(p[0])<<7|int(p[1]), g.clients[id].next
	slot := from
	if !g.ToAll {
		slot = from - id
	}
	if uint(slot) >= uint(len(next)) {
		return errWrongBytes
	}
	body := p[senderSize:]
	if g.Topics {
		// This is the sender's latest message in its layer. Run checks that none is missing.
		layer := int(child.ExtractTopic(p)[0])
		if [child.TopicSize]byte(child.ExtractTopic(p)) != child.ComputeTopic(id, layer) {
			return errWrongBytes
		}
		latest := g.clients[from].sent - 1
		sequence := latest - (latest-layer)%child.TopicsPerClient
		if sequence < next[slot] {
			return errWrongBytes
		}
		next[slot], body = sequence, body[:len(body)-child.TopicSize]
	}
	if !bytes.HasPrefix(g.getBody(from, next[slot]), body) {
		return errWrongBytes
	}
	next[slot]++
	g.delivered++
	if from != id && g.Tick == 0 {
		return nil
	}
	now := g.now()
	g.latencies = append(g.latencies, now-g.clients[from].startTime)
	if now < g.end && g.Tick == 0 {
		return g.send(id)
	}
	return nil
}
