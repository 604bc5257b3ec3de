package bubble_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/bubble"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func runInBubble(t *testing.T, main func(*bartender.Context) error) (elapsed time.Duration, err error) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		err = bartender.Run(t.Context(), main)
		elapsed = time.Since(start)
	})
	return elapsed, err
}

func TestIsInsideDetectsBubble(t *testing.T) {
	assert.False(t, bubble.IsInside())
	synctest.Test(t, func(t *testing.T) { assert.True(t, bubble.IsInside()) })
}

func TestSleepUsesBubbleClock(t *testing.T) {
	elapsed, err := runInBubble(t, func(c *bartender.Context) error { return c.Sleep(100 * time.Hour) })
	require.NoError(t, err)
	assert.Equal(t, 100*time.Hour, elapsed)
}

func TestTaskTimeoutUsesBubbleClock(t *testing.T) {
	elapsed, err := runInBubble(t, func(c *bartender.Context) error {
		return c.Timeout(time.Minute, func() error {
			_, err := bartender.Offload(c, func(ctx context.Context) (int, error) {
				<-ctx.Done()
				return 0, ctx.Err()
			})
			return err
		})
	})
	assert.ErrorIs(t, err, bartender.ErrTimeout)
	assert.Equal(t, time.Minute, elapsed)
}

func TestRealSocketFailsWithErrorNamingPackageSim(t *testing.T) {
	_, err := runInBubble(t, func(c *bartender.Context) error {
		l, err := fibernet.Listen(c, "tcp", "127.0.0.1:0")
		if err != nil {
			return err
		}
		_, err = l.Accept()
		return err
	})
	assert.ErrorContains(t, err, "package sim")
}

func TestRunRejectsContextCreatedOutsideBubble(t *testing.T) {
	c, err := bartender.New()
	require.NoError(t, err)
	defer c.Close()
	c.After(time.Millisecond, func() {})
	synctest.Test(t, func(t *testing.T) { assert.ErrorIs(t, c.Run(), bubble.ErrCreatedOutsideBubble) })
}

func TestIdleLoopFailsAfterMaxIdleDuration(t *testing.T) {
	_, err := runInBubble(t, func(c *bartender.Context) error { return c.Park() })
	assert.ErrorContains(t, err, "no wake-up or alarm in 20 years")
}
