package fiberhttp_test

import (
	"net/http"
	"os"
	"testing"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/httpscript"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// checkGoldenFile compares fiberhttp, with and without Blocking, to the recorded responses
// of net/http at path. To record them again, run:
//
//	go test -C bench ./conformance -run TestGoldenFiles -update
func checkGoldenFile(t *testing.T, path string, handler http.HandlerFunc, cases []httpscript.Request, writeSize int) {
	expected, err := os.ReadFile(path)
	require.NoError(t, err)
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		fiberAddress, blockingAddress := httpscript.StartServers(t, handler, backend)
		httpscript.AssertTranscript(t, string(expected), httpscript.RecordTranscript(t, fiberAddress, cases, writeSize))
		httpscript.AssertTranscript(t, string(expected), httpscript.RecordTranscript(t, blockingAddress, cases, writeSize))
	})
}

func TestResponsesMatchGoldenFile(t *testing.T) {
	checkGoldenFile(t, "testdata/responses.golden", httpscript.RunScript, httpscript.ResponseCases(), httpscript.SingleWrite)
}

func TestParsedRequestsMatchGoldenFileAtAnyWriteSize(t *testing.T) {
	for _, writeSize := range []int{1, httpscript.SingleWrite} {
		checkGoldenFile(t, "testdata/requests.golden", httpscript.DescribeRequest, httpscript.ParserCases, writeSize)
	}
}

func TestTruncatedUnreadBodyGetsOneResponse(t *testing.T) {
	looptest.CheckLeaks(t)
	address, _ := httpscript.StartServers(t, httpscript.RunScript)
	assert.Len(t, httpscript.RoundTrip(t, address, "POST", postPrefix+"Content-Length: 9\r\n\r\nshort", httpscript.SingleWrite), 1)
}
