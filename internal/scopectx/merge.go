package scopectx

import "context"

// A mergedContext is the result of Merge.
type mergedContext struct {
	*Context // provides the deadline and the cancellation
	other    context.Context
	values   *Values
}

// Merge returns a context that has the values of other and then those of c, has the earlier of
// their deadlines, and is done when either is. Calls on one c must not be concurrent.
func (c *Context) Merge(other context.Context) context.Context {
	return &mergedContext{Context: c.joinCancellation(other), other: other, values: c.values.With(other)}
}

func (m *mergedContext) Value(key any) any {
	if value := m.values.lookup(key); value != nil {
		return value
	}
	return m.other.Value(key) // m.values hides the key with which context.Cause finds the cause of other
}

// Err checks other directly, because context.AfterFunc reports its cancellation asynchronously.
func (m *mergedContext) Err() error {
	if err := m.other.Err(); err != nil && m.Context.Err() == nil {
		m.Cancel(err)
	}
	return m.Context.Err()
}

// joinCancellation returns a Context that is done when c or other is. It stays registered with
// both until then, so it is cached: repeated calls with long-lived contexts use constant memory.
func (c *Context) joinCancellation(other context.Context) *Context {
	done := other.Done()
	if done == nil || done == c.Done() {
		return c
	}
	c.mu.Lock()
	joined := c.joined[done]
	c.mu.Unlock()
	if joined != nil {
		return joined
	}
	joined = New(nil, c.deadline)
	if deadline, ok := other.Deadline(); ok && (c.deadline.IsZero() || deadline.Before(c.deadline)) {
		joined.deadline = deadline
	}
	c.mu.Lock()
	if c.joined == nil {
		c.joined = map[<-chan struct{}]*Context{}
	}
	c.joined[done] = joined
	c.mu.Unlock()
	stopWatchingSelf := c.AfterFunc(func() { joined.Cancel(c.Err()) })
	stopWatchingOther := context.AfterFunc(other, func() { joined.Cancel(other.Err()) })
	joined.AfterFunc(func() {
		stopWatchingSelf()
		stopWatchingOther()
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.joined, done)
	})
	return joined
}
