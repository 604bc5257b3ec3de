package fiberhttp

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"net/http"
	"time"

	"github.com/bartender/bartender"
)

// A responseBody is the Body of a Transport's response. Any goroutine may use it, so that
// Offload can copy it to a file.
type responseBody struct {
	loop         *bartender.Context
	ctx          context.Context // the request's context
	conn         *clientConn     // nil after the connection is released or aborted
	keepAlive    bool
	isTunnel     bool // the response accepts a CONNECT
	body         bodyReader
	err          error            // sticky error of Read
	watcherFiber *bartender.Fiber // runs watchContext; nil if ctx cannot be cancelled

	cancelWatch *cancelWatch // nil if the request has no Cancel channel
	// The chunk decoder stores the trailer in decodedTrailer, and Read copies it to trailer. So
	// drainBody does not modify a Response that the caller may be reading on another goroutine.
	decodedTrailer, trailer *http.Header
}

// newResponseWithBody returns parsed, or a copy of it, with a Body that reads body and owns c.
func newResponseWithBody(parsed *http.Response, c *clientConn, body bodyReader, outgoing *outgoingRequest, keepAlive bool) *http.Response {
	b := &responseBody{loop: c.transport.loop, ctx: outgoing.req.Context(), conn: c, keepAlive: keepAlive, body: body}
	b.isTunnel = outgoing.req.Method == http.MethodConnect && parsed.StatusCode/100 == 2
	b.cancelWatch, outgoing.cancelWatch = outgoing.cancelWatch, nil
	if b.cancelWatch != nil {
		b.cancelWatch.onCancel = func() { _ = b.releaseConn(errRequestCanceled) }
	}
	if b.ctx.Done() != nil {
		b.watcherFiber = b.loop.Go(b.watchContext)
	}
	resp := parsed
	if body.chunkDecoder != nil {
		resp = new(*parsed)
		parsed.Trailer = nil
		b.decodedTrailer, b.trailer = &parsed.Trailer, &resp.Trailer
	}
	resp.Body = b
	return resp
}

// watchContext aborts the connection when the request's context is done, even if the body is
// never read or closed. It runs in a fiber, because context.AfterFunc would make a simulation
// nondeterministic. A short body is usually consumed before that fiber starts.
func (b *responseBody) watchContext() {
	if b.conn == nil {
		return
	}
	_ = b.loop.Call(b.ctx, b.loop.Park) // releaseConn cancels this wait
	if b.conn != nil && b.ctx.Err() != nil {
		b.keepAlive = false
		b.conn.abort()
	}
}

func (b *responseBody) Read(p []byte) (n int, err error) {
	err = b.loop.Call(b.ctx, func() (err error) {
		if b.err != nil {
			return b.err
		}
		n, err = b.body.Read(p)
		if errors.Is(err, bartender.ErrClosed) && b.ctx.Err() != nil {
			return bartender.ErrCanceled // watchContext aborted the connection; Call converts this to ctx's error
		}
		if err == io.EOF {
			b.finishBody()
		}
		return err
	})
	if err == nil || err == errConcurrentRead {
		return n, err
	}
	return n, b.releaseConn(addCancelCause(b.ctx, err))
}

// finishBody runs when Read has reached EOF. Can wait.
func (b *responseBody) finishBody() {
	if b.trailer != nil && *b.decodedTrailer != nil {
		if *b.trailer == nil {
			*b.trailer = http.Header{}
		}
		maps.Copy(*b.trailer, *b.decodedTrailer)
	}
	if b.keepAlive && b.conn != nil {
		b.conn.waitForSender()
	}
}

func (b *responseBody) Close() error {
	_ = b.releaseConn(http.ErrBodyReadAfterClose)
	return nil
}

// releaseConn releases the connection if reason is io.EOF, and otherwise drains or aborts it. It
// returns the error that later reads return, which the first call determines.
func (b *responseBody) releaseConn(reason error) error {
	return b.loop.Do(func() error {
		c := b.conn
		if c == nil {
			return b.err
		}
		b.conn = nil
		b.err = reason
		if b.watcherFiber != nil {
			b.watcherFiber.Cancel()
		}
		b.cancelWatch.stop()
		switch {
		case b.isTunnel && (reason == io.EOF || reason == http.ErrBodyReadAfterClose):
			c.closeTunnel()
		case reason == io.EOF:
			c.release(b.keepAlive)
		case reason == http.ErrBodyReadAfterClose && b.keepAlive && !b.body.readInProgress && b.body.remainingBytes <= maxDrainBytes:
			c.drainBody(&b.body)
		default:
			c.abort()
			b.err = cmp.Or(c.sendErr, reason)
		}
		return b.err
	})
}

// drainTimeout limits the time to discard the rest of a closed response body, as in net/http.
const drainTimeout = 50 * time.Millisecond

// drainBody starts a fiber that discards the rest of body, and then releases or aborts c.
func (c *clientConn) drainBody(body *bodyReader) {
	loop, pool := c.transport.loop, &c.transport.pool
	generation := pool.generation
	pool.drainingCount++
	loop.Go(func() {
		_ = loop.Timeout(drainTimeout, func() error {
			_, err := io.CopyN(io.Discard, body, maxDrainBytes+1)
			return err
		})
		pool.drainingCount--
		if body.isComplete() {
			c.release(generation == pool.generation)
		} else {
			c.abort()
		}
	})
}
