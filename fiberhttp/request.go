package fiberhttp

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/requesthead"
	"golang.org/x/net/http/httpguts"
)

// A statusError is an error response that the server generates instead of a handler.
type statusError struct {
	status int
	reason string
}

func (r *statusError) Error() string {
	return fmt.Sprintf("%d %s: %s", r.status, http.StatusText(r.status), r.reason)
}

func newBadRequestError(reason string) error { return &statusError{http.StatusBadRequest, reason} }

// errBlankLine reports an empty line before a request line. The server skips it.
var errBlankLine = errors.New("fiberhttp: blank line")

// A requestHead finds the end of a request's head, and checks its line structure.
type requestHead struct {
	headScanner
	maxValueCount int
	lineCount     int
	usesCRLF      bool // the first line ends with CRLF, and not with a bare LF
	isComplete    bool
}

// readRequest reads the head of the next request. Its error is a *statusError if the client
// should get an error response.
func (s *serverState) readRequest(conn *fibernet.Conn) (*http.Request, bodyReader, error) {
	head := requestHead{conn: conn, maxBytes: s.MaxHeaderBytes, maxValueCount: s.MaxHeaderValueCount}
	err := head.scanMore()
	if err == nil && !head.isComplete {
		err = s.loop.Timeout(s.HeaderTimeout, head.scanToEnd)
	}
	if err != nil {
		return nil, bodyReader{}, s.toStatusError(err)
	}
	text, err := conn.ReadN(head.lineEnd)
	if err != nil {
		return nil, bodyReader{}, err
	}
	if head.lineCount == 0 {
		return nil, bodyReader{}, errBlankLine
	}
	req, rejection := requesthead.Parse(text)
	switch {
	case rejection != nil:
		return nil, bodyReader{}, &statusError{rejection.Status, rejection.Reason}
	case firstValue(req.Header["Expect"]) != "" && !expectsContinue(req):
		return nil, bodyReader{}, &statusError{http.StatusExpectationFailed, "unsupported Expect header: only 100-continue is supported"}
	case req.TransferEncoding != nil:
		return s.readChunkedRequest(conn, text, req.Header["Trailer"])
	case req.ContentLength > 0:
		return req, bodyReader{conn: conn, remainingBytes: req.ContentLength}, nil
	}
	return req, bodyReader{conn: conn, err: io.EOF}, nil
}

// readChunkedRequest parses head again with http.ReadRequest, which is the only source of a
// chunk decoder that also reads the trailer.
func (s *serverState) readChunkedRequest(conn *fibernet.Conn, head []byte, trailerNames []string) (*http.Request, bodyReader, error) {
	if strings.Count(strings.Join(trailerNames, ","), ",") >= s.MaxHeaderValueCount {
		return nil, bodyReader{}, newValueCountError(s.MaxHeaderValueCount)
	}
	p := newParser(conn, head)
	req, err := http.ReadRequest(p.reader)
	if err != nil {
		p.returnToPool()
		return nil, bodyReader{}, newBadRequestError("malformed Trailer header") // omit err, which quotes the client's input
	}
	p.trailer, p.maxTrailerValueCount = &req.Trailer, s.MaxHeaderValueCount
	return req, newBodyReader(p, req.Body, req.ContentLength, req.TransferEncoding), nil
}

func newValueCountError(limit int) error {
	return &statusError{http.StatusRequestHeaderFieldsTooLarge, fmt.Sprintf("the limit is %d header values", limit)}
}

// toStatusError converts an error from reading a head to a *statusError, if a status code
// applies. It returns other errors unchanged.
func (s *serverState) toStatusError(err error) error {
	switch {
	case err == errHeadTooLarge:
		return &statusError{http.StatusRequestHeaderFieldsTooLarge, fmt.Sprintf("the limit is %d bytes", s.MaxHeaderBytes)}
	case errors.Is(err, bartender.ErrTimeout):
		return &statusError{http.StatusRequestTimeout, fmt.Sprintf("the header was not received within %v", s.HeaderTimeout)}
	case err == io.ErrUnexpectedEOF:
		return newBadRequestError("unexpected EOF in the header")
	}
	return err
}

func (h *requestHead) scanToEnd() (err error) {
	for err == nil && !h.isComplete {
		err = h.scanMore()
	}
	return err
}

// scanMore peeks at more input, and validates each line that it completes.
func (h *requestHead) scanMore() error {
	err := h.peekMore()
	for err == nil && !h.isComplete {
		line, hasCR, ok := h.nextLine()
		if !ok {
			break
		}
		err = h.checkLine(line, hasCR)
	}
	return err
}

func (h *requestHead) checkLine(line []byte, hasCR bool) error {
	// LF-only requests are accepted, as typed into a terminal. With mixed line endings, a
	// proxy may have parsed one line where this server parses two.
	if h.lineCount > 0 && hasCR != h.usesCRLF {
		return newBadRequestError("some lines end with CRLF and some with LF")
	}
	if len(line) == 0 {
		h.isComplete = true
		return nil
	}
	h.lineCount++
	if h.lineCount-1 > h.maxValueCount {
		return newValueCountError(h.maxValueCount)
	}
	if h.lineCount > 1 {
		return nil
	}
	h.usesCRLF = hasCR
	if !bytes.Contains(line, []byte(" HTTP/")) {
		return newBadRequestError("malformed request line")
	}
	return nil
}

func expectsContinue(req *http.Request) bool {
	return httpguts.HeaderValuesContainsToken(req.Header["Expect"], "100-continue")
}
