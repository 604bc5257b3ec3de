package fiberhttp

import (
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
)

var errConcurrentRead = fmt.Errorf("fiberhttp: another fiber is reading the body: %w", bartender.ErrBusy)

// A bodyReader reads the body of a request or a response. The body readers of net/http lock a
// mutex across Read and drain the input in Close, so they are used only to decode chunks, by
// one fiber at a time, and are never closed.
type bodyReader struct {
	conn           *fibernet.Conn
	remainingBytes int64     // unread byte count, or negative if the length is unknown
	chunkDecoder   io.Reader // nil unless the body is chunked
	parser         *parser   // the input of chunkDecoder
	readInProgress bool
	err            error // sticky result of Read; io.EOF after a complete body
	connErr        error // the error of conn, if it caused err
}

// newBodyReader returns a reader for body, which p has parsed from a message head. It takes
// ownership of p.
func newBodyReader(p *parser, body io.Reader, length int64, encodings []string) bodyReader {
	b := bodyReader{conn: p.conn, remainingBytes: length}
	switch {
	case body == http.NoBody:
		b.remainingBytes = 0
		b.err = io.EOF
	case len(encodings) > 0:
		b.chunkDecoder = body
		b.parser = p
		return b
	}
	p.returnToPool()
	return b
}

// isComplete reports whether the whole body has been read.
func (b *bodyReader) isComplete() bool { return b.err == io.EOF }

func (b *bodyReader) Read(p []byte) (n int, err error) {
	switch {
	case b.readInProgress:
		return 0, errConcurrentRead
	case b.err != nil || len(p) == 0:
		return 0, b.err
	}
	b.readInProgress = true
	if b.chunkDecoder != nil {
		n, b.err = b.readChunked(p)
	} else {
		n, b.err = b.readUnchunked(p)
	}
	b.readInProgress = false
	return n, b.err
}

func (b *bodyReader) readUnchunked(p []byte) (n int, err error) {
	if b.remainingBytes < 0 {
		return b.conn.Read(p)
	}
	n, b.connErr = b.conn.Read(p[:min(int64(len(p)), b.remainingBytes)])
	b.remainingBytes -= int64(n)
	switch {
	case b.remainingBytes == 0:
		return n, io.EOF
	case b.connErr == io.EOF:
		return n, io.ErrUnexpectedEOF
	}
	return n, b.connErr
}

func (b *bodyReader) readChunked(p []byte) (int, error) {
	n, err := b.chunkDecoder.Read(p)
	if err == nil {
		return n, nil
	}
	b.connErr = b.parser.readErr
	switch {
	case err == io.EOF:
		err = b.parser.finishChunkedBody()
	case b.connErr != nil && b.connErr != io.EOF:
		err = b.connErr // net/http does not return read errors that occur in a trailer
	}
	b.parser.returnToPool()
	b.parser = nil
	return n, err
}

// isTimeoutOrCancel reports whether err interrupted a wait and left the connection usable.
func isTimeoutOrCancel(err error) bool {
	return errors.Is(err, bartender.ErrTimeout) || errors.Is(err, bartender.ErrCanceled)
}
