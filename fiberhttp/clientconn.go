package fiberhttp

import (
	"bufio"
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"net/url"
	"sync"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/list"
	"golang.org/x/net/http/httpguts"
)

var (
	errNoResponse = errors.New("fiberhttp: the connection ended with no response")
	// The Body of a 101 response is the connection, which ignores the request's context.
	errUnexpectedUpgrade = errors.New("status 101 for a request with no Upgrade header")
)

// A clientConn is a Transport's connection. Its ownership passes from the pool to a call of
// RoundTrip, and then to the response's Body.
type clientConn struct {
	transport *Transport
	origin    origin
	conn      *fibernet.Conn
	tlsState  *tls.ConnectionState
	writer    queueWriter
	// forwardingProxy is the proxy at the other end of conn, or nil if conn leads to the server.
	forwardingProxy *url.URL
	// isRelayed prevents reuse, because HasPendingInput cannot see the input in a relay.
	isRelayed bool

	// A separate fiber sends the request body, because the server may respond before it has
	// read the whole body, or stop reading until its response is read.
	senderFiber *bartender.Fiber // nil unless a body is being sent
	sendErr     error            // the error of sending the request, unless conn caused it

	// The fields below belong to the pool.
	poolLink, originLink list.Link[*clientConn]
	idleSince            time.Time
	onHangUp             func(error) // closes c while it is idle; a field, so that the closure is allocated once
	stopHangUpWatch      func()
}

func newClientConn(t *Transport, r route, conn *fibernet.Conn) *clientConn {
	c := &clientConn{transport: t, origin: r.toOrigin(), conn: conn, isRelayed: r.needsRelay(), tlsState: conn.TLS(), writer: queueWriter{conn: conn}}
	if r.isForwarded {
		c.forwardingProxy = r.proxy
	}
	c.poolLink.Value = c
	c.originLink.Value = c
	c.onHangUp = func(error) { t.closeIdle(c) }
	return c
}

// abort resets a connection whose request or response is incomplete.
func (c *clientConn) abort() {
	if c.senderFiber != nil {
		c.senderFiber.Cancel()
	}
	_ = c.conn.Abort() // fails only if conn is already closed
}

// closeTunnel closes c after a successful CONNECT. Unlike abort, it sends the queued output.
func (c *clientConn) closeTunnel() {
	if c.senderFiber != nil {
		c.senderFiber.Cancel()
	}
	_ = c.conn.Close()
}

// release returns c to the pool or closes it, after a complete response has been read.
func (c *clientConn) release(keepAlive bool) {
	switch {
	case c.senderFiber != nil || c.sendErr != nil || c.writer.err != nil:
		c.abort()
	case keepAlive:
		c.transport.putIdle(c)
	default:
		_ = c.conn.Close() // the response is complete, so the error is irrelevant
	}
}

// senderTimeout limits the wait for the end of a request whose response is complete, as in
// net/http. The server may respond before the last Read of the request's body returns io.EOF.
const senderTimeout = 50 * time.Millisecond

// waitForSender gives the sender the time to finish, so that c can be reused. Can wait.
func (c *clientConn) waitForSender() {
	if c.senderFiber != nil {
		_ = c.transport.loop.Timeout(senderTimeout, c.senderFiber.Wait) // release handles a failure
	}
}

func (c *clientConn) roundTrip(outgoing *outgoingRequest) (*http.Response, error) {
	req := c.prepareRequest(outgoing)
	var deferred *deferredBody
	if outgoing.hasBody() {
		deferred = c.startSender(req, outgoing.takeBody(c.transport.loop))
	} else {
		c.sendRequest(req, nil)
	}
	resp, p, err := c.readResponse(outgoing.req, deferred)
	if err != nil {
		c.abort()
		return nil, cmp.Or(c.sendErr, err)
	}
	keepAlive := !resp.Close && !req.Close && !httpguts.HeaderValuesContainsToken(req.Header["Connection"], "close") &&
		req.Method != http.MethodConnect && resp.StatusCode >= http.StatusOK && !c.isRelayed
	if deferred != nil && !deferred.isPermitted {
		if keepAlive {
			deferred.permitRead() // the server expects the body before the next request
		} else if c.senderFiber != nil {
			c.senderFiber.Cancel()
		}
	}
	resp.TLS = c.tlsState
	resp = c.attachBody(resp, p, outgoing, keepAlive)
	if c.sendErr != nil && resp.StatusCode < http.StatusMultipleChoices {
		_ = resp.Body.Close()
		return nil, c.sendErr // the server has accepted a part of the body, such as ContentLength bytes of a longer one
	}
	return resp, nil
}

// prepareRequest returns original, or a copy if it has a body or needs more headers.
func (c *clientConn) prepareRequest(outgoing *outgoingRequest) *http.Request {
	original := outgoing.req
	requestsGzip := c.transport.shouldRequestGzip(original)
	requestsClose := c.transport.isPoolDisabled() && original.Header["Upgrade"] == nil
	if !requestsGzip && !requestsClose && c.forwardingProxy == nil && !outgoing.hasBody() {
		return original
	}
	req := *original
	req.Close = req.Close || requestsClose
	req.Header = make(http.Header, len(original.Header)+1)
	maps.Copy(req.Header, original.Header)
	if requestsGzip {
		req.Header["Accept-Encoding"] = acceptGzip
	}
	if c.forwardingProxy != nil {
		setProxyAuthorization(req.Header, c.forwardingProxy)
	}
	return &req
}

var acceptGzip = []string{"gzip"}

// startSender sends req with the body source in a new fiber. It returns nil unless that body
// waits for status 100.
func (c *clientConn) startSender(req *http.Request, source *errorTrackingBody) (deferred *deferredBody) {
	loop, timeout := c.transport.loop, cmp.Or(c.transport.ExpectContinueTimeout, time.Second)
	if timeout > 0 && expectsContinue(req) {
		deferred = &deferredBody{ReadCloser: source.ReadCloser, loop: loop, timeout: timeout, permitted: bartender.NewCond(loop)}
		source.ReadCloser = deferred
	}
	c.senderFiber = loop.Go(func() {
		setBody(loop, req, source)
		c.sendRequest(req, source)
	})
	return deferred
}

// sendRequest writes req. It leaves connection errors for readResponse to report, because a
// response may have arrived before the error.
func (c *clientConn) sendRequest(req *http.Request, source *errorTrackingBody) {
	err := c.writer.writeRequest(req, c.forwardingProxy != nil)
	c.senderFiber = nil
	if err == nil || c.writer.err != nil || c.transport.loop.Err() != nil {
		return
	}
	c.sendErr = err
	if source != nil && source.readErr != nil {
		c.sendErr = source.readErr
	}
	c.abort()
}

// readResponse returns the head of the response to req, and its parser. deferred may be nil.
func (c *clientConn) readResponse(req *http.Request, deferred *deferredBody) (*http.Response, *parser, error) {
	if _, err := c.conn.Peek(1); err != nil {
		if isTimeoutOrCancel(err) || c.sendErr != nil {
			return nil, nil, err
		}
		return nil, nil, fmt.Errorf("%w: %w", errNoResponse, err)
	}
	return c.transport.readFinalHead(c.conn, req, deferred)
}

// readFinalHead returns the first response that is not informational, and its parser. Status
// 100 permits the reading of deferred, unless that is nil.
func (t *Transport) readFinalHead(conn *fibernet.Conn, req *http.Request, deferred *deferredBody) (*http.Response, *parser, error) {
	limit := cmp.Or(t.MaxHeaderBytes, 1<<20)
	for remainingBytes := limit; ; {
		head := headScanner{conn: conn, maxBytes: remainingBytes}
		p, err := head.readHead()
		if err == errHeadTooLarge {
			err = fmt.Errorf("%w: the limit for a response is %d bytes", err, limit)
		}
		if err != nil {
			return nil, nil, err
		}
		resp, err := http.ReadResponse(p.reader, req)
		if err == nil && resp.StatusCode == http.StatusSwitchingProtocols && req.Header.Get("Upgrade") == "" {
			err = errUnexpectedUpgrade
		}
		if err == nil && !isInformational(resp.StatusCode) {
			return resp, p, nil
		}
		p.returnToPool()
		if err != nil {
			return nil, nil, fmt.Errorf("fiberhttp: malformed response: %w", err)
		}
		if resp.StatusCode == http.StatusContinue && deferred != nil {
			deferred.permitRead()
		}
		remainingBytes -= head.lineEnd
		if trace := httptrace.ContextClientTrace(req.Context()); trace != nil && trace.Got1xxResponse != nil {
			if err := trace.Got1xxResponse(resp.StatusCode, textproto.MIMEHeader(resp.Header)); err != nil {
				return nil, nil, err
			}
			remainingBytes = limit // the hook decides how many to accept
		}
	}
}

// attachBody returns resp with a Body that owns c. It takes ownership of p. Can wait.
func (c *clientConn) attachBody(resp *http.Response, p *parser, outgoing *outgoingRequest, keepAlive bool) *http.Response {
	body := newBodyReader(p, resp.Body, resp.ContentLength, resp.TransferEncoding)
	switch {
	case resp.StatusCode == http.StatusSwitchingProtocols:
		resp.Body = c.conn
	case body.isComplete():
		if keepAlive {
			c.waitForSender()
		}
		c.release(keepAlive)
	default:
		resp = newResponseWithBody(resp, c, body, outgoing, keepAlive)
		if c.transport.shouldRequestGzip(outgoing.req) {
			decodeGzip(resp)
		}
	}
	return resp
}

// A queueWriter is an io.Writer that calls Conn.Queue.
type queueWriter struct {
	conn *fibernet.Conn
	err  error
}

func (w *queueWriter) Write(p []byte) (int, error) {
	w.err = w.conn.Queue(p)
	if w.err != nil {
		return 0, w.err
	}
	return len(p), nil
}

// ReadFrom makes a bufio.Writer forward a long body in large chunks, without buffering it.
func (w *queueWriter) ReadFrom(r io.Reader) (int64, error) {
	return io.Copy(struct{ io.Writer }{w}, r)
}

var requestWriterPool = sync.Pool{New: func() any { return bufio.NewWriter(nil) }}

func (w *queueWriter) writeRequest(req *http.Request, toProxy bool) error {
	buffered := requestWriterPool.Get().(*bufio.Writer)
	defer requestWriterPool.Put(buffered)
	defer buffered.Reset(nil)
	buffered.Reset(w)
	write := req.Write
	if toProxy {
		write = req.WriteProxy
	}
	if err := write(buffered); err != nil {
		return err
	}
	return buffered.Flush()
}
