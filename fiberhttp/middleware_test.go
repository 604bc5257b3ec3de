package fiberhttp_test

import (
	"context"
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
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// forEachHandlerMode runs test with a function that leaves a handler on the loop, and with Blocking.
func forEachHandlerMode(t *testing.T, test func(t *testing.T, c *bartender.Context, wrap func(http.HandlerFunc) http.HandlerFunc)) {
	for name, wrap := range map[string]func(http.HandlerFunc) http.HandlerFunc{
		"loop":     func(h http.HandlerFunc) http.HandlerFunc { return h },
		"Blocking": func(h http.HandlerFunc) http.HandlerFunc { return fiberhttp.Blocking(h).ServeHTTP },
	} {
		t.Run(name, func(t *testing.T) {
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) { test(t, c, wrap) })
		})
	}
}

func panicAfterWriting(w http.ResponseWriter, value any) {
	w.Header().Set("Inner", "set")
	io.WriteString(w, "partial ")
	panic(value)
}

func TestMiddlewareGetsThePanicValueAndOutputOfABlockingHandler(t *testing.T) {
	log, logOption := looptest.NewLog()
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		for _, value := range []any{http.ErrAbortHandler, []string{"not comparable"}} {
			inner := fiberhttp.Blocking(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { panicAfterWriting(w, value) }))
			p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
				defer func() {
					assert.Equal(t, value, recover())
					io.WriteString(w, "recovered")
				}()
				inner.ServeHTTP(w, r)
			}))
			p.sendText(getPrefix + "\r\n")
			resp := p.readHead()
			assert.Equal(t, "set", resp.Header.Get("Inner"))
			assert.Equal(t, "200 partial recovered", summarizeResponse(t, resp))
		}
		require.Len(t, log, 1)
		assert.Contains(t, <-log, "panicAfterWriting", "the handler's stack")
	}, logOption)
}

func TestPanicInMiddlewareWriterReachesABlockingHandlerUnwrapped(t *testing.T) {
	inner := fiberhttp.Blocking(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		assert.PanicsWithValue(t, http.ErrAbortHandler, func() { w.Write(make([]byte, 1<<20)) })
	}))
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			inner.ServeHTTP(countingWriter{w, func(int) { panic(http.ErrAbortHandler) }}, r)
		}))
		p.sendText(getPrefix + "\r\n")
		assert.Equal(t, "200", p.readResponse())
	})
}

func TestCloseNotifyReportsOnlyADisconnect(t *testing.T) {
	forEachHandlerMode(t, func(t *testing.T, c *bartender.Context, wrap func(http.HandlerFunc) http.HandlerFunc) {
		channels := make(chan (<-chan bool), 2)
		p := dialRawClient(t, serveHandler(t, c, wrap(func(w http.ResponseWriter, r *http.Request) {
			channel := w.(interface{ CloseNotify() <-chan bool }).CloseNotify()
			channels <- channel
			if r.Method == "POST" {
				c.Call(r.Context(), func() error { return c.Sleep(testTimeout) })
				fmt.Fprint(w, <-channel)
			}
		})))
		p.sendText(getPrefix + "\r\n")
		assert.Equal(t, "200", p.readResponse())
		p.sendText(postPrefix + "\r\n")
		require.NoError(t, p.CloseWrite())
		assert.Equal(t, "200 true", p.readResponse())
		assert.Empty(t, <-channels, "the first request ended normally")
	})
}

func TestReadFromStopsAtContentLengthAndSetsNoStatusOnFailure(t *testing.T) {
	forEachHandlerMode(t, func(t *testing.T, c *bartender.Context, wrap func(http.HandlerFunc) http.HandlerFunc) {
		p := dialRawClient(t, serveHandler(t, c, wrap(func(w http.ResponseWriter, r *http.Request) {
			_, err := w.(io.ReaderFrom).ReadFrom(iotest.ErrReader(assert.AnError))
			assert.Equal(t, assert.AnError, err)
			w.Header().Set("Content-Length", "5")
			w.WriteHeader(http.StatusAccepted)
			io.WriteString(w, "01")
			n, err := w.(io.ReaderFrom).ReadFrom(strings.NewReader("23456"))
			assert.EqualValues(t, 3, n)
			assert.Equal(t, http.ErrContentLength, err)
		})))
		for range 2 {
			p.sendText(getPrefix + "\r\n")
			assert.Equal(t, "202 01234", p.readResponse())
		}
	})
}

func TestContinueAfterTheStatusIsSet(t *testing.T) {
	const request = postPrefix + "Expect: 100-continue\r\nContent-Length: 2\r\n"
	forEachHandlerMode(t, func(t *testing.T, c *bartender.Context, wrap func(http.HandlerFunc) http.HandlerFunc) {
		l := serveHandler(t, c, wrap(func(w http.ResponseWriter, r *http.Request) {
			w.WriteHeader(http.StatusAccepted)
			if r.Header.Get("Flush") != "" {
				w.(http.Flusher).Flush()
			}
			body, err := io.ReadAll(r.Body)
			fmt.Fprint(w, string(body), errors.Is(err, http.ErrBodyReadAfterClose))
		}))
		p := dialRawClient(t, l)
		p.sendText(request + "\r\n")
		assert.Equal(t, "100", p.readResponse())
		p.sendText("hi")
		assert.Equal(t, "202 hifalse", p.readResponse())
		p.sendText(request + "Flush: 1\r\n\r\n")
		assert.Equal(t, "202 true", p.readResponse(), "the client has not been asked for the body")
		assert.Empty(t, p.readToEOF())
		p = dialRawClient(t, l)
		p.sendText(request + "Flush: 1\r\n\r\nhi")
		assert.Equal(t, "202 hifalse", p.readResponse(), "the client has not waited")
	})
}

func TestBodyCanBeReadAfterATimeout(t *testing.T) {
	forEachHandlerMode(t, func(t *testing.T, c *bartender.Context, wrap func(http.HandlerFunc) http.HandlerFunc) {
		p := dialRawClient(t, serveHandler(t, c, wrap(func(w http.ResponseWriter, r *http.Request) {
			rc := http.NewResponseController(w)
			rc.SetReadDeadline(time.Now().Add(time.Millisecond))
			_, err := io.ReadAll(r.Body)
			assert.ErrorIs(t, err, bartender.ErrTimeout)
			rc.SetReadDeadline(time.Time{})
			rc.Flush()
			io.Copy(w, r.Body)
		})))
		p.sendText(postPrefix + "Content-Length: 4\r\n\r\n")
		resp := p.readHead()
		p.sendText("late")
		assert.Equal(t, "200 late", summarizeResponse(t, resp))
	})
}

func TestBlockingReadAheadLosesNoBytes(t *testing.T) {
	var text strings.Builder
	for i := range 40_000 {
		fmt.Fprint(&text, i, " ")
	}
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		for _, byteCount := range []int64{1, 65_535, 65_537, 150_000, int64(text.Len()) - 1, int64(text.Len())} {
			copyPrefix := fiberhttp.Blocking(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				prefix, err := io.ReadAll(io.LimitReader(r.Body, byteCount))
				assert.NoError(t, err)
				w.Write(prefix)
			}))
			p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
				copyPrefix.ServeHTTP(w, r)
				io.Copy(w, r.Body)
			}))
			for range 2 {
				p.sendText(fmt.Sprintf("%sContent-Length: %d\r\n\r\n%s", postPrefix, text.Len(), &text))
				assert.True(t, p.readResponse()+" " == "200 "+text.String(), "byteCount %d", byteCount)
			}
		}
	})
}

func TestContextsThatMiddlewareDerivesEndWithTheFiber(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			type key struct{}
			derived, cancel := context.WithTimeout(context.WithValue(r.Context(), key{}, 1), time.Hour)
			defer cancel()
			fmt.Fprintln(w, c.Sleep(testTimeout), derived.Err(), context.Cause(r.Context()))
		}))
		p.sendText(getPrefix + "\r\n")
		require.NoError(t, p.CloseWrite())
		assert.Equal(t, "200 context canceled context canceled context canceled", p.readResponse())
	})
}

func TestNilPanicTruncatesResponse(t *testing.T) {
	t.Setenv("GODEBUG", "panicnil=1")
	forEachHandlerMode(t, func(t *testing.T, c *bartender.Context, wrap func(http.HandlerFunc) http.HandlerFunc) {
		p := dialRawClient(t, serveHandler(t, c, wrap(func(w http.ResponseWriter, _ *http.Request) {
			w.(http.Flusher).Flush()
			panicAfterWriting(w, nil)
		})))
		p.sendText(getPrefix + "\r\n")
		_, err := io.ReadAll(p.readHead().Body)
		assert.Equal(t, io.ErrUnexpectedEOF, err)
	})
}
