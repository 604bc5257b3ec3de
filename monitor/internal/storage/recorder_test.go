package storage

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/monitor/internal/history"
)

func TestCoverageIsSplitWhenTheClockIsSetBack(t *testing.T) {
	require.NoError(t, bartender.Run(t.Context(), func(c *bartender.Context) error {
		var gaps []history.Span
		r := StartRecorder[Record](c, RecorderOptions{OnGap: func(from, to time.Time) { gaps = append(gaps, history.Span{From: from.Unix(), To: to.Unix()}) }})
		now := c.Now().Unix()
		r.Restore(nil, []history.Span{{From: now - 7200, To: now + 3600}})
		r.ExtendCoverage()
		assert.Equal(t, []history.Span{{From: now + 3600, To: now}}, gaps)
		return nil
	}, bartender.WithVirtualTime(time.Minute)))
}
