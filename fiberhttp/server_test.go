package fiberhttp_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/httpscript"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/internal/testcert"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestInvalidRequestsAreRejectedAndClosed(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := serveHandler(t, c, writeHello)
		for _, test := range httpscript.InvalidRequests {
			p := dialRawClient(t, l)
			p.sendText(getPrefix + "\r\n" + test.Text + getPrefix + "\r\n")
			assert.Equal(t, "200 hello", p.readResponse(), test.Name)
			assert.Equal(t, test.Status, p.readResponse()[:3], test.Name)
			assert.Empty(t, p.readToEOF(), test.Name)
		}
	})
}

func TestTrailerEndingInBareLFClosesConnection(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := serveHandler(t, c, writeHello)
		for _, trailer := range []string{"\n", "A: b\n\r\n", "A: b\r\n\n"} {
			p := dialRawClient(t, l)
			p.sendText(postPrefix + "Transfer-Encoding: chunked\r\n\r\n0\r\n" + trailer + getPrefix + "\r\n")
			assert.Equal(t, "200 hello", p.readResponse())
			assert.Empty(t, p.readToEOF())
		}
	})
}

func TestTheHeaderLimitIsExact(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		p := dialRawClient(t, startServer(t, c, fiberhttp.Server{Handler: http.HandlerFunc(writeHello), MaxHeaderBytes: len(getPrefix) + 8}))
		p.sendText(getPrefix + "A: 1\r\n\r\n" + getPrefix + "A: 12\r\n\r\n")
		assert.Equal(t, "200 hello", p.readResponse())
		assert.Equal(t, "431 431 Request Header Fields Too Large: the limit is 33 bytes", p.readResponse())
		assert.ErrorContains(t, (&fiberhttp.Server{IdleTimeout: -1}).Serve(listen(t, c)), "negative")
	})
}

func TestTimeoutsApplyToSlowAndIdleClientsButNotHandlers(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		failures := bartender.NewChan[error](c, 1)
		l := serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			_, err := io.ReadAll(r.Body)
			switch r.URL.Path {
			case "/slow":
				err = c.Sleep(time.Hour)
			case "/endless":
				for err == nil {
					_, err = w.Write(make([]byte, 1<<20))
				}
			}
			if err != nil {
				failures.TrySend(err)
			}
		})
		checkDuration := func(expected time.Duration, request string, wait func(rawClient)) {
			p, startTime := dialRawClient(t, l), c.Now()
			defer p.Abort()
			p.sendText(request)
			wait(p)
			assert.InDelta(t, expected.Seconds(), c.Now().Sub(startTime).Seconds(), 2, "%q", request)
		}
		expectTimeout := func(rawClient) {
			err, _ := failures.Recv()
			assert.ErrorIs(t, err, bartender.ErrTimeout)
		}
		checkDuration(10*time.Second, getPrefix, func(p rawClient) {
			slowWriteAlarm := c.Every(4*time.Second, func() { p.TryQueue([]byte("a")) })
			defer c.DeleteAlarm(slowWriteAlarm)
			assert.Equal(t, "408", p.readResponse()[:3])
		})
		checkDuration(2*time.Minute, "", func(p rawClient) { assert.Empty(t, p.readToEOF()) })
		checkDuration(2*time.Minute, getPrefix+"\r\n", func(p rawClient) { assert.Contains(t, p.readToEOF(), "200 OK") })
		checkDuration(2*time.Minute, postPrefix+"Content-Length: 2\r\n\r\nx", expectTimeout)
		checkDuration(time.Hour, "GET /slow HTTP/1.0\r\n\r\n", func(p rawClient) { assert.Equal(t, "200", p.readResponse()) })
		p := dialRawClient(t, l)
		p.sendText("GET /endless HTTP/1.0\r\n\r\n")
		expectTimeout(p)
	})
}

func TestHalfCloseCancelsContextAndWaitsButNotWrites(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		const size = 16 << 20
		l := serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			io.Copy(io.Discard, r.Body)
			derived, cancel := context.WithCancel(r.Context())
			defer cancel()
			assert.NoError(t, derived.Err())
			assert.ErrorIs(t, c.Sleep(time.Hour), bartender.ErrCanceled)
			assert.Equal(t, context.Canceled, derived.Err())
			_, err := w.Write(make([]byte, size))
			assert.NoError(t, err)
		})
		for _, request := range []string{getPrefix + "\r\n", postPrefix + "Content-Length: 1\r\n\r\nx"} {
			p := dialRawClient(t, l)
			p.sendText(request)
			require.NoError(t, p.CloseWrite())
			n, err := io.Copy(io.Discard, p.readHead().Body)
			assert.NoError(t, err)
			assert.EqualValues(t, size, n)
		}
	})
}

func TestEachRequestHasSeparateContextWithServerValues(t *testing.T) {
	type key struct{}
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		var seen []context.Context
		l := listen(t, c)
		c.Go(func() {
			c.Call(context.WithValue(context.Background(), key{}, "value"), func() error {
				return fiberhttp.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					ctx := r.Context()
					seen = append(seen, ctx)
					fmt.Fprintln(w, ctx.Err(), ctx.Value(key{}), ctx.Value(http.LocalAddrContextKey), r.RemoteAddr, r.TLS)
				}))
			})
		})
		p := dialRawClient(t, l)
		p.sendText(getPrefix + "\r\n" + getPrefix + "\r\n")
		for i := range 2 {
			assert.Equal(t, fmt.Sprintf("200 <nil> value %v %v <nil>", l.Addr(), p.LocalAddr()), p.readResponse())
			assert.Equal(t, context.Canceled, seen[i].Err())
		}
	})
}

func TestDateHeaderFollowsTheClock(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		p := dialRawClient(t, serveHandler(t, c, func(http.ResponseWriter, *http.Request) {}))
		for range 3 {
			p.sendText(getPrefix + "\r\n")
			date, err := http.ParseTime(p.readHead().Header.Get("Date"))
			require.NoError(t, err)
			assert.WithinDuration(t, c.Now(), date, 2*time.Second)
			require.NoError(t, c.Sleep(time.Minute))
		}
	})
}

func TestSmallWritesDoNotYield(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		var mu sync.Mutex
		l := serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			require.True(t, mu.TryLock(), "another handler is between its writes")
			defer mu.Unlock()
			for range 5000 { // more calls than a fiber can make before it is preempted
				io.WriteString(w, "0123456789")
				w.(http.Flusher).Flush()
			}
		})
		clients := []rawClient{dialRawClient(t, l), dialRawClient(t, l), dialRawClient(t, l)}
		for _, p := range clients {
			p.sendText(postPrefix + "Content-Length: 1\r\n\r\n") // the body never arrives, and no write may wait for it
		}
		for _, p := range clients {
			assert.Len(t, p.readResponse(), len("200 ")+50_000)
		}
	})
}

func TestCallbacksCanWriteBeyondYieldThreshold(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		var stream http.ResponseWriter
		p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			stream = w
			w.(http.Flusher).Flush()
			c.Park()
		}))
		p.sendText(getPrefix + "\r\n")
		body := p.readHead().Body
		event := make([]byte, 50_000)
		for range 100 {
			c.After(0, func() {
				stream.Write(event)
				assert.NoError(t, http.NewResponseController(stream).Flush())
			})
			_, err := io.ReadFull(body, event)
			require.NoError(t, err)
		}
		p.Abort()
	})
}

func TestContinueIsSentWhenTheBodyIsFirstRead(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) { io.Copy(w, r.Body) }))
		p.sendText(postPrefix + "Expect: 100-continue\r\nContent-Length: 2\r\n\r\n")
		assert.Equal(t, "100", p.readResponse())
		p.sendText("hi")
		assert.Equal(t, "200 hi", p.readResponse())
	})
}

func TestDeadlinesLastForOneRequest(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			rc := http.NewResponseController(w)
			assert.NoError(t, rc.SetReadDeadline(c.Now().Add(time.Second)))
			assert.NoError(t, rc.SetWriteDeadline(c.Now().Add(time.Second)))
			if r.Method == "POST" {
				_, err := io.ReadAll(r.Body)
				assert.ErrorIs(t, err, bartender.ErrTimeout)
				assert.ErrorIs(t, rc.Flush(), bartender.ErrTimeout)
			}
		}))
		for range 2 {
			p.sendText(getPrefix + "\r\n")
			assert.Equal(t, "200", p.readResponse())
			require.NoError(t, c.Sleep(time.Minute))
		}
		p.sendText(postPrefix + "Content-Length: 1\r\n\r\n")
		assert.Empty(t, p.readToEOF())
	})
}

func TestPanicTruncatesResponseAndIsLoggedUnlessErrAbortHandler(t *testing.T) {
	h := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.(http.Flusher).Flush()
		if r.Method == "GET" {
			panic(http.ErrAbortHandler)
		}
		panic("handler failure")
	})
	log, logOption := looptest.NewLog()
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		for _, h := range []http.Handler{h, fiberhttp.Blocking(h)} {
			l := serveHandler(t, c, h.ServeHTTP)
			for _, request := range []string{getPrefix, postPrefix} {
				p := dialRawClient(t, l)
				p.sendText(request + "\r\n")
				_, err := io.ReadAll(p.readHead().Body)
				assert.Equal(t, io.ErrUnexpectedEOF, err)
			}
			require.Len(t, log, 1)
			assert.Contains(t, <-log, "handler failure")
		}
	}, logOption)
}

func TestShutdownClosesIdleConnectionsAndFinishesRequests(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l, resume := listen(t, c), bartender.NewChan[bool](c, 0)
		server := c.Go(func() {
			assert.ErrorIs(t, fiberhttp.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if r.Method == "POST" {
					resume.Recv()
					resume.Recv()
				}
				fmt.Fprint(w, r.Context().Err())
			})), bartender.ErrCanceled)
		})
		idle, busy := dialRawClient(t, l), dialRawClient(t, l)
		idle.sendText(getPrefix + "\r\n")
		idle.readResponse()
		busy.sendText(postPrefix + "\r\n")
		require.NoError(t, resume.Send(true))
		server.Cancel()
		assert.Empty(t, idle.readToEOF())
		require.NoError(t, resume.Send(true))
		resp := busy.readHead()
		assert.True(t, resp.Close)
		assert.Equal(t, "200 <nil>", summarizeResponse(t, resp))
		assert.NoError(t, server.Wait())
	})
}

func TestHeaderInjectionIsPrevented(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		const text = "a\r\nB: \x00c"
		p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			for _, name := range []string{"A", "Connection", "Trailer:T", "B: c\r\nD", "Trailer:B: c\r\nD"} {
				w.Header()[name] = []string{text}
			}
			w.Header()["Date"] = nil
		}))
		p.sendText(getPrefix + "\r\n")
		require.NoError(t, p.CloseWrite())
		assert.Equal(t, "HTTP/1.1 200 OK\r\nA: a  B:  c\r\nConnection: a  B:  c\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nT: a  B:  c\r\n\r\n", p.readToEOF())
	})
}

func TestOffLoopWriteReturnsErrorAndFailsResponse(t *testing.T) {
	log, logOption := looptest.NewLog()
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			var other sync.WaitGroup
			other.Go(func() {
				w.Header().Set("A", "1")
				_, err := io.WriteString(w, "lost")
				assert.ErrorContains(t, err, "fiberhttp.Blocking")
				_, err = io.ReadAll(r.Body)
				assert.ErrorIs(t, err, bartender.ErrWrongGoroutine)
			})
			w.Header().Set("A", "2")
			writeHello(w, r)
			other.Wait()
		}))
		p.sendText(postPrefix + "Content-Length: 1\r\n\r\nx")
		assert.Equal(t, "500", p.readResponse()[:3])
		require.Len(t, log, 1)
		assert.Contains(t, <-log, "fiberhttp.Blocking")
	}, logOption)
}

func TestRetainedWriterCannotWriteToNextResponse(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		var retainedWriter http.ResponseWriter
		var retainedBody io.Reader
		p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			if retainedWriter != nil {
				_, err := io.WriteString(retainedWriter, "stale")
				assert.ErrorContains(t, err, "after its handler had returned")
				_, err = io.ReadAll(retainedBody)
				assert.Equal(t, http.ErrBodyReadAfterClose, err)
			}
			retainedWriter, retainedBody = w, r.Body
			writeHello(w, r)
		}))
		for range 2 {
			p.sendText(postPrefix + "Content-Length: 1\r\n\r\nx")
			assert.Equal(t, "200 hello", p.readResponse())
		}
	})
}

func TestFiberThatOutlivesHandlerOnlyClosesItsConnection(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		var orphanFiber *bartender.Fiber
		l := serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			orphanFiber = c.Go(func() {
				_, err := io.ReadAll(r.Body)
				for err == nil {
					_, err = w.Write(make([]byte, 1<<20))
				}
			})
			c.Yield()
		})
		for _, request := range []string{postPrefix + "Transfer-Encoding: chunked\r\n\r\n1", getPrefix + "\r\n"} {
			p := dialRawClient(t, l)
			p.sendText(request)
			assert.Contains(t, p.readToEOF()[:20], "200 OK")
			assert.NoError(t, orphanFiber.Wait())
		}
	})
}

func TestHandlerYieldsWithoutBackpressure(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			ran, sent, chunk := false, 0, make([]byte, 32<<10)
			c.Go(func() { ran = true })
			for ; !ran && sent < 64<<20; sent += len(chunk) {
				w.Write(chunk)
			}
			assert.Less(t, sent, 3<<20)
		})
		client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
		_, err := bartender.Offload(c, func(ctx context.Context) (string, error) { return fetchBody(ctx, client, formatURL(l), nil) })
		assert.NoError(t, err)
	})
}

func TestConcurrentWriteReturnsErrBusy(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		const size = 4 << 20
		p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			second := c.Go(func() {
				_, err := io.WriteString(w, "x")
				assert.ErrorIs(t, err, bartender.ErrBusy)
				_, _, err = w.(http.Hijacker).Hijack()
				assert.ErrorIs(t, err, bartender.ErrBusy)
			})
			w.Write(make([]byte, size))
			second.Wait()
		}))
		p.sendText(getPrefix + "\r\n")
		n, err := io.Copy(io.Discard, p.readHead().Body)
		assert.NoError(t, err)
		assert.EqualValues(t, size, n)
	})
}

func TestTLSConfigurationThatOffersHTTP2IsLoggedOnce(t *testing.T) {
	log, logOption := looptest.NewLog()
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		server, client := testcert.Server().Clone(), testcert.Client().Clone()
		server.NextProtos = []string{"h2", "http/1.1"}
		client.NextProtos = server.NextProtos
		l := serveHandler(t, c, writeHello)
		require.NoError(t, l.UseTLS(server))
		for range 2 {
			conn, err := fibernet.DialTLS(c, "tcp", l.Addr().String(), client)
			require.NoError(t, err)
			require.NoError(t, conn.Queue([]byte("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")))
			response, _ := io.ReadAll(conn)
			assert.Empty(t, response)
		}
		require.Len(t, log, 1)
		assert.Contains(t, <-log, "NextProtos")
	}, logOption)
}
