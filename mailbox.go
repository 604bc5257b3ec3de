package bartender

import (
	"sync"
	"sync/atomic"

	"github.com/bartender/bartender/internal/clock"
	"github.com/bartender/bartender/internal/list"
	"github.com/bartender/bartender/internal/sys"
)

// A message is a request from another goroutine to the loop.
type message interface {
	// deliver is called on the loop.
	deliver()
}

// funcMessage is the message that calls a function.
type funcMessage func()

func (fn funcMessage) deliver() { fn() }

// A mailbox queues messages for the loop.
//
// A sender sets notified and then reads sleeping; the loop sets sleeping and then
// reads notified. So one of them sees the other, and only the first sender
// after beginSleep calls poller.Wake.
type mailbox struct {
	mu          sync.Mutex // guards the next three
	poller      sys.Poller // nil once the Context has closed
	incoming    list.Ring[message]
	rejectPosts bool // the Context is closing, so post fails

	notified      atomic.Bool
	sleeping      atomic.Bool // the loop waits in the poller, or is not in a run
	stopRequested atomic.Bool
	holdCount     atomic.Int64
	doneChannels  *sync.Pool

	// Only the loop accesses these two.
	batch         list.Ring[message] // moved from incoming, and not yet delivered
	wokeGoroutine bool               // this turn may have made a goroutine runnable
}

// Post runs fn on the loop soon, as a callback. Each goroutine's posts run in
// order. It never waits and sets no limit; Call, CallOn and Send give
// backpressure. Once Close has begun it returns ErrClosed, unless shielded
// clean-up is going on, and what it has accepted still runs. Any goroutine.
func (c *Context) Post(fn func()) error {
	if fn == nil {
		return errNilFunc
	}
	return c.mailbox.post(funcMessage(fn))
}

// Stop makes Run return at the end of the current turn. If the loop is not
// running, it stops the next run. Any goroutine.
func (c *Context) Stop() {
	c.mailbox.stopRequested.Store(true)
	c.mailbox.send(nil)
}

// Hold keeps Run from returning for lack of work, and from reporting a
// deadlock, until release is called. Take one while posts or calls may come.
// Calling release again does nothing. Any goroutine, for both.
func (c *Context) Hold() (release func()) {
	c.mailbox.addHold()
	return sync.OnceFunc(c.mailbox.releaseHold)
}

func (m *mailbox) init(poller sys.Poller) {
	m.poller, m.doneChannels = poller, newDoneChannelPool()
	m.sleeping.Store(true)
}

func (m *mailbox) post(msg message) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.rejectPosts {
		return ErrClosed
	}
	m.push(msg)
	return nil
}

// send is post for messages that Close must not reject. With nil it
// only wakes the loop.
func (m *mailbox) send(msg message) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.poller != nil {
		m.push(msg)
	}
}

func (m *mailbox) push(msg message) {
	if msg != nil {
		m.incoming.Push(msg)
	}
	if m.notified.Load() {
		return
	}
	m.notified.Store(true)
	if m.sleeping.Load() {
		m.poller.Wake()
	}
}

func (m *mailbox) addHold() { m.holdCount.Add(1) }

func (m *mailbox) releaseHold() {
	remaining := m.holdCount.Add(-1)
	if remaining == 0 {
		m.send(nil)
	}
}

func (m *mailbox) pollFD() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.poller == nil {
		return -1
	}
	return m.poller.Descriptor()
}

// The remaining methods are for the loop.

// releaseHoldOnLoop is releaseHold without a wake-up.
func (m *mailbox) releaseHoldOnLoop() { m.holdCount.Add(-1) }

// hasWork reports whether deliverMessages has work.
func (m *mailbox) hasWork() bool { return m.batch.Len() > 0 || m.notified.Load() }

// hasMessages reports whether a message has yet to be delivered.
func (m *mailbox) hasMessages() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.batch.Len() > 0 || m.incoming.Len() > 0
}

func (m *mailbox) consumeStop() bool { return m.stopRequested.Load() && m.stopRequested.Swap(false) }

// beginSleep makes senders wake the poller until endSleep. It reports false if a
// message has come already.
func (m *mailbox) beginSleep() bool {
	m.sleeping.Store(true)
	return !m.notified.Load()
}

func (m *mailbox) endSleep() { m.sleeping.Store(false) }

// deliverMessages delivers the messages that have arrived, within the limits of a phase.
func (m *mailbox) deliverMessages(slice *clock.TimeSlice, turnStart clock.Instant) {
	if !m.hasWork() {
		return
	}
	if m.batch.Len() == 0 {
		m.mu.Lock()
		m.batch, m.incoming = m.incoming, m.batch
		m.notified.Store(false)
		m.mu.Unlock()
	}
	m.wokeGoroutine = true
	slice.Begin(turnStart)
	for range min(m.batch.Len(), maxPhaseSteps) {
		m.batch.Pop().deliver()
		if slice.CountStep() && slice.Expired() {
			break
		}
	}
	m.batch.Trim()
}

// endRun makes PollFD readable for any pending or later message.
func (m *mailbox) endRun() {
	canSleep := m.beginSleep()
	if !canSleep && m.poller != nil {
		m.poller.Wake()
	}
}

func (m *mailbox) setRejectPosts(reject bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.rejectPosts = reject
}

// close drops the reference to the poller, and returns the messages that were not delivered.
func (m *mailbox) close() (undelivered []message) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.poller = nil
	for _, queue := range []*list.Ring[message]{&m.batch, &m.incoming} {
		for queue.Len() > 0 {
			undelivered = append(undelivered, queue.Pop())
		}
	}
	return undelivered
}
