package conformance

import (
	"bufio"
	"math/rand/v2"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/bartender/bartender/internal/httpscript"
	"github.com/bartender/bartender/internal/requesthead"
	"github.com/stretchr/testify/require"
)

var (
	endOfHead = regexp.MustCompile(`\n\r?\n`)
	// serverRejection matches the reasons for rejecting a head that http.ReadRequest accepts.
	serverRejection = regexp.MustCompile(`Host header$|use HTTP/1.1|both Content-Length and|in HTTP/1.0`)
	// irregularLine matches a folded line, or a space in a header name.
	irregularLine = regexp.MustCompile(`\n\t|\n[^:\n]* `)
)

// compareHead requires that requesthead.Parse agrees with http.ReadRequest on the head at the
// start of input, and reports whether it accepts that head.
func compareHead(t *testing.T, input string) (accepted bool) {
	input += "\r\n\r\n"
	head := input[:endOfHead.FindStringIndex(input)[1]]
	expected, expectedErr := http.ReadRequest(bufio.NewReader(strings.NewReader(head)))
	buffer := []byte(head)
	actual, err := requesthead.Parse(buffer)
	require.Equal(t, head, string(buffer), "Parse modified its input")
	clear(buffer)
	if err != nil {
		isJustified := expectedErr != nil || serverRejection.MatchString(err.Reason) ||
			strings.Contains(err.Reason, "folded line") && irregularLine.MatchString(head) ||
			err.Status == http.StatusNotImplemented && !expected.ProtoAtLeast(1, 1)
		require.True(t, isJustified, "rejected %q: %s", head, err.Reason)
		return false
	}
	if actual.TransferEncoding != nil && actual.Header["Trailer"] != nil {
		return true // fiberhttp leaves the trailer to http.ReadRequest
	}
	require.NoError(t, expectedErr, "accepted %q", head)
	expected.Body = http.NoBody
	require.Equal(t, expected, actual, "%q", head)
	return true
}

func FuzzRequestHead(f *testing.F) {
	for _, request := range httpscript.ParserCases {
		f.Add(request.Text)
	}
	for _, request := range httpscript.InvalidRequests {
		f.Add(request.Text[:min(len(request.Text), 200)])
	}
	f.Add("PRI * HTTP/2.0\r\n\r\n")
	f.Fuzz(func(t *testing.T, input string) { compareHead(t, input) })
}

func TestEveryByteAtEveryOffsetOfAHeadParsesAsInReadRequest(t *testing.T) {
	const head = "GET /a/b?c=d HTTP/1.1\r\nhost: a\r\nx-aB: v w\r\nContent-Length: 10\r\n"
	for offset := range len(head) {
		for b := range 256 {
			compareHead(t, head[:offset]+string([]byte{byte(b)})+head[offset+1:])
		}
	}
}

func TestGeneratedHeadsParseAsInReadRequest(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	choose := func(options ...string) string { return options[random.IntN(len(options))] }
	acceptedCount := 0
	for range 20_000 {
		head := choose("GET", "POST", "CONNECT", "PRI") + " " +
			choose("/", "//a", "/a%2Fb", "/é", "*", "a:80", "http://u@b/c", "/a!") + choose("", "", "?", "?a=?", "??", "#b") + " " +
			choose("HTTP/1.1", "HTTP/1.1", "HTTP/1.0", "HTTP/1.2", "HTTP/2.0") + choose("\r\nHost: a", "\r\nHOST:", "")
		for range random.IntN(5) {
			head += "\r\n" + choose("Connection: close", "connection: a, Keep-Alive", "Content-Length: 1", "content-length:\t1 ",
				"Content-Length: 01", "Transfer-Encoding: Chunked", "Transfer-Encoding: chun\u212aed", "Trailer: A", "Pragma: no-cache",
				"Pragma: a", "Cache-Control:", "a: 1", "A:", "sec-CH-ua_x: \xff")
		}
		if compareHead(t, head) {
			acceptedCount++
		}
	}
	require.Greater(t, acceptedCount, 2000)
}

func TestAppendingToAHeaderValueDoesNotChangeAnother(t *testing.T) {
	req, err := requesthead.Parse([]byte("GET / HTTP/1.0\r\nA: 1\r\nB: 2\r\n\r\n"))
	require.Nil(t, err)
	req.Header.Add("A", "3")
	require.Equal(t, http.Header{"A": {"1", "3"}, "B": {"2"}}, req.Header)
}
