package fiberhttp_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestInfiniteHEADResponseYieldsAndEndsOnDisconnect(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		results := bartender.NewChan[error](c, 1)
		p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			var err error
			chunk := make([]byte, 32<<10)
			for startTime := time.Now(); err == nil && time.Since(startTime) < testTimeout; {
				_, err = w.Write(chunk)
			}
			results.TrySend(err)
		}))
		p.sendText("HEAD / HTTP/1.1\r\nHost: a\r\n\r\n")
		assert.Equal(t, http.StatusOK, p.readHead().StatusCode)
		require.NoError(t, p.Close())
		err, _ := results.Recv()
		assert.ErrorIs(t, err, bartender.ErrCanceled)
	})
}

func TestDisconnectIsDetectedAfterFlushOrBodyClose(t *testing.T) {
	flush := func(w http.ResponseWriter, _ *http.Request) { w.(http.Flusher).Flush() }
	closeBody := func(_ http.ResponseWriter, r *http.Request) { r.Body.Close() }
	readPart := func(w http.ResponseWriter, r *http.Request) {
		r.Body.Read(make([]byte, 1))
		flush(w, r)
	}
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		for _, step := range []http.HandlerFunc{flush, closeBody, readPart} {
			for _, body := range []string{"Content-Length: 2\r\n\r\n{}", "Transfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n"} {
				p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
					step(w, r)
					fmt.Fprint(w, c.Sleep(time.Hour))
				}))
				p.sendText(postPrefix + body)
				require.NoError(t, p.CloseWrite())
				assert.Equal(t, "200 context canceled", p.readResponse())
			}
		}
	})
}

func TestHalfCloseLosesNoRequestBody(t *testing.T) {
	text := strings.Repeat("0123456789", 20_000)
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		for _, delay := range []time.Duration{0, time.Hour} {
			p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
				w.(http.Flusher).Flush()
				c.Sleep(delay)
				_, err := io.Copy(w, r.Body)
				assert.NoError(t, err)
			}))
			p.sendText(postPrefix + "Content-Length: 200000\r\n\r\n")
			resp := p.readHead()
			p.sendText(text)
			require.NoError(t, p.CloseWrite())
			assert.True(t, summarizeResponse(t, resp) == "200 "+text)
		}
	})
}

func TestFullDuplexHandlerIsNotCancelledBeforeBodyEOF(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			w.(http.Flusher).Flush()
			io.CopyN(w, r.Body, 1)
			assert.NoError(t, c.Sleep(time.Second))
			io.Copy(w, r.Body)
		}))
		p.sendText(postPrefix + "Content-Length: 3\r\n\r\ntea")
		require.NoError(t, p.CloseWrite())
		assert.Equal(t, "200 tea", p.readResponse())
	})
}
