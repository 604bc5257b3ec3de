package fiberws

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/gobwas/ws"
	"github.com/bartender/bartender/fibernet"
)

// A Hub sends each published message to the subscribers of its topic, on any number of
// loops. A subscriber gets exactly the messages that are published after its Subscribe, and
// all subscribers of a topic get them in the same order. A message is validated, compressed
// and framed once, and the write queues share its bytes.
//
// The zero value is ready to use. Do not copy a Hub or change its fields after its first use.
type Hub struct {
	// MaxBacklog is the number of queued bytes at which a subscriber is too slow, 64 MiB by
	// default.
	MaxBacklog int
	// StallTimeout is how long a subscriber whose queue is above its high-water mark may accept
	// no output before it is too slow, 10 s by default.
	StallTimeout time.Duration
	// SkipMessages makes a subscriber miss whole messages while it is too slow. By default it
	// is aborted with fibernet.ErrSlowSubscriber.
	SkipMessages bool

	initOnce sync.Once
	netHub   fibernet.Hub
}

// A fibernet.Encoding is twice an index of hubWindows, plus encodingMasked if it applies.
//
// encodingMasked is for connections from Dial. They share one masking key for each message. That
// key is random and is chosen after the payload, as RFC 6455, section 10.3 requires.
const encodingMasked fibernet.Encoding = 1

// hubWindows are the windows that a Hub compresses with. All peers that limit the window share
// the smallest, so that they cannot multiply the cost of a Publish.
var hubWindows = [...]windowBits{0, minWindowBits, maxWindowBits}

// hubEncoding returns the form of the frames that a Hub sends on c.
func (c *Conn) hubEncoding() (encoding fibernet.Encoding) {
	for i, bits := range hubWindows {
		if bits <= c.windowBits {
			encoding = fibernet.Encoding(2 * i)
		}
	}
	if c.isClient {
		encoding |= encodingMasked
	}
	return encoding
}

// Subscribe adds conn to the subscribers of topic, until Unsubscribe is called or conn begins
// to close. Subscribing twice has no further effect. On conn's loop it never waits or yields,
// so a history that the caller sends next with TrySend precedes every published message.
func (h *Hub) Subscribe(conn *Conn, topic string) error {
	if conn == nil {
		return errors.New("fiberws: cannot subscribe a nil Conn")
	}
	h.initOnce.Do(func() {
		h.netHub.MaxBacklog, h.netHub.StallTimeout, h.netHub.SkipMessages = h.MaxBacklog, h.StallTimeout, h.SkipMessages
	})
	return conn.loop.Do(func() error {
		if conn.state != stateOpen {
			return conn.err
		}
		return h.netHub.SubscribeEncoded(conn.netConn, topic, conn.hubEncoding())
	})
}

// Unsubscribe removes conn from the subscribers of topic, if it is one. The messages that have
// already been published are still sent. On conn's loop it never waits or yields. In a fiber
// of another Context it panics with bartender.ErrWrongGoroutine.
func (h *Hub) Unsubscribe(conn *Conn, topic string) { h.netHub.Unsubscribe(conn.netConn, topic) }

// SubscriberCount returns the number of subscribers of topic, on all loops. Any goroutine.
func (h *Hub) SubscriberCount(topic string) int { return h.netHub.SubscriberCount(topic) }

// Publish sends a copy of a message to the subscribers of topic. Those on the caller's loop
// have it in their write queues when Publish returns. It never waits or yields. It rejects
// Text that is not valid UTF-8.
//
// If another loop with subscribers of topic has yet to process 64 MiB of messages, or
// MaxBacklog if that is more, Publish sends nothing and returns fibernet.ErrFull. Any
// goroutine, or a fiber of any Context.
func (h *Hub) Publish(topic string, t Type, p []byte) error {
	if err := validateMessage(t, p); err != nil {
		return err
	}
	return h.netHub.PublishEncoded(topic, func(dst []byte, encoding fibernet.Encoding) []byte {
		if deflated := deflateMessage(p, hubWindows[encoding/2]); deflated != nil {
			defer putBuffer(deflated)
			return appendHubFrame(dst, byte(t)|deflateBit, deflated.Bytes(), encoding)
		}
		return appendHubFrame(dst, byte(t), p, encoding)
	})
}

// appendHubFrame appends a final frame with the given encoding to dst. opBits is as for
// appendHeader.
func appendHubFrame(dst []byte, opBits byte, payload []byte, encoding fibernet.Encoding) []byte {
	if encoding&encodingMasked == 0 {
		return append(appendHeader(slices.Grow(dst, ws.MaxHeaderSize+len(payload)), opBits, len(payload)), payload...)
	}
	frame := getBuffer()
	defer putBuffer(frame)
	writeMaskedFrame(frame, opBits, payload)
	return append(dst, frame.Bytes()...)
}
