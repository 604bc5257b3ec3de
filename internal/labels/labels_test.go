package labels

import (
	"context"
	"runtime/pprof"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAppliedLabelsAppearInGoroutineProfile(t *testing.T) {
	readProfile := func() string {
		var text strings.Builder
		require.NoError(t, pprof.Lookup("goroutine").WriteTo(&text, 1))
		return text.String()
	}
	var saved Set
	pprof.Do(t.Context(), pprof.Labels("request", "first"), func(context.Context) { saved = Current() })
	assert.NotContains(t, readProfile(), `"request"`)
	saved.Apply()
	assert.Contains(t, readProfile(), `"request"`)
	Set{}.Apply()
	assert.NotContains(t, readProfile(), `"request"`)
}
