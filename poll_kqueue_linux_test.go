package bartender

import (
	"testing"

	"github.com/bartender/bartender/internal/fakebsd"
	"github.com/bartender/bartender/internal/sys"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestKqueueTreatsEPIPEAndEBADFOnBrokenPipeAsReady(t *testing.T) {
	for _, errno := range []unix.Errno{unix.EPIPE, unix.EBADF} {
		q, err := fakebsd.OpenKqueue()
		require.NoError(t, err)
		q.BrokenPipeErrno = errno
		p, err := newKqueue(q)
		require.NoError(t, err)
		r, w, err := sys.Pipe()
		require.NoError(t, err)
		unix.Close(r)
		assert.Equal(t, sys.ErrUnpollable, p.Set(w, 0, sys.Writable), errno)
		unix.Close(w)
		assert.ErrorIs(t, p.Set(w, 0, sys.Writable), unix.EBADF)
		p.Close()
	}
}
