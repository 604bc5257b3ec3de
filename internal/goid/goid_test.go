package goid

import (
	"iter"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
)

func callAtDepth(n int, fn func()) {
	if n == 0 {
		fn()
		return
	}
	callAtDepth(n-1, fn)
}

func TestCurrentSurvivesStackGrowthAndDiffersBetweenGoroutines(t *testing.T) {
	id := Current()
	assert.NotZero(t, id)
	callAtDepth(5000, func() { assert.Equal(t, id, Current()) })
	other := make(chan uintptr)
	go func() { other <- Current() }()
	assert.NotEqual(t, id, <-other)
}

func TestInCoroutineAtAnyDepth(t *testing.T) {
	for depth := range 200 {
		callAtDepth(depth, func() { assert.False(t, InCoroutine()) })
		next, stop := iter.Pull(func(yield func(bool) bool) {
			callAtDepth(depth, func() { yield(InCoroutine()) })
		})
		inside, _ := next()
		stop()
		assert.True(t, inside)
	}
}

func TestInCoroutineWorksWithoutTheRecord(t *testing.T) {
	defer func(found int) { entryIndex = found }(entryIndex)
	entryIndex = unknown
	TestInCoroutineAtAnyDepth(t)
}

func TestProbesFindTheirFields(t *testing.T) {
	if runtime.GOARCH != "amd64" && runtime.GOARCH != "arm64" {
		t.Skip("the record is read by assembly")
	}
	assert.NotEqual(t, unknown, entryIndex)
	assert.True(t, CanReadLocks())
	assert.Zero(t, CurrentLock().Thread())
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	assert.NotZero(t, CurrentLock().Thread())
	assert.False(t, InCgoCallback())
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	assert.Equal(t, LockState{Thread: CurrentLock().Thread(), UserLocks: 2}, CurrentLock().State())
}

func TestIsLockedSlow(t *testing.T) {
	assert.False(t, IsLockedSlow())
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	assert.True(t, IsLockedSlow())
}
