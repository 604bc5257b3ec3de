package fiberhttp_test

import (
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"strings"
	"testing"
	"time"
	"weak"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func newRequest(t *testing.T, method, url string, body io.Reader) *http.Request {
	req, err := http.NewRequest(method, url, body)
	require.NoError(t, err)
	return req
}

func mustSendRequest(t *testing.T, client *http.Client, req *http.Request) *http.Response {
	resp, err := client.Do(req)
	require.NoError(t, err)
	return resp
}

func echoBody(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	w.Write(body)
}

func TestClosedBodyIsDrainedOnlyWithinTheLimits(t *testing.T) {
	for _, test := range []struct {
		name                string
		delay               time.Duration // before the rest of the body
		remainingBytes      int
		closeIdle, isReused bool
	}{
		{name: "last chunk", delay: time.Millisecond, isReused: true},
		{name: "short rest", remainingBytes: 1000, isReused: true},
		{name: "late rest", delay: 100 * time.Millisecond},
		{name: "long rest", remainingBytes: 300 << 10},
		{name: "CloseIdleConnections", delay: time.Millisecond, closeIdle: true},
	} {
		t.Run(test.name, func(t *testing.T) {
			looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
				client, url := newClient(c), formatURL(serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
					json.NewEncoder(w).Encode(r.RemoteAddr)
					w.(http.Flusher).Flush()
					c.Sleep(test.delay)
					w.Write(make([]byte, test.remainingBytes))
					w.Header().Set(http.TrailerPrefix+"Sum", "1")
				}))
				var addresses [2]string
				for i := range addresses {
					ctx, cancel := context.WithCancel(context.Background())
					resp := mustSendRequest(t, client, newRequest(t, "GET", url, nil).WithContext(ctx))
					require.NoError(t, json.NewDecoder(resp.Body).Decode(&addresses[i]))
					require.NoError(t, resp.Body.Close())
					cancel()
					if test.closeIdle {
						client.CloseIdleConnections()
					}
					require.NoError(t, c.Sleep(time.Second))
					assert.Empty(t, resp.Trailer, "the Response is not modified after Close")
				}
				assert.Equal(t, test.isReused, addresses[0] == addresses[1])
			})
		})
	}
}

func TestConnectionOfAnUnreadBufferedBodyIsReusedAtOnce(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		addresses := map[string]bool{}
		client, url := newClient(c), formatURL(serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			addresses[r.RemoteAddr] = true
			writeHello(w, r)
		}))
		for range 5 {
			require.NoError(t, mustSendRequest(t, client, newRequest(t, "GET", url, nil)).Body.Close())
		}
		assert.Len(t, addresses, 1)
	})
}

func TestGzipIsDecodedOnlyIfTheTransportRequestedIt(t *testing.T) {
	text := strings.Repeat("tea ", 100_000)
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		addresses := map[string]bool{}
		transport, url := fiberhttp.NewTransport(c), formatURL(serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			addresses[r.RemoteAddr] = true
			w.Header().Set("Requested", r.Header.Get("Accept-Encoding"))
			w.Header().Set("Content-Encoding", "gzip")
			encoder := gzip.NewWriter(w)
			io.WriteString(encoder, text)
			if r.URL.Path != "/truncated" {
				encoder.Close()
			}
		}))
		client := &http.Client{Transport: transport}
		for _, test := range []struct {
			header              http.Header
			disabled, isDecoded bool
			requested           string
		}{
			{header: http.Header{}, isDecoded: true, requested: "gzip"},
			{header: http.Header{"Accept-Encoding": {"gzip"}}, requested: "gzip"},
			{header: http.Header{"Range": {"bytes=0-"}}},
			{header: http.Header{}, disabled: true},
		} {
			transport.DisableCompression = test.disabled
			req := newRequest(t, "GET", url, nil)
			req.Header = test.header.Clone()
			resp := mustSendRequest(t, client, req)
			assert.Equal(t, test.header, req.Header)
			assert.Equal(t, test.requested, resp.Header.Get("Requested"))
			assert.Equal(t, test.isDecoded, resp.Uncompressed)
			assert.Equal(t, test.isDecoded, resp.Header.Get("Content-Encoding") == "")
			assert.Equal(t, test.isDecoded, summarizeResponse(t, resp) == strings.TrimSpace("200 "+text))
		}
		assert.Len(t, addresses, 1)
		transport.DisableCompression = false
		_, err := fetchBody(context.Background(), client, url+"/truncated", nil)
		assert.ErrorIs(t, err, io.ErrUnexpectedEOF)
	})
}

func TestStalledPipeIsClosedAfterAnEarlyResponseOrATimeout(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		for _, response := range []string{okResponse, ""} {
			url := serveRaw(t, c, func(conn *fibernet.Conn, _ int) bool { return conn.Queue([]byte(response)) == nil })
			reader, writer := io.Pipe()
			if response != "" {
				assert.Equal(t, "ok", mustFetchBody(t, newClient(c), url, reader))
			} else {
				assert.ErrorIs(t, c.Timeout(50*time.Millisecond, func() error {
					_, err := fetchBody(context.Background(), newClient(c), url, reader)
					return err
				}), bartender.ErrTimeout)
			}
			_, err := bartender.Offload(c, func(context.Context) (int, error) { return writer.Write(make([]byte, 1<<20)) })
			assert.ErrorIs(t, err, io.ErrClosedPipe)
		}
	})
}

func TestConnectBodyIsSentUnencoded(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		url := serveRaw(t, c, func(conn *fibernet.Conn, _ int) bool {
			conn.Queue([]byte("HTTP/1.1 200 OK\r\n\r\n"))
			io.CopyN(conn, conn, 3)
			return false
		})
		req := newRequest(t, "CONNECT", url, io.MultiReader(strings.NewReader("tea")))
		assert.Equal(t, "200 tea", summarizeResponse(t, mustSendRequest(t, newClient(c), req)))
	})
}

func TestBodyWaitsForStatus100OrForTheTimeout(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		for _, test := range []struct {
			firstResponse, expected string
			minDelay                time.Duration
		}{
			{"HTTP/1.1 100 Continue\r\n\r\n", "200 tea", 0},
			{"", "200 tea", time.Second},
			{"HTTP/1.1 401 Unauthorized\r\nConnection: close\r\nContent-Length: 0\r\n\r\n", "401", 0},
		} {
			url := serveRaw(t, c, func(conn *fibernet.Conn, _ int) bool {
				conn.Queue([]byte(test.firstResponse))
				body, _ := conn.ReadN(3)
				conn.Queue([]byte(formatResponse(string(body))))
				return false
			})
			body, start := strings.NewReader("tea"), c.Now()
			req := newRequest(t, "POST", url, body)
			req.Header.Set("Expect", "100-continue")
			assert.Equal(t, test.expected, summarizeResponse(t, mustSendRequest(t, newClient(c), req)))
			assert.Equal(t, test.minDelay, c.Now().Sub(start).Truncate(time.Second))
			require.NoError(t, c.Sleep(2*time.Second))
			assert.Equal(t, test.expected == "401", body.Len() > 0)
		}
	})
}

func TestBodyLongerThanContentLengthIsAnErrorDespiteStatus200(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		url := formatURL(serveHandler(t, c, func(_ http.ResponseWriter, r *http.Request) { io.ReadAll(r.Body) }))
		req := newRequest(t, "POST", url, &fiberReader{Reader: strings.NewReader("teapot"), c: c, delay: 10 * time.Millisecond})
		req.ContentLength = 3
		_, err := newClient(c).Do(req)
		assert.ErrorContains(t, err, "ContentLength=3 with Body length 6")
	})
}

func TestCancelChannelAndContextCauseEndARequest(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		url := formatURL(serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/body" {
				w.(http.Flusher).Flush()
			}
			c.Sleep(time.Hour)
		}))
		for _, path := range []string{"/head", "/body"} {
			cause := errors.New("test cause")
			ctx, cancel := context.WithCancelCause(context.Background())
			c.After(time.Second, func() { cancel(cause) })
			_, err := fetchBody(ctx, newClient(c), url+path, nil)
			assert.ErrorIs(t, err, cause)
			assert.ErrorIs(t, err, context.Canceled)

			req, channel := newRequest(t, "GET", url+path, nil), make(chan struct{})
			//lint:ignore SA1019 It is under test.
			req.Cancel = channel
			c.After(time.Second, func() { close(channel) })
			resp, err := newClient(c).Do(req)
			if err == nil {
				_, err = io.ReadAll(resp.Body)
			}
			assert.ErrorContains(t, err, "Request.Cancel")
		}
	})
}

func TestIdleConnectionDoesNotRetainTheRequest(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		client, url := newClient(c), formatURL(serveHandler(t, c, echoBody))
		for _, text := range []string{"", "tea"} {
			req := newRequest(t, "POST", url, io.MultiReader(strings.NewReader(text)))
			reference := weak.Make(req)
			assert.Equal(t, strings.TrimSpace(fmt.Sprint("200 ", text)), summarizeResponse(t, mustSendRequest(t, client, req)))
			require.NoError(t, c.Yield())
			runtime.GC()
			assert.Nil(t, reference.Value())
		}
	})
}
