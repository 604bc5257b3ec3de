package main

import (
	"bytes"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"time"
)

// The clients run in a child process, on packages net and crypto/tls alone. It
// reads a soakConfig, writes pausedMessage, reads a line, writes pausedMessage again once more
// connections are in the listen backlog, reads a line, and ends with a report.

type soakConfig struct {
	Seed             uint64
	Conns, Exchanges int
	Plain, TLS       []string // addresses
}

type report struct {
	Counts   map[event]int64
	Faults   int64
	Received map[uint32]int // bytes, by connection, where the server chose when to close
}

const (
	pausedMessage = "paused"
	// replyTimeout is how long a client waits for a reply before it reports a fault.
	replyTimeout = time.Minute
	// maxConcurrentDials keeps within the listen backlog of older kernels.
	maxConcurrentDials = 128
	// maxClientConns is the size of the range of connection IDs that each client has.
	maxClientConns = 1 << 14
)

type clientPool struct {
	soakConfig
	*counters
	dialSemaphore chan struct{}
	paused        sync.WaitGroup // done once every client has paused with an open connection
	resume        chan struct{}
	received      sync.Map
}

func runClients() error {
	c := &clientPool{counters: newCounters(), dialSemaphore: make(chan struct{}, maxConcurrentDials), resume: make(chan struct{})}
	in, out := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	if err := in.Decode(&c.soakConfig); err != nil {
		return err
	}
	commands := make(chan struct{})
	go func() {
		for in.Decode(new(string)) == nil {
			commands <- struct{}{}
		}
		os.Exit(1) // the server has exited
	}()

	var clients sync.WaitGroup
	c.paused.Add(c.Conns)
	for i := range c.Conns {
		cl := &client{clientPool: c, rng: rand.New(rand.NewPCG(c.Seed, uint64(i))), nextConnID: uint32(i) * maxClientConns}
		clients.Go(cl.run)
	}
	c.paused.Wait()
	out.Encode(pausedMessage)
	<-commands
	for _, addr := range c.Plain {
		conn, err := net.Dial("tcp", addr)
		if err != nil {
			return err
		}
		conn.Close() // it stays in the backlog
	}
	out.Encode(pausedMessage)
	<-commands
	close(c.resume)
	clients.Wait()

	r := report{Counts: c.counts, Faults: c.faults.Load(), Received: map[uint32]int{}}
	for conn, n := range c.received.Range {
		r.Received[conn.(uint32)] = n.(int)
	}
	return out.Encode(r)
}

// A client opens connections sequentially.
type client struct {
	*clientPool
	rng           *rand.Rand
	nextConnID    uint32
	exchangeCount int

	// State of the current connection.
	tcp      *net.TCPConn
	conn     halfCloser
	head     header
	received int
}

type halfCloser interface {
	net.Conn
	CloseWrite() error
}

func (c *client) randomOneIn(oneIn int) bool { return c.rng.IntN(oneIn) == 0 }

func (c *client) run() {
	exchangeQuota := (c.Exchanges + c.Conns - 1) / c.Conns
	runUntil := func(n int) {
		for c.exchangeCount < n && c.faults.Load() == 0 {
			c.runConnection(closeMode(c.rng.IntN(int(closeModeCount))), nil)
		}
	}
	runUntil(exchangeQuota / 3)
	markPaused := sync.OnceFunc(c.paused.Done)
	c.runConnection(closeMode(c.rng.IntN(int(fiberCancelled))), func() { markPaused(); <-c.resume })
	markPaused()
	runUntil(exchangeQuota)
}

// runConnection runs one connection that ends as f specifies. If waitForResume is not nil, pauseConnection calls it.
func (c *client) runConnection(f closeMode, waitForResume func()) {
	c.head, c.received = header{conn: c.nextConnID, closeMode: f}, 0
	c.nextConnID++
	err := c.connect()
	if err == nil && waitForResume != nil {
		err = c.pauseConnection(waitForResume)
	}
	if err == nil {
		err = c.runExchanges()
	}
	if c.tcp != nil {
		c.tcp.Close()
	}
	if f.isAsynchronous() && c.received > 0 && !isCorruption(err) && !errors.Is(err, os.ErrDeadlineExceeded) {
		c.clientPool.received.Store(c.head.conn, c.received)
	} else if err != nil {
		c.reportFault("client: connection %d, close mode %q, after %d bytes: %v", c.head.conn, f, c.received, err)
	}
	c.add(connections, 1)
	c.add(event(f.String()), 1)
	c.add(bytesEchoed, int64(c.received))
}

// connect dials and makes the first exchange, which completes under every closeMode.
func (c *client) connect() error {
	c.dialSemaphore <- struct{}{}
	defer func() { <-c.dialSemaphore }()
	addrs, secure := c.Plain, c.randomOneIn(10)
	if secure {
		addrs = c.TLS
	}
	dial := func() error {
		conn, err := net.DialTimeout("tcp", addrs[c.rng.IntN(len(addrs))], replyTimeout)
		c.tcp, _ = conn.(*net.TCPConn)
		return err
	}
	if c.randomOneIn(20) && dial() == nil {
		c.reset()
		c.add(immediateResets, 1)
	}
	if err := dial(); err != nil {
		return err
	}
	c.conn = c.tcp
	if secure {
		c.conn = tls.Client(c.tcp, &tls.Config{InsecureSkipVerify: true}) // the parent has just made the certificate
		c.add(underTLS, 1)
	}
	return c.exchange(1, 0, c.write, nil)
}

func (c *client) reset() {
	c.tcp.SetLinger(0)
	c.tcp.Close()
}

// pauseConnection calls waitForResume while the connection is idle, has sent half a request, or has unread replies.
func (c *client) pauseConnection(waitForResume func()) error {
	switch {
	case c.randomOneIn(100):
		return c.exchangeWithDelayedRead(waitForResume)
	case c.randomOneIn(2):
		waitForResume()
		return nil
	}
	sent := make(chan struct{})
	return c.exchange(1, 100, func(p []byte) error {
		err := c.write(p[:len(p)/2])
		waitForResume()
		close(sent)
		return errors.Join(err, c.write(p[len(p)/2:]))
	}, func() { <-sent })
}

// exchangeWithDelayedRead sends more than the buffers hold, and reads only after pause.
func (c *client) exchangeWithDelayedRead(pause func()) error {
	c.add(stalls, 1)
	return c.exchange(6, maxPayload, c.write, pause)
}

func (c *client) runExchanges() error {
	for range c.rng.IntN(16) {
		var err error
		switch pause := time.Duration(c.rng.IntN(300)) * time.Millisecond; {
		case c.randomOneIn(1000):
			err = c.exchangeWithDelayedRead(func() { time.Sleep(pause) })
		case c.randomOneIn(200):
			c.add(bytewiseSends, 1)
			err = c.exchange(1, 30, c.writeBytewise, nil)
		case c.randomOneIn(50):
			err = c.exchange(1, 64<<10, c.write, nil)
		default:
			err = c.exchange(1+c.rng.IntN(6), 300, c.write, nil)
		}
		if err != nil {
			return err
		}
	}
	return c.endConnection()
}

func (c *client) endConnection() (err error) {
	size := 2000
	if c.randomOneIn(50) {
		size = maxPayload // so that the connection closes with output still queued
	}
	switch c.head.closeMode {
	case clientCloses:
		return c.conn.Close()
	case clientResets:
		p := c.generateFrames(3, size)
		defer c.reset()
		c.conn.SetDeadline(time.Now().Add(100 * time.Millisecond))
		c.conn.Write(p[:c.rng.IntN(len(p))]) // a partial write is acceptable
		return nil
	case clientHalfCloses, serverCopies:
		err = c.exchange(3, size, func(p []byte) error {
			if err := c.write(p); err != nil {
				return err
			}
			return c.conn.CloseWrite()
		}, nil)
	default:
		c.head.last = true
		err = c.exchange(1, size, c.write, nil)
	}
	if err != nil {
		return err
	}
	n, err := c.conn.Read(make([]byte, 1))
	if n > 0 {
		return corruptionError("bytes after the last reply")
	} else if err == io.EOF {
		return nil
	}
	return err
}

func (c *client) generateFrames(n, maxSize int) (p []byte) {
	for range n {
		c.head.size = uint32(c.rng.IntN(maxSize + 1))
		p = appendFrame(p, c.head, c.rng)
		c.head.seq++
	}
	return p
}

// exchange sends n frames, and after pause, if any, expects them back.
func (c *client) exchange(n, maxSize int, send func([]byte) error, pause func()) error {
	p, sent := c.generateFrames(n, maxSize), make(chan error, 1)
	c.conn.SetDeadline(time.Time{})
	go func() { sent <- send(p) }()
	if pause != nil {
		pause()
	}
	c.conn.SetReadDeadline(time.Now().Add(replyTimeout))
	actual, err := expectEcho(c.conn, p)
	c.received += actual
	if err != nil {
		c.tcp.Close()
		<-sent
		return err
	}
	c.exchangeCount += n
	c.add(exchanges, int64(n))
	return <-sent
}

func (c *client) write(p []byte) error {
	_, err := c.conn.Write(p)
	return err
}

func (c *client) writeBytewise(p []byte) (err error) {
	for i := 0; i < len(p) && err == nil; i++ {
		time.Sleep(time.Millisecond)
		err = c.write(p[i : i+1])
	}
	return err
}

// expectEcho reads len(expected) bytes from r. After a short read, the bytes read must still be a prefix of expected.
func expectEcho(r io.Reader, expected []byte) (int, error) {
	actual := make([]byte, len(expected))
	n, err := io.ReadFull(r, actual)
	if !bytes.Equal(actual[:n], expected[:n]) {
		return n, corruptionError(fmt.Sprintf("the %d bytes read are not those sent", n))
	}
	return n, err
}
