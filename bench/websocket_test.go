//go:build linux

package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEveryWebSocketServerPassesTheGeneratorsChecks(t *testing.T) {
	rows := []string{"ws-all/16", "ws-batched/128", "ws-cores/128", "ws-topics/10000x10", "ws-deflate/128/4KiB", "ws-20Hz/1000", "ws-echo/64KiB/256"}
	var out strings.Builder
	require.NoError(t, run([]string{"ws", "-rounds", "1", "-duration", "10ms", "-rows", strings.Join(rows, "|")}, &out))
	for _, row := range rows {
		assert.Contains(t, out.String(), "| "+row+" | bartender")
	}
}
