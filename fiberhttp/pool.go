package fiberhttp

import (
	"cmp"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/list"
)

// An origin is the key of the pool.
type origin struct {
	isTLS bool
	host  string // empty for a connection on which a proxy forwards requests to any host
	proxy string // the proxy's URL, with its credentials; empty for a direct connection
}

// A connPool contains a Transport's idle connections, oldest first.
type connPool struct {
	allConns    idleList
	byOrigin    map[origin]*idleList
	expiryAlarm bartender.Alarm // runs closeExpired; set while the pool is not empty

	drainingCount int // the number of connections in clientConn.drainBody
	generation    int // incremented by CloseIdleConnections, which also applies to those
}

// An idleList is a list of idle connections with a count.
type idleList struct {
	list.List[*clientConn]
	count int
}

func (l *idleList) push(link *list.Link[*clientConn]) {
	l.Push(link)
	l.count++
}

func (l *idleList) remove(link *list.Link[*clientConn]) {
	l.Remove(link)
	l.count--
}

// takeIdle removes and returns the most recently used connection to target that has no
// pending input, or nil.
func (t *Transport) takeIdle(target origin) *clientConn {
	for idle := t.pool.byOrigin[target]; idle != nil && idle.Back() != nil; {
		c := idle.Back().Value
		t.removeIdle(c)
		if !c.conn.HasPendingInput() {
			return c
		}
		c.abort() // the server has closed c, or has sent bytes that would be parsed as the next response
	}
	return nil
}

// putIdle adds c to the pool, or closes it if MaxIdlePerHost or MaxIdle forbids that.
func (t *Transport) putIdle(c *clientConn) {
	p := &t.pool
	idle := p.byOrigin[c.origin]
	if idle == nil {
		idle = new(idleList)
	}
	if idle.count >= cmp.Or(t.MaxIdlePerHost, 256) || t.isPoolDisabled() {
		_ = c.conn.Close()
		return
	}
	if p.allConns.count >= cmp.Or(t.MaxIdle, max(1024, t.MaxIdlePerHost)) {
		t.closeIdle(p.allConns.Front().Value)
	}
	if p.byOrigin == nil {
		p.byOrigin = map[origin]*idleList{}
	}
	p.byOrigin[c.origin] = idle
	idle.push(&c.originLink)
	p.allConns.push(&c.poolLink)
	c.idleSince = t.loop.Now()
	c.stopHangUpWatch = c.conn.WatchHangUp(c.onHangUp)
	if p.expiryAlarm == (bartender.Alarm{}) {
		p.expiryAlarm = t.loop.After(t.idleTimeout(), t.closeExpired)
	}
}

func (t *Transport) removeIdle(c *clientConn) {
	p := &t.pool
	c.stopHangUpWatch()
	idle := p.byOrigin[c.origin]
	idle.remove(&c.originLink)
	if idle.count == 0 {
		delete(p.byOrigin, c.origin)
	}
	p.allConns.remove(&c.poolLink)
	if p.allConns.Front() == nil {
		t.loop.DeleteAlarm(p.expiryAlarm)
		p.expiryAlarm = bartender.Alarm{}
	}
}

func (t *Transport) closeIdle(c *clientConn) {
	t.removeIdle(c)
	_ = c.conn.Close() // its write queue is empty
}

func (t *Transport) isPoolDisabled() bool { return t.MaxIdlePerHost < 0 || t.MaxIdle < 0 }

func (t *Transport) idleTimeout() time.Duration { return cmp.Or(t.IdleTimeout, 90*time.Second) }

func (t *Transport) closeExpired() {
	now := t.loop.Now()
	for oldest := t.pool.allConns.Front(); oldest != nil; oldest = t.pool.allConns.Front() {
		if remaining := t.idleTimeout() - now.Sub(oldest.Value.idleSince); remaining > 0 {
			t.pool.expiryAlarm = t.loop.After(remaining, t.closeExpired)
			return
		}
		t.closeIdle(oldest.Value)
	}
}

// CloseIdleConnections closes the connections that no request is using.
// http.Client.CloseIdleConnections calls it. Any goroutine.
func (t *Transport) CloseIdleConnections() {
	if t.loop == nil {
		return
	}
	_ = t.loop.Do(func() error {
		t.pool.generation++
		for t.pool.allConns.Front() != nil {
			t.closeIdle(t.pool.allConns.Front().Value)
		}
		return nil
	})
}
