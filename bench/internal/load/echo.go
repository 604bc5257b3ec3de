//go:build linux

package load

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bartender/bartender/bench/internal/sys"
)

// Echo describes clients that each send a message, and wait for the same bytes before they send another.
type Echo struct {
	Conns, Size int
	UDP, TLS    bool
	Replies     int  // how many copies of each message come back, if more than one
	Reconnect   bool // a new connection for every request
	Shared      bool // the generator has no core of its own, so it sleeps when idle

	// Rate, if not zero, starts that many requests a second however the server fares. Latency counts from when a
	// request was due, even if no connection was free then.
	Rate int
}

type echoClients struct {
	Echo
	requestScheduler
	conns   []echoConn
	redials int
}

type echoConn struct {
	seq            int
	unsent, unread []byte
	startTime      time.Duration
	replies        int  // that have come for this request
	blocked        bool // waiting for room to send
	tls            *tls.Conn
}

// Dial connects the clients to addr.
func (e Echo) Dial(addr string) (Generator, error) {
	if e.Conns < 1 || e.Size < 1 || e.Size > MaxSize || e.Size%lineSize != 0 {
		return nil, fmt.Errorf("need a connection, and a size that is a multiple of %d up to %d", lineSize, MaxSize)
	}
	l, err := newLoop(addr, e.Conns, !e.Shared)
	if err != nil {
		return nil, err
	}
	g := &echoClients{Echo: e, conns: make([]echoConn, e.Conns)}
	g.requestScheduler = newRequestScheduler(l, e.Rate, g.startRequest)
	kind := unix.SOCK_STREAM
	if e.UDP {
		kind = unix.SOCK_DGRAM
	}
	for id := range g.conns {
		err := l.dial(id, kind, nil)
		if err == nil && e.TLS {
			g.conns[id].tls, err = handshake(l.fds[id])
		}
		if err != nil {
			l.Close()
			return nil, err
		}
	}
	return g, nil
}

func (g *echoClients) Run(d time.Duration) (Result, error) {
	result, err := g.run(d, g.handleEvent)
	result.Count *= max(g.Replies, 1)
	return result, err
}

func (g *echoClients) startRequest(id int, startTime time.Duration) error {
	if g.Reconnect {
		// Closed connections keep their ports for a while, so the source address changes too.
		unix.Close(g.fds[id])
		g.fds[id] = -1
		g.redials++
		from := &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, byte(1 + g.redials%64)}}
		if err := g.dial(id, unix.SOCK_STREAM, from); err != nil {
			return err
		}
	}
	c := &g.conns[id]
	c.seq++
	c.unsent = getPayload(id, c.seq, g.Size)
	c.unread, c.startTime, c.replies = c.unsent, startTime, 0
	return g.send(id)
}

func (g *echoClients) send(id int) error {
	c := &g.conns[id]
	if c.tls != nil {
		_, err := c.tls.Write(c.unsent)
		return err
	}
	n, err := sys.Send(g.fds[id], c.unsent)
	if err != nil && err != unix.EAGAIN {
		return err
	}
	c.unsent = c.unsent[n:]
	if c.blocked == (len(c.unsent) > 0) {
		return nil
	}
	events := uint32(unix.EPOLLIN)
	c.blocked = !c.blocked
	if c.blocked {
		events |= unix.EPOLLOUT
	}
	return sys.EpollCtl(g.epfd, unix.EPOLL_CTL_MOD, g.fds[id], id, events)
}

func (g *echoClients) handleEvent(id int, events uint32) error {
	if events&unix.EPOLLOUT != 0 {
		if err := g.send(id); err != nil || events == unix.EPOLLOUT {
			return err
		}
	}
	c := &g.conns[id]
	for {
		n, err := g.read(id)
		if err == unix.EAGAIN {
			return nil
		} else if err != nil {
			return err
		}
		var ok bool
		c.unread, ok = bytes.CutPrefix(c.unread, g.buf[:n])
		if !ok {
			return errWrongBytes
		}
		if len(c.unread) == 0 {
			c.replies++
			if c.replies >= g.Replies {
				break
			}
			c.unread = getPayload(id, c.seq, g.Size)
		} else if c.tls == nil { // only TLS can hold input that epoll does not see
			return nil
		}
	}
	return g.completeRequest(id, c.startTime)
}

func (g *echoClients) read(id int) (int, error) {
	if c := g.conns[id].tls; c != nil {
		return c.Read(g.buf)
	}
	return receive(g.fds[id], g.buf)
}
