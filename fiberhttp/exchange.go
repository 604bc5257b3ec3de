package fiberhttp

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"reflect"
	"runtime/debug"
	"sync/atomic"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
)

var (
	errOffLoop = fmt.Errorf("fiberhttp: a handler used its ResponseWriter or its request's Body from another goroutine; "+
		"wrap it in fiberhttp.Blocking: %w", bartender.ErrWrongGoroutine)
	errHandlerReturned  = errors.New("fiberhttp: the ResponseWriter was used after its handler had returned")
	errHandlerPanicked  = errors.New("fiberhttp: the handler panicked")
	errHandlerAbandoned = fmt.Errorf("fiberhttp: the server has shut down without waiting for the handler: %w", bartender.ErrClosed)
)

// An exchangeState is the lifecycle state of an exchange. It changes once, from stateHandling
// to one of the others.
type exchangeState uint8

const (
	stateHandling exchangeState = iota // the handler runs, and may read and write
	stateDetached                      // Hijack or Upgrade owns the connection
	stateReturned                      // the handler has returned
)

// An exchange is one request and its response, and implements http.ResponseWriter. It is never
// reused, so a handler that retains it cannot write to a later response.
type exchange struct {
	server *serverState
	conn   *fibernet.Conn
	req    *http.Request
	ctx    requestContext
	info   *connInfo

	body          bodyReader
	readAhead     *readAheadBuffer // nil unless a handler under Blocking has the Body
	state         exchangeState
	bodyClosed    bool
	continueState continueState
	fullDuplex    bool // the handler reads the request body after the response has started

	response
	hijacked *hijackedConn

	scope              bartender.CancelScope         // of the handler
	stopHangUpWatch    func()                        // from Conn.WatchHangUp; nil while no watch is active
	closeNotifier      atomic.Pointer[closeNotifier] // nil until CloseNotify
	panickedCall       *blockingCall                 // has logged its panic, which Blocking then repeats
	raisedReadAhead    bool                          // watchDisconnect has called conn.SetReadAhead
	clientDisconnected bool                          // the client has disconnected or half-closed, or a write to it has failed
	hasDeadline        bool                          // the handler has set a deadline on conn
	usedOffLoop        atomic.Bool                   // a method was called off the loop; any goroutine may set it
}

// serve runs the handler and finishes its response. An error closes the connection.
func (x *exchange) serve() error {
	req := x.req
	x.response = newResponse(req)
	if !x.body.isComplete() {
		req.Body = (*requestBody)(x)
		if x.isHTTP11 && expectsContinue(req) {
			x.continueState = continuePending
		}
	}
	defer x.releaseResources()
	if err := x.scope.Run(x.server.loop, x.runHandler); err != nil {
		return err
	}
	if x.state == stateDetached {
		return x.finishDetached()
	}
	x.state = stateReturned
	return x.finishResponse()
}

// runHandler runs the handler in x.scope, which is cancelled when the client disconnects.
func (x *exchange) runHandler() (err error) {
	x.ctx.Context, x.ctx.exchange = x.server.loop.Ctx(), x
	*x.req = *x.req.WithContext(&x.ctx) // overwrite *x.req, where the chunk decoder stores the trailer
	x.watchDisconnect()
	err = errHandlerPanicked // recover cannot tell, because it returns nil under GODEBUG=panicnil=1
	defer func() {
		x.unwatchDisconnect()
		x.disableCloseNotify()
		v := recover()
		if v != nil && (x.panickedCall == nil || !reflect.DeepEqual(v, x.panickedCall.panicValue)) {
			x.logPanic(v, debug.Stack())
		}
	}()
	if x.req.RequestURI != "*" || x.req.Method != http.MethodOptions {
		x.server.Handler.ServeHTTP(x, x.req)
	}
	return nil
}

// logPanic logs value unless it is http.ErrAbortHandler. Any goroutine may call it.
func (x *exchange) logPanic(value any, stack []byte) {
	p, ok := value.(*bartender.PanicError)
	if !ok {
		p = &bartender.PanicError{Value: value, Stack: stack}
	}
	if !errors.Is(p, http.ErrAbortHandler) {
		x.server.loop.Logger().Error("fiberhttp: panic in a handler", "peer", x.info.remoteAddr, "panic", p.Value, "stack", string(p.Stack))
	}
}

// finishResponse sends the rest of the response, after the handler has returned.
func (x *exchange) finishResponse() error {
	if x.usedOffLoop.Load() {
		if x.headerCommitted {
			return errOffLoop
		}
		return x.server.sendErrorResponse(x.conn, &statusError{http.StatusInternalServerError, "the handler failed"})
	}
	if x.writeBlocked {
		return errHandlerReturned
	}
	if x.status == 0 {
		x.setStatus(http.StatusOK)
	}
	if !x.headerCommitted {
		x.drainBody() // before the header is committed, so that it can include "Connection: close"
	}
	if err := x.sendFinal(); err != nil {
		return err
	}
	x.drainBody()
	if x.closeAfterReply || x.hasLengthMismatch() {
		return io.EOF
	}
	return x.clearDeadlines()
}

func (x *exchange) clearDeadlines() error {
	if !x.hasDeadline {
		return nil
	}
	return x.conn.SetDeadline(time.Time{})
}

func (x *exchange) releaseResources() {
	if x.state == stateHandling {
		x.state = stateReturned
	}
	x.releaseBuffers()
	x.readAhead.takeAll()
	removeMultipartFiles(x.req, nil)
}

// checkOnLoop returns errOffLoop for a call from another goroutine. Forwarding the call to the
// loop would deadlock if the handler were blocking on that goroutine. Handlers seldom check
// write errors, so it also marks the whole response as failed.
func (x *exchange) checkOnLoop() error {
	if x.server.loop.OnLoop() {
		return nil
	}
	alreadyLogged := x.usedOffLoop.Swap(true)
	if !alreadyLogged {
		x.server.loop.Logger().Error(errOffLoop.Error(), "stack", string(debug.Stack()))
	}
	return errOffLoop
}

// checkHandlerActive returns an error unless the caller is on the loop and x is in
// stateHandling.
func (x *exchange) checkHandlerActive() error {
	if err := x.checkOnLoop(); err != nil {
		return err
	}
	switch x.state {
	case stateDetached:
		return http.ErrHijacked
	case stateReturned:
		return errHandlerReturned
	}
	return nil
}
