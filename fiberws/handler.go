package fiberws

import (
	"errors"
	"fmt"
	"time"
)

// A Handler contains the callbacks and settings of a connection that Accept upgrades. Its
// functions run in a fiber, one at a time for each connection, and may wait. An error from
// Open or Message closes the connection with CloseInternalError.
type Handler struct {
	// Open, which is optional, is called first, in the fiber of the HTTP handler.
	Open func(*Conn) error
	// Message is called for each message. The slice is valid until it returns. Between
	// messages the connection has no fiber. If Message is nil, Open handles the whole
	// connection: it uses Conn.Read, and its return closes the connection.
	Message func(*Conn, Type, []byte) error
	// Close, which is optional, is called last, with the error that ended the connection. That
	// is nil after Conn.Close, Conn.Abort, a shutdown or a normal close by the peer.
	Close func(*Conn, error)

	// Origins lists the other sites whose pages may connect, such as
	// "https://app.example.com" or "https://*.example.com". "*" allows every site. Desktop and
	// mobile shells send origins such as "file://", "capacitor://localhost" and "null".
	// The server's own pages, and clients that send no Origin, are always allowed.
	Origins []string
	// Subprotocols lists the subprotocols that the server supports. The first that the client
	// also offers is chosen. If there is none, Conn.Subprotocol is "".
	Subprotocols []string

	// Compression accepts a client's offer of permessage-deflate (RFC 7692). Each message of 256
	// bytes or more is then compressed by itself, if that makes it smaller. The compressed size
	// can reveal a secret that shares a message with text that an attacker controls.
	Compression bool

	// MaxMessage is the size of the largest message that is accepted, after decompression,
	// 16 MiB by default. A larger one ends the connection with fibernet.ErrTooLong.
	MaxMessage int
	// HighWater is how many bytes may be queued before Send waits and TrySend returns
	// fibernet.ErrFull, 1 MiB by default.
	HighWater int
	// PingInterval is the time between pings, 20 s by default. A peer that shows no activity
	// for two whole intervals is disconnected with bartender.ErrTimeout. A negative value
	// disables both the pings and the timeout.
	PingInterval time.Duration
}

func (h *Handler) limits() limits { return limits{h.MaxMessage, h.HighWater, h.PingInterval} }

func (h *Handler) validate() error {
	if h.Open == nil && h.Message == nil {
		return errors.New("the Handler has neither Open nor Message")
	}
	for _, origin := range h.Origins {
		if !isValidOriginPattern(origin) {
			return fmt.Errorf("%q in Handler.Origins is not of the form https://example.com", origin)
		}
	}
	return h.limits().validate()
}

var (
	errOpenDidNotReturn    = errors.New("fiberws: Handler.Open panicked or called runtime.Goexit")
	errMessageDidNotReturn = errors.New("fiberws: Handler.Message panicked or called runtime.Goexit")
)

// callOpen calls Handler.Open, and then closes c if it failed or Handler.Message is nil.
func (c *Conn) callOpen(onOpen func(*Conn) error) error {
	err := errOpenDidNotReturn
	defer func() {
		c.endPullMode()
		if err != nil {
			c.closeWithHandlerError(err)
		} else if c.onMessage == nil {
			c.beginClose(CloseNormal, "", errClosed)
		}
	}()
	if onOpen == nil {
		err = nil
	} else {
		err = onOpen(c)
	}
	return c.ignoreNormalClose(err)
}

// serveFrame processes one frame. The server calls it whenever input is available, after Open
// has returned.
func (c *Conn) serveFrame() error {
	t, p, err := c.receiveNextFrame()
	if t == 0 {
		return err
	}
	c.inMessage, c.liveness.readPaused = true, true
	c.startPongScanner()
	err = errMessageDidNotReturn
	defer func() { c.endMessage(err) }()
	err = c.onMessage(c, t, p)
	return nil
}

// endMessage runs when Handler.Message has ended with err.
func (c *Conn) endMessage(err error) {
	c.inMessage, c.liveness.readPaused = false, false
	c.stopPongScanner()
	c.releaseMessage()
	isDraining := c.netConn.Draining()
	// handleDisconnect reports a panic with its value, but only after handleShutdown has returned.
	if err != nil && (err != errMessageDidNotReturn || isDraining) {
		c.closeWithHandlerError(err)
	}
	if isDraining {
		c.closeForShutdown()
	}
}

// handleDisconnect is called once, when the server has finished with the connection.
func (c *Conn) handleDisconnect(err error) {
	switch {
	case err != nil:
		_ = c.closeNow(CloseInternalError, "", err)
	case c.netConn.Draining():
		c.closeForShutdown()
	default:
		_ = c.disconnect(&CloseError{Code: CloseAbnormal})
	}
	if c.onClose != nil {
		c.onClose(c, c.ignoreNormalClose(c.err))
	}
}
