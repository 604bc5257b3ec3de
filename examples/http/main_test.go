package main

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/bartender/bartender/examples/internal/exampletest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestVisitsAreCountedAndBodiesAreEchoedAsText(t *testing.T) {
	p := exampletest.Dial(t, exampletest.StartServer(t, serve))
	sendRequest := func(method, body string) string {
		p.Send(fmt.Sprintf("%s / HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s", method, len(body), body))
		resp, err := http.ReadResponse(p.Reader, nil)
		require.NoError(t, err)
		assert.Equal(t, "text/plain; charset=utf-8", resp.Header.Get("Content-Type"))
		reply, err := io.ReadAll(resp.Body)
		require.NoError(t, err)
		return fmt.Sprintf("%d %s", resp.StatusCode, reply)
	}
	assert.Equal(t, "200 hello, visitor 1\n", sendRequest("GET", ""))
	assert.Equal(t, "200 <html>", sendRequest("POST", "<html>"))
	assert.Equal(t, "200 hello, visitor 2\n", sendRequest("GET", ""))
	maxSizeBody := strings.Repeat("x", maxBodySize)
	assert.True(t, sendRequest("POST", maxSizeBody) == "200 "+maxSizeBody)
	assert.Equal(t, "413 the body is longer than 1 MiB\n", sendRequest("POST", maxSizeBody+"x"))
}
