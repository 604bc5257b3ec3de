package main

import "fmt"

// maxHeldBytes is the size of a client's held replies above which it waits for the log.
const maxHeldBytes = 64 << 10

// lookupEntry returns the entry for key or nil, and makes the later replies depend on it.
func (c *client) lookupEntry(key []byte) *entry {
	e := c.entries[string(key)]
	switch {
	case c.log == nil:
	case e == nil:
		c.requiredSequence = max(c.requiredSequence, c.log.deleteSequence)
	default:
		c.requiredSequence = max(c.requiredSequence, e.logState.sequence)
	}
	return e
}

// requireAllChanges makes the later replies depend on every change so far.
func (c *client) requireAllChanges() {
	if c.log != nil {
		c.requiredSequence = c.log.lastSequence
	}
}

// reply queues one reply, or holds it if it depends on a change that is not durable yet. It is
// one call of Queue, so a published message cannot be interleaved with it.
func (c *client) reply(parts ...[]byte) error {
	if c.log == nil || len(c.heldReplies) == 0 && c.requiredSequence <= c.log.durableSequence {
		return c.conn.Queue(parts...)
	}
	for _, part := range parts {
		c.heldReplies = append(c.heldReplies, part...)
	}
	if len(c.heldReplies) > maxHeldBytes {
		return c.releaseReplies()
	}
	return nil
}

// releaseReplies waits until the changes that the held replies depend on are durable, and queues
// the replies.
func (c *client) releaseReplies() error {
	if len(c.heldReplies) == 0 {
		return nil
	}
	if err := c.log.waitUntilDurable(c.requiredSequence); err != nil {
		return err
	}
	replies := c.heldReplies
	c.heldReplies = replies[:0]
	if cap(replies) > 1<<10 {
		c.heldReplies = nil // an idle client retains no large buffer
	}
	return c.conn.Queue(replies)
}

func (c *client) replyInteger(n int64) error {
	return c.reply(appendHeader(make([]byte, 0, 24), ':', n))
}

func (c *client) replyBulk(s []byte) error {
	return c.reply(appendHeader(make([]byte, 0, 24), '$', int64(len(s))), s, crlf)
}

// replyError queues an error reply. Format text from a client with %q, which escapes line
// breaks.
func (c *client) replyError(format string, args ...any) error {
	return c.reply(fmt.Appendf(nil, "-"+format+"\r\n", args...))
}
