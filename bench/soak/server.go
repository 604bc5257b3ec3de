package main

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
)

// A server echoes frames in every way that a Conn offers. It belongs to the loop.
type server struct {
	*counters
	loop          *bartender.Context
	backend       bartender.Backend
	rng           *rand.Rand
	openConnCount int            // connections whose handlers have not ended
	acceptedBytes map[uint32]int // bytes that a connection had accepted when it was closed asynchronously
	closers       sync.WaitGroup
}

func (s *server) randomOneIn(oneIn int) bool { return s.rng.IntN(oneIn) == 0 }

func (s *server) serve(l *fibernet.Listener) error {
	return l.Serve(func(conn *fibernet.Conn) {
		p, err := s.newServerConn(conn), error(nil)
		for err == nil {
			err = p.exchange()
		}
		p.handleClose(err)
	})
}

func (s *server) serveRequests(l *fibernet.Listener) error {
	return l.ServeRequests(fibernet.Handler{
		Open:        func(conn *fibernet.Conn) error { conn.Value = s.newServerConn(conn); return nil },
		Request:     func(conn *fibernet.Conn) error { return conn.Value.(*serverConn).exchange() },
		Close:       func(conn *fibernet.Conn, err error) { conn.Value.(*serverConn).handleClose(err) },
		IdleTimeout: time.Hour,
	})
}

// A serverConn is the server's side of one connection.
type serverConn struct {
	*server
	conn             *fibernet.Conn
	first            header
	seq              uint32
	accepted         int  // bytes of replies
	isCloseScheduled bool // an asynchronous Close, Abort or Cancel is pending
}

// newServerConn makes the buffers small, so that a stalled client soon makes a writer wait.
func (s *server) newServerConn(conn *fibernet.Conn) *serverConn {
	s.openConnCount++
	conn.SetHighWater(32 << 10)
	if raw, err := conn.SyscallConn(); err == nil {
		raw.Control(func(fd uintptr) { unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUF, 64<<10) })
	}
	return &serverConn{server: s, conn: conn}
}

func (p *serverConn) handleClose(err error) {
	p.openConnCount--
	f := p.first.closeMode
	if p.isCloseScheduled && f != goroutineAborts {
		p.acceptedBytes[p.first.conn] = p.accepted
	}
	isExpected := p.seq == 0 || f == clientResets || p.isCloseScheduled && (errors.Is(err, bartender.ErrClosed) || errors.Is(err, bartender.ErrCanceled))
	if isCorruption(err) || err != nil && err != io.EOF && !isExpected {
		p.reportFault("server: connection %d, close mode %q, at frame %d: %v", p.first.conn, f, p.seq, err)
	}
}

// exchange answers one frame, and then applies the connection's closeMode.
func (p *serverConn) exchange() error {
	h, frame, err := p.receive()
	if err != nil {
		return err
	}
	if p.seq == 0 {
		p.first = h
	}
	if err := checkFrame(frame, p.first.conn, p.seq); err != nil {
		return err
	}
	if err := p.reply(frame); err != nil {
		return err
	}
	p.seq++
	switch {
	case h.closeMode == serverCopies:
		if _, err := io.Copy(p.conn, p.conn); err != nil {
			return err
		}
		return io.EOF
	case h.closeMode == serverCloses && h.last:
		return io.EOF
	case h.closeMode.isAsynchronous() && !p.isCloseScheduled && p.seq > 1 && (h.last || p.randomOneIn(20)):
		p.scheduleClose()
	}
	if h.closeMode == fiberCancelled && h.last { // ServeRequests would wait for input without a fiber
		return p.runInterruptible(interruptedReads, p.loop.Park)
	}
	return nil
}

func (p *serverConn) scheduleClose() {
	p.isCloseScheduled = true
	if p.first.closeMode == fiberCancelled {
		return // the next interruption is not resumed
	}
	delay, end := time.Duration(p.rng.IntN(2000))*time.Microsecond, p.conn.Close
	if p.first.closeMode == goroutineAborts {
		end = p.conn.Abort
	}
	p.closers.Go(func() {
		time.Sleep(delay)
		end()
	})
}

// receive takes a frame as a view, or with Read into a buffer.
func (p *serverConn) receive() (h header, frame []byte, err error) {
	err = p.runInterruptible(interruptedReads, func() (err error) {
		frame, err = p.conn.Peek(headerSize)
		return err
	})
	if err == nil {
		h, err = parseHeader(frame)
	}
	if err != nil {
		return h, nil, err
	}
	read := func() (err error) {
		frame, err = p.conn.ReadN(h.frameSize())
		return err
	}
	if p.randomOneIn(4) {
		frame = make([]byte, h.frameSize())
		rest := frame
		read = func() error {
			n, err := io.ReadFull(p.conn, rest)
			rest = rest[n:]
			return err
		}
	}
	err = p.runInterruptible(interruptedReads, read)
	return h, frame, err
}

func (p *serverConn) reply(frame []byte) error {
	write := func() error {
		n, err := p.conn.Write(frame)
		frame, p.accepted = frame[n:], p.accepted+n
		return err
	}
	switch {
	case p.randomOneIn(200):
		p.add(offLoopReplies, 1)
		_, err := bartender.Offload(p.loop, func(context.Context) (struct{}, error) { return struct{}{}, write() })
		return err
	case p.randomOneIn(2):
		p.add(writeReplies, 1)
		return p.runInterruptible(interruptedWrites, write)
	}
	p.add(queueReplies, 1)
	cut := p.rng.IntN(len(frame))
	if err := p.conn.Queue(frame[:cut], frame[cut:]); err != nil {
		return err
	}
	p.accepted += len(frame)
	if p.randomOneIn(10) {
		return p.runInterruptible(interruptedWrites, p.conn.Flush)
	}
	return nil
}

// runInterruptible runs op, at random under a Timeout or in a fiber that is cancelled within 1 ms.
// An interrupted op increments counter and is run again, which must lose no data.
func (p *serverConn) runInterruptible(counter event, op func() error) (err error) {
	fatal := p.isCloseScheduled && p.first.closeMode == fiberCancelled
	switch delay := time.Duration(p.rng.IntN(1000)) * time.Microsecond; {
	case fatal || p.randomOneIn(20):
		f := p.loop.Go(func() { err = op() })
		alarm := p.loop.After(delay, f.Cancel)
		defer p.loop.DeleteAlarm(alarm)
		if err := p.loop.Shield(f.Wait); err != nil {
			return err
		}
	case p.randomOneIn(20):
		err = p.loop.Timeout(delay, op)
	default:
		return op()
	}
	if fatal || !errors.Is(err, bartender.ErrCanceled) && !errors.Is(err, bartender.ErrTimeout) {
		return err
	}
	p.add(counter, 1)
	return op()
}
