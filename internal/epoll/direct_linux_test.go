package epoll

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func newEligiblePolicy() *directPolicy {
	policy := new(directPolicy)
	for range minDirectWaits {
		policy.recordPark(time.Microsecond)
	}
	return policy
}

func TestDirectWaitsFollowOnlyShortParks(t *testing.T) {
	assert.False(t, new(directPolicy).beginDirectWait(time.Second))
	assert.True(t, newEligiblePolicy().beginDirectWait(time.Second))
	policy := newEligiblePolicy()
	policy.recordPark(directPeriod)
	assert.False(t, policy.beginDirectWait(time.Second))
}

func TestAParkComesBetweenPeriods(t *testing.T) {
	policy, now := newEligiblePolicy(), time.Second
	for range minDirectWaits {
		require.True(t, policy.beginDirectWait(now))
	}
	now += directPeriod
	assert.False(t, policy.beginDirectWait(now))
	assert.False(t, policy.beginDirectWait(now))
	policy.recordPark(time.Microsecond)
	assert.True(t, policy.beginDirectWait(now))
}

func TestPeriodWithFewWaitsStartsCooldown(t *testing.T) {
	policy, now := newEligiblePolicy(), time.Second
	require.True(t, policy.beginDirectWait(now))
	now += directPeriod
	require.False(t, policy.beginDirectWait(now))
	for range minDirectWaits {
		policy.recordPark(time.Microsecond)
	}
	assert.False(t, policy.beginDirectWait(now+directCooldown-1))
	assert.True(t, policy.beginDirectWait(now+directCooldown))
}

// The outer epoll is disarmed before every Wait, and each event races with its arming.
func TestNoEventIsMissedWhileArmingTheOuterEpoll(t *testing.T) {
	in, err := Open()
	require.NoError(t, err)
	defer in.Close()
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	require.NoError(t, err)
	defer unix.Close(pair[0])
	require.NoError(t, in.Control(unix.EPOLL_CTL_ADD, pair[0], unix.EPOLLIN, 0))
	go func() {
		defer unix.Close(pair[1])
		for b := make([]byte, 1); ; runtime.Gosched() {
			policy, _, err := unix.Recvfrom(pair[1], b, unix.MSG_DONTWAIT)
			if policy == 0 && err == nil || err == unix.ECONNRESET {
				return
			}
			if policy == 1 {
				_, _ = unix.Write(pair[1], b)
			}
		}
	}()
	const testTimeout = 10 * time.Second
	b := make([]byte, 1)
	for end := time.Now().Add(300 * time.Millisecond); time.Now().Before(end); {
		in.setOuterEpollArmed(false)
		in.direct = directPolicy{}
		sent := time.Now()
		_, err = unix.Write(pair[0], b)
		require.NoError(t, err)
		for events := []unix.EpollEvent(nil); len(events) == 0; {
			events, err = in.Wait(testTimeout)
			require.NoError(t, err)
		}
		require.Less(t, time.Since(sent), testTimeout/2, "only the timer ended the wait")
		_, err = unix.Read(pair[0], b)
		require.NoError(t, err)
	}
}
