package contract

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// startGoroutines calls fn on n goroutines, and returns a function that waits for them.
func startGoroutines(n int, fn func(i int)) (wait func()) {
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { fn(i) })
	}
	return wg.Wait
}

func TestPostsKeepEachSendersOrder(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		stop := looptest.RunInBackground(t, c)
		var nextSequence [4]int
		startGoroutines(len(nextSequence), func(sender int) {
			for i := range 500 {
				assert.NoError(t, c.Post(func() {
					if nextSequence[sender] == i {
						nextSequence[sender]++
					}
				}))
			}
		})()
		require.NoError(t, c.Call(t.Context(), returnNil))
		require.NoError(t, stop())
		assert.Equal(t, [4]int{500, 500, 500, 500}, nextSequence)
	})
}

func TestPendingPostsRunInOneTurn(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		for range 1000 {
			require.NoError(t, c.Post(noop))
		}
		require.NoError(t, c.Run())
		assert.EqualValues(t, 1, c.Stats().Turns)
	}, withVirtualTime)
}

func TestEveryAcceptedPostRunsDespiteStopAndClose(t *testing.T) {
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		for range 20 {
			c := looptest.New(t, backend)
			c.Hold()
			var acceptedCount atomic.Int64
			var runCount int64
			wait := startGoroutines(4, func(int) {
				for range 50 {
					if err := c.Post(func() { runCount++ }); err == nil {
						acceptedCount.Add(1)
					} else {
						assert.Equal(t, bartender.ErrClosed, err)
					}
					c.Stop()
				}
			})
			require.NoError(t, c.Run())
			require.NoError(t, c.Close())
			a, b := newSocketPair(t) // reuses the descriptor numbers of the closed poller
			wait()
			c.Stop()
			assert.Equal(t, acceptedCount.Load(), runCount)
			writeString(t, a, "x")
			actual, _ := readString(looptest.New(t), b)
			assert.Equal(t, "x", actual, "no wake-up may be written to a reused descriptor")
		}
	})
}

func TestNoWakeUpIsLostWhileLoopEntersPoll(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		looptest.RunInBackground(t, c)
		count := 0
		startGoroutines(2, func(int) {
			for range 200 {
				assert.NoError(t, c.Do(func() error { count++; return nil }))
			}
		})()
		assert.Equal(t, 400, count)
	})
}

func TestHTTPHandlersShareStateThroughCall(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		looptest.RunInBackground(t, c)
		requestCount := 0
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			var requestNumber int
			assert.NoError(t, c.Call(r.Context(), func() error {
				requestCount++
				requestNumber = requestCount
				return c.Sleep(time.Millisecond)
			}))
			fmt.Fprint(w, requestNumber)
		}))
		defer server.Close()
		responses := make([]string, 4)
		startGoroutines(len(responses), func(i int) {
			if response, err := server.Client().Get(server.URL); assert.NoError(t, err) {
				defer response.Body.Close()
				body, _ := io.ReadAll(response.Body)
				responses[i] = string(body)
			}
		})()
		assert.ElementsMatch(t, []string{"1", "2", "3", "4"}, responses)
	})
}

func TestHTTPClientDisconnectCancelsItsFiber(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		looptest.RunInBackground(t, c)
		ctx, disconnect := context.WithCancel(t.Context())
		result := make(chan error, 1)
		server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			result <- c.Call(r.Context(), func() error { disconnect(); return c.Park() })
		}))
		defer server.Close()
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, server.URL, nil)
		require.NoError(t, err)
		assert.ErrorIs(t, extractError(server.Client().Do(request)), context.Canceled)
		assert.Equal(t, context.Canceled, <-result)
	})
}

func TestACancelledCallWaitsForItsFiberAndKeepsItsResult(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		looptest.RunInBackground(t, c)
		for _, result := range []error{nil, errInjected} {
			ctx, cancel := context.WithCancel(t.Context())
			assert.Equal(t, result, c.Call(ctx, func() error {
				cancel()
				assert.Equal(t, bartender.ErrCanceled, c.Park())
				assert.NoError(t, c.Shield(c.Yield))
				return result
			}))
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		assert.Equal(t, context.DeadlineExceeded, c.Call(ctx, c.Park))
	})
}

// waitForPost blocks until another goroutine has posted to c, which must have no other work.
func waitForPost(t *testing.T, c *Context) {
	require.Eventually(t, func() bool { _, due := c.NextDeadline(); return due }, time.Minute, time.Millisecond)
}

func TestCallWaitsForNextRunUnlessCanceled(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		result := make(chan error)
		go func() { result <- c.Call(context.Background(), func() error { return errInjected }) }()
		waitForPost(t, c)
		require.NoError(t, c.Run())
		assert.Equal(t, errInjected, <-result)

		ctx, cancel := context.WithCancel(t.Context())
		go func() { result <- c.Call(ctx, func() error { t.Error("unexpected call of the function"); return nil }) }()
		waitForPost(t, c)
		cancel()
		assert.Equal(t, context.Canceled, <-result)
		require.NoError(t, c.Run())
	})
}

func TestCallRunsInlineInAFiber(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		c.Go(func() { assert.NoError(t, c.Sleep(0)) })
		assert.Equal(t, errInjected, c.Call(t.Context(), func() error {
			assert.Len(t, c.Fibers(), 2)
			return errInjected
		}))
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		assert.Equal(t, context.DeadlineExceeded, c.Call(ctx, c.Park))
		assert.NoError(t, c.Sleep(time.Millisecond), "the fiber itself is not cancelled")

		assert.NoError(t, extractError(bartender.Offload(c, func(ctx context.Context) (int, error) {
			return 0, c.Call(ctx, c.Yield)
		})), "Call from an offloaded function")
	})
}

func TestDoOwnsLoopBeforeDuringAndAfterRuns(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		count := 0
		increment := func() error {
			assert.True(t, c.OnLoop())
			assert.Equal(t, bartender.ErrNotInFiber, c.Yield())
			count++
			return c.Do(func() error { return errInjected })
		}
		assert.Equal(t, errInjected, c.Do(increment))
		var finishedCount atomic.Int32
		wait := startGoroutines(3, func(int) {
			defer finishedCount.Add(1)
			for range 50 {
				assert.Equal(t, errInjected, c.Do(increment))
			}
		})
		for finishedCount.Load() < 3 {
			require.NoError(t, extractError(c.Step(0)))
		}
		wait()
		require.NoError(t, c.Close())
		assert.Equal(t, errInjected, c.Do(increment))
		assert.Equal(t, 152, count)
	})
}
