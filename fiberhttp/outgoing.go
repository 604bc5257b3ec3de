package fiberhttp

import (
	"io"
	"net/http"
	"time"

	"github.com/bartender/bartender"
)

// An outgoingRequest is a request that a Transport has yet to send.
type outgoingRequest struct {
	req  *http.Request
	body io.ReadCloser // for the next attempt; nil once passed to Request.Write, which closes it

	cancelWatch *cancelWatch // nil if req has no Cancel channel, or once the response's Body has taken it
}

func (o *outgoingRequest) closeUnsentBody() {
	if o.body != nil {
		_ = o.body.Close() // RoundTrip returns its own error instead
	}
}

func (o *outgoingRequest) hasBody() bool { return o.req.Body != nil && o.req.Body != http.NoBody }

// isRetryable reports whether the request can be resent even if the server has received it.
func (o *outgoingRequest) isRetryable() bool {
	if o.hasBody() && o.req.GetBody == nil {
		return false
	}
	switch o.req.Method {
	case "", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace:
		return true
	}
	return o.req.Header["Idempotency-Key"] != nil || o.req.Header["X-Idempotency-Key"] != nil
}

func (o *outgoingRequest) rewindBody() (err error) {
	if o.hasBody() {
		o.body, err = o.req.GetBody()
	}
	return err
}

// takeBody transfers ownership of o.body to the caller. Request.Write closes it.
func (o *outgoingRequest) takeBody(loop *bartender.Context) *errorTrackingBody {
	source := &errorTrackingBody{ReadCloser: o.body}
	if isBlockingBody(o.body) {
		source.ReadCloser = &offloadedBody{loop: loop, source: o.body}
	}
	o.body = nil
	return source
}

// setBody sets req.Body. It chooses the framing of a body of unknown length, for which
// Request.Write would read the body on another goroutine. Can wait.
func setBody(loop *bartender.Context, req *http.Request, body io.ReadCloser) {
	req.Body = body
	if req.ContentLength > 0 {
		return
	}
	req.ContentLength = -1
	if req.Method == http.MethodConnect {
		return // the body is the tunnel's byte stream
	}
	if usuallyLacksBody(req.Method) && len(req.TransferEncoding) == 0 && len(req.Trailer) == 0 && !expectsContinue(req) {
		probed := startBodyProbe(loop, body)
		req.Body = probed
		err := loop.Timeout(bodyProbeTimeout, probed.probeFiber.Wait)
		if err == nil && probed.err == io.EOF {
			_ = probed.Close() // the body is empty
			req.Body = nil
			req.ContentLength = 0
			return
		}
	}
	req.TransferEncoding = []string{"chunked"}
}

// A deferredBody is the body of a request with "Expect: 100-continue". Its first Read waits
// until permitRead is called, or for timeout.
type deferredBody struct {
	io.ReadCloser
	loop        *bartender.Context
	timeout     time.Duration
	permitted   *bartender.Cond
	isPermitted bool
}

func (b *deferredBody) permitRead() {
	b.isPermitted = true
	b.permitted.Broadcast()
}

func (b *deferredBody) Read(p []byte) (int, error) {
	if !b.isPermitted {
		if err := b.loop.Timeout(b.timeout, b.permitted.Wait); err != nil && b.loop.Err() != nil {
			return 0, err
		}
		b.isPermitted = true
	}
	return b.ReadCloser.Read(p)
}

// usuallyLacksBody reports whether some servers reject method with a chunked body, even an
// empty one.
func usuallyLacksBody(method string) bool {
	switch method {
	case "", http.MethodGet, http.MethodHead, http.MethodDelete, http.MethodOptions, "PROPFIND", "SEARCH":
		return true
	}
	return false
}

// bodyProbeTimeout is how long a request is delayed to detect an empty body, as in net/http.
// The wait is bounded because the body's Read may depend on the response.
const bodyProbeTimeout = 200 * time.Millisecond

// A probedBody is a body whose first byte a fiber reads ahead.
type probedBody struct {
	io.ReadCloser
	probeFiber *bartender.Fiber
	firstByte  []byte // the byte that probeFiber has read, until Read returns it
	err        error  // the result of probeFiber's read
}

func startBodyProbe(loop *bartender.Context, body io.ReadCloser) *probedBody {
	b := &probedBody{ReadCloser: body, firstByte: make([]byte, 1)}
	b.probeFiber = loop.Go(func() { _, b.err = io.ReadFull(body, b.firstByte) })
	return b
}

func (b *probedBody) Read(p []byte) (int, error) {
	if err := b.probeFiber.Wait(); err != nil {
		return 0, err
	}
	switch {
	case b.err != nil:
		return 0, b.err
	case len(b.firstByte) == 0:
		return b.ReadCloser.Read(p)
	}
	n := copy(p, b.firstByte)
	b.firstByte = b.firstByte[n:]
	return n, nil
}

func (b *probedBody) Close() error {
	b.probeFiber.Cancel()
	return b.ReadCloser.Close()
}

// An errorTrackingBody records the read error of a request body, because Request.Write wraps
// it in a type that has no Unwrap method.
type errorTrackingBody struct {
	io.ReadCloser
	readErr error
}

func (b *errorTrackingBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err != nil && err != io.EOF {
		b.readErr = err
	}
	return n, err
}
