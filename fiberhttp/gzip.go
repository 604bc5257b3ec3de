package fiberhttp

import (
	"bufio"
	"compress/gzip"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
)

// shouldRequestGzip reports whether t adds "Accept-Encoding: gzip" to req. A range of a
// compressed body cannot be decoded, and the response to HEAD would have the compressed length.
func (t *Transport) shouldRequestGzip(req *http.Request) bool {
	return !t.DisableCompression && req.Method != http.MethodHead &&
		firstValue(req.Header["Accept-Encoding"]) == "" && firstValue(req.Header["Range"]) == ""
}

// decodeGzip makes resp describe and return the decoded body, if it has the gzip encoding.
func decodeGzip(resp *http.Response) {
	if !strings.EqualFold(firstValue(resp.Header["Content-Encoding"]), "gzip") {
		return
	}
	delete(resp.Header, "Content-Encoding")
	delete(resp.Header, "Content-Length")
	resp.ContentLength, resp.Uncompressed = -1, true
	resp.Body = &gzipBody{source: resp.Body}
}

type gzipDecoder struct {
	input  bufio.Reader
	output gzip.Reader
}

var gzipDecoderPool = sync.Pool{New: func() any { return new(gzipDecoder) }}

// A gzipBody decodes source on the goroutine or fiber that reads it.
type gzipBody struct {
	source io.ReadCloser
	closed atomic.Bool

	// mutex guards the fields below. A fiber may wait with it locked, so use only TryLock.
	mutex   sync.Mutex
	decoder *gzipDecoder // nil before the first Read, and once err is set
	err     error
}

func (b *gzipBody) Read(p []byte) (n int, err error) {
	if b.closed.Load() {
		return 0, http.ErrBodyReadAfterClose
	}
	if !b.mutex.TryLock() {
		return 0, errConcurrentRead
	}
	defer b.mutex.Unlock()
	if b.err != nil {
		return 0, b.err
	}
	if b.decoder == nil {
		b.decoder = gzipDecoderPool.Get().(*gzipDecoder)
		b.decoder.input.Reset(b.source)
		err = b.decoder.output.Reset(&b.decoder.input)
	}
	if err == nil {
		n, err = b.decoder.output.Read(p)
	}
	if err != nil {
		b.releaseDecoder(err)
	}
	return n, err
}

func (b *gzipBody) Close() error {
	b.closed.Store(true)
	if b.mutex.TryLock() {
		b.releaseDecoder(http.ErrBodyReadAfterClose)
		b.mutex.Unlock()
	}
	return b.source.Close()
}

// releaseDecoder makes later reads return err.
func (b *gzipBody) releaseDecoder(err error) {
	b.err = err
	if b.decoder != nil {
		b.decoder.input.Reset(nil)
		gzipDecoderPool.Put(b.decoder)
		b.decoder = nil
	}
}
