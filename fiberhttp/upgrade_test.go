package fiberhttp_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type unwrappableWriter struct{ http.ResponseWriter }

func (w unwrappableWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func echoLine(conn *fibernet.Conn) error {
	line, err := conn.ReadLine()
	if err != nil {
		return err
	}
	return conn.Queue([]byte(conn.Value.(string)), line)
}

func TestUpgradedConnectionKeepsInputAndHasNoFiberOrTimeout(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		var closeErrors []error
		p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			require.NoError(t, http.NewResponseController(w).SetReadDeadline(c.Now().Add(time.Second)))
			conn, err := fiberhttp.Upgrade(unwrappableWriter{w}, fibernet.Handler{
				Request: echoLine,
				Close:   func(_ *fibernet.Conn, err error) { closeErrors = append(closeErrors, err) },
			})
			require.NoError(t, err)
			conn.Value = "> "
			_, err = w.Write([]byte("x"))
			assert.ErrorIs(t, err, http.ErrHijacked)
		}))
		p.sendText(getPrefix + "\r\nearly\n")
		require.NoError(t, c.Sleep(time.Hour))
		assert.Len(t, c.Fibers(), 2, "the test and Serve")
		p.sendText("late\n")
		require.NoError(t, p.CloseWrite())
		assert.Equal(t, "> early\n> late\n", p.readToEOF())
		assert.Equal(t, []error{nil}, closeErrors)
	})
}

func TestAnUpgradeWithNoRequestFunctionEndsWithItsHandler(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		closed := 0
		p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			conn, err := fiberhttp.Upgrade(w, fibernet.Handler{Close: func(*fibernet.Conn, error) { closed++ }})
			require.NoError(t, err)
			require.NoError(t, conn.Queue([]byte("bye")))
		}))
		p.sendText(getPrefix + "\r\n")
		assert.Equal(t, "bye", p.readToEOF())
		assert.Equal(t, 1, closed)
	})
}

func TestUpgradeRejectsUnsupportedWriterAndStartedResponse(t *testing.T) {
	_, err := fiberhttp.Upgrade(httptest.NewRecorder(), fibernet.Handler{})
	assert.ErrorIs(t, err, http.ErrNotSupported)
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		p := dialRawClient(t, serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			writeHello(w, r)
			_, err := fiberhttp.Upgrade(w, fibernet.Handler{})
			assert.ErrorContains(t, err, "the response has begun")
		}))
		p.sendText(getPrefix + "\r\n")
		assert.Equal(t, "200 hello", p.readResponse())
	})
}

func TestAHijackedConnectionOutlivesItsHandlerOnAGoroutine(t *testing.T) {
	hijack := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Connection", "Upgrade")
		w.WriteHeader(http.StatusSwitchingProtocols)
		conn, buffered, err := http.NewResponseController(w).Hijack()
		if !assert.NoError(t, err) {
			return
		}
		go func() {
			defer conn.Close()
			io.Copy(conn, buffered)
		}()
	})
	for name, h := range map[string]http.Handler{"in a fiber": hijack, "under Blocking": fiberhttp.Blocking(hijack)} {
		t.Run(name, func(t *testing.T) {
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
				p := dialRawClient(t, serveHandler(t, c, h.ServeHTTP))
				p.sendText(getPrefix + "\r\nearly ")
				resp := p.readHead()
				assert.Equal(t, "101 Switching Protocols", resp.Status)
				assert.Equal(t, "Upgrade", resp.Header.Get("Connection"))
				p.sendText("late")
				require.NoError(t, p.CloseWrite())
				assert.Equal(t, "early late", p.readToEOF())
			})
		})
	}
}

func TestShutdownClosesHijackedConnectionAfterGracePeriod(t *testing.T) {
	_, logOption := looptest.NewLog()
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		l := serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			w.WriteHeader(http.StatusSwitchingProtocols)
			w.(http.Hijacker).Hijack()
		})
		p := dialRawClient(t, l)
		p.sendText(getPrefix + "\r\n")
		assert.Equal(t, "101", p.readResponse())
		require.NoError(t, l.Shutdown(time.Millisecond))
		assert.Empty(t, p.readToEOF())
	}, logOption)
}

func TestCONNECTTunnelHasNoFramingHeadersAndKeepsEarlyInput(t *testing.T) {
	tunnel := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header()["Date"] = nil
		w.WriteHeader(http.StatusOK)
		conn, buffered, err := http.NewResponseController(w).Hijack()
		if assert.NoError(t, err) {
			defer conn.Close()
			io.CopyN(conn, buffered, int64(len("early")))
		}
	})
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		for _, h := range []http.Handler{tunnel, fiberhttp.Blocking(tunnel)} {
			p := dialRawClient(t, serveHandler(t, c, h.ServeHTTP))
			p.sendText("CONNECT a:1 HTTP/1.1\r\nHost: a:1\r\n\r\nearly")
			assert.Equal(t, "HTTP/1.1 200 OK\r\n\r\nearly", p.readToEOF())
		}
	})
}
