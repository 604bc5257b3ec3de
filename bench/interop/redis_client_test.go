package interop_test

import (
	"context"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/bartender/bartender"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type requestIDKey struct{}

// A requestIDHook is a go-redis hook that records the request ID of each command.
type requestIDHook map[string]string

func (requestIDHook) DialHook(next redis.DialHook) redis.DialHook { return next }

func (requestIDHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func (requestIDs requestIDHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		requestIDs[cmd.Name()], _ = ctx.Value(requestIDKey{}).(string)
		return next(ctx, cmd)
	}
}

func TestGoRedisGetsTheDeadlineAndTheValuesOfAFiber(t *testing.T) {
	client := redis.NewClient(&redis.Options{Addr: "127.0.0.1:" + startRedis(t), ContextTimeoutEnabled: true})
	defer client.Close()
	requestIDs := requestIDHook{}
	client.AddHook(requestIDs)

	// BLPOP has timeout 0, so only the deadline of ctx can end it.
	pop := func(ctx context.Context) ([]string, error) { return client.BLPop(ctx, 0, "empty").Result() }
	require.NoError(t, bartender.Run(context.WithValue(t.Context(), requestIDKey{}, "request 7"), func(c *bartender.Context) error {
		err := c.Timeout(200*time.Millisecond, func() error {
			_, err := bartender.Offload(c, pop)
			return err
		})
		assert.ErrorIs(t, err, bartender.ErrTimeout)
		assert.NotErrorIs(t, err, bartender.ErrCanceled)
		return nil
	}))
	assert.Equal(t, "request 7", requestIDs["blpop"])
}
