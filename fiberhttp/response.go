package fiberhttp

import (
	"fmt"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/bartender/bartender"
)

const (
	// bodyBufferSize is how much of a body is buffered before the header is committed, as in
	// net/http. A body that fits gets a Content-Length, and a longer one is chunked.
	bodyBufferSize = 2048
	// maxQueueChunkSize is the most that a large Write queues in one call.
	maxQueueChunkSize = maxBytesBeforeYield
)

var errConcurrentWrite = fmt.Errorf("fiberhttp: another fiber is writing the response: %w", bartender.ErrBusy)

// A response contains the ResponseWriter state of an exchange.
type response struct {
	// These are copied from the request before the handler runs, because it may modify the
	// request.
	isHTTP11        bool
	isHead          bool
	isConnect       bool
	closeAfterReply bool // the connection is closed after this response

	header       http.Header      // returned by Header; nil until its first call
	status       int              // zero until WriteHeader
	writtenBytes int64            // body bytes passed to Write
	buffers      *responseBuffers // nil until WriteHeader, and after the exchange

	headerCommitted bool // the head is complete and can no longer change
	chunked         bool
	writeBlocked    bool  // a write is parked in waitInWrite
	writeErr        error // the first write error, which all later writes return

	queuedBytes          int64 // all output so far, with the head and the chunk framing
	bytesSinceYieldCheck int   // bytes sent since the last comparison with maxBytesBeforeYield
	yieldCheckTurn       int64 // Stats.Turns at that comparison
	writeDeadline        time.Time
}

func newResponse(req *http.Request) response {
	// The input after a CONNECT may be tunnel data, so the connection is not reused
	// even if the handler rejects the request.
	isConnect := req.Method == http.MethodConnect
	return response{isHTTP11: req.ProtoMinor > 0, isHead: req.Method == http.MethodHead, isConnect: isConnect, closeAfterReply: req.Close || isConnect}
}

// responseBuffers contains the output that has not been queued yet, and its framing.
type responseBuffers struct {
	framing framing // derived from the header at WriteHeader
	head    []byte  // the bytes that precede body: the response head or a chunk-size line
	body    []byte
}

var bufferPool = sync.Pool{New: func() any {
	return &responseBuffers{head: make([]byte, 0, 512), body: make([]byte, 0, bodyBufferSize)}
}}

func (r *response) releaseBuffers() {
	b := r.buffers
	r.buffers = nil
	if b != nil && !r.writeBlocked {
		b.head, b.body = b.head[:0], b.body[:0]
		bufferPool.Put(b)
	}
}

// hasLengthMismatch reports whether the bytes written differ from the declared Content-Length.
func (r *response) hasLengthMismatch() bool {
	contentLength := r.buffers.framing.contentLength
	return r.hasBody() && contentLength >= 0 && r.writtenBytes != contentLength
}

func (r *response) hasBody() bool { return !r.isHead && allowsBody(r.status) }

// isTunnel reports whether r is a 2xx response to CONNECT. The bytes after its head are
// not HTTP, so it has no Content-Length, Transfer-Encoding or "Connection: close".
func (r *response) isTunnel() bool { return r.isConnect && r.status/100 == 2 }

func allowsBody(status int) bool {
	return status >= 200 && status != http.StatusNoContent && status != http.StatusNotModified
}

func isInformational(status int) bool {
	return status/100 == 1 && status != http.StatusSwitchingProtocols
}

func checkStatus(status int) {
	if status < 100 || status > 999 {
		panic(fmt.Sprintf("invalid WriteHeader code %v", status))
	}
}

// Header implements http.ResponseWriter.
func (x *exchange) Header() http.Header {
	if err := x.checkOnLoop(); err != nil {
		return http.Header{}
	}
	if x.header == nil {
		x.header = http.Header{}
	}
	return x.header
}

// WriteHeader implements http.ResponseWriter.
func (x *exchange) WriteHeader(status int) {
	if err := x.checkHandlerActive(); err != nil {
		return
	}
	if x.status != 0 {
		x.server.loop.Logger().Warn("fiberhttp: superfluous call of WriteHeader", "status", status, "sent", x.status, "pattern", x.req.Pattern)
		return
	}
	checkStatus(status)
	if !isInformational(status) {
		x.setStatus(status)
		return
	}
	if status == http.StatusContinue {
		x.disableContinue()
	}
	if x.isHTTP11 { // an HTTP/1.0 client would parse it as the final response
		_ = x.queueOutput(formatInformationalHead(status, x.header)) // the next write reports a failure
	}
}

// beginWrite counts n more body bytes, or returns the error that forbids the write.
func (x *exchange) beginWrite(n int) error {
	if err := x.checkHandlerActive(); err != nil {
		return err
	}
	if x.writeBlocked {
		return errConcurrentWrite
	}
	if x.status == 0 {
		x.setStatus(http.StatusOK)
	}
	if n > 0 && !allowsBody(x.status) {
		return http.ErrBodyNotAllowed
	}
	x.writtenBytes += int64(n)
	if contentLength := x.buffers.framing.contentLength; n > 0 && contentLength >= 0 && x.writtenBytes > contentLength {
		return http.ErrContentLength
	}
	return x.writeErr
}

// Write implements http.ResponseWriter.
func (x *exchange) Write(p []byte) (n int, err error) {
	if err := x.beginWrite(len(p)); err != nil {
		return 0, err
	}
	b := x.buffers
	for len(b.body)+len(p)-n > bodyBufferSize {
		var chunkSize int
		if len(b.body) == 0 {
			chunkSize = min(len(p)-n, maxQueueChunkSize)
			err = x.sendBody(p[n : n+chunkSize])
		} else {
			chunkSize = bodyBufferSize - len(b.body)
			b.body = append(b.body, p[n:n+chunkSize]...)
			err = x.sendBuffered()
		}
		if err != nil {
			return n, err
		}
		n += chunkSize
	}
	b.body = append(b.body, p[n:]...)
	return len(p), nil
}

// Flush implements http.Flusher.
func (x *exchange) Flush() { _ = x.FlushError() }

// FlushError supports http.ResponseController. The queued output is written by the end of the
// loop's turn.
func (x *exchange) FlushError() error {
	if err := x.beginWrite(0); err != nil {
		return err
	}
	return x.sendBuffered()
}

func (x *exchange) sendBuffered() error {
	b := x.buffers
	err := x.sendBody(b.body)
	b.body = b.body[:0]
	return err
}

var crlf = []byte("\r\n")

// sendBody sends p as the next part of the body, preceded by the head if that is unsent.
func (x *exchange) sendBody(p []byte) (err error) {
	if !x.headerCommitted {
		x.commitHeader(p)
	}
	b := x.buffers
	switch {
	case x.isHead || len(p) == 0:
		err = x.queueOutput(b.head)
	case x.chunked:
		b.head = strconv.AppendInt(b.head, int64(len(p)), 16)
		b.head = append(b.head, crlf...)
		err = x.queueOutput(b.head, p, crlf)
	case len(b.head) == 0:
		err = x.queueOutput(p) // fibernet writes a single large slice without copying it
	default:
		err = x.queueOutput(b.head, p)
	}
	b.head = b.head[:0]
	if err == nil && x.isHead {
		return x.discardBody(len(p))
	}
	return err
}

// sendFinal sends the buffered output and, if the body is chunked, the last chunk.
func (x *exchange) sendFinal() error {
	err := x.sendBuffered()
	if err != nil || !x.chunked {
		return err
	}
	return x.queueOutput(appendLastChunk(x.buffers.head, x.header, x.buffers.framing.trailerNames))
}

// SetReadDeadline supports http.ResponseController.
func (x *exchange) SetReadDeadline(t time.Time) error {
	if err := x.checkHandlerActive(); err != nil {
		return err
	}
	x.hasDeadline = true
	return x.conn.SetReadDeadline(t)
}

// SetWriteDeadline supports http.ResponseController.
func (x *exchange) SetWriteDeadline(t time.Time) error {
	if err := x.checkHandlerActive(); err != nil {
		return err
	}
	x.hasDeadline = true
	x.writeDeadline = t
	return x.conn.SetWriteDeadline(t)
}

// EnableFullDuplex supports http.ResponseController. A handler may always read after it has
// written, but without this call the connection is not reused if 256 KiB or more was unread
// when the response started.
func (x *exchange) EnableFullDuplex() error {
	if err := x.checkHandlerActive(); err != nil {
		return err
	}
	x.fullDuplex = true
	return nil
}
