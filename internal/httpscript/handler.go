// Package httpscript has the handlers, requests and raw client with which tests compare
// fiberhttp and net/http. The tests of fiberhttp compare against recorded responses,
// and those in bench/conformance against a running net/http server.
package httpscript

import (
	"fmt"
	"io"
	"net/http"
	"strings"
)

func setHeader(name string, values ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { w.Header()[name] = values }
}

func writeHeader(status int) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(status) }
}

func writeBody(text string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, text) }
}

// operations maps each opcode to its ResponseWriter call. A script is a string of opcodes.
var operations = map[rune]http.HandlerFunc{
	'a': setHeader("X-A", "1", " two\t"),
	'b': setHeader("X-B", "a\r\nInjected: yes"),
	'B': setHeader("Bad Name", "x"),
	'c': setHeader("Connection", "close"),
	'k': setHeader("Connection", "keep-alive"),
	'd': setHeader("Date"),
	'e': setHeader("Content-Encoding", "br"),
	'l': setHeader("Content-Length", "5"),
	'L': setHeader("Content-Length"),
	'm': setHeader("Content-Type", "text/x-mine"),
	'M': setHeader("Content-Type"),
	't': setHeader("Trailer", "X-A, x-sum"),
	's': setHeader("X-Sum", "7"),
	'T': setHeader(http.TrailerPrefix+"X-Late", "late"),
	'u': setHeader("Transfer-Encoding", "chunked"),
	'i': setHeader("Transfer-Encoding", "identity"),
	'1': writeHeader(http.StatusEarlyHints),
	'2': writeHeader(http.StatusNoContent),
	'3': writeHeader(http.StatusNotModified),
	'4': writeHeader(http.StatusNotFound),
	'7': writeHeader(799),
	'0': writeBody(""),
	'w': writeBody("hello"),
	'h': writeBody("<html>"),
	'x': writeBody(strings.Repeat("x", 2043)),
	'X': writeBody(strings.Repeat("\x00", 70_000)),
	'f': func(w http.ResponseWriter, _ *http.Request) { w.(http.Flusher).Flush() },
}

// Opcodes is the alphabet of random scripts. Writes and flushes are repeated to weight them.
const Opcodes = "abBckdelLmMtsTui123470whxXfwwf"

// RunScript is a handler that executes the script in the request's Script header. If the
// request has a Read header, it first reads the body and reports the result in X-Read.
func RunScript(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Read") != "" {
		body, err := io.ReadAll(r.Body)
		w.Header().Set("X-Read", fmt.Sprint(len(body), err, r.Trailer))
	}
	for _, opcode := range r.Header.Get("Script") {
		if opcode == '1' && !r.ProtoAtLeast(1, 1) {
			continue // net/http sends 1xx responses to HTTP/1.0 clients, and fiberhttp does not
		}
		operations[opcode](w, r)
	}
}

// BodyError is the Parsed header of DescribeRequest if reading the body fails.
const BodyError = "body read error"

// DescribeRequest is a handler that reports every field of the request in the response
// header Parsed.
func DescribeRequest(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		w.Header().Set("Connection", "close")
		w.Header().Set("Parsed", BodyError)
		return
	}
	w.Header().Set("Content-Length", "0")
	w.Header().Set("Parsed", fmt.Sprintf("%q %q %q %q %q %q %d %q %t %q %q",
		r.Method, r.RequestURI, r.URL, r.Proto, r.Host, r.Header, r.ContentLength, r.TransferEncoding, r.Close, abbreviateBody(body), r.Trailer))
}
