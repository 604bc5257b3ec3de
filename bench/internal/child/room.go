package child

import (
	"net"
	"net/http"
	"sync"
)

// Members are the clients of a broadcast server that uses goroutines. They never leave: the process ends with the
// measurement.
type Members[T any] struct {
	mu      sync.RWMutex
	all     []T
	byTopic map[string][]T // with the flag Topics
}

// Add adds a member.
func (m *Members[T]) Add(member T) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if *Topics {
		if m.byTopic == nil {
			m.byTopic = map[string][]T{}
		}
		for _, topic := range ListTopics(len(m.all)) {
			m.byTopic[topic] = append(m.byTopic[topic], member)
		}
	}
	m.all = append(m.all, member)
}

// All returns the members so far, to be used without the lock.
func (m *Members[T]) All() []T {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.all
}

// FindRecipients returns the members that message is for, to be used without the lock.
func (m *Members[T]) FindRecipients(message []byte) []T {
	if !*Topics {
		return m.All()
	}
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.byTopic[string(ExtractTopic(message))]
}

// OutboxSize is the capacity of a member's channel: enough for every message that can be in flight.
const OutboxSize = 256

// Listen returns a listener that the harness has been told of.
func Listen() net.Listener {
	l, err := net.Listen("tcp", Addr)
	Check(err)
	Listening(l.Addr().String())
	return l
}

// OnNetHTTP returns a server that gives every request to handler.
func OnNetHTTP(handler http.HandlerFunc) func() error {
	return func() error { return http.Serve(Listen(), handler) }
}
