package httpscript

import (
	"fmt"
	"math/rand/v2"
	"strings"
)

const (
	getPrefix  = "GET / HTTP/1.1\r\nHost: a\r\n"
	postPrefix = "POST / HTTP/1.1\r\nHost: a\r\n"

	// NextRequest is pipelined after each case, to show whether the connection is reused.
	NextRequest = getPrefix + "Script: w\r\n\r\n"
)

// A Request is the named text of one HTTP request.
type Request struct{ Name, Text string }

// Method returns the first token of the request line.
func (r Request) Method() string {
	method, _, _ := strings.Cut(r.Text, " ")
	return method
}

// WithScript returns r with a Script header for RunScript.
func (r Request) WithScript(script string) Request {
	return Request{fmt.Sprintf("%s %q", r.Name, script), strings.Replace(r.Text, "\r\n", "\r\nScript: "+script+"\r\n", 1)}
}

// BaseRequests has one request for each method, version and body framing that affects a response.
var BaseRequests = []Request{
	{"GET", getPrefix + "\r\n"},
	{"HEAD", "HEAD / HTTP/1.1\r\nHost: a\r\n\r\n"},
	{"GET close", getPrefix + "Connection: close\r\n\r\n"},
	{"GET 1.0", "GET / HTTP/1.0\r\n\r\n"},
	{"GET 1.0 keep-alive", "GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n"},
	{"HEAD 1.0 keep-alive", "HEAD / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n"},
	{"POST unread", postPrefix + "Content-Length: 3\r\n\r\nabc"},
	{"POST read", postPrefix + "Read: 1\r\nContent-Length: 3\r\n\r\nabc\r\n"},
	{"POST chunked unread", postPrefix + "Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n"},
	{"POST chunked read", postPrefix + "Read: 1\r\nTrailer: A\r\nTransfer-Encoding: chunked\r\n\r\n1;x=y\r\na\r\n0\r\nA: b\r\n\r\n"},
	{"POST 100-continue unread", postPrefix + "Expect: 100-continue\r\nContent-Length: 3\r\n\r\nabc"},
	{"POST 100-continue read", postPrefix + "Read: 1\r\nExpect: 100-continue\r\nContent-Length: 3\r\n\r\nabc"},
	{"CONNECT", "CONNECT a:1 HTTP/1.1\r\nHost: a:1\r\n\r\n"},
	{"CONNECT 1.0 keep-alive", "CONNECT a:1 HTTP/1.0\r\nConnection: keep-alive\r\n\r\n"},
}

// IsComparable reports whether both servers are expected to run script alike. Given both
// Transfer-Encoding and Content-Length, net/http drops the length but still enforces it.
func IsComparable(script string) bool {
	return !strings.Contains(script, "u") || !strings.Contains(script, "l")
}

// ResponseCases returns the inputs for RunScript: each base request with fixed and with
// seeded random scripts, and unread bodies on both sides of the 256 KiB discard limit.
func ResponseCases() (cases []Request) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, request := range BaseRequests {
		for _, script := range []string{"", "w", "h", "xw", "xwh", "X", "lw", "lh", "l", "lww", "wa", "2w", "m3", "4w", "cw", "a1w", "tws", "wfT", "f", "iw"} {
			cases = append(cases, request.WithScript(script))
		}
		for range 12 {
			script := make([]byte, 1+random.IntN(6))
			for i := range script {
				script[i] = Opcodes[random.IntN(len(Opcodes))]
			}
			if IsComparable(string(script)) {
				cases = append(cases, request.WithScript(string(script)))
			}
		}
	}
	for _, size := range []int{100_000, 300_000} {
		body := strings.Repeat("x", size)
		plain := fmt.Sprintf("%sContent-Length: %d\r\n\r\n%s", postPrefix, size, body)
		chunked := fmt.Sprintf("%sTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n", postPrefix, size, body)
		cases = append(cases,
			Request{fmt.Sprintf("POST unread, %d bytes", size), plain}.WithScript("w"),
			Request{fmt.Sprintf("POST chunked unread, %d bytes", size), chunked}.WithScript("w"))
	}
	return cases
}

// ParserCases are the inputs for DescribeRequest that both servers parse alike.
var ParserCases = append([]Request{
	{"asterisk form", "OPTIONS * HTTP/1.1\r\nHost: a\r\n\r\n"},
	{"CONNECT without Host", "CONNECT a:1 HTTP/1.1\r\n\r\n"},
	{"absolute form", "GET http://b/x?y=%20 HTTP/1.1\r\nhOsT:  a \r\nPragma: no-cache\r\nA: 1\r\na: 2\r\n\r\n"},
	{"LF line endings", "GET / HTTP/1.1\nHost: a\n\n"},
	{"repeated length", "PUT / HTTP/1.1\r\nHost:\r\nContent-Length: 1\r\nContent-Length: 1\r\n\r\nx"},
	{"undeclared trailer", postPrefix + "Transfer-Encoding: chunked\r\n\r\n1800\r\n" + strings.Repeat("x", 0x1800) + "\r\n0\r\nUndeclared: 1\r\n\r\n"},
	{"truncated body", postPrefix + "Content-Length: 100\r\n\r\n"},
}, BaseRequests...)

// InvalidRequests are requests that fiberhttp rejects, each with the status code of the rejection.
var InvalidRequests = []struct{ Name, Text, Status string }{
	{"not HTTP", "hello\r\n", "400"},
	{"no host", "GET / HTTP/1.1\r\n\r\n", "400"},
	{"no host but in the URL", "GET http://a/ HTTP/1.1\r\n\r\n", "400"},
	{"two hosts", getPrefix + "Host: b\r\n\r\n", "400"},
	{"bad host", "GET / HTTP/1.1\r\nHost: a b\r\n\r\n", "400"},
	{"space in a name", postPrefix + "Content-Length : 1\r\n\r\nx", "400"},
	{"folded line", getPrefix + "A: 1\r\n b: 2\r\n\r\n", "400"},
	{"bare LF", getPrefix + "A: 1\nContent-Length: 1\r\n\r\nx", "400"},
	{"bare CR", getPrefix + "A: 1\rB: 2\r\n\r\n", "400"},
	{"NUL", getPrefix + "A: \x00\r\n\r\n", "400"},
	{"length and chunks", postPrefix + "content-length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", "400"},
	{"two lengths", postPrefix + "Content-Length: 1\r\nContent-Length: 2\r\n\r\nxx", "400"},
	{"signed length", postPrefix + "Content-Length: +1\r\n\r\nx", "400"},
	{"chunks in HTTP/1.0", "POST / HTTP/1.0\r\nConnection: keep-alive\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", "400"},
	{"another encoding", postPrefix + "Transfer-Encoding: gzip, chunked\r\n\r\n", "501"},
	{"two encodings", postPrefix + "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n\r\n", "501"},
	{"HTTP/2", "GET / HTTP/2.0\r\nHost: a\r\n\r\n", "505"},
	{"501 header lines", getPrefix + strings.Repeat("A: 1\r\n", 500) + "\r\n", "431"},
	{"501 trailer names", postPrefix + "Transfer-Encoding: chunked\r\nTrailer: a" + strings.Repeat(",a", 500) + "\r\n\r\n", "431"},
	{"unknown expectation", getPrefix + "Expect: unknown\r\n\r\n", "417"},
	{"long header", getPrefix + "A: " + strings.Repeat("x", 64<<10), "431"},
}
