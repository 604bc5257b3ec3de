//go:build linux

package ops

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bartender/bartender/bench/internal/child"
)

func TestEveryOperationGivesRightResultsOnEverySide(t *testing.T) {
	for _, op := range slices.Concat(All, Files) {
		for _, side := range []string{Epoll, Select, Std} {
			t.Run(op.Name+"/"+side, func(t *testing.T) {
				var results []child.Slice
				require.NoError(t, op.Run(side, min(op.Sizes[len(op.Sizes)-1], 20), func(runSlice func(time.Duration) child.Slice) {
					results = append(results, runSlice(time.Millisecond), runSlice(time.Millisecond))
				}))
				require.Len(t, results, 2)
				for _, slice := range results {
					assert.Positive(t, slice.Count)
					assert.Positive(t, slice.CPU)
					assert.Equal(t, op.Percentile != 0, len(slice.Latencies) > 0)
				}
			})
		}
	}
}
