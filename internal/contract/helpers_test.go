package contract

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

type Context = bartender.Context

const (
	readable = bartender.Readable
	writable = bartender.Writable
)

var (
	runInFiber     = looptest.RunInFiber
	runWithContext = looptest.RunWithContext

	// withVirtualTime is for tests that do not depend on real time outside the loop.
	withVirtualTime = bartender.WithVirtualTime(0)

	errInjected = errors.New("injected failure")
)

func noop() {}

func returnNil() error { return nil }

// blockUntilCanceled is a task function that returns only when ctx is cancelled.
func blockUntilCanceled(ctx context.Context) (int, error) {
	<-ctx.Done()
	return 0, ctx.Err()
}

// An eventTrace records events in the order of their occurrence.
type eventTrace []string

func (tr *eventTrace) record(event string) { *tr = append(*tr, event) }

func (tr *eventTrace) newRecorder(event string) func() { return func() { tr.record(event) } }

// A fiberResult is a fiber from startFiber and the error that its function returned.
type fiberResult struct {
	*bartender.Fiber
	err error
}

// startFiber runs fn in a new fiber. If the caller is a fiber, it returns once the new
// fiber has parked or ended; a forced yield, which can precede any wait, does not count.
func startFiber(c *Context, fn func() error) *fiberResult {
	r := &fiberResult{}
	name := fmt.Sprintf("test fiber %p", r)
	r.Fiber = c.Go(func() { r.err = fn() }).SetName(name)
	for c.Yield() == nil && getFibersByName(c)[name].State == "ready" {
	}
	return r
}

func (r *fiberResult) waitForResult() error {
	if err := r.Wait(); err != nil {
		return errors.New("Fiber.Wait failed: " + err.Error())
	}
	return r.err
}

// recoverError returns the error that fn panics with, or nil.
func recoverError(fn func()) (err error) {
	defer func() {
		if v := recover(); v != nil {
			err = v.(error)
		}
	}()
	fn()
	return nil
}

// runOnOtherGoroutine calls fn on a new goroutine, and blocks until that goroutine exits.
func runOnOtherGoroutine(fn func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		fn()
	}()
	<-done
}

// assertLoopIdle asserts that the loop makes fewer than 10 turns while the calling fiber
// sleeps for 10 ms.
func assertLoopIdle(t *testing.T, c *Context) {
	t.Helper()
	initialTurns := c.Stats().Turns
	require.NoError(t, c.Sleep(10*time.Millisecond))
	assert.Less(t, c.Stats().Turns-initialTurns, int64(10), "turn count during a 10 ms Sleep")
}

// closeOnCleanup closes fds when t ends. The test may close them earlier, provided that
// no descriptor that outlives the test reuses their numbers.
func closeOnCleanup(t *testing.T, fds ...int) {
	for _, fd := range fds {
		unix.CloseOnExec(fd)
		t.Cleanup(func() { unix.Close(fd) })
	}
}

func newBlockingPipe(t *testing.T) (r, w int) {
	var p [2]int
	require.NoError(t, unix.Pipe(p[:]))
	closeOnCleanup(t, p[:]...)
	return p[0], p[1]
}

func newBlockingSocketPair(t *testing.T) (a, b int) {
	p, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	require.NoError(t, err)
	closeOnCleanup(t, p[:]...)
	return p[0], p[1]
}

func setNonblocking(a, b int) (int, int) {
	_, _ = unix.SetNonblock(a, true), unix.SetNonblock(b, true)
	return a, b
}

func newPipe(t *testing.T) (r, w int) { return setNonblocking(newBlockingPipe(t)) }

func newSocketPair(t *testing.T) (a, b int) { return setNonblocking(newBlockingSocketPair(t)) }

// newReadablePipe returns the read end of a non-blocking pipe that contains "x".
func newReadablePipe(t *testing.T) int {
	r, w := newPipe(t)
	writeString(t, w, "x")
	return r
}

func openFile(t *testing.T, path string) int {
	fd, err := unix.Open(path, unix.O_RDWR, 0)
	require.NoError(t, err)
	closeOnCleanup(t, fd)
	return fd
}

func newRegularFile(t *testing.T, content string) int {
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return openFile(t, path)
}

func duplicateFD(t *testing.T, fd int) int {
	duplicate, err := unix.Dup(fd)
	require.NoError(t, err)
	closeOnCleanup(t, duplicate)
	return duplicate
}

// replaceFD makes targetFD a duplicate of fd with dup2, which closes its previous file.
func replaceFD(t *testing.T, targetFD, fd int) { require.NoError(t, unix.Dup2(fd, targetFD)) }

func writeString(t *testing.T, fd int, text string) {
	_, err := unix.Write(fd, []byte(text))
	require.NoError(t, err)
}

// fillWriteBuffer writes to the non-blocking descriptor fd until a write fails.
func fillWriteBuffer(fd int) {
	for chunk := make([]byte, 4096); ; {
		if _, err := unix.Write(fd, chunk); err != nil {
			return
		}
	}
}

// readString returns up to 64 bytes from one c.Read of fd.
func readString(c *Context, fd int) (string, error) {
	var buf [64]byte
	n, err := c.Read(fd, buf[:])
	return string(buf[:n]), err
}

func extractError[T any](_ T, err error) error { return err }

// newWaitingCalls returns one call of each kind that can wait, keyed by name. Each waits
// until it is cancelled, or for an hour.
func newWaitingCalls(t *testing.T, c *Context) map[string]func() error {
	emptyPipe, _ := newPipe(t)
	_, fullPipe := newPipe(t)
	fillWriteBuffer(fullPipe)
	ch := bartender.NewChan[int](c, 0)
	parked := c.Go(func() { _ = c.Park() })
	task := bartender.StartTask(c, blockUntilCanceled)
	semaphore := bartender.NewSemaphore(c, 1)
	startFiber(c, func() error { return semaphore.Do(c.Park) })
	return map[string]func() error{
		"Sleep":         func() error { return c.Sleep(time.Hour) },
		"Park":          c.Park,
		"WaitIO":        func() error { return c.WaitIO(readable, emptyPipe) },
		"WaitIOTimeout": func() error { return c.WaitIOTimeout(readable, emptyPipe, time.Hour) },
		"Read":          func() error { return extractError(readString(c, emptyPipe)) },
		"Write":         func() error { return extractError(c.Write(fullPipe, make([]byte, 4096))) },
		"Fiber.Wait":    parked.Wait,
		"Chan.Send":     func() error { return ch.Send(1) },
		"Chan.Recv":     func() error { return extractError(ch.Recv()) },
		"Select":        func() error { return extractError(c.Select(ch.RecvCase(nil))) },
		"Semaphore.Do":  func() error { return semaphore.Do(returnNil) },
		"Offload":       func() error { return extractError(bartender.Offload(c, blockUntilCanceled)) },
		"Task.Value":    func() error { return extractError(task.Value()) },
		"Recv":          func() error { return extractError(bartender.Recv(c, make(chan int))) },
		"Send":          func() error { return bartender.Send(c, make(chan int), 1) },
		"Timeout":       func() error { return c.Timeout(time.Hour, c.Park) },
		"Group": func() error {
			return c.Group(func(g *bartender.Group) error { g.Go(c.Park); return nil })
		},
	}
}

// newContext returns a Context on the default backend, for slow tests that do not depend
// on the backend.
func newContext(t *testing.T, opts ...bartender.Option) *Context {
	looptest.CheckLeaks(t)
	return looptest.New(t, opts...)
}
