package fiberhttp_test

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/internal/testcert"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func formatURL(l *fibernet.Listener) string { return "http://" + l.Addr().String() }

func newClient(c *bartender.Context) *http.Client {
	return &http.Client{Transport: fiberhttp.NewTransport(c)}
}

// fetchBody returns the response body of a GET, or of a POST if body is not nil.
func fetchBody(ctx context.Context, client *http.Client, url string, body io.Reader) (string, error) {
	method := "GET"
	if body != nil {
		method = "POST"
	}
	req, err := http.NewRequestWithContext(ctx, method, url, body)
	if err != nil {
		return "", err
	}
	resp, err := client.Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	actual, err := io.ReadAll(resp.Body)
	return string(actual), err
}

func mustFetchBody(t *testing.T, client *http.Client, url string, body io.Reader) string {
	actual, err := fetchBody(context.Background(), client, url, body)
	require.NoError(t, err)
	return actual
}

// serveRaw starts a server and returns its URL. After each request head it calls respond with
// the request's index on the connection, until respond returns false.
func serveRaw(t *testing.T, c *bartender.Context, respond func(conn *fibernet.Conn, n int) bool) string {
	l := listen(t, c)
	c.Go(func() {
		l.Serve(func(conn *fibernet.Conn) {
			for n := 0; conn.AwaitRequest() == nil; n++ {
				if _, err := conn.ReadUntil([]byte("\r\n\r\n")); err != nil || !respond(conn, n) {
					return
				}
			}
		})
	})
	return formatURL(l)
}

const okResponse = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"

func writeRemoteAddr(w http.ResponseWriter, r *http.Request) { io.WriteString(w, r.RemoteAddr) }

func TestPoolEnforcesMaxIdlePerHostAndIdleTimeout(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		url := formatURL(serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			c.Sleep(time.Second)
			writeRemoteAddr(w, r)
		}))
		transport := fiberhttp.NewTransport(c)
		transport.MaxIdlePerHost = 3
		client, seen := &http.Client{Transport: transport}, map[string]bool{}
		sendFiveConcurrently := func() int {
			require.NoError(t, c.Group(func(g *bartender.Group) error {
				for range 5 {
					g.Go(func() error {
						seen[mustFetchBody(t, client, url, nil)] = true
						return nil
					})
				}
				return nil
			}))
			return len(seen)
		}
		assert.Equal(t, 5, sendFiveConcurrently())
		require.NoError(t, c.Sleep(80*time.Second))
		assert.Equal(t, 7, sendFiveConcurrently())
		require.NoError(t, c.Sleep(100*time.Second))
		assert.Equal(t, 12, sendFiveConcurrently())
		client.CloseIdleConnections()
		assert.Equal(t, 17, sendFiveConcurrently())
	})
}

func TestServerAndTransportSupportTLS(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprintln(w, r.TLS.ServerName, r.RemoteAddr)
			io.Copy(w, r.Body)
		})
		require.NoError(t, l.UseTLS(testcert.Server()))
		url := "https://" + l.Addr().String()
		transport := fiberhttp.NewTransport(c)
		transport.TLSConfig = testcert.Client()
		client := &http.Client{Transport: transport}
		resp, err := client.Get(url)
		require.NoError(t, err)
		assert.True(t, resp.TLS.HandshakeComplete)
		first, text := summarizeResponse(t, resp)[len("200 "):], strings.Repeat("x", 1<<20)
		assert.Contains(t, first, testcert.Name)
		assert.True(t, mustFetchBody(t, client, url, strings.NewReader(text)) == first+"\n"+text)

		_, err = newClient(c).Get(url)
		assert.ErrorAs(t, err, new(*tls.CertificateVerificationError))
	})
}

// A fiberReader fails unless it is read in a fiber, and counts the calls of Close.
type fiberReader struct {
	io.Reader
	c          *bartender.Context
	delay      time.Duration // before each read
	closeCount int
}

func (r *fiberReader) Read(p []byte) (int, error) {
	if err := r.c.Sleep(r.delay); err != nil {
		return 0, err
	}
	return r.Reader.Read(p)
}

func (r *fiberReader) Close() error {
	r.closeCount++
	return nil
}

func TestABodyLargerThanEveryBufferIsSentWhileItsEchoIsRead(t *testing.T) {
	text := strings.Repeat("0123456789abcdef", 2<<20)
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		url := formatURL(serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Length", r.Header.Get("Content-Length"))
			io.Copy(w, r.Body)
		}))
		assert.True(t, mustFetchBody(t, newClient(c), url, strings.NewReader(text)) == text)
	})
}

func TestABodyOfUnknownLengthIsReadInAFiberAndClosed(t *testing.T) {
	text := strings.Repeat("0123456789", 20_000)
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		url := formatURL(serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) { io.Copy(w, r.Body) }))
		body := &fiberReader{Reader: strings.NewReader(text), c: c}
		req, err := http.NewRequest("DELETE", url, body) // a method for which net/http would probe the body
		require.NoError(t, err)
		resp, err := newClient(c).Do(req)
		require.NoError(t, err)
		assert.True(t, summarizeResponse(t, resp) == "200 "+text)
		assert.Equal(t, 1, body.closeCount)
	})
}

func TestEarlyResponseEndsUpload(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		url := formatURL(serveHandler(t, c, writeHello))
		assert.Equal(t, "hello", mustFetchBody(t, newClient(c), url, bytes.NewReader(make([]byte, 32<<20))))
	})
}

func TestRequestBodyErrorIsReportedToClientAndServer(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		url := formatURL(serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			_, err := io.ReadAll(r.Body)
			assert.Error(t, err)
		}))
		readErr := errors.New("read failure")
		body := &fiberReader{Reader: io.MultiReader(strings.NewReader("x"), iotest.ErrReader(readErr)), c: c}
		_, err := fetchBody(context.Background(), newClient(c), url, body)
		assert.ErrorIs(t, err, readErr)
		assert.Equal(t, 1, body.closeCount)
	})
}

func TestEveryKindOfCancellationEndsARequestAndItsBody(t *testing.T) {
	const timeout = time.Second
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		server := formatURL(serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/body" {
				w.(http.Flusher).Flush()
			}
			assert.ErrorIs(t, c.Sleep(time.Hour), bartender.ErrCanceled)
		}))
		for _, url := range []string{server, server + "/body"} {
			client := newClient(c)
			ctx, cancel := context.WithCancel(context.Background())
			c.After(timeout, cancel)
			_, err := fetchBody(ctx, client, url, nil)
			assert.ErrorIs(t, err, context.Canceled)

			err = c.Timeout(timeout, func() error {
				_, err := fetchBody(context.Background(), client, url, nil)
				return err
			})
			assert.ErrorIs(t, err, bartender.ErrTimeout)

			client.Timeout = timeout
			_, err = fetchBody(context.Background(), client, url, nil)
			assert.ErrorIs(t, err, context.DeadlineExceeded)
		}
	})
}

func TestOnlyIdempotentRequestIsRetriedOnStaleConnection(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		requests := 0
		url := serveRaw(t, c, func(conn *fibernet.Conn, n int) bool {
			requests++
			return n == 0 && conn.Queue([]byte(okResponse)) == nil
		})
		client := newClient(c)
		assert.Equal(t, "ok", mustFetchBody(t, client, url, nil))
		assert.Equal(t, "ok", mustFetchBody(t, client, url, nil))
		_, err := fetchBody(context.Background(), client, url, strings.NewReader("x"))
		assert.ErrorContains(t, err, "ended with no response")
		assert.Equal(t, 4, requests)
	})
}

func TestIdleConnectionIsNotReusedAfterEOFOrUnsolicitedInput(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		for _, keepOpen := range []bool{false, true} {
			url := serveRaw(t, c, func(conn *fibernet.Conn, n int) bool {
				conn.Queue([]byte(okResponse))
				c.Sleep(time.Second)
				return keepOpen && conn.Queue([]byte("HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n")) == nil
			})
			client := newClient(c)
			for range 2 {
				assert.Equal(t, "ok", mustFetchBody(t, client, url, http.NoBody))
				require.NoError(t, c.Sleep(2*time.Second))
			}
		}
	})
}

func TestEveryResponseFramingIsReadAndMalformedOnesAreErrors(t *testing.T) {
	const status, chunked = "HTTP/1.1 200 OK\r\n", "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		for _, test := range []struct{ response, body, err string }{
			{"HTTP/1.0 200 OK\n\nto the end", "to the end", ""},
			{"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: a\r\n\r\n" + okResponse, "ok", ""},
			{chunked + "1\r\na\r\n1\r\nb\r\n0\r\nT: 1\r\n\r\n", "ab", ""},
			{"HTTP/1.1 304 Not Modified\r\nContent-Length: 5\r\n\r\n", "", ""},
			{chunked + "1\r\na\r\n", "a", "unexpected EOF"},
			{status + "Content-Length: 3\r\n\r\nab", "ab", "unexpected EOF"},
			{status + "A: 1", "", "unexpected EOF"},
			{"hello\r\n\r\n", "", "malformed response"},
			{status + strings.Repeat("x", 1<<20), "", "the limit for a response is 1048576 bytes"},
			{strings.Repeat("HTTP/1.1 103 Early Hints\r\nLink: "+strings.Repeat("x", 1000)+"\r\n\r\n", 1100), "", "too large"},
		} {
			body, err := fetchBody(context.Background(), newClient(c), serveRaw(t, c, func(conn *fibernet.Conn, _ int) bool {
				conn.Write([]byte(test.response))
				return false
			}), nil)
			assert.Equal(t, test.body, body)
			if test.err == "" {
				assert.NoError(t, err)
			} else {
				assert.ErrorContains(t, err, test.err)
			}
		}
	})
}

func TestBodyCloseDoesNotWaitAndInterruptsRead(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		resp, err := newClient(c).Get(formatURL(serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			w.(http.Flusher).Flush()
			c.Park()
		})))
		require.NoError(t, err)
		reader := c.Go(func() {
			_, err := io.ReadAll(resp.Body)
			assert.Equal(t, http.ErrBodyReadAfterClose, err)
		})
		require.NoError(t, c.Yield())
		_, err = io.ReadAll(resp.Body)
		assert.ErrorIs(t, err, bartender.ErrBusy)
		assert.NoError(t, resp.Body.Close())
		assert.NoError(t, reader.Wait())
	})
}

func TestABodyCanBeReadInOffloadButARequestNeedsAFiber(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		url, client := formatURL(serveHandler(t, c, writeRemoteAddr)), newClient(c)
		resp, err := client.Get(url)
		require.NoError(t, err)
		body, err := bartender.Offload(c, func(context.Context) ([]byte, error) {
			_, err := client.Get(url)
			assert.ErrorIs(t, err, bartender.ErrWrongGoroutine)
			return io.ReadAll(resp.Body)
		})
		require.NoError(t, err)
		assert.Equal(t, string(body), mustFetchBody(t, client, url, nil))
	})
}

func TestProtocolSwitchReturnsConnectionAsBody(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		req, err := http.NewRequest("GET", serveRaw(t, c, func(conn *fibernet.Conn, _ int) bool {
			conn.Queue([]byte("HTTP/1.1 101 Switching Protocols\r\n\r\nearly "))
			io.Copy(conn, conn)
			return false
		}), nil)
		require.NoError(t, err)
		req.Header.Set("Upgrade", "echo")
		resp, err := newClient(c).Do(req)
		require.NoError(t, err)
		defer resp.Body.Close()
		io.WriteString(resp.Body.(io.Writer), "late\n")
		line, err := bufio.NewReader(resp.Body).ReadString('\n')
		assert.NoError(t, err)
		assert.Equal(t, "early late\n", line)
	})
}

func TestInvalidRequestReturnsCauseAndIsNotSent(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		url := formatURL(serveHandler(t, c, func(http.ResponseWriter, *http.Request) { t.Error("the server received a request") }))
		for expected, invalidate := range map[string]func(*http.Request){
			`invalid value for header "A"`: func(r *http.Request) { r.Header.Set("A", "1\r\nB: 2") },
			`invalid header name "A B"`:    func(r *http.Request) { r.Header.Set("A B", "1") },
			`invalid method`:               func(r *http.Request) { r.Method = "GET / HTTP/1.1\r\nA:" },
			`scheme "ftp"`:                 func(r *http.Request) { r.URL.Scheme = "ftp" },
			`no host`:                      func(r *http.Request) { r.URL.Host = "" },
			`control character`:            func(r *http.Request) { r.URL.RawQuery = "\r\n" },
		} {
			body := &fiberReader{Reader: strings.NewReader("x"), c: c}
			req, err := http.NewRequest("POST", url, body)
			require.NoError(t, err)
			invalidate(req)
			_, err = fiberhttp.NewTransport(c).RoundTrip(req)
			assert.ErrorContains(t, err, expected)
			assert.Equal(t, 1, body.closeCount, expected)
		}
	})
}

func TestRequestWithIdempotencyKeyIsRetriedWithItsBody(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		seen := map[string]bool{}
		url := formatURL(serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			if seen[r.RemoteAddr] {
				panic(http.ErrAbortHandler)
			}
			seen[r.RemoteAddr] = true
			io.Copy(w, r.Body)
		}))
		client := newClient(c)
		mustFetchBody(t, client, url, nil)
		req, err := http.NewRequest("POST", url, strings.NewReader("tea"))
		require.NoError(t, err)
		req.Header.Set("Idempotency-Key", "1")
		resp, err := client.Do(req)
		require.NoError(t, err)
		assert.Equal(t, "200 tea", summarizeResponse(t, resp))
		assert.Len(t, seen, 2)
	})
}

func TestAGETOfUnknownLengthIsChunkedOnlyIfItsBodyIsNotEmptyOrIsLate(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		url := formatURL(serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprint(w, r.TransferEncoding)
			io.Copy(w, r.Body)
		}))
		for expected, body := range map[string]*fiberReader{
			"200 []":            {Reader: strings.NewReader("")},
			"200 [chunked]tea":  {Reader: strings.NewReader("tea")},
			"200 [chunked]":     {Reader: strings.NewReader(""), delay: time.Second},
			"200 [chunked]late": {Reader: strings.NewReader("late"), delay: time.Second},
		} {
			body.c = c
			req, err := http.NewRequest("GET", url, body)
			require.NoError(t, err)
			resp, err := newClient(c).Do(req)
			require.NoError(t, err)
			assert.Equal(t, expected, summarizeResponse(t, resp))
			assert.Equal(t, 1, body.closeCount)
		}
	})
}
