// Package requesthead parses the request line and the header of an HTTP/1 request. For a head
// that it accepts, its result equals that of http.ReadRequest; FuzzRequestHead in
// bench/conformance checks this. It also applies the checks of a server.
package requesthead

import (
	"bytes"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/net/http/httpguts"
)

// An Error is the reason to reject a request. Reason does not quote the client's input.
type Error struct {
	Status int
	Reason string
}

func newBadRequestError(reason string) *Error { return &Error{http.StatusBadRequest, reason} }

// Parse parses head, which must end with its first blank line. The result does not refer to
// head: its strings are slices of one copy. Its Body is http.NoBody. The Trailer header of a
// chunked request is left in Header.
func Parse(head []byte) (*http.Request, *Error) {
	var p parser
	line, fields := cutLine(bytes.Clone(head))
	req, err := parseRequestLine(toString(line))
	if err != nil {
		return nil, err
	}
	p.req = req
	if err := p.parseFields(fields); err != nil {
		return nil, err
	}
	if err := p.setFraming(); err != nil {
		return nil, err
	}
	if err := p.checkVersion(); err != nil {
		return nil, err
	}
	return req, nil
}

// toString returns b as a string, without copying. b must not be modified afterwards.
func toString(b []byte) string { return unsafe.String(unsafe.SliceData(b), len(b)) }

// cutLine returns the first line of text without its CRLF or LF, and the text after it.
func cutLine(text []byte) (line, rest []byte) {
	end := bytes.IndexByte(text, '\n')
	line, rest = text[:end], text[end+1:]
	if end > 0 && line[end-1] == '\r' {
		line = line[:end-1]
	}
	return line, rest
}

// A parser records the fields that affect a Request beyond its Header, to save map lookups.
type parser struct {
	req               *http.Request
	hasHost           bool
	hasPragma         bool
	connection        []string
	contentLengths    []string
	transferEncodings []string
}

func (p *parser) parseFields(text []byte) *Error {
	fieldCount := bytes.Count(text, []byte{'\n'}) - 1
	header := make(http.Header, max(fieldCount-1, 0)) // Host is not stored
	p.req.Header = header
	firstValues := make([]string, fieldCount) // the backing array of each name's first value
	for i := range fieldCount {
		var line []byte
		line, text = cutLine(text)
		nameLength := canonicalizeName(line)
		if nameLength == 0 {
			return newBadRequestError("invalid header name, or a folded line")
		}
		name, value := toString(line[:nameLength]), trimWhitespace(toString(line[nameLength+1:]))
		if name == "Host" {
			if err := p.setHost(value); err != nil {
				return err
			}
			continue
		}
		if !httpguts.ValidHeaderFieldValue(value) {
			return newBadRequestError("invalid header value")
		}
		values := header[name]
		if values == nil {
			values = firstValues[i : i : i+1]
		}
		values = append(values, value)
		header[name] = values
		switch name {
		case "Connection":
			p.connection = values
		case "Content-Length":
			p.contentLengths = values
		case "Transfer-Encoding":
			p.transferEncodings = values
		case "Pragma":
			p.hasPragma = true
		}
	}
	if p.hasPragma && header["Pragma"][0] == "no-cache" && header["Cache-Control"] == nil {
		header["Cache-Control"] = []string{"no-cache"}
	}
	return nil
}

// canonicalizeName converts the field name at the start of line to its canonical form, in
// place, and returns its length. It returns 0 unless line starts with a token and a colon.
func canonicalizeName(line []byte) int {
	letterCase := &upperCaseTokens
	for i, b := range line {
		converted := letterCase[b]
		if converted == 0 {
			if b == ':' {
				return i
			}
			break
		}
		line[i] = converted
		letterCase = &lowerCaseTokens
		if b == '-' {
			letterCase = &upperCaseTokens
		}
	}
	return 0
}

// These tables map a token character to its upper or lower case, and any other byte to 0.
var upperCaseTokens, lowerCaseTokens = buildTokenTable(strings.ToUpper), buildTokenTable(strings.ToLower)

func buildTokenTable(convert func(string) string) (table [256]byte) {
	for r := range rune(len(table)) {
		if httpguts.IsTokenRune(r) {
			table[r] = convert(string(r))[0]
		}
	}
	return table
}

// trimWhitespace is strings.Trim(s, " \t"), which would build a character set in each call.
func trimWhitespace(s string) string {
	for s != "" && (s[0] == ' ' || s[0] == '\t') {
		s = s[1:]
	}
	for s != "" && (s[len(s)-1] == ' ' || s[len(s)-1] == '\t') {
		s = s[:len(s)-1]
	}
	return s
}

func (p *parser) setHost(value string) *Error {
	switch {
	case p.hasHost:
		return newBadRequestError("more than one Host header")
	case !httpguts.ValidHostHeader(value):
		return newBadRequestError("malformed Host header")
	case p.req.Host == "": // the host of an absolute target takes precedence
		p.req.Host = value
	}
	p.hasHost = true
	return nil
}

// setFraming sets Close, ContentLength and TransferEncoding.
func (p *parser) setFraming() *Error {
	req := p.req
	req.Close = httpguts.HeaderValuesContainsToken(p.connection, "close") ||
		req.ProtoMinor == 0 && !httpguts.HeaderValuesContainsToken(p.connection, "keep-alive")
	switch {
	case p.transferEncodings != nil && p.contentLengths != nil:
		return newBadRequestError("both Content-Length and Transfer-Encoding")
	case p.transferEncodings != nil:
		return p.setChunked()
	case p.contentLengths != nil:
		return p.setContentLength()
	}
	return nil
}

func (p *parser) setChunked() *Error {
	const chunked = "chunked"
	req, encoding := p.req, p.transferEncodings[0]
	// The length check excludes non-ASCII letters that fold to ASCII, such as the Kelvin sign.
	if len(p.transferEncodings) > 1 || len(encoding) != len(chunked) || !strings.EqualFold(encoding, chunked) {
		return &Error{http.StatusNotImplemented, "unsupported Transfer-Encoding: only chunked is supported"}
	}
	if !req.ProtoAtLeast(1, 1) {
		return newBadRequestError("Transfer-Encoding in HTTP/1.0")
	}
	delete(req.Header, "Transfer-Encoding")
	req.ContentLength, req.TransferEncoding = -1, []string{chunked}
	return nil
}

func (p *parser) setContentLength() *Error {
	length, err := strconv.ParseUint(p.contentLengths[0], 10, 63)
	if err != nil {
		return newBadRequestError("malformed Content-Length header")
	}
	for _, repeated := range p.contentLengths[1:] {
		if repeated != p.contentLengths[0] {
			return newBadRequestError("Content-Length headers with different values")
		}
	}
	p.req.Header["Content-Length"] = p.contentLengths[:1]
	p.req.ContentLength = int64(length)
	return nil
}

func (p *parser) checkVersion() *Error {
	req := p.req
	switch {
	case req.Proto == "HTTP/2.0" && req.Method == "PRI" && req.URL.Path == "*" && len(req.Header) == 0 && !p.hasHost:
		// As in net/http, a handler may hijack a connection that starts with the HTTP/2 preface.
		req.ContentLength, req.Close = -1, true
	case req.ProtoMajor != 1:
		return &Error{http.StatusHTTPVersionNotSupported, fmt.Sprintf("unsupported version %s: use HTTP/1.1", req.Proto)}
	case req.ProtoMinor > 0 && !p.hasHost && req.Method != http.MethodConnect:
		return newBadRequestError("missing required Host header")
	}
	return nil
}
