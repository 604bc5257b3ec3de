package fiberhttp_test

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/stretchr/testify/require"
)

const (
	getPrefix  = "GET / HTTP/1.1\r\nHost: a\r\n"
	postPrefix = "POST / HTTP/1.1\r\nHost: a\r\n"
)

// testTimeout bounds waits, so that a test fails instead of hanging.
const testTimeout = time.Minute

func writeHello(w http.ResponseWriter, r *http.Request) { io.WriteString(w, "hello") }

// listen returns a Listener on a free port.
func listen(t testing.TB, c *bartender.Context) *fibernet.Listener {
	l, err := fibernet.Listen(c, "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	return l
}

// startServer serves with s on a free port until the Context closes.
func startServer(t testing.TB, c *bartender.Context, s fiberhttp.Server) *fibernet.Listener {
	l := listen(t, c)
	c.Go(func() { s.Serve(l) })
	return l
}

func serveHandler(t testing.TB, c *bartender.Context, h http.HandlerFunc) *fibernet.Listener {
	return startServer(t, c, fiberhttp.Server{Handler: h})
}

// A rawClient sends literal request bytes and parses the responses.
type rawClient struct {
	*fibernet.Conn
	t      *testing.T
	reader *bufio.Reader
}

func dialRawClient(t *testing.T, l *fibernet.Listener) rawClient {
	conn, err := fibernet.Dial(l.Context(), "tcp", l.Addr().String())
	require.NoError(t, err)
	return rawClient{conn, t, bufio.NewReader(conn)}
}

func (p rawClient) sendText(text string) { require.NoError(p.t, p.Queue([]byte(text))) }

func (p rawClient) readHead() *http.Response {
	resp, err := http.ReadResponse(p.reader, nil)
	require.NoError(p.t, err)
	return resp
}

// readResponse returns the status code and the body of the next response.
func (p rawClient) readResponse() string { return summarizeResponse(p.t, p.readHead()) }

// readToEOF returns all remaining input.
func (p rawClient) readToEOF() string {
	rest, err := io.ReadAll(p.reader)
	require.NoError(p.t, err)
	return string(rest)
}

func summarizeResponse(t *testing.T, resp *http.Response) string {
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	require.NoError(t, resp.Body.Close())
	return strings.TrimSpace(fmt.Sprintf("%d %s", resp.StatusCode, body))
}
