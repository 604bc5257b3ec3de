package conformance

import (
	"flag"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/bartender/bartender/internal/httpscript"
	"github.com/stretchr/testify/require"
)

var updateGolden = flag.Bool("update", false, "record the responses of net/http in fiberhttp/testdata")

// startReferenceServer serves handler with net/http until the test ends, and returns the socket path.
func startReferenceServer(t testing.TB, handler http.HandlerFunc) string {
	address := httpscript.NewSocketPath(t)
	l, err := net.Listen("unix", address)
	require.NoError(t, err)
	server := &http.Server{Handler: handler, ErrorLog: slog.NewLogLogger(slog.DiscardHandler, 0)}
	go server.Serve(l)
	t.Cleanup(func() { server.Close() })
	return address
}

// The tests of fiberhttp compare it with the same golden files, so a failure here means
// that net/http has changed. Run with -update, and then make fiberhttp's tests pass.
func TestGoldenFilesMatchNetHTTP(t *testing.T) {
	for _, test := range []struct {
		fileName string
		handler  http.HandlerFunc
		cases    []httpscript.Request
	}{
		{"responses.golden", httpscript.RunScript, httpscript.ResponseCases()},
		{"requests.golden", httpscript.DescribeRequest, httpscript.ParserCases},
	} {
		t.Run(test.fileName, func(t *testing.T) {
			path := filepath.Join("../../fiberhttp/testdata", test.fileName)
			actual := httpscript.RecordTranscript(t, startReferenceServer(t, test.handler), test.cases, httpscript.SingleWrite)
			if *updateGolden {
				require.NoError(t, os.WriteFile(path, []byte(actual), 0o644))
			}
			expected, err := os.ReadFile(path)
			require.NoError(t, err)
			httpscript.AssertTranscript(t, string(expected), actual)
		})
	}
}

func FuzzResponses(f *testing.F) {
	referenceAddress := startReferenceServer(f, httpscript.RunScript)
	fiberAddress, blockingAddress := httpscript.StartServers(f, httpscript.RunScript)
	for i := range httpscript.BaseRequests {
		f.Add(uint8(i), []byte{0, 21, 26})
	}
	f.Fuzz(func(t *testing.T, requestIndex uint8, opcodeIndexes []byte) {
		var script []byte
		for _, index := range opcodeIndexes[:min(len(opcodeIndexes), 12)] {
			script = append(script, httpscript.Opcodes[int(index)%len(httpscript.Opcodes)])
		}
		if !httpscript.IsComparable(string(script)) {
			return
		}
		request := httpscript.BaseRequests[int(requestIndex)%len(httpscript.BaseRequests)].WithScript(string(script))
		input := request.Text + httpscript.NextRequest
		expected := httpscript.RoundTrip(t, referenceAddress, request.Method(), input, httpscript.SingleWrite)
		for _, address := range []string{fiberAddress, blockingAddress} {
			actual := httpscript.RoundTrip(t, address, request.Method(), input, httpscript.SingleWrite)
			require.Equal(t, expected, actual, "%s, Blocking=%t", request.Name, address == blockingAddress)
		}
	})
}

func FuzzRequests(f *testing.F) {
	referenceAddress := startReferenceServer(f, httpscript.DescribeRequest)
	fiberAddress, _ := httpscript.StartServers(f, httpscript.DescribeRequest)
	inputs := []string{"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\n"}
	for _, request := range httpscript.ParserCases {
		inputs = append(inputs, request.Text)
	}
	for _, request := range httpscript.InvalidRequests {
		inputs = append(inputs, request.Text[:min(len(request.Text), 200)])
	}
	for _, input := range inputs {
		f.Add(input+httpscript.NextRequest, uint16(0))
		f.Add(input+httpscript.NextRequest, uint16(9999))
	}
	f.Fuzz(func(t *testing.T, input string, writeSize uint16) {
		if len(input) < 32<<10 {
			expected := httpscript.RoundTrip(t, referenceAddress, "GET", input, httpscript.SingleWrite)
			actual := httpscript.RoundTrip(t, fiberAddress, "GET", input, 1+int(writeSize))
			compareParsedRequests(t, input, expected, actual)
		}
	})
}

// documentedRejection matches the reasons for which fiberhttp rejects requests that net/http accepts.
var documentedRejection = regexp.MustCompile(`folded line|some with LF|both Content-Length and|in HTTP/1.0|unsupported Transfer-Encoding|use HTTP/1.1`)

// compareParsedRequests requires that net/http (expected) and fiberhttp (actual) parsed
// the same requests from input, up to the first documented difference.
func compareParsedRequests(t *testing.T, input string, expected, actual []httpscript.Response) {
	isRejected := func(responses []httpscript.Response, i int) bool {
		return i >= len(responses) || responses[i].Status >= "400"
	}
	for i := 0; !isRejected(expected, i) || !isRejected(actual, i); i++ {
		switch {
		case isRejected(expected, i):
			// net/http skips blank lines only after a POST.
			require.Regexp(t, `^\r?\n|\n\r?\n\r?\n|(?is:content-length.*\n\r?\n.*\n)`, input, "accepted a request that net/http rejects: %v", actual[i])
			return
		case isRejected(actual, i) && i < len(actual) && documentedRejection.MatchString(actual[i].Body):
			return
		case isRejected(actual, i):
			// After a POST, net/http skips a bare CR too.
			require.Regexp(t, `(?s)POST.*\r[^\n]`, input, "rejected a request that net/http accepts: %v", actual)
			return
		case actual[i].Header.Get("Parsed") == httpscript.BodyError && expected[i].Header.Get("Parsed") != httpscript.BodyError:
			require.Regexp(t, `(?is)chunked.*[^\r]\n`, input, "the only documented body error is a bare LF in a trailer")
			return
		}
		require.Equal(t, expected[i], actual[i])
	}
}
