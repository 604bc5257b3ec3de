package yield

import (
	"os"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyWorkWithoutASleepMakesAYieldDue(t *testing.T) {
	var yielder Yielder
	var now time.Duration
	workAfter := func(idle time.Duration) {
		yielder.RecordWork(now+idle, now+idle+yieldInterval/4)
		now += idle + yieldInterval/4
	}
	for range 100 {
		workAfter(time.Millisecond)
	}
	assert.False(t, yielder.IsDue())
	for range 4 {
		workAfter(time.Microsecond)
	}
	assert.True(t, yielder.IsDue())
	yielder.Yield()
	assert.False(t, yielder.IsDue())
}

func TestLongYieldDelaysTheNextYield(t *testing.T) {
	var yielder Yielder
	before := time.Since(epoch)
	yielder.timeYield(func() { time.Sleep(2 * time.Millisecond) })
	assert.GreaterOrEqual(t, yielder.nextYieldAt, before+4*time.Millisecond)
	yielder.nextYieldAt += time.Hour
	yielder.timeYield(func() { t.Error("yielded before nextYieldAt") })
}

func TestYieldToNetworkRunsAGoroutineThatWaitsForTheNetwork(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer r.Close()
	defer w.Close()
	var received atomic.Bool
	go func() {
		_, err := r.Read(make([]byte, 1))
		received.Store(err == nil)
	}()
	time.Sleep(time.Millisecond)
	_, err = w.WriteString("x")
	require.NoError(t, err)

	var yielder Yielder
	require.NoError(t, yielder.Open())
	defer yielder.Close()
	for range 5 {
		yielder.nextYieldAt = 0
		yielder.YieldToNetwork()
	}
	assert.True(t, received.Load())
}
