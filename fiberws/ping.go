package fiberws

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/gobwas/ws"
	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
)

const (
	// pongTimeout is how long Ping waits.
	pongTimeout = 30 * time.Second
	// sequenceSize is the size of the payload of a ping that Ping sends.
	sequenceSize = 8
)

// pingState is the state of the calls of Ping on one Conn. Each ping has a sequence number as
// its payload. A pong also answers all earlier pings, because RFC 6455 lets the peer reply to
// only the latest.
type pingState struct {
	lastSent, lastAnswered uint64           // sequence numbers
	lastFailed             uint64           // the unanswered pings up to this one fail with scanErr
	scanErr                error            // why scanForPongs stopped
	waiterCount            int              // active calls of Ping
	changed                *bartender.Cond  // broadcast when lastAnswered or lastFailed changes
	scanner                *bartender.Fiber // runs scanForPongs during Handler.Message; otherwise nil
}

// Ping sends a ping behind the queued messages, waits for the pong, and returns the round-trip
// time. It times out after 30 s, or sooner inside a Context.Timeout, and c stays usable. Any
// number of fibers may call it, also in Handler.Open and Handler.Message, and no fiber has to
// call Read meanwhile. If the pong is behind more than MaxMessage bytes of unread messages, it
// returns fibernet.ErrTooLong. Can wait.
func (c *Conn) Ping() (time.Duration, error) {
	if !c.loop.OnLoop() {
		return c.pingFromGoroutine()
	}
	start := c.loop.Now()
	err := c.WhileConnected(func() error { return c.loop.Timeout(pongTimeout, c.exchangePing) })
	if err != nil {
		return 0, err
	}
	return c.loop.Now().Sub(start), nil
}

func (c *Conn) pingFromGoroutine() (roundTrip time.Duration, err error) {
	err = c.loop.Call(context.Background(), func() (err error) {
		roundTrip, err = c.Ping()
		return err
	})
	return roundTrip, err
}

func (c *Conn) exchangePing() error {
	if c.err != nil {
		return c.err
	}
	x := c.ensureOptional()
	if x.pings == nil {
		x.pings = &pingState{changed: bartender.NewCond(c.loop)}
	}
	p := x.pings
	p.lastSent++
	p.waiterCount++
	defer func() { p.waiterCount-- }()
	sequence := p.lastSent
	c.startControlReader()
	c.startPongScanner()
	err := c.queuePing(false)
	if errors.Is(err, fibernet.ErrFull) {
		// Later messages can keep the queue above its high-water mark after the pong has arrived,
		// so another fiber makes the call that waits. The reader reports a failed connection.
		sender := c.loop.Go(func() { _ = c.queuePing(true) }).SetName("fiberws ping")
		defer sender.Cancel()
		err = nil
	}
	for err == nil && p.lastAnswered < sequence {
		if p.lastFailed >= sequence {
			return p.scanErr
		}
		err = p.changed.Wait()
	}
	return err
}

// activePings returns nil unless a call of Ping is waiting.
func (c *Conn) activePings() *pingState {
	if x := c.optional; x != nil && x.pings != nil && x.pings.waiterCount > 0 {
		return x.pings
	}
	return nil
}

// queuePing queues a ping frame. While Ping is waiting, the payload is the latest sequence
// number. A keep-alive ping repeats that number, because its pong may replace the awaited one.
func (c *Conn) queuePing(wait bool) error {
	var payload []byte
	if p := c.activePings(); p != nil {
		payload = binary.BigEndian.AppendUint64(nil, p.lastSent)
	}
	return c.queueFrame(byte(ws.OpPing), payload, wait)
}

// handlePong completes the calls of Ping that payload answers. It is idempotent.
func (c *Conn) handlePong(payload []byte) {
	if p := c.activePings(); p != nil && len(payload) == sequenceSize {
		if sequence := binary.BigEndian.Uint64(payload); sequence > p.lastAnswered && sequence <= p.lastSent {
			p.lastAnswered = sequence
			p.changed.Broadcast()
		}
	}
}

// scanForPongs finds the pongs that are behind unread messages, until no Ping is waiting, c is
// no longer open, or the fiber is cancelled.
func (c *Conn) scanForPongs() {
	if c.activePings() != nil && c.err == nil {
		_ = c.WhileConnected(c.scanInput) // the callers of Ping report any error
	}
}

// scanInput consumes no input and validates none: the frames are received later.
func (c *Conn) scanInput() error {
	for offset := 0; c.activePings() != nil; {
		h, payload, err := c.peekFrameAt(offset)
		if err != nil {
			c.failPings(err)
			return err
		}
		if h.OpCode == ws.OpPong && len(payload) == sequenceSize {
			unmasked := [sequenceSize]byte(payload)
			ws.Cipher(unmasked[:], h.Mask, 0)
			c.handlePong(unmasked[:])
		}
		offset += h.size + len(payload)
	}
	return nil
}

// peekFrameAt waits for the frame that starts at offset in the unconsumed input. The payload is
// still masked.
func (c *Conn) peekFrameAt(offset int) (h frameHeader, payload []byte, err error) {
	p, err := c.netConn.Peek(offset + ws.MinHeaderSize)
	if err == nil {
		p, err = c.netConn.Peek(offset + computeHeaderSize(p[offset:]))
	}
	if err != nil {
		return h, nil, err
	}
	h = frameHeader{parseHeader(p[offset:]), len(p) - offset}
	if uint64(h.Length) > uint64(math.MaxInt-len(p)) {
		return h, nil, fibernet.ErrTooLong
	}
	frames, err := c.netConn.Peek(len(p) + int(h.Length))
	if err != nil {
		return h, nil, err
	}
	return h, frames[len(p):], nil
}

// failPings makes the waiting calls of Ping return cause, unless that is a cancellation.
func (c *Conn) failPings(cause error) {
	if p := c.activePings(); p != nil && !errors.Is(cause, bartender.ErrCanceled) {
		p.lastFailed, p.scanErr = p.lastSent, fmt.Errorf("fiberws: ping: searching the unread input for the pong: %w", convertEOF(cause))
		p.changed.Broadcast()
	}
}

// startPongScanner runs scanForPongs in a fiber if Ping is waiting while Handler.Message runs.
func (c *Conn) startPongScanner() {
	if p := c.activePings(); p != nil && p.scanner == nil && c.inMessage {
		c.netConn.RetainView() // the argument of Handler.Message
		p.scanner = c.loop.Go(func() {
			c.scanForPongs()
			p.scanner = nil
		}).SetName("fiberws pong scanner")
	}
}

func (c *Conn) stopPongScanner() {
	if x := c.optional; x != nil && x.pings != nil && x.pings.scanner != nil {
		scanner := x.pings.scanner
		scanner.Cancel()
		_ = c.loop.Shield(scanner.Wait) // fails only after the grace period of Context.Close
	}
}
