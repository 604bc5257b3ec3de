package fiberws

import (
	"errors"
	"fmt"

	"github.com/gobwas/ws"
	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
)

const (
	// maxInactiveIntervals is the number of consecutive ping intervals without activity at
	// which the peer is disconnected. With 1, a delayed loop could miss a pong that had
	// arrived.
	maxInactiveIntervals = 2
	// backlogThreshold is the unsent byte count above which a ping counts as delayed by
	// earlier frames.
	backlogThreshold = 16 << 10
)

var errPingTimeout = fmt.Errorf("fiberws: the peer does not answer pings: %w", bartender.ErrTimeout)

// livenessState records the peer's activity since the last ping.
//
// Any input counts as activity. TCP acknowledgements count only while no pong can be expected,
// because a kernel still acknowledges for a hung process, and a proxy for a disconnected
// client.
type livenessState struct {
	bufferedBytes     uint32 // size of the incomplete frame in the input buffer at the last ping, modulo 2^32
	pingDelayed       bool   // the last ping was behind more than backlogThreshold bytes, or was not queued
	receivedFrame     bool   // a frame has been received since the last ping
	readPaused        bool   // c cannot read until the application calls Read or returns from a callback
	inactiveIntervals uint8  // consecutive ping intervals without activity
}

// checkLiveness runs at every ping interval. It sends a ping, and aborts c after
// maxInactiveIntervals.
func (c *Conn) checkLiveness() {
	l := &c.liveness
	unsent, buffered := c.netConn.Unsent(), uint32(c.netConn.Buffered())
	newlyAcked := max(c.ackOffset+c.netConn.PublishedBytes()-int64(unsent), 0)
	c.ackOffset -= newlyAcked
	receivedInput := l.receivedFrame || buffered != l.bufferedBytes
	hasAckProgress := (l.readPaused || l.pingDelayed) && newlyAcked > 0
	if receivedInput || hasAckProgress {
		l.inactiveIntervals = 0
	} else {
		l.inactiveIntervals++
	}
	err := c.queuePing(false)
	l.bufferedBytes = buffered
	l.receivedFrame = false
	l.pingDelayed = unsent > backlogThreshold || err != nil
	switch {
	case errors.Is(err, fibernet.ErrSlowSubscriber) || errors.Is(err, fibernet.ErrBufferLimit):
		_ = c.disconnect(err) // netConn was aborted, which also discarded its unread input
	case l.readPaused && err != nil && !errors.Is(err, fibernet.ErrFull):
		// The TCP connection has failed, but the messages and the close frame received before
		// that are still unread. c is closed when the last of them is read.
		c.err = errPingTimeout
		c.cancelAlarmAndScopes()
	case l.inactiveIntervals >= maxInactiveIntervals:
		_ = c.abortWithCause(errPingTimeout)
	}
}

// A pendingPong is the reply to a ping that arrived while the write queue was full. Only the
// latest is kept, as RFC 6455 allows, which bounds the memory for a peer that pings and never
// reads.
type pendingPong struct {
	payload  []byte
	isUnsent bool
}

// handlePing queues a pong. It never waits, because two peers with full write queues could
// then deadlock.
func (c *Conn) handlePing(payload []byte) {
	if c.optional == nil || c.optional.pendingPong == nil {
		err := c.queueFrame(byte(ws.OpPong), payload, false)
		if !errors.Is(err, fibernet.ErrFull) {
			return
		}
		c.ensureOptional().pendingPong = new(pendingPong)
		c.loop.Go(c.sendPendingPongs).SetName("fiberws pongs")
	}
	pong := c.optional.pendingPong
	pong.payload, pong.isUnsent = append(pong.payload[:0], payload...), true
}

func (c *Conn) sendPendingPongs() {
	for pong := c.optional.pendingPong; pong.isUnsent && c.state == stateOpen; {
		pong.isUnsent = false
		_ = c.queueFrame(byte(ws.OpPong), pong.payload, true) // the reader reports a failed connection
	}
	c.optional.pendingPong = nil
}
