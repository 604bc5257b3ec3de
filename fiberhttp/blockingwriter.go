package fiberhttp

import (
	"bufio"
	"context"
	"io"
	"maps"
	"math"
	"net"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bartender/bartender"
)

// A blockingWriter is the ResponseWriter of a handler under Blocking. A call to the loop costs
// microseconds, so it buffers small writes, and a short response needs no call.
type blockingWriter struct {
	exchange  *exchange
	inner     http.ResponseWriter // used only on the loop
	header    http.Header         // returned by Header
	abandoned atomic.Bool         // the server no longer waits for the handler, so inner must not be used

	// mu guards the fields below, and stays locked across callOnLoop. The loop never locks it:
	// it accesses these fields only for a caller that has locked mu, or after markClosed.
	mu             sync.Mutex
	status         int         // zero until WriteHeader
	headerSnapshot http.Header // copy of header at WriteHeader; nil once passed to inner
	remainingBytes int64       // what Content-Length or status still allows; a longer write is forwarded immediately
	forwardFailed  bool        // inner has returned an error, so each write is forwarded immediately
	pendingOutput  []byte
	closedErr      error // if not nil, returned by all later calls
}

func (b *blockingWriter) markClosed() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closedErr = errHandlerReturned
}

// callOnLoop runs forwardPending and then fn on the loop. The caller has locked mu.
func (b *blockingWriter) callOnLoop(fn func() error) error {
	if b.closedErr != nil {
		return b.closedErr
	}
	return b.runInFiber(func() error {
		if err := b.forwardPending(); err != nil {
			return err
		}
		return fn()
	})
}

// runInFiber runs fn through Context.Call. If fn panics, as the ResponseWriter or Body of a
// middleware may, runInFiber panics with the same value.
func (b *blockingWriter) runInFiber(fn func() error) error {
	if b.abandoned.Load() {
		return errHandlerAbandoned
	}
	defer func() {
		v := recover()
		if p, ok := v.(*bartender.PanicError); ok {
			v = p.Value
		}
		if v != nil {
			panic(v)
		}
	}()
	return b.exchange.server.loop.Call(context.Background(), func() error {
		if b.abandoned.Load() {
			return errHandlerAbandoned
		}
		return fn()
	})
}

func (b *blockingWriter) forwardPending() error {
	if b.headerSnapshot != nil {
		replaceHeader(b.inner.Header(), b.headerSnapshot)
		b.headerSnapshot = nil
		b.inner.WriteHeader(b.status)
	}
	if len(b.pendingOutput) == 0 {
		return nil
	}
	_, err := b.inner.Write(b.pendingOutput)
	b.pendingOutput = b.pendingOutput[:0]
	b.forwardFailed = b.forwardFailed || err != nil
	return err
}

func replaceHeader(dst, src http.Header) {
	clear(dst)
	maps.Copy(dst, src)
}

func (b *blockingWriter) Header() http.Header { return b.header }

func (b *blockingWriter) WriteHeader(status int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.status == 0 && b.closedErr == nil {
		checkStatus(status)
	}
	if b.status == 0 && !isInformational(status) {
		b.setStatus(status)
		return
	}
	_ = b.callOnLoop(func() error {
		replaceHeader(b.inner.Header(), b.header.Clone())
		b.inner.WriteHeader(status)
		return nil
	})
}

// setStatus does nothing if the status is already set. The caller has locked mu.
func (b *blockingWriter) setStatus(status int) {
	if b.status != 0 || b.closedErr != nil {
		return
	}
	b.status = status
	b.headerSnapshot = b.header.Clone()
	b.remainingBytes = math.MaxInt64
	if !allowsBody(status) {
		b.remainingBytes = 0
	} else if value := firstValue(b.header["Content-Length"]); value != "" {
		if n, err := strconv.ParseInt(value, 10, 64); err == nil && n >= 0 {
			b.remainingBytes = n
		}
	}
}

func (b *blockingWriter) beginBody() (remainingBytes int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.setStatus(http.StatusOK)
	if b.closedErr != nil || !allowsBody(b.status) {
		return math.MaxInt64
	}
	return max(b.remainingBytes, 0)
}

func (b *blockingWriter) ReadFrom(src io.Reader) (int64, error) { return copyBody(b, src) }

func (b *blockingWriter) WriteString(s string) (int, error) { return b.Write(viewBytes(s)) }

func (b *blockingWriter) CloseNotify() <-chan bool { return b.exchange.CloseNotify() }

func (b *blockingWriter) Write(p []byte) (n int, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.setStatus(http.StatusOK)
	b.remainingBytes -= int64(len(p))
	if b.closedErr == nil && !b.forwardFailed && b.remainingBytes >= 0 && len(b.pendingOutput)+len(p) <= 2*bodyBufferSize {
		b.pendingOutput = append(b.pendingOutput, p...)
		return len(p), nil
	}
	err = b.callOnLoop(func() (err error) {
		n, err = b.inner.Write(p)
		return err
	})
	return n, err
}

func (b *blockingWriter) Flush() { _ = b.FlushError() }

func (b *blockingWriter) FlushError() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.setStatus(http.StatusOK)
	return b.callOnLoop(http.NewResponseController(b.inner).Flush)
}

func (b *blockingWriter) Hijack() (conn net.Conn, buffered *bufio.ReadWriter, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	err = b.callOnLoop(func() (err error) {
		conn, buffered, err = http.NewResponseController(b.inner).Hijack()
		return err
	})
	if err == nil {
		b.closedErr = http.ErrHijacked
	}
	return conn, buffered, err
}

// callController runs fn on the loop. It does not lock mu, because another goroutine sets a
// deadline to interrupt a Write that has locked it.
func (b *blockingWriter) callController(fn func(*http.ResponseController) error) error {
	return b.runInFiber(func() error { return fn(http.NewResponseController(b.inner)) })
}

func (b *blockingWriter) SetReadDeadline(t time.Time) error {
	return b.callController(func(rc *http.ResponseController) error { return rc.SetReadDeadline(t) })
}

func (b *blockingWriter) SetWriteDeadline(t time.Time) error {
	return b.callController(func(rc *http.ResponseController) error { return rc.SetWriteDeadline(t) })
}

func (b *blockingWriter) EnableFullDuplex() error {
	return b.callController((*http.ResponseController).EnableFullDuplex)
}
