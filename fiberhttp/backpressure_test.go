package fiberhttp_test

import (
	"context"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/internal/testcert"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPipeliningWithoutReadingDoesNotMakeAWriteWait(t *testing.T) {
	for _, size := range []int{3000, 1<<20 - 8000} {
		requestCount := 5 << 20 / size
		looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
			chunk, handledCount := make([]byte, 3000), 0
			p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, _ *http.Request) {
				turn := c.Stats().Turns
				for range size / len(chunk) {
					w.Write(chunk)
				}
				assert.Equal(t, turn, c.Stats().Turns, "a write has waited")
				handledCount++
			}))
			p.sendText(strings.Repeat(getPrefix+"\r\n", requestCount))
			require.NoError(t, c.Sleep(time.Minute))
			assert.Less(t, handledCount, requestCount)
			for range requestCount {
				require.Len(t, p.readResponse(), len("200 ")+size/len(chunk)*len(chunk))
			}
		})
	}
}

func TestFirst64KiBDoNotWaitWhenBufferMemoryIsShort(t *testing.T) {
	for _, writeSize := range []int{3 << 10, 20 << 10} {
		looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
			const requestCount, bodySize = 40, 60 << 10
			chunk, handledCount := make([]byte, writeSize), 0
			l := serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
				if r.Method == http.MethodPost {
					conn, err := fiberhttp.Upgrade(w, fibernet.Handler{})
					require.NoError(t, err)
					conn.SetHeld(7 << 20)
					c.Sleep(time.Hour)
					return
				}
				turn := c.Stats().Turns
				for range bodySize / writeSize {
					w.Write(chunk)
					w.(http.Flusher).Flush()
				}
				assert.Equal(t, turn, c.Stats().Turns, "a write has waited")
				handledCount++
			})
			l.SetBufferLimit(8 << 20)
			dialRawClient(t, l).sendText(postPrefix + "\r\n")
			require.NoError(t, c.Sleep(time.Second))
			p := dialRawClient(t, l)
			p.sendText(strings.Repeat(getPrefix+"\r\n", requestCount))
			require.NoError(t, c.Sleep(time.Minute))
			assert.Less(t, handledCount, requestCount)
			for range requestCount {
				require.Len(t, p.readResponse(), len("200 ")+bodySize)
			}
		})
	}
}

func TestPipelinedInputStaysInTheKernelWhileAHandlerWaits(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, _ *http.Request) {
			require.NoError(t, c.Sleep(time.Minute))
			conn, err := fiberhttp.Upgrade(w, fibernet.Handler{})
			require.NoError(t, err)
			assert.Less(t, conn.Buffered(), 64<<10)
			conn.TryQueue([]byte("checked"))
		}))
		p.sendText(strings.Repeat(getPrefix+"\r\n", 30_000))
		assert.Equal(t, "checked", p.readToEOF())
	})
}

func TestDisconnectIsDetectedBehindAnIgnoredBody(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			r.Body.Close()
			assert.ErrorIs(t, c.Sleep(time.Minute), bartender.ErrCanceled)
		}))
		p.sendText(postPrefix + "Content-Length: 200000\r\n\r\n" + strings.Repeat("x", 200_000))
		require.NoError(t, p.CloseWrite())
		assert.Equal(t, "200", p.readResponse())
	})
}

func TestShutdownAbandonsABlockingHandlerThatIgnoresItsContext(t *testing.T) {
	for _, clientDisconnects := range []bool{false, true} {
		started, release, lateErrors := make(chan struct{}), make(chan struct{}), make(chan error)
		log, logOption := looptest.NewLog()
		ctx, cancel := context.WithTimeout(t.Context(), testTimeout)
		defer cancel()
		err := bartender.Run(ctx, func(c *bartender.Context) error {
			l := listen(t, c)
			server := c.Go(func() {
				fiberhttp.Serve(l, fiberhttp.Blocking(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
					close(started)
					<-release
					lateErrors <- http.NewResponseController(w).Flush()
				})))
			})
			p := dialRawClient(t, l)
			defer p.Close()
			p.sendText(getPrefix + "\r\n")
			bartender.Recv(c, started)
			if clientDisconnects {
				p.Abort()
			}
			require.NoError(t, l.Shutdown(10*time.Millisecond))
			return server.Wait()
		}, logOption)
		require.NoError(t, err)
		require.Len(t, log, 2)
		assert.Contains(t, <-log+<-log, "abandoned")
		close(release)
		assert.ErrorIs(t, <-lateErrors, bartender.ErrClosed)
	}
}

func TestCanceledRunAbandonsABlockingHandlerThatIgnoresItsContext(t *testing.T) {
	started, release, returned := make(chan struct{}), make(chan struct{}), make(chan struct{})
	defer close(release)
	ctx, cancel := context.WithCancel(t.Context())
	_, logOption := looptest.NewLog()
	go func() {
		defer close(returned)
		bartender.Run(ctx, func(c *bartender.Context) error {
			l := listen(t, c)
			dialRawClient(t, l).sendText(getPrefix + "\r\n")
			return fiberhttp.Serve(l, fiberhttp.Blocking(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
				close(started)
				<-release
			})))
		}, logOption, bartender.WithGrace(10*time.Millisecond))
	}()
	<-started
	cancel()
	select {
	case <-returned:
	case <-time.After(testTimeout / 6):
		t.Error("Run has not returned")
	}
}

func TestPlainHTTPOnATLSPortGetsStatus400(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := serveHandler(t, c, writeHello)
		require.NoError(t, l.UseTLS(testcert.Server()))
		for _, method := range []string{"GET", "DELETE"} {
			p := dialRawClient(t, l)
			p.sendText(method + " / HTTP/1.1\r\nHost: a\r\n\r\n")
			assert.Equal(t, "400 Client sent an HTTP request to an HTTPS server.", p.readResponse())
			assert.Empty(t, p.readToEOF())
		}
		p := dialRawClient(t, l)
		p.sendText("\x16\x03\x01\x00\x04\xff\x00\x00\x00")
		input, _ := io.ReadAll(p)
		assert.NotContains(t, string(input), "HTTP")
	})
}
