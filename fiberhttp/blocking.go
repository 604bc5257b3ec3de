package fiberhttp

import (
	"context"
	"errors"
	"mime/multipart"
	"net/http"
	"runtime"
	"runtime/debug"
	"strings"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/list"
)

// abandonDelay is how long a handler under Blocking has to return after the grace period of a
// shutdown has expired and its context has been cancelled.
const abandonDelay = 250 * time.Millisecond

// Blocking returns a handler that runs h on a goroutine, while only the request's fiber waits.
// Use it for handlers that block or that start goroutines: files, pprof, SQL,
// http.TimeoutHandler and httputil.ReverseProxy. h must access the loop's state through
// Context.Call. Middleware around Blocking still runs on the loop, and so do the methods of
// any ResponseWriter that it passes in.
//
// If h panics, the middleware around Blocking gets the same value. If h has not returned 250 ms
// after the grace period of a shutdown, the server stops waiting for it.
//
// If the request is already on a goroutine, as under net/http, h is called directly.
func Blocking(h http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		x := findExchange(w, r)
		if x == nil || !x.server.loop.OnLoop() {
			h.ServeHTTP(w, r)
			return
		}
		serveOffLoop(x, h, w, r)
	})
}

// findExchange returns the exchange of r, or nil. It checks both w and r.Context(), because
// middleware may have replaced either.
func findExchange(w http.ResponseWriter, r *http.Request) *exchange {
	if x := unwrapExchange(w); x != nil {
		return x
	}
	x, _ := r.Context().Value(exchangeKey{}).(*exchange)
	return x
}

// A blockingTask runs a handler under Blocking. Its value is true unless the handler panicked.
type blockingTask = bartender.Task[bool]

// A blockingCall is one call of a handler under Blocking.
type blockingCall struct {
	handler    http.Handler
	writer     blockingWriter
	request    http.Request             // a copy, because goroutines that outlive handler may still use it
	link       list.Link[*blockingTask] // in serverState.blockingTasks
	panicValue any
}

func serveOffLoop(x *exchange, h http.Handler, w http.ResponseWriter, r *http.Request) {
	call := &blockingCall{handler: h, request: *r, writer: blockingWriter{exchange: x, inner: w, header: w.Header().Clone()}}
	b := &call.writer
	if r.Body != nil && r.Body != http.NoBody {
		call.request.Body = newBlockingBody(b, r, &call.request)
	}
	var returned bool
	// Shield lets h run even if the client has half-closed. h sees that through r.Context().
	err := x.server.loop.Shield(func() (err error) {
		returned, err = x.server.runBlockingCall(call)
		return err
	})
	if errors.Is(err, bartender.ErrCanceled) || errors.Is(err, bartender.ErrClosed) || errors.Is(err, bartender.ErrNotInFiber) {
		b.abandoned.Store(true) // h may still be running
		panic(http.ErrAbortHandler)
	}
	// Whether h returned or not, middleware sees its results, as if it had called h.
	copyRouteAndForm(r, &call.request)
	_ = b.forwardPending() // the exchange has recorded any write error
	replaceHeader(w.Header(), b.header)
	switch {
	case err != nil:
		runtime.Goexit() // as h did
	case !returned:
		x.panickedCall = call
		panic(call.panicValue)
	}
}

// copyRouteAndForm copies the fields that a ServeMux and ParseForm set. It does not assign the
// whole Request, because a goroutine of a middleware may be reading the other fields of dst.
func copyRouteAndForm(dst, src *http.Request) {
	dst.Form, dst.PostForm = src.Form, src.PostForm
	if dst.Pattern == src.Pattern {
		return
	}
	dst.Pattern = src.Pattern
	for segment := range strings.SplitSeq(src.Pattern, "/") {
		if strings.HasPrefix(segment, "{") && segment != "{$}" {
			name := strings.Trim(segment, "{.}")
			dst.SetPathValue(name, src.PathValue(name))
		}
	}
}

// runBlockingCall runs call on a goroutine, and waits until it ends or is abandoned.
func (s *serverState) runBlockingCall(call *blockingCall) (returned bool, err error) {
	if s.graceExpired {
		return false, bartender.ErrCanceled
	}
	task := bartender.StartTask(s.loop, call.runHandler)
	call.link.Value = task
	s.blockingTasks.Push(&call.link)
	defer s.blockingTasks.Remove(&call.link)
	return task.Value()
}

func (call *blockingCall) runHandler(context.Context) (returned bool, _ error) {
	defer call.writer.markClosed()
	defer removeMultipartFiles(&call.request, call.request.MultipartForm)
	defer func() {
		// The panic is logged here, because the stack at the repeated panic lacks the handler.
		if call.panicValue = recover(); call.panicValue != nil {
			call.writer.exchange.logPanic(call.panicValue, debug.Stack())
		}
	}()
	call.handler.ServeHTTP(&call.writer, &call.request)
	return true, nil
}

// handleGraceExpired abandons the handlers under Blocking that are still running after
// abandonDelay.
func (s *serverState) handleGraceExpired() {
	if s.graceExpired {
		return
	}
	s.graceExpired = true
	s.abandonAlarm = s.loop.After(abandonDelay, func() {
		abandonedCount := 0
		for task := range s.blockingTasks.All {
			task.Abandon()
			abandonedCount++
		}
		if abandonedCount > 0 {
			s.loop.Logger().Warn("fiberhttp: abandoned handlers under Blocking that ignored the cancellation of their context", "count", abandonedCount)
		}
	})
}

// removeMultipartFiles removes the temporary files of r.MultipartForm, unless it equals
// inherited, whose files are removed by the caller that parsed it.
func removeMultipartFiles(r *http.Request, inherited *multipart.Form) {
	if r.MultipartForm != nil && r.MultipartForm != inherited {
		_ = r.MultipartForm.RemoveAll() // fails if the handler has moved the files
	}
}
