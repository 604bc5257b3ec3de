package fiberws

import (
	"bytes"
	"cmp"
	"fmt"
	"math"
	"net"
	"time"
	"unique"

	"github.com/gobwas/ws"
	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
)

// A Type is the kind of a message.
type Type uint8

// The message types. Text is always valid UTF-8.
const (
	Text   = Type(ws.OpText)
	Binary = Type(ws.OpBinary)
)

// String returns "text" or "binary".
func (t Type) String() string {
	switch t {
	case Text:
		return "text"
	case Binary:
		return "binary"
	}
	return fmt.Sprintf("Type(%d)", uint8(t))
}

// A connState is the lifecycle state of a Conn.
//
//	stateOpen ── Close or a handler's error ──► stateClosing ── the peer's reply or closeTimeout ──► stateClosed
//	stateOpen ── the peer's close frame, an error or Abort ────────────────────────────────────────► stateClosed
type connState uint8

const (
	stateOpen    connState = iota
	stateClosing           // a close frame is queued; messages are discarded until the peer's close frame arrives
	stateClosed            // netConn is closed too, unless a client is waiting for the server's FIN
)

// A Conn is a WebSocket connection.
type Conn struct {
	// Value is for the application's state.
	Value any

	netConn   *fibernet.Conn
	loop      *bartender.Context
	ackOffset int64           // bytes that c has queued on netConn, minus all bytes acknowledged at the last ping
	err       error           // the close cause; in stateOpen, errPingTimeout if the peer disconnected with messages unread
	alarm     bartender.Alarm // the ping timer in stateOpen, and the closeTimeout timer in stateClosing
	liveness  livenessState

	// These small fields are adjacent so that they share a word.
	state         connState
	isClient      bool
	inMessage     bool // onMessage is running
	handlerFailed bool // err came from a handler, so it is a failure even if it reports another Conn's normal close
	windowBits    windowBits
	assembly      messageAssembly

	maxMessageBytes int
	messageBuf      *bytes.Buffer  // nil unless it contains a message or a part of one
	pull            *pullState     // nil once messages are delivered to onMessage
	optional        *optionalState // nil until needed

	subprotocol unique.Handle[string] // half the size of a string
	onMessage   func(*Conn, Type, []byte) error
	onClose     func(*Conn, error)
}

// optionalState has the fields that most connections never use. It is allocated on demand, to
// keep idle connections small.
type optionalState struct {
	cancelScopes []*bartender.Group // one for each active call of WhileConnected
	pendingPong  *pendingPong
	pings        *pingState // nil before the first call of Ping
}

func (c *Conn) ensureOptional() *optionalState {
	if c.optional == nil {
		c.optional = new(optionalState)
	}
	return c.optional
}

// limits contains the settings that Handler and the options of Dial share. Zero means the
// default.
type limits struct {
	maxMessageBytes int
	highWater       int
	pingInterval    time.Duration
}

const (
	defaultMaxMessageBytes = 16 << 20
	defaultHighWater       = 1 << 20
	defaultPingInterval    = 20 * time.Second
)

func (l limits) validate() error {
	if l.maxMessageBytes < 0 || l.highWater < 0 {
		return fmt.Errorf("a limit is negative: MaxMessage is %d and HighWater is %d", l.maxMessageBytes, l.highWater)
	}
	return nil
}

// start initializes c on netConn, after the handshake response has been queued or read.
func (c *Conn) start(netConn *fibernet.Conn, l limits) {
	c.netConn, c.loop = netConn, netConn.Context()
	c.maxMessageBytes = min(cmp.Or(l.maxMessageBytes, defaultMaxMessageBytes), math.MaxInt/2) // so that the read limit does not overflow
	netConn.SetReadLimit(computeMaxDeflatedSize(c.maxMessageBytes) + ws.MaxHeaderSize)
	netConn.SetHighWater(cmp.Or(l.highWater, defaultHighWater))
	if l.pingInterval >= 0 {
		c.alarm = c.loop.Every(cmp.Or(l.pingInterval, defaultPingInterval), c.checkLiveness)
	}
	c.liveness = livenessState{receivedFrame: true, readPaused: true} // the handshake counts as input
	c.pull = new(pullState)
	c.scheduleControlReader()
}

// Context returns the Context that c belongs to.
func (c *Conn) Context() *bartender.Context { return c.loop }

// Subprotocol returns the negotiated subprotocol, or "" if there is none.
func (c *Conn) Subprotocol() string { return c.subprotocol.Value() }

// LocalAddr returns the local address.
func (c *Conn) LocalAddr() net.Addr { return c.netConn.LocalAddr() }

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() net.Addr { return c.netConn.RemoteAddr() }
