package fiberhttp

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"

	"github.com/bartender/bartender/fibernet"
)

// A parser is the input from which net/http parses one message: its head, and then a chunked
// body. Because bufio.Reader reads ahead, the parser only peeks at conn, and later consumes
// the bytes that were used. Input after the message stays in conn.
type parser struct {
	reader        *bufio.Reader // reads from the parser
	head          []byte        // the part of the head not yet returned to reader
	conn          *fibernet.Conn
	peekedBytes   int    // bytes returned to reader but not yet consumed from conn
	lastFourBytes uint32 // the last four bytes consumed
	readErr       error  // the result of the last read of conn

	trailer              *http.Header // where net/http stores a request's trailer; nil for a response
	maxTrailerValueCount int
}

var parserPool = sync.Pool{New: func() any {
	p := new(parser)
	p.reader = bufio.NewReader(p)
	return p
}}

func newParser(conn *fibernet.Conn, head []byte) *parser {
	p := parserPool.Get().(*parser)
	p.conn, p.head = conn, head
	return p
}

func (p *parser) returnToPool() {
	p.reader.Reset(p)
	*p = parser{reader: p.reader}
	parserPool.Put(p)
}

func (p *parser) Read(b []byte) (int, error) {
	if len(p.head) > 0 {
		n := copy(b, p.head)
		p.head = p.head[n:]
		return n, nil
	}
	input, err := p.peekNext(len(b))
	p.readErr = err
	return copy(b, input), err
}

// peekNext consumes the previously peeked bytes, and peeks at up to n more.
func (p *parser) peekNext(n int) ([]byte, error) {
	if err := p.consumeInput(p.peekedBytes); err != nil {
		return nil, err
	}
	if _, err := p.conn.Peek(1); err != nil {
		return nil, err
	}
	input, err := p.conn.Peek(min(n, p.conn.Buffered()))
	if err != nil {
		return nil, err
	}
	p.peekedBytes = len(input)
	return input, nil
}

func (p *parser) consumeInput(n int) error {
	used, err := p.conn.ReadN(n)
	if err != nil {
		return err
	}
	p.peekedBytes -= n
	for _, b := range used[max(n-4, 0):] {
		p.lastFourBytes = p.lastFourBytes<<8 | uint32(b)
	}
	return nil
}

var errBadTrailer = errors.New("fiberhttp: a chunked body does not end with CRLF CRLF")

// finishChunkedBody consumes the rest of a chunked body that net/http has read to EOF, and
// returns io.EOF. It returns errBadTrailer if a bare LF ends the trailer: net/http accepts
// that, but a proxy may parse it differently.
func (p *parser) finishChunkedBody() error {
	const blankLine = '\r'<<24 | '\n'<<16 | '\r'<<8 | '\n'
	used := p.peekedBytes - p.reader.Buffered()
	if used < 0 {
		return errBadTrailer
	}
	if err := p.consumeInput(used); err != nil {
		return err
	}
	if p.lastFourBytes != blankLine {
		return errBadTrailer
	}
	if p.trailer != nil && countValues(*p.trailer) > p.maxTrailerValueCount {
		return fmt.Errorf("fiberhttp: the trailer is too large: the limit is %d values", p.maxTrailerValueCount)
	}
	return io.EOF
}

func countValues(h http.Header) (count int) {
	for _, values := range h {
		count += len(values)
	}
	return count
}
