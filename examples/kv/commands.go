package main

import (
	"bytes"
	"container/list"
	"errors"
	"io"
	"math"
	"strconv"
	"time"

	"github.com/bartender/bartender"
)

const (
	wrongTypeMessage  = "WRONGTYPE Operation against a key holding the wrong kind of value"
	notIntegerMessage = "ERR value is not an integer or out of range"

	// maxBacklog is the number of unsent bytes above which a subscriber is disconnected.
	maxBacklog = 8 << 20
)

// runCommand executes one command and queues its reply. An error closes the connection.
func (c *client) runCommand(args [][]byte) error {
	if len(args) == 0 {
		return nil
	}
	name := make([]byte, 0, 16)
	for _, b := range args[0][:min(len(args[0]), cap(name))] {
		if 'A' <= b && b <= 'Z' {
			b += 'a' - 'A'
		}
		name = append(name, b)
	}
	var command func(*client, [][]byte) error
	var minArgCount, maxArgCount int // bounds on the number of arguments
	var allowedWhileSubscribed bool
	switch string(name) {
	case "get":
		command, minArgCount, maxArgCount = (*client).handleGet, 1, 1
	case "set":
		command, minArgCount, maxArgCount = (*client).handleSet, 2, maxArgs
	case "del":
		command, minArgCount, maxArgCount = (*client).handleDel, 1, maxArgs
	case "incr":
		command, minArgCount, maxArgCount = (*client).handleIncr, 1, 1
	case "expire":
		command, minArgCount, maxArgCount = (*client).handleExpire, 2, 2
	case "lpush":
		command, minArgCount, maxArgCount = (*client).handleLPush, 2, maxArgs
	case "blpop":
		command, minArgCount, maxArgCount = (*client).handleBLPop, 2, maxArgs
	case "publish":
		command, minArgCount, maxArgCount = (*client).handlePublish, 2, 2
	case "subscribe":
		command, minArgCount, maxArgCount, allowedWhileSubscribed = (*client).handleSubscribe, 1, maxArgs, true
	case "ping":
		command, minArgCount, maxArgCount, allowedWhileSubscribed = (*client).handlePing, 0, 1, true
	case "echo":
		command, minArgCount, maxArgCount = (*client).handleEcho, 1, 1
	case "quit":
		return errors.Join(c.reply(okReply), io.EOF)
	case "post", "host:":
		return errors.New("HTTP request") // otherwise any web page could send commands in a form
	default:
		return c.replyError("ERR unknown command %.64q", args[0])
	}
	if n := len(args) - 1; n < minArgCount || n > maxArgCount {
		return c.replyError("ERR wrong number of arguments for '%s' command", string(name))
	}
	if c.channels != nil && !allowedWhileSubscribed {
		return c.replyError("ERR Can't execute '%s': a subscriber may only SUBSCRIBE, PING and QUIT", string(name))
	}
	return command(c, args[1:])
}

func (c *client) handlePing(args [][]byte) error {
	switch {
	case c.channels != nil:
		return c.reply(encodeArray(2, []byte("pong"), bytes.Join(args, nil)))
	case len(args) == 1:
		return c.replyBulk(args[0])
	}
	return c.reply(pongReply)
}

func (c *client) handleEcho(args [][]byte) error { return c.replyBulk(args[0]) }

func (c *client) handleGet(args [][]byte) error {
	switch e := c.lookupEntry(args[0]); {
	case e == nil:
		return c.reply(nilStringReply)
	case e.items != nil:
		return c.replyError(wrongTypeMessage)
	default:
		return c.replyBulk(e.value)
	}
}

func (c *client) handleSet(args [][]byte) error {
	var ttl time.Duration
	if options := args[2:]; len(options) > 0 {
		unit := expiryUnits[string(bytes.ToLower(options[0]))]
		if unit == 0 || len(options) != 2 {
			return c.replyError("ERR syntax error")
		}
		n, ok := parseInt(options[1])
		if !ok {
			return c.replyError(notIntegerMessage)
		}
		ttl = clampDuration(n, unit)
		if ttl == 0 {
			return c.replyError("ERR invalid expire time in 'set' command")
		}
	}
	e := c.getOrCreateEntry(args[0])
	e.setValue(args[1])
	c.setExpiry(args[0], e, ttl)
	c.logValue(args[0], e)
	c.requireAllChanges()
	return c.reply(okReply)
}

func (c *client) handleDel(keys [][]byte) error {
	var n int64
	for _, key := range keys {
		if e := c.lookupEntry(key); e != nil {
			c.removeEntry(key, e)
			c.requireAllChanges()
			n++
		}
	}
	return c.replyInteger(n)
}

func (c *client) handleIncr(args [][]byte) error {
	n, ok := int64(0), true
	if e := c.lookupEntry(args[0]); e != nil {
		if e.items != nil {
			return c.replyError(wrongTypeMessage)
		}
		n, ok = parseInt(e.value)
	}
	if !ok {
		return c.replyError(notIntegerMessage)
	}
	if n == math.MaxInt64 {
		return c.replyError("ERR increment or decrement would overflow")
	}
	e := c.getOrCreateEntry(args[0])
	e.setValue(strconv.AppendInt(make([]byte, 0, 20), n+1, 10))
	c.logValue(args[0], e)
	c.requireAllChanges()
	return c.replyInteger(n + 1)
}

func (c *client) handleExpire(args [][]byte) error {
	seconds, ok := parseInt(args[1])
	switch e := c.lookupEntry(args[0]); {
	case !ok:
		return c.replyError(notIntegerMessage)
	case e == nil:
		return c.replyInteger(0)
	case seconds <= 0:
		c.removeEntry(args[0], e)
	default:
		c.setExpiry(args[0], e, clampDuration(seconds, time.Second))
		c.log.appendRecord(e, record{kind: recordExpire, key: args[0]})
	}
	c.requireAllChanges()
	return c.replyInteger(1)
}

func (c *client) handleLPush(args [][]byte) error {
	if e := c.lookupEntry(args[0]); e != nil && e.items == nil {
		return c.replyError(wrongTypeMessage)
	}
	length := c.pushItems(args[0], args[1:])
	c.requireAllChanges()
	return c.replyInteger(int64(length))
}

func (c *client) handleBLPop(args [][]byte) error {
	keys := args[:len(args)-1]
	seconds, err := strconv.ParseFloat(string(args[len(keys)]), 64)
	if err != nil || math.IsNaN(seconds) || seconds > 9e9 {
		return c.replyError("ERR timeout is not a float or out of range")
	} else if seconds < 0 {
		return c.replyError("ERR timeout is negative")
	}
	if err := c.releaseReplies(); err != nil {
		return err
	}
	// pop checks the keys inside WhileConnected, because that call can yield to other clients
	// first.
	var reply []byte
	pop := func() (err error) {
		for _, key := range keys {
			if e := c.lookupEntry(key); e != nil && e.items == nil {
				reply = []byte("-" + wrongTypeMessage + "\r\n")
				return nil
			} else if e != nil {
				reply = c.popItem(key, e)
				return nil
			}
		}
		reply, err = c.waitForPush(keys)
		return err
	}
	err = c.conn.WhileConnected(func() error {
		if seconds == 0 {
			return pop()
		}
		return c.loop.Timeout(time.Duration(seconds*float64(time.Second)), pop)
	})
	if errors.Is(err, bartender.ErrTimeout) {
		reply = nilArrayReply
	} else if err != nil {
		return err
	}
	c.requireAllChanges()
	return c.reply(reply)
}

func (c *client) handleSubscribe(channels [][]byte) error {
	if err := c.releaseReplies(); err != nil { // they must precede the first message
		return err
	}
	c.conn.SetHighWater(maxBacklog)
	for _, channel := range channels {
		name := string(channel)
		if c.subscribers[name] == nil {
			c.subscribers[name] = list.New()
		}
		if c.channels == nil {
			c.channels = map[string]*list.Element{}
		}
		if c.channels[name] == nil {
			c.channels[name] = c.subscribers[name].PushBack(c)
		}
		if err := c.reply(appendHeader(encodeArray(3, []byte("subscribe"), channel), ':', int64(len(c.channels)))); err != nil {
			return err
		}
	}
	return nil
}

func (c *client) unsubscribeAll() {
	for name, element := range c.channels {
		c.subscribers[name].Remove(element)
		if c.subscribers[name].Len() == 0 {
			delete(c.subscribers, name)
		}
	}
}

func (c *client) handlePublish(args [][]byte) error {
	if err := c.releaseReplies(); err != nil { // the message may announce the client's earlier writes
		return err
	}
	var n int64
	message := encodeArray(3, []byte("message"), args[0], args[1])
	subscribers := c.subscribers[string(args[0])]
	if subscribers == nil {
		return c.replyInteger(0)
	}
	for element := subscribers.Front(); element != nil; element = element.Next() {
		subscriber := element.Value.(*client)
		// TryQueue never waits, so a subscriber that does not read cannot block the others.
		if subscriber.conn.TryQueue(message) == nil {
			n++
		} else {
			subscriber.conn.Abort()
		}
	}
	return c.replyInteger(n)
}

var expiryUnits = map[string]time.Duration{"ex": time.Second, "px": time.Millisecond}

// clampDuration returns n*unit, clamped between zero and the maximum Duration.
func clampDuration(n int64, unit time.Duration) time.Duration {
	return min(max(time.Duration(n), 0), math.MaxInt64/unit) * unit
}

// parseInt accepts only the canonical form of an integer, as Redis does: not "+1" or "01".
func parseInt(s []byte) (int64, bool) {
	n, err := strconv.ParseInt(string(s), 10, 64)
	return n, err == nil && bytes.Equal(s, strconv.AppendInt(make([]byte, 0, 20), n, 10))
}
