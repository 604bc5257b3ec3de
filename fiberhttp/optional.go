package fiberhttp

import (
	"io"
	"math"
	"net/http"
	"sync"
	"sync/atomic"
	"unsafe"
)

// An optionalInterfaces is what middleware looks for in the ResponseWriter of an HTTP/1 server.
type optionalInterfaces interface {
	http.Flusher
	http.Hijacker
	io.ReaderFrom
	io.StringWriter
	CloseNotify() <-chan bool
}

var _, _ optionalInterfaces = (*exchange)(nil), (*blockingWriter)(nil)

// WriteString implements io.StringWriter.
func (x *exchange) WriteString(s string) (int, error) { return x.Write(viewBytes(s)) }

// viewBytes returns s without copying it, for a Write, which must neither modify nor retain it.
func viewBytes(s string) []byte { return unsafe.Slice(unsafe.StringData(s), len(s)) }

// ReadFrom implements io.ReaderFrom.
func (x *exchange) ReadFrom(src io.Reader) (int64, error) { return copyBody(x, src) }

func (x *exchange) beginBody() (remainingBytes int64) {
	if x.beginWrite(0) != nil || !allowsBody(x.status) || x.buffers.framing.contentLength < 0 {
		return math.MaxInt64
	}
	return max(x.buffers.framing.contentLength-x.writtenBytes, 0)
}

const copyBufferSize = 64 << 10

type copyBuffer [copyBufferSize]byte

var copyBufferPool = sync.Pool{New: func() any { return new(copyBuffer) }}

// A bodyWriter is the destination of copyBody.
type bodyWriter interface {
	io.Writer
	// beginBody sets the default status, and returns how many bytes Content-Length still allows.
	// It returns math.MaxInt64 if there is no such limit, or if Write will fail anyway.
	beginBody() (remainingBytes int64)
}

// copyBody copies src to w. As in net/http, it writes the bytes that fit in Content-Length before
// it returns http.ErrContentLength, and sets no status if src fails at once.
func copyBody(w bodyWriter, src io.Reader) (int64, error) {
	buffer := copyBufferPool.Get().(*copyBuffer)
	defer copyBufferPool.Put(buffer)
	return io.CopyBuffer(truncatingWriter{w}, src, buffer[:])
}

type truncatingWriter struct{ body bodyWriter }

func (w truncatingWriter) Write(p []byte) (int, error) {
	n, err := w.body.Write(p[:min(int64(len(p)), w.body.beginBody())])
	if err == nil && n < len(p) {
		err = http.ErrContentLength
	}
	return n, err
}

// A closeNotifier is the state of CloseNotify.
type closeNotifier struct {
	channel  chan bool
	disabled atomic.Bool // the handler has returned, so the end of its context is not a disconnect
}

// CloseNotify implements http.CloseNotifier. The channel receives one value if the request's
// context ends while the handler runs. Any goroutine may call it.
func (x *exchange) CloseNotify() <-chan bool {
	if notifier := x.closeNotifier.Load(); notifier != nil {
		return notifier.channel
	}
	notifier := &closeNotifier{channel: make(chan bool, 1)}
	if !x.closeNotifier.CompareAndSwap(nil, notifier) {
		return x.CloseNotify()
	}
	x.ctx.callWhenDone(notifier.notify)
	return notifier.channel
}

func (n *closeNotifier) notify() {
	if !n.disabled.Load() {
		n.channel <- true
	}
}

func (x *exchange) disableCloseNotify() {
	if notifier := x.closeNotifier.Load(); notifier != nil {
		notifier.disabled.Store(true)
	}
}
