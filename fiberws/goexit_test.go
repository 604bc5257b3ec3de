package fiberws_test

import (
	"errors"
	"net/http"
	"runtime"
	"testing"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberws"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestGoexitInHandlerClosesOnlyItsConnection(t *testing.T) {
	for _, field := range []string{"Open", "Message", "Close"} {
		t.Run(field, func(t *testing.T) {
			_, withLog := looptest.NewLog()
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
				exitIn := func(current string) {
					if current == field {
						runtime.Goexit()
					}
				}
				closeErrs := bartender.NewChan[error](c, 10)
				handler := fiberws.Handler{
					Open: func(*fiberws.Conn) error {
						exitIn("Open")
						return nil
					},
					Message: func(*fiberws.Conn, fiberws.Type, []byte) error {
						exitIn("Message")
						return errors.New("rejected")
					},
					Close: func(_ *fiberws.Conn, err error) {
						closeErrs.TrySend(err)
						exitIn("Close")
					},
				}
				s := startHTTPServer(t, c, func(w http.ResponseWriter, r *http.Request) { fiberws.Accept(w, r, handler) })
				for range 3 {
					client := s.dial()
					require.NoError(t, client.Send(fiberws.Text, []byte("x")))
					_, _, err := client.Read()
					closeErr, ok := errors.AsType[*fiberws.CloseError](err)
					require.True(t, ok, "Read returned %v", err)
					assert.Equal(t, fiberws.CloseInternalError, closeErr.Code)
					cause, err := closeErrs.Recv()
					require.NoError(t, err)
					assert.Error(t, cause)
				}
			}, withLog)
		})
	}
}
