package contract

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// Code that modifies the state of its thread, for example with setns, relies on the thread's exit.
func TestThreadExitsWhenFiberEndsLocked(t *testing.T) {
	skipWithoutThreadLockSupport(t)
	runInFiber(t, func(t *testing.T, c *Context) {
		var threadID int
		require.NoError(t, c.Go(func() {
			runtime.LockOSThread()
			threadID = unix.Gettid()
		}).Wait())
		assert.NotEqual(t, threadID, unix.Gettid())
		if threadID != unix.Getpid() { // the runtime parks the main thread permanently instead
			assert.Eventually(t, func() bool { return unix.Tgkill(unix.Getpid(), threadID, 0) == unix.ESRCH }, time.Minute, time.Millisecond)
		}
	})
}
