package fiberhttp

import (
	"io"
	"net/http"
	"sync"
)

// A blockingBody is the request Body of a handler under Blocking.
type blockingBody struct {
	writer *blockingWriter
	body   io.ReadCloser
	// readAhead is nil if middleware has replaced the exchange's Body, because bytes that were
	// read through that middleware could not be returned to it.
	readAhead *readAheadBuffer
	// net/http stores an undeclared trailer in outerRequest, and the handler reads
	// innerRequest.
	outerRequest, innerRequest *http.Request
}

func newBlockingBody(writer *blockingWriter, outerRequest, innerRequest *http.Request) *blockingBody {
	b := &blockingBody{writer: writer, body: outerRequest.Body, outerRequest: outerRequest, innerRequest: innerRequest}
	if x := writer.exchange; b.body == (*requestBody)(x) {
		if x.readAhead == nil {
			x.readAhead = new(readAheadBuffer)
		}
		b.readAhead = x.readAhead
	}
	return b
}

func (b *blockingBody) Read(p []byte) (n int, err error) {
	if n := b.readAhead.read(p); n > 0 {
		return n, nil
	}
	return b.readOnLoop(p)
}

func (b *blockingBody) readOnLoop(p []byte) (n int, err error) {
	err = b.writer.runInFiber(func() (err error) {
		if b.readAhead != nil {
			n, err = b.writer.exchange.readBodyAhead(p)
		} else {
			n, err = b.body.Read(p)
		}
		if err == io.EOF && b.innerRequest.Trailer == nil && b.outerRequest.Trailer != nil {
			b.innerRequest.Trailer = b.outerRequest.Trailer
		}
		return err
	})
	return n, err
}

func (b *blockingBody) Close() error { return b.writer.runInFiber(b.body.Close) }

// readBodyAhead is requestBody.Read that also fills x.readAhead, so that the next reads of a
// goroutine need no call to the loop. It leaves the body's last byte, so that the body is
// complete only when the handler has read it all. It does not read ahead in a chunked body,
// whose decoder would wait for the rest of a chunk.
func (x *exchange) readBodyAhead(p []byte) (int, error) {
	body := (*requestBody)(x)
	size := min(x.body.remainingBytes-1, copyBufferSize)
	if len(p) == 0 || size <= int64(len(p)) || !x.readAhead.isEmpty() {
		return body.Read(p)
	}
	storage := copyBufferPool.Get().(*copyBuffer)
	received, err := body.Read(storage[:size])
	if received <= len(p) || x.state != stateHandling || x.bodyClosed {
		defer copyBufferPool.Put(storage)
	} else {
		defer x.readAhead.store(storage, storage[len(p):received])
	}
	return copy(p, storage[:received]), err
}

// A readAheadBuffer contains request body bytes that were consumed from the connection, and that
// the next reader of the Body, or of a hijacked connection, gets first. Any goroutine may use
// it. A nil *readAheadBuffer is empty.
type readAheadBuffer struct {
	mu      sync.Mutex  // never locked across a wait
	storage *copyBuffer // nil if unread is empty
	unread  []byte
}

func (r *readAheadBuffer) isEmpty() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.storage == nil
}

func (r *readAheadBuffer) store(storage *copyBuffer, unread []byte) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.storage, r.unread = storage, unread
}

func (r *readAheadBuffer) read(p []byte) int {
	if r == nil {
		return 0
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	n := copy(p, r.unread)
	r.unread = r.unread[n:]
	if len(r.unread) == 0 && r.storage != nil {
		copyBufferPool.Put(r.storage)
		r.storage, r.unread = nil, nil
	}
	return n
}

// takeAll empties r, and returns a buffer with its contents.
func (r *readAheadBuffer) takeAll() *readAheadBuffer {
	if r == nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	taken := &readAheadBuffer{storage: r.storage, unread: r.unread}
	r.storage, r.unread = nil, nil
	return taken
}
