package fibernet

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"sync"
	"time"

	"github.com/bartender/bartender"
)

const (
	defaultMaxBacklog   = 64 << 20
	defaultStallTimeout = 10 * time.Second
	// maxCopiedMessageSize is the size of the largest message that is copied to each loop. The
	// loops share a larger one.
	maxCopiedMessageSize = 64 << 10
)

// A Hub sends each published message to the subscribers of its topic, on any number of
// loops. A subscriber gets exactly the messages that are published after its Subscribe, and
// all subscribers of a topic get them in the same order. Their write queues share the bytes.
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
	// is aborted with ErrSlowSubscriber.
	SkipMessages bool

	mu       sync.Mutex // also guards fields of hubLoop; never locked during a delivery
	topics   map[string]*hubTopic
	loops    map[*bartender.Context]*hubLoop
	sequence uint64 // the number of the latest message
}

// An Encoding selects one of the forms in which a protocol sends a message, such as
// compressed or not. It is less than EncodingCount.
type Encoding uint8

// EncodingCount is the number of Encodings.
const EncodingCount = 6

// A hubTopic is a topic that has subscribers. Hub.mu guards it.
type hubTopic struct {
	name            string
	groups          []*subscriberGroup // in order of creation, so that a simulation repeats
	subscriberCount int
}

func (h *Hub) maxBacklog() int             { return cmp.Or(h.MaxBacklog, defaultMaxBacklog) }
func (h *Hub) stallTimeout() time.Duration { return cmp.Or(h.StallTimeout, defaultStallTimeout) }

// Subscribe adds conn to the subscribers of topic, until Unsubscribe is called or conn is
// closed, half-closed or detached. Subscribing twice has no further effect. A subscription
// keeps conn's loop running, as Context.Hold does. On that loop it never waits or yields, so
// output that the caller queues next precedes every message.
func (h *Hub) Subscribe(conn *Conn, topic string) error { return h.SubscribeEncoded(conn, topic, 0) }

// SubscribeEncoded is Subscribe for a connection that needs the given encoding of the messages
// of PublishEncoded. It is for protocol packages.
func (h *Hub) SubscribeEncoded(conn *Conn, topic string, encoding Encoding) error {
	if conn == nil {
		return errors.New("fibernet: cannot subscribe a nil Conn")
	}
	return conn.sock.doOnLoop("subscribe", func() error {
		switch {
		case encoding >= EncodingCount:
			return fmt.Errorf("encoding %d is not less than EncodingCount", encoding)
		case h.MaxBacklog < 0 || h.StallTimeout < 0:
			return fmt.Errorf("a limit of the Hub is negative: MaxBacklog is %d and StallTimeout is %v", h.MaxBacklog, h.StallTimeout)
		}
		err := conn.checkOutputOpen()
		if err == nil {
			h.addSubscription(conn, topic, encoding)
		}
		return err
	})
}

func (h *Hub) addSubscription(conn *Conn, name string, encoding Encoding) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.topics == nil {
		h.topics, h.loops = map[string]*hubTopic{}, map[*bartender.Context]*hubLoop{}
	}
	loop := h.loops[conn.Context()]
	if loop == nil {
		loop = newHubLoop(h, conn.Context())
		h.loops[loop.context] = loop
	}
	topic := h.topics[name]
	if topic == nil {
		topic = &hubTopic{name: name}
		h.topics[name] = topic
	}
	key := subscriptionKey{conn, topic}
	if loop.subscriptions[key] != nil {
		return
	}
	s := &subscription{conn: conn, group: topic.ensureGroup(loop, encoding), startSequence: h.sequence}
	s.groupLink.Value, s.connLink.Value = s, s
	s.group.subscriptions.Push(&s.groupLink)
	conn.ensureSubscriber().subscriptions.Push(&s.connLink)
	loop.subscriptions[key] = s
	topic.subscriberCount++
}

func (t *hubTopic) ensureGroup(loop *hubLoop, encoding Encoding) *subscriberGroup {
	for _, g := range t.groups {
		if g.loop == loop && g.encoding == encoding {
			return g
		}
	}
	g := &subscriberGroup{topic: t, loop: loop, encoding: encoding}
	t.groups = append(t.groups, g)
	return g
}

// Unsubscribe removes conn from the subscribers of topic, if it is one. The messages that have
// already been published are still sent. On conn's loop it never waits or yields. In a fiber
// of another Context it panics with bartender.ErrWrongGoroutine.
func (h *Hub) Unsubscribe(conn *Conn, topic string) {
	conn.sock.mustDoOnLoop(func() {
		var s *subscription
		h.mu.Lock()
		if loop := h.loops[conn.Context()]; loop != nil {
			s = loop.subscriptions[subscriptionKey{conn, h.topics[topic]}]
		}
		h.mu.Unlock()
		if s != nil {
			s.group.loop.deliverPending()
			s.remove()
		}
	})
}

// SubscriberCount returns the number of subscribers of topic, on all loops. Any goroutine.
func (h *Hub) SubscriberCount(topic string) int {
	h.mu.Lock()
	defer h.mu.Unlock()
	if t := h.topics[topic]; t != nil {
		return t.subscriberCount
	}
	return 0
}

// Publish sends a copy of p to the subscribers of topic. Those on the caller's loop have it in
// their write queues when Publish returns. It never waits or yields.
//
// If another loop with subscribers of topic has yet to process 64 MiB of messages, or
// MaxBacklog if that is more, Publish sends p to no subscriber and returns ErrFull. Any
// goroutine, or a fiber of any Context.
func (h *Hub) Publish(topic string, p []byte) error {
	return h.PublishEncoded(topic, func(dst []byte, _ Encoding) []byte { return append(dst, p...) })
}

// PublishEncoded is Publish for a message that has several encodings. It calls encode once for
// each Encoding that a subscriber of topic needs, on the calling goroutine and with no lock
// held. encode appends the message to dst and returns the result, which then belongs to h. It
// is for protocol packages.
func (h *Hub) PublishEncoded(topic string, encode func(dst []byte, encoding Encoding) []byte) error {
	var m hubMessage
	defer m.recycleScratch()
	for {
		// Subscribers can be added while encode runs, so their encodings are checked again.
		missing, callerLoop, err := h.tryEnqueue(topic, &m)
		if missing == 0 {
			if callerLoop != nil {
				callerLoop.deliverPending()
			}
			return err
		}
		encoding := Encoding(bits.TrailingZeros(missing))
		e := &m[encoding]
		e.scratch = getBuffer(maxCopiedMessageSize)
		e.data = encode(e.scratch.data, encoding)
		if len(e.data) > maxCopiedMessageSize { // e.data does not alias e.scratch
			e.block = &sharedBlock{data: e.data}
		}
	}
}

// A hubMessage is a message that is being published, indexed by Encoding.
type hubMessage [EncodingCount]encodedMessage

type encodedMessage struct {
	data    []byte
	block   *sharedBlock // contains data if that exceeds maxCopiedMessageSize
	scratch *buffer      // nil until the message is encoded
}

func (m *hubMessage) recycleScratch() {
	for i := range m {
		if m[i].scratch != nil {
			m[i].scratch.recycle()
		}
	}
}

// tryEnqueue adds m to the inbox of every loop with subscribers of the topic, unless m lacks
// encodings that they need. missing is the bit set of those encodings. callerLoop is the one
// of these loops that the caller is on, if any; the others are sent a post.
func (h *Hub) tryEnqueue(name string, m *hubMessage) (missing uint, callerLoop *hubLoop, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	topic := h.topics[name]
	if topic == nil {
		return 0, nil, nil
	}
	for _, g := range topic.groups {
		if g.loop.context.OnLoop() {
			callerLoop = g.loop
		} else if g.loop.inbox.byteCount >= max(h.MaxBacklog, defaultMaxBacklog) {
			return 0, nil, ErrFull
		}
		if m[g.encoding].scratch == nil {
			missing |= 1 << g.encoding
		}
	}
	if missing != 0 {
		return missing, nil, nil
	}
	h.sequence++
	for _, g := range topic.groups {
		g.loop.inbox.push(g, h.sequence, &m[g.encoding])
		if g.loop != callerLoop {
			g.loop.postDelivery()
		}
	}
	return 0, callerLoop, nil
}
