//go:build linux

package proc

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestASpinningProcessUsesCPUOnlyWhileResumed(t *testing.T) {
	s, err := ServerCore.Start("ready", "sh", "-c", "echo ready; while :; do :; done")
	require.NoError(t, err)
	defer s.Stop(nil)
	measureCPU := func() time.Duration {
		cpu, err := s.CPUDuring(func() error { time.Sleep(20 * time.Millisecond); return nil })
		require.NoError(t, err)
		return cpu.Total
	}
	require.NoError(t, s.Suspend())
	// waitid can return just before the last thread leaves the CPU.
	assert.Less(t, measureCPU(), time.Millisecond)
	require.NoError(t, s.Resume())
	var total time.Duration
	for deadline := time.Now().Add(time.Minute); total < 5*time.Millisecond; total += measureCPU() {
		require.True(t, time.Now().Before(deadline), "the process did not resume")
	}
}
