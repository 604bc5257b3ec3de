package fiberhttp

import (
	"net/http"
	"net/textproto"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// framing records the handler's header fields that affect message framing and generated
// fields. commitHeader writes those fields once the body's framing is known.
type framing struct {
	contentLength    int64    // Content-Length, or -1
	transferEncoding string   // Transfer-Encoding
	connection       string   // Connection
	trailerNames     []string // the names that Trailer declares
	hasTrailers      bool
	hasDate          bool
	noAutoLength     bool // the handler's header has the key Content-Length, so none is generated
	noSniffing       bool
}

// setStatus serializes the status line and the handler's header. Later changes to x.header
// affect only the trailer.
func (x *exchange) setStatus(status int) {
	x.status = status
	x.buffers = bufferPool.Get().(*responseBuffers)
	x.buffers.framing = framing{contentLength: -1}
	head := appendStatusLine(x.buffers.head, x.isHTTP11, status)
	var fieldArray [16]headerField
	for _, f := range appendSortedFields(fieldArray[:0], x.header) {
		send := x.recordField(f)
		if send {
			head = f.appendTo(head)
		}
	}
	x.buffers.head = head
}

// recordField updates x.buffers.framing from f, and reports whether f is to be sent unchanged.
func (x *exchange) recordField(f headerField) (send bool) {
	fr := &x.buffers.framing
	switch f.name {
	case "Content-Length":
		x.recordContentLength(firstValue(f.values))
		return false
	case "Transfer-Encoding":
		fr.transferEncoding = firstValue(f.values)
		fr.noSniffing = fr.noSniffing || fr.transferEncoding != ""
		return false
	case "Connection":
		fr.connection = strings.Join(f.values, ", ")
		x.closeAfterReply = x.closeAfterReply || httpguts.HeaderValuesContainsToken(f.values, "close")
		return false
	case "Content-Type":
		fr.noSniffing = true
		return x.status != http.StatusNotModified
	case "Content-Encoding":
		fr.noSniffing = fr.noSniffing || firstValue(f.values) != ""
	case "Date":
		fr.hasDate = true
	case "Trailer":
		fr.hasTrailers = fr.hasTrailers || len(f.values) > 0
		fr.trailerNames = parseTrailerNames(f.values)
	default:
		fr.hasTrailers = fr.hasTrailers || strings.HasPrefix(f.name, http.TrailerPrefix)
	}
	return true
}

func (x *exchange) recordContentLength(value string) {
	x.buffers.framing.noAutoLength = true
	n, err := strconv.ParseInt(value, 10, 64)
	if err == nil && n >= 0 {
		x.buffers.framing.contentLength = n
	} else if value != "" {
		x.server.loop.Logger().Warn("fiberhttp: dropped a handler's invalid Content-Length", "value", value, "pattern", x.req.Pattern)
	}
}

func parseTrailerNames(lines []string) (names []string) {
	for name := range strings.SplitSeq(strings.Join(lines, ","), ",") {
		name = http.CanonicalHeaderKey(textproto.TrimString(name))
		if httpguts.ValidTrailerHeader(name) {
			names = append(names, name)
		}
	}
	return names
}

// commitHeader appends the generated fields and the blank line to the head. bodyPrefix is the
// start of the body, or the whole body if the handler has returned.
func (x *exchange) commitHeader(bodyPrefix []byte) {
	x.headerCommitted = true
	x.watchDisconnect()
	x.chooseFraming(len(bodyPrefix))
	fr := &x.buffers.framing
	head := x.buffers.head
	if !fr.hasDate {
		head = append(head, x.server.formatDateLine()...)
	}
	if fr.contentLength >= 0 && allowsBody(x.status) && !x.isTunnel() {
		head = append(head, "Content-Length: "...)
		head = strconv.AppendInt(head, fr.contentLength, 10)
		head = append(head, crlf...)
	}
	if !fr.noSniffing && len(bodyPrefix) > 0 {
		head = appendField(head, "Content-Type", http.DetectContentType(bodyPrefix))
	}
	if connection := x.chooseConnectionHeader(); connection != "" {
		head = appendField(head, "Connection", connection)
	}
	if x.chunked {
		if fr.transferEncoding != "" && fr.transferEncoding != "chunked" {
			head = appendField(head, "Transfer-Encoding", fr.transferEncoding)
		}
		head = append(head, "Transfer-Encoding: chunked\r\n"...)
	}
	x.buffers.head = append(head, crlf...)
}

// chooseFraming selects Content-Length, chunked encoding or close-delimited framing, and sets
// x.closeAfterReply.
func (x *exchange) chooseFraming(bufferedBytes int) {
	fr := &x.buffers.framing
	isWholeBody := x.state == stateReturned && (!x.isHead || bufferedBytes > 0)
	switch {
	case fr.transferEncoding != "" && fr.transferEncoding != "identity":
		fr.contentLength = -1
	case isWholeBody && fr.transferEncoding == "" && !fr.noAutoLength && !fr.hasTrailers:
		fr.contentLength = int64(bufferedBytes)
	}
	if x.hasBody() && fr.contentLength < 0 {
		x.chunked = x.isHTTP11 && fr.transferEncoding != "identity" && !x.isTunnel()
		x.closeAfterReply = x.closeAfterReply || !x.chunked
	}
	continueBodyUnread := x.continueState != continueNotRequested && !x.body.isComplete()
	tooLongToDrain := x.body.remainingBytes >= maxDrainBytes && !x.fullDuplex
	x.closeAfterReply = x.closeAfterReply || continueBodyUnread || tooLongToDrain || x.conn.Draining()
}

func (x *exchange) chooseConnectionHeader() string {
	handlerValue := x.buffers.framing.connection
	switch {
	case x.status == http.StatusSwitchingProtocols && handlerValue != "":
		return handlerValue
	case x.closeAfterReply && httpguts.HeaderValuesContainsToken([]string{handlerValue}, "close"):
		return handlerValue
	case x.closeAfterReply && x.isHTTP11 && !x.isTunnel():
		return "close"
	case x.closeAfterReply:
		return ""
	case !x.isHTTP11 && handlerValue == "":
		return "keep-alive"
	}
	return handlerValue
}

func formatInformationalHead(status int, header http.Header) []byte {
	head := appendStatusLine(nil, true, status)
	for _, f := range appendSortedFields(nil, header) {
		if f.name != "Content-Length" && f.name != "Transfer-Encoding" {
			head = f.appendTo(head)
		}
	}
	return append(head, crlf...)
}

// appendLastChunk appends the zero-length chunk and the trailer.
func appendLastChunk(b []byte, header http.Header, declared []string) []byte {
	b = append(b, "0\r\n"...)
	var fieldArray [16]headerField
	for _, f := range appendSortedFields(fieldArray[:0], header) {
		name, hasPrefix := strings.CutPrefix(f.name, http.TrailerPrefix)
		if hasPrefix || slices.Contains(declared, name) {
			b = headerField{name, f.values}.appendTo(b)
		}
	}
	return append(b, crlf...)
}

func appendStatusLine(b []byte, isHTTP11 bool, status int) []byte {
	if isHTTP11 && status == http.StatusOK {
		return append(b, "HTTP/1.1 200 OK\r\n"...)
	}
	if isHTTP11 {
		b = append(b, "HTTP/1.1 "...)
	} else {
		b = append(b, "HTTP/1.0 "...)
	}
	b = strconv.AppendInt(b, int64(status), 10)
	b = append(b, ' ')
	text := http.StatusText(status)
	if text == "" {
		text = "status code " + strconv.Itoa(status)
	}
	b = append(b, text...)
	return append(b, crlf...)
}

// A headerField is one entry of an http.Header.
type headerField struct {
	name   string
	values []string
}

// appendSortedFields appends the entries of h sorted by name, so that the output does not
// depend on map iteration order.
func appendSortedFields(fields []headerField, h http.Header) []headerField {
	for name, values := range h {
		fields = append(fields, headerField{name, values})
	}
	slices.SortFunc(fields, func(a, b headerField) int { return strings.Compare(a.name, b.name) })
	return fields
}

// appendTo appends a line for each value, or nothing if the name is not valid.
func (f headerField) appendTo(b []byte) []byte {
	if !httpguts.ValidHeaderFieldName(f.name) {
		return b
	}
	for _, value := range f.values {
		b = appendField(b, f.name, value)
	}
	return b
}

// appendField appends one header line. It replaces control characters in value with spaces, to
// prevent header injection.
func appendField(b []byte, name, value string) []byte {
	b = append(b, name...)
	b = append(b, ": "...)
	start := len(b)
	b = append(b, textproto.TrimString(value)...)
	for i, c := range b[start:] {
		if c < ' ' && c != '\t' || c == 0x7f {
			b[start+i] = ' '
		}
	}
	return append(b, crlf...)
}

func firstValue(values []string) string {
	if len(values) == 0 {
		return ""
	}
	return values[0]
}
