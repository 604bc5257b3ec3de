package fiberhttp_test

import (
	"io"
	"net/http"
	"runtime"
	"testing"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
)

func TestGoexitInHandlerClosesOnlyItsConnection(t *testing.T) {
	exit := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		io.WriteString(w, "incomplete")
		runtime.Goexit()
	})
	for name, handler := range map[string]http.Handler{"fiber": exit, "Blocking": fiberhttp.Blocking(exit)} {
		t.Run(name, func(t *testing.T) {
			_, withLog := looptest.NewLog()
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
				mux := http.NewServeMux()
				mux.Handle("/exit", handler)
				mux.HandleFunc("/", writeHello)
				l := serveHandler(t, c, mux.ServeHTTP)
				other := dialRawClient(t, l)
				for range 3 {
					client := dialRawClient(t, l)
					client.sendText("GET /exit HTTP/1.1\r\nHost: a\r\n\r\n")
					assert.Empty(t, client.readToEOF(), "an incomplete response must not look complete")
					other.sendText("GET / HTTP/1.1\r\nHost: a\r\n\r\n")
					assert.Equal(t, "200 hello", other.readResponse())
				}
			}, withLog)
		})
	}
}
