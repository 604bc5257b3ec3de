package epoll

import (
	"testing"
	"time"

	"github.com/bartender/bartender/internal/sys"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestWaitEndsForAnEventAWakeOrItsTimeoutAndResetDropsRegistrations(t *testing.T) {
	in, err := Open()
	require.NoError(t, err)
	defer in.Close()
	pipe, err := sys.OpenWakePipe()
	require.NoError(t, err)
	defer pipe.Close()
	wait := func(timeout time.Duration) []unix.EpollEvent {
		events, err := in.Wait(timeout)
		require.NoError(t, err)
		return events
	}
	require.NoError(t, in.Control(unix.EPOLL_CTL_ADD, pipe.ReadEnd, unix.EPOLLIN, 7))
	assert.Empty(t, wait(time.Millisecond))

	time.AfterFunc(time.Millisecond, in.Wake)
	assert.Empty(t, wait(time.Hour))

	time.AfterFunc(time.Millisecond, pipe.Wake)
	events := wait(time.Hour)
	require.Len(t, events, 1)
	assert.EqualValues(t, 7, events[0].Pad)

	require.NoError(t, in.Reset())
	assert.Empty(t, wait(0))
}
