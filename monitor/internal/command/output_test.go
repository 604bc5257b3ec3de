package command

import (
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOutputInPipeIsCollectedAfterReadDeadline(t *testing.T) {
	o, err := newOutputPipe()
	require.NoError(t, err)
	defer o.close()
	require.NoError(t, o.r.SetReadDeadline(time.Now()))
	<-o.done
	expected := strings.Repeat("WARNING.", 1000)
	_, err = o.w.WriteString(expected) // The write end stays open, as if a daemon had inherited it.
	require.NoError(t, err)
	assert.Equal(t, expected, o.collectOutput(time.Now()))
}

func TestRunDoesNotWaitForDaemonThatInheritsPipes(t *testing.T) {
	stdout, stderr, err := Run(t.Context(), []string{"sh", "-c", `sleep 600 & echo $!; echo started >&2`}, nil, "")
	require.NoError(t, err)
	pid, err := strconv.Atoi(stdout)
	require.NoError(t, err)
	assert.NoError(t, syscall.Kill(pid, syscall.SIGKILL), "the daemon is still running")
	assert.Equal(t, "started", stderr)
}
