package fiberhttp_test

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/internal/testcert"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func formatResponse(body string) string {
	return fmt.Sprintf("HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
}

// A bufferedConn collects writes until the next read, so that they arrive together.
type bufferedConn struct {
	net.Conn
	output         []byte
	retainedLength int // how many bytes the next read leaves in output
}

func (c *bufferedConn) Write(p []byte) (int, error) {
	c.output = append(c.output, p...)
	return len(p), nil
}

func (c *bufferedConn) Read(p []byte) (int, error) {
	n := len(c.output) - c.retainedLength
	if _, err := c.Conn.Write(c.output[:n]); err != nil {
		return 0, err
	}
	c.output, c.retainedLength = c.output[n:], 0
	return c.Conn.Read(p)
}

// serveSurplus answers each request with its path, but /surplus with two responses, of which
// the last retainedLength bytes are sent only after the next request.
func serveSurplus(raw net.Conn, useTLS bool, bodySize, retainedLength int) {
	defer raw.Close()
	buffered := &bufferedConn{Conn: raw}
	var conn net.Conn = buffered
	if useTLS {
		conn = tls.Server(buffered, testcert.Server())
	}
	for reader := bufio.NewReader(conn); ; {
		req, err := http.ReadRequest(reader)
		if err != nil {
			return
		}
		if req.URL.Path != "/surplus" {
			fmt.Fprint(conn, formatResponse(req.URL.Path+" "+raw.RemoteAddr().String()))
			continue
		}
		fmt.Fprint(conn, formatResponse(strings.Repeat("x", bodySize)))
		fmt.Fprint(conn, formatResponse("surplus"))
		buffered.retainedLength = retainedLength
	}
}

func TestSurplusInputIsNeverReturnedAsTheNextResponse(t *testing.T) {
	for _, scheme := range []string{"http", "https"} {
		for _, bodySize := range []int{0, 10, 10_000} {
			for _, retainedLength := range []int{0, 1} {
				t.Run(fmt.Sprint(scheme, "/", bodySize, "/", retainedLength), func(t *testing.T) {
					looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
						l := listen(t, c)
						c.Go(func() {
							l.Serve(func(conn *fibernet.Conn) { serveSurplus(conn, scheme == "https", bodySize, retainedLength) })
						})
						transport := fiberhttp.NewTransport(c)
						transport.TLSConfig = testcert.Client()
						client, url := &http.Client{Transport: transport}, scheme+"://"+l.Addr().String()
						require.Len(t, mustFetchBody(t, client, url+"/surplus", nil), bodySize)
						body := mustFetchBody(t, client, url+"/alice", nil)
						assert.Contains(t, body, "/alice")
						assert.Equal(t, body, mustFetchBody(t, client, url+"/alice", nil), "a connection with no input is reused")
					})
				})
			}
		}
	}
}
