package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheDemoWorksWithEveryKindOfStandardInput(t *testing.T) {
	const (
		inputText    = "one\r\ntwo"
		lineOutput   = "read \"one\"\nread \"two\"\nend of input\n"
		tickOutput   = "tick 1\ntick 2\ntock 1\ntick 3\ntick 4\ntock 2\n"
		digestOutput = "the task's digest begins 30e14955\n"
	)
	file := filepath.Join(t.TempDir(), "input")
	require.NoError(t, os.WriteFile(file, []byte(inputText), 0o600))
	for name, test := range map[string]struct {
		open     func(t *testing.T) (*os.File, error)
		expected string
	}{
		"file":      {func(*testing.T) (*os.File, error) { return os.Open(file) }, lineOutput + tickOutput},
		"/dev/null": {func(*testing.T) (*os.File, error) { return os.Open(os.DevNull) }, "end of input\n" + tickOutput},
		"pipe": {func(*testing.T) (*os.File, error) {
			r, w, err := os.Pipe()
			defer w.Close()
			_, _ = w.WriteString(inputText)
			return r, err
		}, lineOutput + tickOutput},
		"idle pipe": {func(t *testing.T) (*os.File, error) {
			r, w, err := os.Pipe()
			t.Cleanup(func() { w.Close() })
			return r, err
		}, tickOutput + "timed out waiting for input\n"},
	} {
		t.Run(name, func(t *testing.T) {
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
				stdin, err := test.open(t)
				require.NoError(t, err)
				defer stdin.Close()
				var out strings.Builder
				require.NoError(t, runDemo(c, timeoutReader{c, int(stdin.Fd()), time.Minute}, &out, time.Second))
				assert.Equal(t, test.expected+digestOutput, out.String())
			}, bartender.WithVirtualTime(0))
		})
	}
}
