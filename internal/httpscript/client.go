package httpscript

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// SingleWrite is the writeSize that sends the whole input in one write.
const SingleWrite = 1 << 30

// A Response is what a client can observe of one HTTP response.
type Response struct {
	Status, Proto, Body string
	Header, Trailer     http.Header
	Encoding            []string
	Close, Truncated    bool
}

// String formats every field of r on one line, omitting the optional ones that are zero.
func (r Response) String() string {
	text := fmt.Sprintf("%s %s %s %q", r.Proto, r.Status, formatHeader(r.Header), r.Body)
	if r.Trailer != nil {
		text += " trailer=" + formatHeader(r.Trailer)
	}
	if r.Encoding != nil {
		text += " " + strings.Join(r.Encoding, ",")
	}
	if r.Close {
		text += " close"
	}
	if r.Truncated {
		text += " truncated"
	}
	return text
}

func formatHeader(header http.Header) string {
	var fields []string
	for name, values := range header {
		fields = append(fields, fmt.Sprintf("%s%q", name, values))
	}
	slices.Sort(fields)
	return "{" + strings.Join(fields, " ") + "}"
}

// RoundTrip sends input to the Unix socket at address in writes of writeSize bytes,
// half-closes, and parses all the output. method is that of the first request.
func RoundTrip(t testing.TB, address, method, input string, writeSize int) []Response {
	conn, err := net.Dial("unix", address)
	require.NoError(t, err)
	defer conn.Close()
	require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	go func() {
		defer conn.(*net.UnixConn).CloseWrite()
		for chunk := range slices.Chunk([]byte(input), writeSize) {
			if _, err := conn.Write(chunk); err != nil {
				return // the server has closed the connection
			}
		}
	}()
	output, err := io.ReadAll(conn) // ECONNRESET after the output counts as EOF
	require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
	return parseResponses(output, method)
}

func parseResponses(output []byte, method string) (responses []Response) {
	for reader := bufio.NewReader(bytes.NewReader(output)); ; {
		if _, err := reader.Peek(1); err != nil {
			return responses
		}
		resp, err := http.ReadResponse(reader, &http.Request{Method: method})
		if err != nil {
			return append(responses, Response{Status: "malformed"})
		}
		body, err := io.ReadAll(resp.Body)
		if _, parseErr := http.ParseTime(resp.Header.Get("Date")); parseErr == nil {
			resp.Header.Set("Date", "valid")
		}
		responses = append(responses, Response{resp.Status, resp.Proto, abbreviateBody(body), resp.Header, resp.Trailer, resp.TransferEncoding, resp.Close, err != nil})
		if resp.StatusCode >= 200 {
			method = "GET"
		}
	}
}

// abbreviateBody replaces a body of more than 100 bytes with its length and a hash.
func abbreviateBody(body []byte) string {
	if len(body) <= 100 {
		return string(body)
	}
	hash := sha256.Sum256(body)
	return fmt.Sprintf("%d bytes: %x", len(body), hash[:6])
}

// RecordTranscript sends each case, followed by NextRequest, and returns one line for each.
// The normal response to NextRequest is abbreviated to "reused".
func RecordTranscript(t testing.TB, address string, cases []Request, writeSize int) string {
	next := RoundTrip(t, address, "GET", NextRequest, writeSize)
	require.Len(t, next, 1)
	var transcript strings.Builder
	fmt.Fprintf(&transcript, "reused = %v\n", next[0])
	for _, request := range cases {
		transcript.WriteString(request.Name)
		for i, response := range RoundTrip(t, address, request.Method(), request.Text+NextRequest, writeSize) {
			text := response.String()
			if i > 0 && text == next[0].String() {
				text = "reused"
			}
			transcript.WriteString(" | " + text)
		}
		transcript.WriteString("\n")
	}
	return transcript.String()
}

// AssertTranscript reports the lines in which two transcripts differ.
func AssertTranscript(t testing.TB, expected, actual string) {
	t.Helper()
	expectedLines, actualLines := strings.Split(expected, "\n"), strings.Split(actual, "\n")
	require.Equal(t, len(expectedLines), len(actualLines), "line count")
	for i, line := range expectedLines {
		if line != actualLines[i] {
			t.Errorf("line %d:\nexpected: %s\nactual:   %s", i+1, line, actualLines[i])
		}
	}
}
