package fibernet

import (
	"errors"
	"io"
	"net/netip"
	"runtime/debug"
	"sync"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/list"
	"golang.org/x/sys/unix"
)

var (
	errNoProgress = errors.New("fibernet: Request returned nil without consuming any input")
	errGoexit     = errors.New("fibernet: the handler called runtime.Goexit")
)

// maxIdleWorkers is the number of finished workers that a server keeps for reuse.
const maxIdleWorkers = 512

// A worker is a handler fiber that is reused for other connections through Fiber.Rerun.
type worker struct {
	server *server
	fiber  *bartender.Fiber
	conn   *Conn
	link   list.Link[*worker] // in server.workers
	result error              // the error that ends conn; nil if conn became idle

	mu   sync.Mutex // guards peer, which other goroutines read for the fiber's name
	peer netip.AddrPort
}

// assignWorker starts a worker for a new or idle connection.
func (s *server) assignWorker(c *Conn) {
	s.setConnState(c, stateActive)
	c.sock.fd.Interrupt(bartender.Readable)
	c.sock.expectInput()
	c.stopIdleAlarm()
	w := s.startWorker()
	s.workers.Push(&w.link)
	w.conn = c
	w.mu.Lock()
	w.peer = c.sock.peer()
	w.mu.Unlock()
}

func (s *server) startWorker() *worker {
	last := len(s.idleWorkers) - 1
	if last < 0 {
		w := &worker{server: s}
		w.link.Value = w
		w.fiber = s.spawn(w.newFiberFunc()).ContainGoexit().SetNameFunc(w.fiberName)
		return w
	}
	w := s.idleWorkers[last]
	s.idleWorkers = s.idleWorkers[:last]
	w.fiber.Rerun()
	return w
}

func (w *worker) fiberName() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.peer.IsValid() {
		return "handler of " + w.peer.String()
	}
	return "handler of a client of " + w.server.listener.Addr().String()
}

// newFiberFunc returns the function of w's fiber. A method value would add a stack frame
// below the handler, which has about 1 KB before its stack doubles.
func (w *worker) newFiberFunc() func() {
	return func() {
		w.result = errGoexit // overwritten if the handler returns
		defer w.finishRun()
		if w.conn.lifecycle.opened {
			w.serveAfterOpen(nil)
		} else if w.completeHandshake() {
			w.conn.lifecycle.opened = true
			w.serveAfterOpen(w.server.handler.Open(w.conn))
		} else {
			w.result = io.EOF
		}
	}
}

func (w *worker) serveAfterOpen(err error) {
	if err == nil {
		err = w.server.serveAvailableRequests(w.conn)
	}
	w.result = err
}

// completeHandshake waits for any TLS handshake, and reports whether the connection is
// usable.
func (w *worker) completeHandshake() bool {
	if w.conn.tls() == nil {
		return true
	}
	err := w.conn.Handshake()
	if err != nil {
		w.server.loop.Logger().Debug("fibernet: TLS handshake failed", "error", err)
	}
	return err == nil
}

// serveAvailableRequests calls Handler.Request while input is available. It returns nil if
// c then becomes idle.
func (s *server) serveAvailableRequests(c *Conn) error {
	for first := true; ; first = false {
		s.loop.EndCtx()               // ends the Ctx of Open or of the previous Request
		if c.sock.isLocked(dirRead) { // a fiber that the handler started is still reading
			if err := c.sock.lock(dirRead); err != nil {
				return c.sock.wrapError("read", err)
			}
			c.sock.unlock(dirRead)
		}
		c.expireViews()
		if c.sock.isClosed() {
			return c.sock.wrapError("read", c.sock.closedErr())
		}
		if c.in.len() == 0 {
			if s.state != serverRunning && !first {
				return io.EOF
			}
			err := c.tryNextRequest()
			switch {
			case err == unix.EAGAIN:
				return c.enterIdle()
			case err == ErrShutdown:
				return io.EOF
			case err != nil:
				c.notifyHangUp(err)
				return c.sock.wrapError("read", err)
			}
		}
		if err := s.callRequest(c); err != nil {
			return err
		}
	}
}

func (s *server) callRequest(c *Conn) error {
	c.in.consumed = false
	onRequest := s.handler.Request
	if x := c.sock.optional; x != nil && x.onRequest != nil {
		onRequest = x.onRequest
	}
	err := onRequest(c)
	c.lifecycle.idleSince = notIdle // time spent in Request does not count towards the idle timeout
	if err == nil && !c.in.consumed && !c.sock.isClosed() {
		return errNoProgress
	}
	return err
}

// finishRun is deferred by the worker's fiber. It closes the connection unless that became
// idle, and releases the worker.
func (w *worker) finishRun() {
	s, c, err := w.server, w.conn, w.result
	if v := recover(); v != nil {
		err = c.logPanic(v)
	} else if err == errGoexit {
		c.logGoexit()
	}
	defer w.release()
	if err != nil {
		defer s.finishConn(c)
		s.callClose(c, err)
	}
}

func (w *worker) release() {
	s := w.server
	s.workers.Remove(&w.link)
	w.conn, w.result = nil, nil
	if len(s.idleWorkers) < maxIdleWorkers {
		s.idleWorkers = append(s.idleWorkers, w)
	}
}

func (s *server) callClose(c *Conn, err error) {
	s.loop.EndCtx()
	if shutdownFiber := c.shutdownFiber(); shutdownFiber != nil {
		_ = shutdownFiber.Wait() // drain cancels both fibers when the grace period expires
	}
	if err == io.EOF || c.sock.isClosed() && errors.Is(err, bartender.ErrClosed) {
		err = c.sock.wrapError("close", c.sock.closeCause())
	}
	onClose := s.handler.Close
	if x := c.sock.optional; x != nil && x.onClose != nil {
		onClose = x.onClose
	}
	if onClose != nil && c.lifecycle.opened {
		c.callContained(func() { onClose(c, err) })
	} else if err == errNoProgress {
		s.loop.Logger().Error(err.Error(), "peer", c.RemoteAddr())
	}
}

// callContained calls fn, a function of the application. If fn panics or calls
// runtime.Goexit, it logs that and closes c.
func (c *Conn) callContained(fn func()) {
	returned := false
	defer func() {
		if returned {
			return
		}
		if v := recover(); v != nil {
			_ = c.logPanic(v)
		} else {
			c.logGoexit()
		}
		_ = c.close()
	}()
	fn()
	returned = true
}

// logGoexit must run in a deferred call, so that the stack includes the call of runtime.Goexit.
func (c *Conn) logGoexit() {
	c.sock.loop().Logger().Error(errGoexit.Error(), "peer", c.RemoteAddr(), "stack", string(debug.Stack()))
}

// logPanic logs the recovered value v, and returns it as an error.
func (c *Conn) logPanic(v any) error {
	p, ok := v.(*bartender.PanicError)
	if !ok {
		p = &bartender.PanicError{Value: v, Stack: debug.Stack()}
	}
	c.sock.loop().Logger().Error("fibernet: panic serving a connection", "peer", c.RemoteAddr(), "panic", p.Value, "stack", string(p.Stack))
	return p
}
