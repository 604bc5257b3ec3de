//go:build linux

package main

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSmallRowsOfEverySuiteRun(t *testing.T) {
	rows := []string{
		"echo/64KiB/1", "broadcast/16", "connect/64B/64", "tls/64B/256", "udp/640B/6", "proxy/64KiB/40",
		"ordinary/1busy", "load/10%", "udp-burst/64B/32", "scale/64B/100", "ping-pong/1pairs/2cores",
		"self/echo", "scale/64B/1000", "lateness/200us/1core",
	}
	var out strings.Builder
	require.NoError(t, run([]string{"-rounds", "1", "-duration", "10ms", "-rows", "^(" + strings.Join(rows, "|") + ")$"}, &out))
	_, ranking, _ := strings.Cut(out.String(), "Worst ratios")
	for _, row := range rows {
		assert.Contains(t, ranking, "| "+row+" | bartender |")
	}
}

func TestOnlyBartenderSidesAreProfiled(t *testing.T) {
	dir := t.TempDir()
	args := []string{"echo", "-rounds", "1", "-duration", "10ms", "-rows", "^echo/64B/1$", "-servers", "^(bartender|net)$", "-cpuprofile", dir}
	require.NoError(t, run(args, io.Discard))
	files, err := filepath.Glob(filepath.Join(dir, "*"))
	require.NoError(t, err)
	assert.Equal(t, []string{filepath.Join(dir, "echo_64B_1.bartender.1.prof")}, files)
}

func TestBaselineSidesAreBuiltFromTheGivenDirectory(t *testing.T) {
	args := []string{"-rounds", "1", "-duration", "10ms", "-rows", "^self/ping-pong$", "-baseline"}
	var out strings.Builder
	require.NoError(t, run(append(args, ".."), &out))
	assert.Contains(t, out.String(), "× baseline)")

	emptyModule := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(emptyModule, "go.mod"), []byte("module "+module+"\n"), 0o666))
	t.Setenv("GOPROXY", "off")
	assert.ErrorContains(t, run(append(args, emptyModule), io.Discard), "self/ping-pong, bartender@baseline: ")
}

func TestBadArgumentsAreNamed(t *testing.T) {
	assert.ErrorContains(t, run([]string{"ehco"}, io.Discard), `unknown suite "ehco"`)
	assert.ErrorContains(t, run([]string{"-rows", "no-such-row"}, io.Discard), "nothing matches")
	assert.ErrorContains(t, run([]string{"-rounds", "0"}, io.Discard), "must be positive")
	assert.ErrorContains(t, run([]string{"-baseline", t.TempDir()}, io.Discard), "not the root of a checkout")
	assert.ErrorContains(t, run([]string{"-baseline", "."}, io.Discard), "does not declare module")
}
