package fibernet

import (
	"fmt"
	"time"
	"unsafe"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/list"
)

// Delivery.
//
// Publish numbers a message and appends it to the inbox of each loop, all under Hub.mu, so the
// loops agree on the order. A loop takes its whole inbox at once. It appends each small message
// to the open sharedBlock of its subscriberGroup, where consecutive messages are contiguous.
// So for each subscriber, a delivery usually only extends the last buffer of its write queue.
const (
	// maxHubBlockSize is the capacity of the largest block of small messages.
	maxHubBlockSize = 1 << 20
	// maxRetainedInboxBytes is the byteCount of the largest hubInbox whose arrays are reused.
	maxRetainedInboxBytes = 1 << 20
)

// A hubLoop is the state of a Hub for one loop that has subscribers.
type hubLoop struct {
	hub         *Hub
	context     *bartender.Context
	releaseHold func()
	onPost      func() // the method value handlePost, allocated once

	// Hub.mu guards these three.
	subscriptions map[subscriptionKey]*subscription
	inbox         hubInbox
	posted        bool // a call of onPost is pending

	// Only the loop accesses these two.
	batch      hubInbox // the messages that are being delivered
	delivering bool
}

func newHubLoop(h *Hub, c *bartender.Context) *hubLoop {
	l := &hubLoop{hub: h, context: c, releaseHold: c.Hold(), subscriptions: map[subscriptionKey]*subscription{}}
	l.onPost = l.handlePost
	return l
}

// A hubInbox contains messages that a loop has yet to deliver.
type hubInbox struct {
	entries   []inboxEntry
	data      []byte // the messages that have no block, concatenated
	byteCount int
}

type inboxEntry struct {
	group    *subscriberGroup
	sequence uint64
	size     int
	block    *sharedBlock // nil if the message is in hubInbox.data
}

func (in *hubInbox) push(g *subscriberGroup, sequence uint64, m *encodedMessage) {
	if len(m.data) == 0 {
		return
	}
	in.entries = append(in.entries, inboxEntry{g, sequence, len(m.data), m.block})
	if m.block == nil {
		in.data = append(in.data, m.data...)
	}
	in.byteCount += max(len(m.data), int(unsafe.Sizeof(inboxEntry{})))
}

func (in *hubInbox) reset() {
	if in.byteCount > maxRetainedInboxBytes {
		*in = hubInbox{}
	}
	clear(in.entries)
	*in = hubInbox{entries: in.entries[:0], data: in.data[:0]}
}

// postDelivery makes the loop call deliverPending. The caller has locked Hub.mu. Post fails
// only if the Context is closing; closing each subscriber then calls deliverPending.
func (l *hubLoop) postDelivery() {
	if !l.posted {
		l.posted = l.context.Post(l.onPost) == nil
	}
}

func (l *hubLoop) handlePost() {
	l.hub.mu.Lock()
	l.posted = false
	l.hub.mu.Unlock()
	l.deliverPending()
}

// deliverPending moves the messages in the inbox to the write queues of their subscribers.
func (l *hubLoop) deliverPending() {
	l.hub.mu.Lock()
	if l.delivering { // a log handler has called the Hub
		l.postDelivery()
		l.hub.mu.Unlock()
		return
	}
	l.inbox, l.batch = l.batch, l.inbox
	l.hub.mu.Unlock()
	l.delivering = true
	data := l.batch.data
	for _, e := range l.batch.entries {
		block := e.block
		if block == nil {
			block = e.group.appendMessage(data[:e.size])
			data = data[e.size:]
		}
		e.group.deliver(e.sequence, block, len(block.data)-e.size)
	}
	l.batch.reset()
	l.delivering = false
}

// A subscriberGroup is the subscribers of a topic that have the same loop and Encoding. Only
// that loop accesses the fields that change.
type subscriberGroup struct {
	topic         *hubTopic
	loop          *hubLoop
	encoding      Encoding
	subscriptions list.List[*subscription]
	openBlock     *sharedBlock // has no storage once every queue has sent it
	burstBytes    int          // appended since openBlock last had no storage
}

// appendMessage copies p to the end of a block, and returns that block. The size of a new
// block is that of the previous burst, or of the current one so far.
func (g *subscriberGroup) appendMessage(p []byte) *sharedBlock {
	b := g.openBlock
	if b != nil && b.storage == nil {
		b.allocate(max(len(p), min(g.burstBytes, maxBatchBytes)))
		g.burstBytes = 0
	} else if b == nil || cap(b.data)-len(b.data) < len(p) {
		b = new(sharedBlock)
		b.allocate(max(len(p), g.burstBytes))
		g.openBlock = b
	}
	g.burstBytes = min(g.burstBytes+len(p), maxHubBlockSize)
	b.data = append(b.data, p...)
	return b
}

// deliver queues the message block.data[start:] on the connections that subscribed before it
// was published.
func (g *subscriberGroup) deliver(sequence uint64, block *sharedBlock, start int) {
	block.retain(nil) // a subscriber can send its reference before the next one has any
	defer block.release()
	h, end := g.loop.hub, len(block.data)
	size, uncheckedBytes := end-start, min(h.maxBacklog(), maxBatchBytes)
	for s := range g.subscriptions.All {
		c, x := s.conn, s.conn.sock.optional
		if sequence <= s.startSequence || c.sock.firstError(dirWrite) != nil {
			continue
		}
		isBehind := c.out.stalled || c.out.queuedBytes+size > min(uncheckedBytes, x.highWater)
		if isBehind && !c.admitMessage(h) {
			continue
		}
		b := c.appendShared(block, start, end)
		x.subscriber.publishedBytes += int64(size)
		c.scheduleFlush()
		if isBehind {
			b.oversize = b.oversize || size > x.highWater
			x.subscriber.backlogHub = h
			c.startTimerIfStalled()
		}
	}
}

// admitMessage sends what it can of c's queue, and reports whether h may add a message to it.
// It aborts c if that is too slow and h does not skip messages.
func (c *Conn) admitMessage(h *Hub) bool {
	if c.isMoving() {
		return true // c has no descriptor to write to or reset, and needs the message if the move fails
	}
	if !c.out.stalled {
		c.flush()
	}
	if h.SkipMessages && (c.out.queuedBytes >= h.maxBacklog() || c.isStalledFor(h.stallTimeout())) {
		return false
	}
	if c.out.queuedBytes >= h.maxBacklog() {
		c.retryStalledWrite() // the poller has not run since the burst began
	}
	if c.out.queuedBytes >= h.maxBacklog() {
		c.abort(fmt.Errorf("%w: %d bytes are queued, and Hub.MaxBacklog is %d", ErrSlowSubscriber, c.out.queuedBytes, h.maxBacklog()))
		return false
	}
	return c.sock.firstError(dirWrite) == nil
}

// isStalledFor reports whether c is above its high-water mark and has sent nothing for timeout.
func (c *Conn) isStalledFor(timeout time.Duration) bool {
	timer := c.activeProgressTimer()
	return timer != nil && c.aboveHighWater() && c.sock.loop().Now().Sub(timer.lastProgress) >= timeout
}
