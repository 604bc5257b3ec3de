// Package looptest provides helpers for tests of the loop and of the packages built on it. Its
// leak check inspects the whole process, so tests that use it must not run in parallel.
package looptest

import (
	"context"
	"slices"
	"testing"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/fakebsd"
	"github.com/bartender/bartender/internal/faults"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Backends returns the backends of this system. On Linux it adds Kqueue, which runs on package
// fakebsd.
func Backends() []bartender.Backend {
	backends := bartender.Backends()
	if !slices.Contains(backends, bartender.Kqueue) {
		backends = append(backends, bartender.Kqueue)
	}
	return backends
}

// WithBackend returns the option that selects b, one of Backends, and enables InjectFault.
func WithBackend(b bartender.Backend) bartender.Option {
	return func(c *config.Config) {
		bartender.WithBackend(b)(c)
		if b == bartender.Kqueue {
			fakebsd.Option(c)
		}
		faults.Option(c)
	}
}

// InjectFault applies f to the system calls of c until removeFault is called.
func InjectFault(c *bartender.Context, f faults.Fault) (removeFault func()) {
	return faults.Inject(config.Of(c).Kernel, f)
}

// ForEachBackend runs test as a subtest for every backend, each under CheckLeaks. After
// EnableSimulation, it also runs test on the simulated network.
func ForEachBackend(t *testing.T, test func(t *testing.T, backend bartender.Option)) {
	for _, b := range Backends() {
		t.Run(string(b), func(t *testing.T) {
			CheckLeaks(t)
			test(t, WithBackend(b))
		})
	}
	if simulationEnabled {
		t.Run("sim", func(t *testing.T) { runSimulated(t, test) })
	}
}

// New returns a Context that is closed when t ends. An error from Close fails t.
func New(t testing.TB, opts ...bartender.Option) *bartender.Context {
	c, err := bartender.New(opts...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, c.Close(), "closing the Context") })
	return c
}

// RunWithContext calls test for every backend with a Context from New. test must run that
// Context.
func RunWithContext(t *testing.T, test func(t *testing.T, c *bartender.Context), opts ...bartender.Option) {
	ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		test(t, New(t, append([]bartender.Option{backend}, opts...)...))
	})
}

// RunInFiber runs test for every backend as the main fiber of bartender.Run, which must return
// nil. Package require works in any fiber.
func RunInFiber(t *testing.T, test func(t *testing.T, c *bartender.Context), opts ...bartender.Option) {
	ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		require.NoError(t, bartender.Run(context.Background(), func(c *bartender.Context) error {
			test(t, c)
			return nil
		}, append([]bartender.Option{backend}, opts...)...))
	})
}

// RunInBackground runs c on a new goroutine, under a Hold, and returns once the loop has
// started. stop stops the loop and returns the result of Run. It is also called when t ends,
// and then the result must be nil.
func RunInBackground(t testing.TB, c *bartender.Context) (stop func() error) {
	release, started, result := c.Hold(), make(chan struct{}), make(chan error)
	require.NoError(t, c.Post(func() { close(started) }))
	go func() {
		defer close(result)
		result <- c.Run()
	}()
	<-started
	stopped := false
	stop = func() error {
		if !stopped {
			stopped = true
			defer release()
			c.Stop()
		}
		return <-result
	}
	t.Cleanup(func() { assert.NoError(t, stop(), "running the Context") })
	return stop
}
