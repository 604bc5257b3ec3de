//go:build linux

package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSmallHTTPRowsRun(t *testing.T) {
	var out strings.Builder
	require.NoError(t, run([]string{"http", "-rounds", "1", "-duration", "10ms", "-rows", "^(http/few-headers|transport/1)$"}, &out))
	assert.Contains(t, out.String(), "| http/few-headers | bartender | fasthttp |")
	assert.Contains(t, out.String(), "| transport/1 | bartender | net/http |")
}
