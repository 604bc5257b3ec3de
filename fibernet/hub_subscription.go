package fibernet

import (
	"slices"

	"github.com/bartender/bartender/internal/list"
)

// A subscription is a Conn's membership of a topic. It belongs to the Conn's loop.
type subscription struct {
	conn          *Conn
	startSequence uint64 // Hub.sequence at the call of Subscribe
	groupLink     list.Link[*subscription]
	connLink      list.Link[*subscription]
	group         *subscriberGroup
}

type subscriptionKey struct {
	conn  *Conn
	topic *hubTopic
}

// remove ends s, and deletes its group, topic and hubLoop if it was their last subscription.
// It does nothing if s has already ended.
func (s *subscription) remove() {
	if !s.connLink.Linked() {
		return
	}
	g := s.group
	h, topic, loop := g.loop.hub, g.topic, g.loop
	s.conn.subscriber().subscriptions.Remove(&s.connLink)
	g.subscriptions.Remove(&s.groupLink)
	h.mu.Lock()
	defer h.mu.Unlock()
	if g.subscriptions.Front() == nil {
		topic.groups = slices.DeleteFunc(topic.groups, func(other *subscriberGroup) bool { return other == g })
	}
	topic.subscriberCount--
	if topic.subscriberCount == 0 {
		delete(h.topics, topic.name)
	}
	delete(loop.subscriptions, subscriptionKey{s.conn, topic})
	if len(loop.subscriptions) == 0 {
		delete(h.loops, loop.context)
		loop.releaseHold()
	}
}

// subscriberState is the state of a Conn that has subscribed to a Hub.
type subscriberState struct {
	subscriptions  list.List[*subscription]
	publishedBytes int64
	backlogHub     *Hub // the last Hub that added to a backlog; nil once the queue has been sent
}

// subscriber returns nil if c has never subscribed.
func (c *Conn) subscriber() *subscriberState {
	if c.sock.optional == nil {
		return nil
	}
	return c.sock.optional.subscriber
}

func (c *Conn) ensureSubscriber() *subscriberState {
	if c.subscriber() == nil {
		c.sock.ensureOptional().subscriber = new(subscriberState)
	}
	return c.subscriber()
}

// backlogHub returns the Hub whose StallTimeout applies to c, or nil.
func (c *Conn) backlogHub() *Hub {
	if s := c.subscriber(); s != nil && c.aboveHighWater() {
		return s.backlogHub
	}
	return nil
}

// UnsubscribeAll is Hub.Unsubscribe for all of c's topics, in every Hub.
func (c *Conn) UnsubscribeAll() {
	c.sock.mustDoOnLoop(func() {
		c.receivePublished()
		c.removeSubscriptions()
	})
}

// receivePublished queues the messages for c that other goroutines have published. That can
// abort c.
func (c *Conn) receivePublished() {
	if c.subscriber() == nil {
		return
	}
	loops := make([]*hubLoop, 0, 2)
	for s := range c.subscriber().subscriptions.All {
		if len(loops) == 0 || loops[len(loops)-1] != s.group.loop {
			loops = append(loops, s.group.loop)
		}
	}
	for _, l := range loops {
		l.deliverPending()
	}
}

func (c *Conn) removeSubscriptions() {
	if c.subscriber() != nil {
		for s := range c.subscriber().subscriptions.All {
			s.remove()
		}
	}
}

// PublishedBytes returns the total number of bytes that Hubs have queued on c. It is for
// protocol packages that compare their output with Unsent.
func (c *Conn) PublishedBytes() (n int64) {
	c.sock.mustDoOnLoop(func() {
		if s := c.subscriber(); s != nil {
			n = s.publishedBytes
		}
	})
	return n
}
