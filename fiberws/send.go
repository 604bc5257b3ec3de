package fiberws

import (
	"bytes"
	"context"
	"fmt"

	"github.com/gobwas/ws"
	"github.com/bartender/bartender/internal/misuse"
)

// Send copies a message into the write queue, which is written by the end of the turn. It
// queues the whole message before any other fiber runs, and then waits while the queue is
// above its high-water mark, or less if the server is short of buffer memory. If that wait is
// cancelled, the message stays queued. It rejects Text that is not valid UTF-8, for which the
// peer would close the connection. Can wait.
func (c *Conn) Send(t Type, p []byte) error { return c.sendMessage(t, p, true) }

// TrySend is Send for broadcasts and callbacks. It never waits: if the message would take the
// queue above its high-water mark, it queues nothing and returns fibernet.ErrFull. One
// message that is larger than the mark is not counted. A Hub is safer for broadcasts.
func (c *Conn) TrySend(t Type, p []byte) error { return c.sendMessage(t, p, false) }

func (c *Conn) sendMessage(t Type, p []byte, wait bool) error {
	switch {
	case !c.loop.OnLoop():
		return c.sendFromGoroutine(t, bytes.Clone(p), wait) // the copy lets callers on the loop keep p on the stack
	case c.state != stateOpen:
		return c.err
	}
	if err := validateMessage(t, p); err != nil {
		return err
	}
	var err error
	if deflated := deflateMessage(p, c.windowBits); deflated != nil {
		err = c.queueFrame(byte(t)|deflateBit, deflated.Bytes(), wait)
		putBuffer(deflated)
	} else {
		err = c.queueFrame(byte(t), p, wait)
	}
	if err != nil && c.state != stateOpen {
		return c.err
	}
	return err
}

func validateMessage(t Type, p []byte) error {
	switch {
	case t != Text && t != Binary:
		return fmt.Errorf("fiberws: cannot send: message type %v is neither Text nor Binary", t)
	case t == Text && !isValidUTF8(p):
		return fmt.Errorf("fiberws: cannot send: %w", errInvalidText)
	}
	return nil
}

func (c *Conn) sendFromGoroutine(t Type, p []byte, wait bool) error {
	send := func() error { return c.sendMessage(t, p, wait) }
	if wait {
		return c.loop.Call(context.Background(), send)
	}
	err := c.loop.Do(send)
	misuse.LogWrongLoop(c.loop, "fiberws.Conn.TrySend", err)
	return err
}

// queueFrame queues one final frame. opBits is as for appendHeader.
func (c *Conn) queueFrame(opBits byte, payload []byte, wait bool) error {
	if c.isClient {
		frame := getBuffer()
		writeMaskedFrame(frame, opBits, payload)
		err := c.queueParts(frame.Len(), wait, frame.Bytes())
		putBuffer(frame)
		return err
	}
	header := appendHeader(make([]byte, 0, ws.MaxHeaderSize), opBits, len(payload))
	return c.queueParts(len(header)+len(payload), wait, header, payload)
}

// queueParts queues the parts of one frame on netConn. size is their total length.
func (c *Conn) queueParts(size int, wait bool, parts ...[]byte) error {
	if !wait {
		err := c.netConn.TryQueue(parts...)
		if err == nil {
			c.ackOffset += int64(size)
		}
		return err
	}
	if err := c.loop.Err(); err != nil {
		return err // Queue would fail without queueing, so do not count size
	}
	c.ackOffset += int64(size)
	return c.netConn.Queue(parts...)
}
