package contract

import (
	"runtime"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestSignalsNeitherEndNorShortenAWait(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		threadID, done, ended := unix.Gettid(), make(chan struct{}), make(chan struct{})
		go func() {
			defer close(ended)
			for {
				select {
				case <-done:
					return
				case <-time.After(time.Millisecond):
					_ = unix.Tgkill(unix.Getpid(), threadID, unix.SIGURG) // the Go runtime ignores SIGURG
				}
			}
		}()
		startTime := time.Now()
		var elapsed time.Duration
		c.After(15*time.Millisecond, func() { elapsed = time.Since(startTime) })
		assert.NoError(t, c.Run())
		close(done)
		<-ended
		assert.GreaterOrEqual(t, elapsed, 15*time.Millisecond)
	})
}

func TestNewOutOfDescriptorsFailsAndLeaksNone(t *testing.T) {
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		var limit unix.Rlimit
		require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
		defer func() { require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit)) }()
		for loweredLimit := (unix.Rlimit{Max: limit.Max}); ; loweredLimit.Cur++ {
			require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &loweredLimit))
			c, err := bartender.New(backend)
			if err == nil {
				require.NoError(t, c.Close())
				return
			}
			require.ErrorIs(t, err, unix.EMFILE)
		}
	})
}
