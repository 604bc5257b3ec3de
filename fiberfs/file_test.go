package fiberfs_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberfs"
	"github.com/bartender/bartender/internal/faults"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// runInDirectory runs test in a fiber, in a new working directory, with the file "log" open. It
// returns the result of bartender.Run.
func runInDirectory(t *testing.T, test func(*bartender.Context, *fiberfs.File), opts ...bartender.Option) error {
	t.Chdir(t.TempDir())
	looptest.CheckLeaks(t)
	return bartender.Run(context.Background(), func(c *bartender.Context) error {
		f, err := fiberfs.OpenFile(c, "log", os.O_RDWR|os.O_CREATE, 0o666)
		require.NoError(t, err)
		test(c, f)
		return nil
	}, opts...)
}

func readFile(t *testing.T, name string) string {
	content, err := os.ReadFile(name)
	require.NoError(t, err)
	return string(content)
}

func getError[T any](_ T, err error) error { return err }

// A callRecorder records the operations on files as "op name", with "directory" as the name of
// a directory.
type callRecorder struct {
	mu    sync.Mutex
	calls []string
}

func (r *callRecorder) recordCall(op, name string, n int) (int, syscall.Errno) {
	if info, err := os.Stat(name); err == nil && info.IsDir() {
		name = "directory"
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.calls = append(r.calls, op+" "+filepath.Base(name))
	return n, 0
}

func (r *callRecorder) takeCalls() (calls []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	calls, r.calls = r.calls, nil
	return calls
}

// A blockedCall blocks the first operation named op until release is closed.
type blockedCall struct {
	op               string
	once             sync.Once
	started, release chan struct{}
}

func newBlockedCall(op string) *blockedCall {
	return &blockedCall{op: op, started: make(chan struct{}, 1), release: make(chan struct{})}
}

func (b *blockedCall) block(op, _ string, n int) (int, syscall.Errno) {
	if op == b.op {
		b.once.Do(func() {
			b.started <- struct{}{}
			<-b.release
		})
	}
	return n, 0
}

func (b *blockedCall) waitUntilStarted(t *testing.T, c *bartender.Context) {
	require.NoError(t, getError(bartender.Recv(c, b.started)))
}

// failOnce makes the first operation named failingOp fail with errno, after half of its bytes.
func failOnce(failingOp string, errno syscall.Errno) bartender.Option {
	failed := false
	return faults.WithFileFault(func(op, name string, n int) (int, syscall.Errno) {
		if op != failingOp || failed || filepath.IsAbs(name) && op == "close" {
			return n, 0
		}
		failed = true
		return n / 2, errno
	})
}

func TestOverlappingSyncsShareOneWriteAndOneFsync(t *testing.T) {
	var recorder callRecorder
	require.NoError(t, runInDirectory(t, func(c *bartender.Context, f *fiberfs.File) {
		for _, expected := range [][]string{{"write log", "sync log", "sync directory", "close directory"}, {"write log", "sync log"}} {
			require.NoError(t, c.Group(func(g *bartender.Group) error {
				for range 100 {
					g.Go(func() error { return errors.Join(f.Queue([]byte("a"), []byte("b")), f.Sync()) })
				}
				return nil
			}))
			assert.Equal(t, expected, recorder.takeCalls())
		}
		assert.Equal(t, strings.Repeat("ab", 200), readFile(t, "log"))
	}, faults.WithFileFault(recorder.recordCall)))
}

func TestSyncDoesNotJoinAnFsyncThatHasBegun(t *testing.T) {
	var recorder callRecorder
	blocked := newBlockedCall("sync")
	require.NoError(t, runInDirectory(t, func(c *bartender.Context, f *fiberfs.File) {
		c.Go(func() { assert.NoError(t, f.Sync()) })
		blocked.waitUntilStarted(t, c)
		require.NoError(t, f.Queue([]byte("x")))
		close(blocked.release)
		require.NoError(t, f.Sync())
		assert.Equal(t, []string{"sync log", "sync directory", "close directory", "write log", "sync log"}, recorder.takeCalls())
	}, faults.WithFileFault(recorder.recordCall), faults.WithFileFault(blocked.block)))
}

func TestSyncSucceedsAfterTheDirectoryIsRenamed(t *testing.T) {
	require.NoError(t, runInDirectory(t, func(c *bartender.Context, _ *fiberfs.File) {
		require.NoError(t, fiberfs.MkdirAll(c, "old", 0o777))
		f, err := fiberfs.OpenFile(c, "old/a", os.O_WRONLY|os.O_CREATE, 0o666)
		require.NoError(t, err)
		assert.NoError(t, errors.Join(fiberfs.Rename(c, "old", "new"), f.Sync()))
	}))
}

func TestOperationsTakeEffectInCallOrder(t *testing.T) {
	require.NoError(t, runInDirectory(t, func(c *bartender.Context, f *fiberfs.File) {
		var expected []byte
		require.NoError(t, c.Group(func(g *bartender.Group) error {
			for i := range 600 {
				g.Go(func() error {
					record := fmt.Appendf(nil, "%d,", i)
					switch i % 7 {
					case 0, 1:
						expected = append(expected, record...)
						return getError(f.Write(record))
					case 2:
						snapshot, actual := bytes.Clone(expected), make([]byte, len(expected)+1)
						n, err := f.ReadAt(actual, 0)
						assert.Equal(t, io.EOF, err)
						assert.Equal(t, string(snapshot), string(actual[:n]))
						return nil
					}
					expected = append(expected, record...)
					defer clear(record) // Queue has copied it
					return f.Queue(record)
				})
			}
			return nil
		}))
		require.NoError(t, f.Close())
		assert.Equal(t, string(expected), readFile(t, "log"))
	}))
}

func TestAFailedWriteOrSyncFailsEveryLaterWrite(t *testing.T) {
	data := []byte("abcd")
	queueAndSync := func(f *fiberfs.File) error { return errors.Join(f.Queue(data), f.Sync()) }
	for name, c := range map[string]struct {
		op      string
		errno   syscall.Errno
		call    func(*fiberfs.File) error
		content string
	}{
		"Write":       {"write", syscall.ENOSPC, func(f *fiberfs.File) error { return getError(f.Write(data)) }, "ab"},
		"WriteAt":     {"write", syscall.EIO, func(f *fiberfs.File) error { return getError(f.WriteAt(data, 0)) }, "ab"},
		"Truncate":    {"truncate", syscall.EIO, func(f *fiberfs.File) error { return f.Truncate(9) }, ""},
		"Flush":       {"write", syscall.ENOSPC, func(f *fiberfs.File) error { return errors.Join(f.Queue(data), f.Flush()) }, "ab"},
		"queued":      {"write", syscall.ENOSPC, queueAndSync, "ab"},
		"short write": {"write", 0, queueAndSync, "ab"},
		"fsync":       {"sync", syscall.EIO, queueAndSync, "abcd"},
	} {
		t.Run(name, func(t *testing.T) {
			expected := error(c.errno)
			if c.errno == 0 {
				expected = io.ErrShortWrite
			}
			require.NoError(t, runInDirectory(t, func(_ *bartender.Context, f *fiberfs.File) {
				assert.ErrorIs(t, c.call(f), expected)
				assert.NoError(t, getError(f.Stat()))
				for i, err := range []error{f.Queue(data), getError(f.Write(data)), getError(f.WriteAt(data, 0)), f.Truncate(0), f.Flush(), f.Sync(), f.Close()} {
					assert.ErrorIs(t, err, expected, "call %d", i)
				}
				assert.Equal(t, c.content, readFile(t, "log"))
			}, failOnce(c.op, c.errno)))
		})
	}
}

func TestAFailedReadDoesNotAffectLaterCalls(t *testing.T) {
	require.NoError(t, runInDirectory(t, func(_ *bartender.Context, f *fiberfs.File) {
		assert.ErrorIs(t, getError(f.Read(make([]byte, 1))), syscall.EIO)
		assert.NoError(t, errors.Join(f.Queue([]byte("x")), f.Sync(), f.Close()))
	}, failOnce("read", syscall.EIO)))
}

func TestCloseReturnsTheErrorOfQueuedDataOrOfTheSystemCall(t *testing.T) {
	for _, op := range []string{"write", "close"} {
		t.Run(op, func(t *testing.T) {
			require.NoError(t, runInDirectory(t, func(_ *bartender.Context, f *fiberfs.File) {
				require.NoError(t, f.Queue([]byte("x")))
				assert.ErrorIs(t, f.Close(), syscall.EDQUOT)
				assert.ErrorIs(t, f.Close(), fs.ErrClosed)
			}, failOnce(op, syscall.EDQUOT)))
		})
	}
}

func TestAFailedReplaceFileKeepsTheOldContentAndLeavesNoTemporaryFile(t *testing.T) {
	for _, op := range []string{"write", "sync"} {
		t.Run(op, func(t *testing.T) {
			require.NoError(t, runInDirectory(t, func(c *bartender.Context, _ *fiberfs.File) {
				require.NoError(t, os.WriteFile("log", []byte("old"), 0o666))
				assert.ErrorIs(t, fiberfs.ReplaceFile(c, "log", []byte("new"), 0o666), syscall.ENOSPC)
				assert.Equal(t, "old", readFile(t, "log"))
				entries, err := os.ReadDir(".")
				require.NoError(t, err)
				assert.Len(t, entries, 1)
			}, failOnce(op, syscall.ENOSPC)))
		})
	}
}

func TestReplaceFileRefusesANameThatIsNotARegularFile(t *testing.T) {
	require.NoError(t, runInDirectory(t, func(c *bartender.Context, _ *fiberfs.File) {
		require.NoError(t, errors.Join(syscall.Mkfifo("pipe", 0o600), os.Symlink("pipe", "link"), os.Mkdir("directory", 0o700)))
		for _, name := range []string{"pipe", "link", "directory", "."} {
			assert.EqualError(t, fiberfs.ReplaceFile(c, name, nil, 0o600), "open "+name+": not a regular file")
		}
		assert.ErrorIs(t, fiberfs.ReplaceFile(c, "", nil, 0o600), fs.ErrNotExist)
		info, err := os.Stat("pipe")
		require.NoError(t, err)
		assert.Equal(t, fs.ModeNamedPipe, info.Mode().Type())
	}))
}

func TestConcurrentReplaceFileCallsFollowASymbolicLinkAndDoNotMix(t *testing.T) {
	require.NoError(t, runInDirectory(t, func(c *bartender.Context, _ *fiberfs.File) {
		target := strings.Repeat("n", 255)
		require.NoError(t, errors.Join(os.WriteFile(target, nil, 0o666), os.Symlink(target, "link")))
		require.NoError(t, c.Group(func(g *bartender.Group) error {
			for i := range byte(10) {
				g.Go(func() error { return fiberfs.ReplaceFile(c, "link", bytes.Repeat([]byte{'a' + i}, 1<<16), 0o666) })
			}
			return nil
		}))
		content := readFile(t, target)
		require.NotEmpty(t, content)
		assert.Equal(t, 1<<16, strings.Count(content, content[:1]))
	}))
}

func TestQueueWaitsOnlyAboveTheHighWaterMark(t *testing.T) {
	blocked := newBlockedCall("write")
	require.NoError(t, runInDirectory(t, func(c *bartender.Context, f *fiberfs.File) {
		require.NoError(t, f.Queue(make([]byte, 1<<20)))
		blocked.waitUntilStarted(t, c)
		assert.ErrorIs(t, c.Timeout(100*time.Millisecond, func() error { return f.Queue([]byte("x")) }), bartender.ErrTimeout)
		close(blocked.release)
		require.NoError(t, f.Flush())
		assert.Equal(t, 1<<20+1, len(readFile(t, "log")), "a cancelled wait leaves the bytes queued")
	}, faults.WithFileFault(blocked.block)))
}

func TestCancellationWithdrawsAWaitingCallAndWaitsForARunningOne(t *testing.T) {
	blocked := newBlockedCall("write")
	require.NoError(t, runInDirectory(t, func(c *bartender.Context, f *fiberfs.File) {
		hasReturned := false
		running := c.Go(func() {
			assert.NoError(t, getError(f.Write([]byte("a"))))
			hasReturned = true
		})
		blocked.waitUntilStarted(t, c)
		running.Cancel()
		for _, call := range []func() error{f.Sync, func() error { return getError(f.Write([]byte("b"))) }} {
			assert.ErrorIs(t, c.Timeout(time.Millisecond, call), bartender.ErrTimeout)
		}
		assert.False(t, hasReturned, "the task still uses the slice")
		close(blocked.release)
		require.NoError(t, errors.Join(f.Queue([]byte("c")), f.Sync(), running.Wait()))
		assert.Equal(t, "ac", readFile(t, "log"))
	}, faults.WithFileFault(blocked.block)))
}

func TestInACancelledFiberOnlyCloseHasAnEffect(t *testing.T) {
	require.NoError(t, runInDirectory(t, func(c *bartender.Context, f *fiberfs.File) {
		require.NoError(t, f.Queue([]byte("a")))
		require.NoError(t, c.Timeout(0, func() error {
			for i, err := range []error{
				f.Queue([]byte("b")), getError(f.Write([]byte("b"))), getError(f.Read(make([]byte, 1))), f.Truncate(0), f.Flush(), f.Sync(),
				fiberfs.Remove(c, "log"), fiberfs.Rename(c, "log", "other"), fiberfs.ReplaceFile(c, "log", nil, 0o666),
				getError(fiberfs.OpenFile(c, "log", os.O_TRUNC, 0)),
			} {
				assert.ErrorIs(t, err, bartender.ErrCanceled, "call %d", i)
			}
			return f.Close()
		}))
		assert.Equal(t, "a", readFile(t, "log"))
	}))
}

func TestOutsideAFiberOnlyQueueInACallbackSucceeds(t *testing.T) {
	require.NoError(t, runInDirectory(t, func(c *bartender.Context, f *fiberfs.File) {
		c.After(0, func() {
			assert.NoError(t, f.Queue([]byte("a")))
			for i, err := range []error{getError(f.Write([]byte("b"))), getError(f.Read(nil)), f.Sync(), f.Close()} {
				assert.ErrorIs(t, err, bartender.ErrNotInFiber, "call %d", i)
			}
		})
		require.NoError(t, c.Sleep(time.Millisecond))
		require.NoError(t, getError(bartender.Offload(c, func(context.Context) (bool, error) {
			for i, err := range []error{f.Queue([]byte("b")), getError(f.Write([]byte("b"))), f.Sync(), f.Close()} {
				assert.ErrorIs(t, err, bartender.ErrWrongGoroutine, "call %d", i)
			}
			return true, nil
		})))
	}))
	assert.Equal(t, "a", readFile(t, "log"))
}

func TestClosingTheContextWritesQueuedDataAndClosesTheFile(t *testing.T) {
	var file *fiberfs.File
	blocked := newBlockedCall("write")
	require.NoError(t, runInDirectory(t, func(c *bartender.Context, f *fiberfs.File) {
		file = f
		require.NoError(t, f.Queue([]byte("a")))
		blocked.waitUntilStarted(t, c)
		require.NoError(t, f.Queue([]byte("b")))
		c.After(10*time.Millisecond, func() { close(blocked.release) })
	}, faults.WithFileFault(blocked.block)))
	assert.Equal(t, "ab", readFile(t, "log"))
	assert.Error(t, file.Queue([]byte("c")))
}

func TestClosingTheContextReportsAWriteErrorThatNoCallerReceived(t *testing.T) {
	assert.ErrorIs(t, runInDirectory(t, func(_ *bartender.Context, f *fiberfs.File) {
		require.NoError(t, f.Queue([]byte("x")))
	}, failOnce("write", syscall.ENOSPC)), syscall.ENOSPC)
}

func TestClosingTheContextReportsDataThatTheGracePeriodDrops(t *testing.T) {
	blocked := newBlockedCall("write")
	assert.ErrorContains(t, runInDirectory(t, func(c *bartender.Context, f *fiberfs.File) {
		require.NoError(t, f.Queue([]byte("a")))
		blocked.waitUntilStarted(t, c)
		require.NoError(t, f.Queue([]byte("b")))
		c.Go(func() {
			_ = c.Shield(c.Park) // until the grace period expires
			close(blocked.release)
		})
	}, faults.WithFileFault(blocked.block), bartender.WithGrace(10*time.Millisecond)), "write log: queued data was dropped")
}

func TestALargeFileIsReadIntactWithEveryBufferSize(t *testing.T) {
	expected := bytes.Repeat([]byte("0123456789a"), 300_000)
	require.NoError(t, runInDirectory(t, func(_ *bartender.Context, f *fiberfs.File) {
		require.NoError(t, getError(f.Write(expected)))
		for _, size := range []int{1000, 64 << 10, 2 << 20} {
			require.NoError(t, getError(f.Seek(0, io.SeekStart)))
			var actual bytes.Buffer
			require.NoError(t, getError(io.CopyBuffer(struct{ io.Writer }{&actual}, f, make([]byte, size))))
			assert.True(t, bytes.Equal(expected, actual.Bytes()), "buffer size %d", size)
		}
	}))
}
