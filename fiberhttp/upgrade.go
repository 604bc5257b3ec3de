package fiberhttp

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/upgrade"
)

var (
	errUnsupportedWriter = fmt.Errorf("fiberhttp: Upgrade needs the ResponseWriter of a fiberhttp handler that is not under Blocking, "+
		"or one whose Unwrap or Hijack method leads to it: %w", http.ErrNotSupported)
	errResponseStarted = errors.New("fiberhttp: Upgrade after the response has begun")
	errConnInUse       = fmt.Errorf("fiberhttp: the connection cannot be taken over during a read or a write, "+
		"or in the middle of a chunked body: %w", bartender.ErrBusy)
)

// Upgrade detaches the connection of w from the HTTP server, with nothing written and any
// unread input still in the Conn. It follows the Unwrap methods of w, or else calls its Hijack
// method, which must return the server's connection unwrapped. The caller writes the 101
// response itself, and may use the Conn's Value. h.IdleTimeout replaces the HTTP timeouts and
// deadlines. Of h's functions, only Request and Close are called.
//
// After the HTTP handler has returned, h.Request is called whenever input is available; if
// h.Request is nil, the connection is closed instead. h.Close is called exactly once, at the
// end. An idle upgraded connection has no fiber and no reference to the HTTP request.
func Upgrade(w http.ResponseWriter, h fibernet.Handler) (*fibernet.Conn, error) {
	x, wrapper, err := detachForUpgrade(w)
	if err != nil {
		return nil, err
	}
	if onClose := h.Close; wrapper != nil {
		h.Close = func(conn *fibernet.Conn, err error) {
			defer wrapper.Close() // middleware may be counting the open connections
			if onClose != nil {
				onClose(conn, err)
			}
		}
	}
	x.conn.SetIdleTimeout(max(h.IdleTimeout, 0))
	x.conn.SwitchProtocol(h.Request, h.Close)
	x.closeAfterReply = h.Request == nil
	return x.conn, nil
}

// detachForUpgrade returns the exchange of w. wrapper is not nil if the Hijack method of a
// middleware has wrapped the connection.
func detachForUpgrade(w http.ResponseWriter) (x *exchange, wrapper net.Conn, err error) {
	var requestExchange *exchange
	if withRequest, ok := w.(upgrade.Writer); ok {
		w = withRequest.ResponseWriter
		requestExchange = findExchange(w, withRequest.Request)
	}
	if x = unwrapExchange(w); x == nil {
		return hijackForUpgrade(w, requestExchange)
	}
	if err := x.checkDetachable(); err != nil {
		return nil, nil, err
	}
	if x.status != 0 {
		return nil, nil, errResponseStarted
	}
	return x, nil, x.detachConn()
}

// hijackForUpgrade is detachForUpgrade for a w that has Hijack but no Unwrap. x is the exchange of
// the request, or nil if that is unknown. If the hijacked connection cannot be upgraded,
// hijackForUpgrade sends status 500 on it and closes it.
func hijackForUpgrade(w http.ResponseWriter, x *exchange) (_ *exchange, wrapper net.Conn, err error) {
	if _, isBlocking := w.(*blockingWriter); isBlocking {
		return nil, nil, errUnsupportedWriter
	}
	conn, _, err := http.NewResponseController(w).Hijack()
	if errors.Is(err, http.ErrNotSupported) {
		return nil, nil, errUnsupportedWriter
	}
	if err != nil {
		return nil, nil, err
	}
	if hijacked, ok := conn.(*hijackedConn); ok {
		x = hijacked.exchange
	} else {
		wrapper = conn
	}
	switch {
	case x == nil || !x.server.loop.OnLoop() || x.hijacked == nil:
		_, _ = io.WriteString(conn, "HTTP/1.1 500 Internal Server Error\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
		_ = conn.Close()
		return nil, nil, errUnsupportedWriter
	case x.status != 0:
		_ = conn.Close()
		return nil, nil, errResponseStarted
	}
	x.hijacked = nil
	return x, wrapper, nil
}

// unwrapExchange returns the exchange that w is or wraps, or nil.
func unwrapExchange(w http.ResponseWriter) *exchange {
	for {
		switch t := w.(type) {
		case *exchange:
			return t
		case interface{ Unwrap() http.ResponseWriter }:
			w = t.Unwrap()
		default:
			return nil
		}
	}
}

func (x *exchange) checkDetachable() error {
	if err := x.checkHandlerActive(); err != nil {
		return err
	}
	if x.writeBlocked || x.body.readInProgress || x.body.parser != nil && x.body.parser.peekedBytes > 0 {
		return errConnInUse
	}
	return nil
}

func (x *exchange) detachConn() error {
	if err := x.clearDeadlines(); err != nil {
		return err
	}
	x.state = stateDetached
	x.unwatchDisconnect()
	x.conn.Value = nil
	return nil
}

// finishDetached runs after a handler that called Hijack or Upgrade has returned. An error
// closes the connection.
func (x *exchange) finishDetached() error {
	if x.hijacked != nil {
		return x.hijacked.waitForClose()
	}
	if x.closeAfterReply {
		return io.EOF
	}
	return nil
}
