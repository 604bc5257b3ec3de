package fibernet

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/list"
)

// A Handler has the application's functions for ServeRequests. They run in a fiber of
// Normal priority, one at a time for each connection, and may wait. Each call has its own
// Context.Ctx, with the values of the fiber that called ServeRequests.
type Handler struct {
	// Open, which is optional, is called for a new connection, after any TLS
	// handshake. Request is called whenever at least one byte of input is
	// waiting, and must consume some. An error from either closes the connection.
	Open, Request func(*Conn) error
	// Close, which is optional, is called last, with the error that ended the connection: nil
	// for the end of input, Conn.Close or Shutdown. It may still queue output.
	Close func(*Conn, error)
	// IdleTimeout, if positive, closes a connection that sends nothing for this long, between
	// requests or during one, or that accepts no output for this long. Conn.SetIdleTimeout
	// overrides it for one connection.
	IdleTimeout time.Duration
	// PlaintextReply, if not empty, is sent unencrypted to a client of a TLS listener whose
	// first byte is an ASCII letter, which no TLS record begins with. The connection is then
	// closed, and no function is called for it.
	PlaintextReply string
	// GraceExpired, which is optional, is called when a shutdown has closed the remaining
	// connections and cancelled their handlers. It can end waits that are inside a Shield. It
	// must not wait.
	GraceExpired func()
}

// A serverState is the phase of a server's shutdown.
type serverState uint8

const (
	serverRunning      serverState = iota // also after Listener.Close, which only stops accepting
	serverDraining                        // connections may finish during the grace period
	serverGraceExpired                    // the remaining connections have been closed
)

// A server is the state of Serve or ServeRequests.
type server struct {
	handler     Handler
	hasOpenFunc bool // the application set Handler.Open
	listener    *Listener
	loop        *bartender.Context
	spawn       func(func()) *bartender.Fiber

	conns          [connStateCount]list.List[*Conn] // by state; conns[stateIdle] is sorted by idleSince
	handlerCount   int                              // connections whose handlers have not ended
	socketCount    int                              // handlerCount, plus closed connections whose descriptors are open
	workers        list.List[*worker]               // workers that have a connection
	idleWorkers    []*worker
	sweepAlarm     bartender.Alarm // runs sweepIdleConns; set while conns[stateIdle] is subject to IdleTimeout
	account        memoryAccount
	state          serverState
	grace          time.Duration   // the grace period of the current shutdown
	drainCallCount int             // calls of drain that are waiting
	drainCond      *bartender.Cond // broadcast when a connection ends and handlerCount is 0
}

// Serve runs handler in a fiber for each connection, and closes the connection
// when it returns. A panic or a runtime.Goexit is logged and ends only that connection.
//
// Serve closes l, and returns after its handlers have returned: nil after Shutdown, and
// otherwise the error that stopped it from accepting. If it is cancelled it drains as
// Shutdown does, for Context.Grace. A handler detects that with Conn.AwaitRequest or
// Conn.OnShutdown. Can wait.
func (l *Listener) Serve(handler func(*Conn)) error {
	if handler == nil {
		return l.sock.wrapError("serve", errNilFunc)
	}
	return l.serve(Handler{Open: func(c *Conn) error {
		handler(c)
		return io.EOF
	}})
}

// ServeRequests is Serve with a fiber only while a connection has input, so
// that an idle one costs a few hundred bytes. Can wait.
func (l *Listener) ServeRequests(h Handler) error {
	if h.Request == nil {
		return l.sock.wrapError("serve", fmt.Errorf("%w: Handler.Request", errNilFunc))
	}
	return l.serve(h)
}

// SetMaxConns makes Serve and ServeRequests reset new connections, and log a warning,
// while n connections are open. A closed connection counts until its output has been sent.
// Zero, the default, leaves only the system's descriptor limit.
func (l *Listener) SetMaxConns(n int) {
	if n != 0 {
		panicIfNotPositive("SetMaxConns", n)
	}
	l.sock.mustDoOnLoop(func() {
		l.maxConns = n
		l.publishLoad()
	})
}

func (l *Listener) serve(h Handler) error {
	if !l.sock.onLoop() {
		return l.sock.callOnLoopErr("serve", func() error { return l.serve(h) })
	}
	loop := l.sock.loop()
	if !inFiber(loop) {
		return l.sock.wrapError("serve", bartender.ErrNotInFiber)
	}
	if l.server != nil && !l.sock.isClosed() {
		return l.sock.wrapError("serve", fmt.Errorf("%w: the Listener is already being served", bartender.ErrBusy))
	}
	s := &server{handler: h, listener: l, loop: loop, spawn: loop.Spawner(), hasOpenFunc: h.Open != nil, drainCond: bartender.NewCond(loop)}
	if h.Open == nil {
		s.handler.Open = func(*Conn) error { return nil }
	}
	if l.server == nil {
		l.server = s
		l.limiter.addServer(s)
	}
	err := s.acceptAll()
	_ = l.close()
	mustDrain := true
	if errors.Is(err, bartender.ErrClosed) {
		canceled := s.waitForHandlers()
		mustDrain = canceled != nil
		err = cmp.Or(l.sock.wrapError("serve", canceled), err)
	}
	if mustDrain {
		s.drain(loop.Grace())
	}
	_ = loop.Shield(s.waitForHandlers) // fails only if Context.Close exceeds its grace period, which Close reports
	if l.shutdownCalled {
		return nil
	}
	return err
}

func (s *server) acceptAll() error {
	l := s.listener
	for {
		conn, err := l.AcceptConn()
		switch {
		case err != nil:
			return err
		case l.maxConns > 0 && s.socketCount >= l.maxConns:
			l.logThrottled("fibernet: rejecting connections", fmt.Errorf("the SetMaxConns limit of %d is reached", l.maxConns))
			conn.abort(nil)
		default:
			s.addConn(conn)
		}
	}
}

// Shutdown stops accepting, closes the idle connections of ServeRequests, and waits for
// the others to finish and to send their queued output. After grace it closes the
// remaining ones, cancels their handlers and logs their number. Cancelling the caller does
// not interrupt it. A handler should call it in a new fiber; otherwise it waits for that
// handler. Can wait.
func (l *Listener) Shutdown(grace time.Duration) error {
	if !l.sock.onLoop() {
		return l.sock.callOnLoopErr("close", func() error { return l.Shutdown(grace) })
	}
	if l.server != nil && l.server.handlerCount > 0 && !inFiber(l.sock.loop()) {
		return l.sock.wrapError("close", bartender.ErrNotInFiber)
	}
	l.shutdownCalled = true
	_ = l.close()
	if l.server != nil {
		l.server.drain(grace)
	}
	return nil
}

func (s *server) drain(grace time.Duration) {
	s.state, s.grace = max(s.state, serverDraining), grace
	err := s.loop.Shield(func() error {
		s.drainCallCount++
		defer func() { s.drainCallCount-- }()
		s.notifyShutdown()
		return s.loop.Timeout(grace, s.waitForOutput)
	})
	if err == nil {
		return
	}
	s.state = serverGraceExpired
	closedCount, mustYield := 0, false
	for w := range s.workers.All {
		if !w.conn.sock.isClosed() {
			closedCount++
		}
		if shutdownFiber := w.conn.shutdownFiber(); shutdownFiber != nil {
			shutdownFiber.Cancel()
			mustYield = true
		}
	}
	if mustYield { // let each cancelled function of OnShutdown queue a final message
		_ = s.loop.Shield(s.loop.Yield)
	}
	for w := range s.workers.All {
		_ = w.conn.close()
		w.fiber.Cancel()
	}
	if s.handler.GraceExpired != nil {
		s.handler.GraceExpired()
	}
	if closedCount > 0 {
		s.loop.Logger().Warn("fibernet: closed connections that exceeded the shutdown grace period", "count", closedCount, "grace", grace)
	}
}

func (s *server) notifyShutdown() {
	for c := range s.conns[stateActive].All {
		c.startShutdownFiber()
		c.sock.interruptPoll(dirRead) // for AwaitRequest
		if !c.lifecycle.opened && c.isHandshaking() {
			_ = c.close() // it has sent no request, so it counts as idle
		}
	}
	for _, state := range [...]connState{stateIdle, stateIdleWithOwnAlarm} {
		for c := range s.conns[state].All {
			c.startShutdownFiber()
			c.resumeFromIdle()
		}
	}
}

func (s *server) waitForHandlers() error {
	return s.waitUntil(func() bool { return s.handlerCount == 0 })
}

// waitForOutput waits until all handlers have ended, no other core can move a connection here,
// and the queued output has been passed to the kernel.
func (s *server) waitForOutput() error {
	return s.waitUntil(func() bool {
		return s.handlerCount == 0 && s.conns[stateFlushing].Front() == nil && !s.expectsMovedConns()
	})
}

func (s *server) waitUntil(done func() bool) (err error) {
	for err == nil && !done() {
		err = s.drainCond.Wait()
	}
	return err
}

func (s *server) notifyDrainWaiters() {
	if s.handlerCount == 0 {
		s.drainCond.Broadcast()
	}
}

// setConnState moves c to the list for state. No other code changes lifecycle.state.
func (s *server) setConnState(c *Conn, state connState) {
	s.conns[c.lifecycle.state].Remove(&c.lifecycle.link)
	c.lifecycle.state = state
	if state != stateUnmanaged {
		s.conns[state].Push(&c.lifecycle.link)
	}
}

func (s *server) addConn(c *Conn) {
	s.addHandlerCount(1)
	s.socketCount++
	s.listener.publishLoad()
	c.sock.local.server = s
	c.lifecycle.link.Value = c
	c.lifecycle.opened = !s.hasOpenFunc && c.tls() == nil
	s.setConnState(c, stateActive)
	// Call enterIdle even if c needs a worker immediately, so that c is registered with the
	// poller on this stack. Registration would be the deepest call of many handlers, and would
	// double their stack size.
	err := c.enterIdle()
	if c.lifecycle.opened && c.in.len() == 0 && s.state == serverRunning && err == nil {
		return
	}
	c.lifecycle.idleSince = notIdle
	s.assignWorker(c)
	if err == nil {
		c.sock.inputState = inputLikelyEmpty // input rarely arrives this early, so wait before the first receive
	}
}

// finishConn closes a connection whose handler has ended.
func (s *server) finishConn(c *Conn) {
	// A fiber that outlives the handler may still be writing a view. Closing before
	// expireViews keeps that buffer out of the pool, so it never contains another connection's
	// data.
	_ = c.close() // the handler has ended, so a write error has no recipient
	if !c.sock.isLocked(dirRead) {
		c.expireViews()
	}
	switch {
	case c.sock.fd.Number() < 0:
		s.removeConn(c)
	case c.pendingBytes() > 0:
		s.setConnState(c, stateFlushing)
	default:
		s.setConnState(c, stateLingering)
	}
	s.addHandlerCount(-1)
	if s.handlerCount > 0 {
		return
	}
	s.loop.DeleteAlarm(s.sweepAlarm)
	s.sweepAlarm = bartender.Alarm{}
	s.notifyDrainWaiters()
}

// removeConn removes a connection whose handler has ended and whose descriptor is closed.
func (s *server) removeConn(c *Conn) {
	c.updateMemoryUsage()
	s.setConnState(c, stateUnmanaged)
	s.socketCount--
	s.listener.publishLoad()
	s.notifyDrainWaiters()
}

func (s *server) scheduleSweep(delay time.Duration) {
	if s.handler.IdleTimeout > 0 && s.sweepAlarm == (bartender.Alarm{}) {
		s.sweepAlarm = s.loop.After(delay, s.sweepIdleConns)
	}
}

// sweepIdleConns resumes the idle connections that have reached Handler.IdleTimeout. Each
// worker checks for input once more, and if there is none, enterIdle returns ErrTimeout.
func (s *server) sweepIdleConns() {
	s.sweepAlarm = bartender.Alarm{}
	for c := range s.conns[stateIdle].All {
		if remaining := c.remainingIdleTime(); remaining > 0 {
			s.scheduleSweep(remaining)
			return
		}
		c.resumeFromIdle()
	}
}
