package fiberhttp

import (
	"bufio"
	"io"
	"net"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
)

// Hijack implements http.Hijacker. The connection works from any goroutine, and stays open
// after the handler returns, until it is closed or a shutdown's grace period expires.
func (x *exchange) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	err := x.checkDetachable()
	if err == nil && x.status != 0 {
		err = x.sendBuffered()
	}
	if err == nil {
		err = x.detachConn()
	}
	if err != nil {
		return nil, nil, err
	}
	x.conn.SetIdleTimeout(0)
	conn := &hijackedConn{Conn: x.conn, exchange: x, conn: x.conn, bodyBytes: x.readAhead.takeAll(), closeCond: bartender.NewCond(x.server.loop)}
	x.hijacked = conn
	return conn, bufio.NewReadWriter(bufio.NewReader(conn), bufio.NewWriter(conn)), nil
}

// A hijackedConn is the net.Conn that Hijack returns. The connection's fiber waits until
// Close, so that the server neither reads nor closes it.
type hijackedConn struct {
	net.Conn
	conn      *fibernet.Conn // the same value as Conn; not embedded, to hide its other methods
	exchange  *exchange
	bodyBytes *readAheadBuffer // precede the input of conn
	closed    bool
	closeCond *bartender.Cond // signaled when closed is set
}

func (h *hijackedConn) Read(p []byte) (int, error) {
	if n := h.bodyBytes.read(p); n > 0 {
		return n, nil
	}
	return h.conn.Read(p)
}

func (h *hijackedConn) CloseWrite() error { return h.conn.CloseWrite() }

func (h *hijackedConn) Close() error {
	return h.conn.Context().Do(func() error {
		h.closed = true
		h.closeCond.Signal()
		return h.conn.Close()
	})
}

func (h *hijackedConn) waitForClose() error {
	defer h.conn.Context().Hold()() // Close may come from another goroutine
	for !h.closed {
		if err := h.closeCond.Wait(); err != nil {
			return err
		}
	}
	return io.EOF
}
