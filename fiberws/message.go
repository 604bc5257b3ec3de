package fiberws

import (
	"bytes"
	"fmt"
	"sync"

	"github.com/bartender/bartender/fibernet"
)

// A messageAssembly is the state of the message that is being received. Its bytes are copied to
// Conn.messageBuf if it is fragmented or compressed, or if Read will return it.
type messageAssembly struct {
	partialRuneBytes uint8 // length of the incomplete rune at the end of messageBuf; the bytes before it are valid UTF-8
	messageType      Type  // zero unless a continuation frame is expected
	isDeflated       bool  // messageBuf contains compressed bytes
}

// releaseMessage returns the buffer of a delivered message to bufferPool.
func (c *Conn) releaseMessage() {
	if c.messageBuf != nil && c.assembly.messageType == 0 {
		putBuffer(c.messageBuf)
		c.discardMessage()
		c.netConn.SetHeld(0)
	}
}

// discardMessage forgets the message. The buffer is not returned to bufferPool, because the
// application may still reference it.
func (c *Conn) discardMessage() { c.messageBuf, c.assembly = nil, messageAssembly{} }

// appendToMessage appends payload to c.messageBuf, and returns the message so far.
func (c *Conn) appendToMessage(payload []byte) []byte {
	if c.messageBuf == nil {
		c.messageBuf = getBuffer()
	}
	c.messageBuf.Write(payload)
	c.netConn.SetHeld(c.messageBuf.Cap())
	n := c.messageBuf.Len()
	return c.messageBuf.Bytes()[:n:n]
}

// inflateAssembly replaces the complete, compressed payload in c.messageBuf with the message, and
// returns that. After an error c is closed.
func (c *Conn) inflateAssembly() ([]byte, error) {
	payload, message := c.messageBuf, getBuffer()
	err := inflateMessage(message, payload, c.maxMessageBytes)
	putBuffer(payload)
	c.messageBuf, c.assembly.isDeflated = message, false
	switch {
	case err == fibernet.ErrTooLong:
		return nil, c.closeWithTooLong()
	case err != nil:
		return nil, c.closeWithProtocolError(CloseInvalidData, fmt.Errorf("invalid compressed message: %w", err))
	}
	return c.appendToMessage(nil), nil
}

// bufferPool is shared by all connections. A connection has a buffer only while it contains a
// message.
var bufferPool = sync.Pool{New: func() any { return new(bytes.Buffer) }}

// smallBufferSize is the capacity up to which putBuffer pools a buffer regardless of its
// length.
const smallBufferSize = 4 << 10

func getBuffer() *bytes.Buffer { return bufferPool.Get().(*bytes.Buffer) }

// putBuffer returns b to bufferPool, unless it is large and less than a quarter full, so that
// small messages do not retain large buffers.
func putBuffer(b *bytes.Buffer) {
	if b.Cap() <= smallBufferSize || b.Len() >= b.Cap()/4 {
		b.Reset()
		bufferPool.Put(b)
	}
}
