package httpscript

import (
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/require"
)

// NewSocketPath returns a temporary path for a Unix socket. With TCP a fuzzer would
// exhaust the ephemeral ports.
func NewSocketPath(t testing.TB) string {
	directory, err := os.MkdirTemp("", "http") // t.TempDir can exceed the length limit of a socket path
	require.NoError(t, err)
	t.Cleanup(func() { os.RemoveAll(directory) })
	return filepath.Join(directory, "s")
}

// StartServers serves handler with fiberhttp until the test ends, both directly and under
// fiberhttp.Blocking, and returns the two socket paths.
func StartServers(t testing.TB, handler http.HandlerFunc, options ...bartender.Option) (fiberAddress, blockingAddress string) {
	fiberAddress, blockingAddress = NewSocketPath(t), NewSocketPath(t)
	c := looptest.New(t, append(options, bartender.WithLogger(slog.New(slog.DiscardHandler)))...)
	looptest.RunInBackground(t, c)
	for address, handler := range map[string]http.Handler{fiberAddress: handler, blockingAddress: fiberhttp.Blocking(handler)} {
		require.NoError(t, c.Call(t.Context(), func() error {
			l, err := fibernet.Listen(c, "unix", address)
			if err == nil {
				c.Go(func() { fiberhttp.Serve(l, handler) })
			}
			return err
		}))
	}
	return fiberAddress, blockingAddress
}
