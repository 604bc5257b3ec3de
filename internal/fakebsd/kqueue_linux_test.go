package fakebsd

import (
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/bartender/bartender/internal/sys"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// The contract suite covers the kqueue backend only if the fake has kqueue's edge cases.
func TestFakeKqueueMatchesManualPage(t *testing.T) {
	q, err := OpenKqueue()
	require.NoError(t, err)
	defer q.Close()
	collectEvents := func() []sys.Kevent {
		events := make([]sys.Kevent, 8)
		n, err := q.Collect(events, 0)
		require.NoError(t, err)
		return events[:n]
	}

	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	require.NoError(t, err)
	defer unix.Close(pair[1])
	fd := pair[0]
	assert.Equal(t, unix.ENOENT, q.Change(fd, sys.Readable, false))
	require.NoError(t, q.Change(fd, sys.Readable, true))
	require.NoError(t, q.Change(fd, sys.Writable, true))
	_, err = unix.Write(pair[1], []byte("unread"))
	require.NoError(t, err)
	require.NoError(t, unix.Shutdown(pair[1], unix.SHUT_WR))
	assert.Equal(t, []sys.Kevent{{FD: fd, Filter: sys.Readable, EOF: true}, {FD: fd, Filter: sys.Writable, EOF: false}}, collectEvents())

	duplicate, err := unix.Dup(fd)
	require.NoError(t, err)
	defer unix.Close(duplicate)
	unix.Close(fd)
	assert.Empty(t, collectEvents())
	assert.Equal(t, unix.EBADF, q.Change(fd, sys.Readable, false))

	r, w, err := sys.Pipe()
	require.NoError(t, err)
	defer unix.Close(w)
	unix.Close(r)
	assert.Equal(t, unix.EPIPE, q.Change(w, sys.Writable, true))

	null, err := os.Open(os.DevNull)
	require.NoError(t, err)
	defer null.Close()
	assert.Equal(t, unix.ENODEV, q.Change(int(null.Fd()), sys.Readable, true))

	file, err := os.Open("doc.go")
	require.NoError(t, err)
	defer file.Close()
	require.NoError(t, q.Change(int(file.Fd()), sys.Readable, true))
	assert.Len(t, collectEvents(), 1)
	_, err = io.ReadAll(file)
	require.NoError(t, err)
	assert.Empty(t, collectEvents())
}

func TestFakeKqueueOmitsFIFOEOFAndStaysReadableUntilCollect(t *testing.T) {
	q, err := OpenKqueue()
	require.NoError(t, err)
	defer q.Close()
	path := filepath.Join(t.TempDir(), "fifo")
	require.NoError(t, unix.Mkfifo(path, 0o600))
	r, err := unix.Open(path, unix.O_RDONLY|unix.O_NONBLOCK, 0)
	require.NoError(t, err)
	defer unix.Close(r)
	require.NoError(t, q.Change(r, sys.Readable, true))
	require.NoError(t, os.WriteFile(path, []byte("x"), 0))
	collectEvents := func() int {
		n, err := q.Collect(make([]sys.Kevent, 8), 0)
		require.NoError(t, err)
		return n
	}
	assert.Equal(t, 1, collectEvents())
	_, err = unix.Read(r, make([]byte, 1))
	require.NoError(t, err)
	assert.True(t, sys.Ready(q.Descriptor(), sys.Readable))
	assert.Zero(t, collectEvents())
	assert.False(t, sys.Ready(q.Descriptor(), sys.Readable))
}
