package main

import (
	"bytes"
	"errors"
	"strconv"
)

const (
	maxCommandSize = 16 << 20 // bytes, which is also a Conn's default read limit
	maxInlineSize  = 64 << 10 // bytes
	maxArgs        = 1 << 20
	maxDigits      = 9
)

var (
	errTooLarge = errors.New("a command may have 16 MiB and 1,048,576 arguments, or 64 KiB inline")
	errLength   = errors.New("invalid length")
	errFraming  = errors.New("expected '$', a length, and that many bytes between CRLFs")
	errQuotes   = errors.New("quotes must surround a whole argument, without backslashes")
)

// A parser splits input into commands. It saves its offset in a partial command, so parsing
// takes linear time however the input is fragmented.
type parser struct {
	args           [][]byte
	validatedBytes int // bytes of the partial command that have been validated
	remainingArgs  int // arguments that are expected after those bytes
}

// parseCommand returns the arguments of the command at the start of input, as subslices of it,
// and its length n. If n is zero, the command is incomplete: call again with the same input,
// extended.
func (p *parser) parseCommand(input []byte) (args [][]byte, n int, err error) {
	switch {
	case len(input) == 0:
	case input[0] == '*':
		n, err = p.parseArray(input)
	default:
		n, err = p.parseInline(input)
	}
	if n == 0 && err == nil && len(input) >= maxCommandSize {
		err = errTooLarge
	}
	return p.args, n, err
}

// parseArray parses "*2\r\n$3\r\nGET\r\n$1\r\nk\r\n".
func (p *parser) parseArray(input []byte) (offset int, err error) {
	p.args = p.args[:0]
	offset, remainingArgs := p.validatedBytes, p.remainingArgs
	if offset == 0 {
		remainingArgs, offset, err = parseLength(input, 0, maxArgs)
		if offset == 0 {
			return 0, err
		}
	}
	for ; remainingArgs > 0; remainingArgs-- {
		if offset < len(input) && input[offset] != '$' {
			return 0, errFraming
		}
		size, start, err := parseLength(input, offset, maxCommandSize)
		end := start + size
		if start == 0 || end+2 > len(input) {
			p.validatedBytes, p.remainingArgs = offset, remainingArgs
			return 0, err
		}
		if string(input[end:end+2]) != "\r\n" {
			return 0, errFraming
		}
		p.args, offset = append(p.args, input[start:end]), end+2
	}
	if p.validatedBytes > 0 {
		p.validatedBytes = 0
		return p.parseArray(input) // the buffer may have been reallocated since the earlier arguments were parsed
	}
	return offset, nil
}

// parseLength parses the "$12\r\n" at input[offset]. It returns end == 0 if that line is
// incomplete.
func parseLength(input []byte, offset, limit int) (n, end int, err error) {
	for i := offset + 1; i+1 < len(input); i++ {
		switch digit := input[i] - '0'; {
		case digit <= 9 && i-offset <= maxDigits:
			n = n*10 + int(digit)
			if n > limit {
				return 0, 0, errTooLarge
			}
		case i > offset+1 && string(input[i:i+2]) == "\r\n":
			return n, i + 2, nil
		default:
			return 0, 0, errLength
		}
	}
	return 0, 0, nil
}

// parseInline parses an inline command, such as: SET greeting "good day".
func (p *parser) parseInline(input []byte) (int, error) {
	const whitespace = " \t\r\n"
	input = input[:min(len(input), maxInlineSize)]
	i := bytes.IndexByte(input[p.validatedBytes:], '\n')
	if i < 0 {
		p.validatedBytes = len(input)
		if p.validatedBytes == maxInlineSize {
			return 0, errTooLarge
		}
		return 0, nil
	}
	n := p.validatedBytes + i + 1
	p.args, p.validatedBytes = p.args[:0], 0
	for line := bytes.TrimLeft(input[:n], whitespace); len(line) > 0; line = bytes.TrimLeft(line, whitespace) {
		var arg []byte
		if quote := line[:1]; quote[0] == '"' || quote[0] == '\'' {
			arg, line, _ = bytes.Cut(line[1:], quote)
			if bytes.IndexAny(line, whitespace) != 0 || bytes.ContainsRune(arg, '\\') {
				return 0, errQuotes
			}
		} else {
			end := bytes.IndexAny(line, whitespace)
			arg, line = line[:end], line[end:]
			if bytes.ContainsAny(arg, `"'`) {
				return 0, errQuotes
			}
		}
		p.args = append(p.args, arg)
	}
	return n, nil
}

// releaseInput clears the references to the input, so that an idle client retains no buffer.
func (p *parser) releaseInput() {
	if cap(p.args) > 16 {
		p.args = nil
	}
	clear(p.args[:cap(p.args)])
}

var (
	crlf           = []byte("\r\n")
	okReply        = []byte("+OK\r\n")
	pongReply      = []byte("+PONG\r\n")
	nilStringReply = []byte("$-1\r\n")
	nilArrayReply  = []byte("*-1\r\n")
)

// appendHeader appends a line such as "$12\r\n" or ":-1\r\n".
func appendHeader(out []byte, kind byte, n int64) []byte {
	return append(strconv.AppendInt(append(out, kind), n, 10), '\r', '\n')
}

// encodeArray encodes the header of an array of n items, followed by strings as its first items.
func encodeArray(n int64, strings ...[]byte) []byte {
	out := appendHeader(nil, '*', n)
	for _, s := range strings {
		out = append(append(appendHeader(out, '$', int64(len(s))), s...), crlf...)
	}
	return out
}
