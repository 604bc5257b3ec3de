package stall

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestWatchdogReportsOnlyTurnsOverLimitOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var turn, reportCount atomic.Int64
		var asleep atomic.Bool
		w := &Watchdog{
			Limit:   time.Second,
			Observe: func() (int64, bool) { return turn.Load(), asleep.Load() },
			Report:  func() { reportCount.Add(1) },
		}
		defer w.Stop()
		for range 10 {
			turn.Add(1)
			w.Arm()
			time.Sleep(900 * time.Millisecond)
		}
		assert.Zero(t, reportCount.Load())
		time.Sleep(time.Minute)
		assert.EqualValues(t, 1, reportCount.Load())

		turn.Add(1)
		asleep.Store(true)
		time.Sleep(time.Minute)
		assert.EqualValues(t, 1, reportCount.Load())
		assert.False(t, w.armed.Load())
	})
}

func TestFrequentSlowTurnsAreReportedOncePerMinuteAndRareOnesNever(t *testing.T) {
	countReports := func(interval time.Duration) (reportCount int) {
		var r SlowTurnTracker
		for now := time.Duration(0); now < 5*time.Minute; now += interval {
			if r.EndTurn(now, SlowTurnThreshold) {
				reportCount++
			}
		}
		return reportCount
	}
	assert.Equal(t, 5, countReports(time.Second))
	assert.Zero(t, countReports(40*time.Second))
}

func blockOnChannel(ch chan struct{}) { <-ch }

func TestSourceLocationSkipsStandardLibraryFrames(t *testing.T) {
	ch := make(chan struct{})
	defer close(ch)
	go blockOnChannel(ch)
	var found Stack
	require.Eventually(t, func() bool {
		found = FindStack(func(s Stack) bool { return s.Index(".blockOnChannel") >= 0 })
		return found.isBlocked()
	}, time.Minute, time.Millisecond)
	assert.Regexp(t, `stall_test\.go:\d+$`, found.SourceLocation())
	assert.Equal(t, "unknown", FindStack(func(Stack) bool { return false }).SourceLocation())
}
