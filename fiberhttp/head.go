package fiberhttp

import (
	"bytes"
	"errors"

	"github.com/bartender/bartender/fibernet"
)

var errHeadTooLarge = errors.New("fiberhttp: the header is too large")

// initialPeekSize is the size of the first Peek of a head. Under the race detector Peek
// returns a copy, so peeking at all buffered input would be expensive.
const initialPeekSize = 2 << 10

// A headScanner finds the end of a message head (the start line and the header) without
// consuming it from conn. It examines each byte once, however the input is segmented.
type headScanner struct {
	conn         *fibernet.Conn
	maxBytes     int
	input        []byte // a view of conn's buffered input
	lineEnd      int    // offset in input after the last complete line
	searchOffset int    // input[lineEnd:searchOffset] contains no newline
}

// peekMore extends s.input, and waits if conn has no more buffered input.
func (s *headScanner) peekMore() (err error) {
	if len(s.input) >= s.maxBytes {
		return errHeadTooLarge
	}
	if s.conn.Buffered() <= len(s.input) {
		if _, err := s.conn.Peek(len(s.input) + 1); err != nil {
			return err
		}
	}
	s.input, err = s.conn.Peek(min(s.conn.Buffered(), s.maxBytes, 2*len(s.input)+initialPeekSize))
	return err
}

// nextLine returns the next line without its terminator. If ok is false, call peekMore first.
func (s *headScanner) nextLine() (line []byte, hasCR, ok bool) {
	i := bytes.IndexByte(s.input[s.searchOffset:], '\n')
	if i < 0 {
		s.searchOffset = len(s.input)
		return nil, false, false
	}
	line = s.input[s.lineEnd : s.searchOffset+i]
	s.lineEnd = s.searchOffset + i + 1
	s.searchOffset = s.lineEnd
	if last := len(line) - 1; last >= 0 && line[last] == '\r' {
		return line[:last], true, true
	}
	return line, false, true
}

// readHead consumes the lines up to the first blank one, and returns a parser for them.
func (s *headScanner) readHead() (*parser, error) {
	for {
		line, _, ok := s.nextLine()
		if ok && len(line) == 0 {
			head, err := s.conn.ReadN(s.lineEnd)
			if err != nil {
				return nil, err
			}
			return newParser(s.conn, head), nil
		}
		if ok {
			continue
		}
		if err := s.peekMore(); err != nil {
			return nil, err
		}
	}
}
