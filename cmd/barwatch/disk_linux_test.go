package main

import (
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bartender/bartender/monitor"
)

// enterMountNamespace returns true in a subprocess that has a private mount namespace. In the
// original process, it runs the calling test in such a subprocess, and returns false.
func enterMountNamespace(t *testing.T) bool {
	if os.Getenv("BARWATCH_TEST_IN_NAMESPACE") != "" {
		return true
	}
	t.Parallel()
	if err := exec.Command("unshare", "-rm", "true").Run(); err != nil {
		t.Skipf("mount namespaces are unavailable: %v", err)
	}
	cmd := exec.CommandContext(t.Context(), "unshare", "-rm", os.Args[0], "-test.run=^"+t.Name()+"$", "-test.timeout=2m", "-test.parallel=6")
	cmd.Env = append(os.Environ(), "BARWATCH_TEST_IN_NAMESPACE=1")
	output, err := cmd.CombinedOutput()
	assert.NoError(t, err, string(output))
	return false
}

func TestUnwritableDiskBlocksNoAlarmAndRecovers(t *testing.T) {
	if !enterMountNamespace(t) {
		return
	}
	for _, condition := range []string{"no inodes", "no blocks", "read-only"} {
		for _, isRestart := range []bool{false, true} {
			t.Run(condition+", restart="+strconv.FormatBool(isRestart), func(t *testing.T) {
				volume := t.TempDir()
				f := newFixture(t, "  - {name: a, command: ['true']}\nstate: volume/s\n")
				require.NoError(t, os.Symlink(volume, filepath.Join(filepath.Dir(f.file), "volume")))
				require.NoError(t, syscall.Mount("tmpfs", volume, "tmpfs", 0, "size=1m,nr_inodes=16"))
				defer syscall.Unmount(volume, syscall.MNT_DETACH)
				if isRestart {
					require.NoError(t, f.startDaemon().stopWithSignal(syscall.SIGTERM))
				}
				switch condition {
				case "no inodes":
					for i := 0; os.WriteFile(filepath.Join(volume, strconv.Itoa(i)), nil, 0o600) == nil; i++ {
					}
				case "no blocks":
					require.ErrorIs(t, os.WriteFile(filepath.Join(volume, "filler"), make([]byte, 2<<20), 0o600), syscall.ENOSPC)
				case "read-only":
					require.NoError(t, syscall.Mount("", volume, "", syscall.MS_REMOUNT|syscall.MS_RDONLY, ""))
				}

				f.writeConfig("  - {name: a, command: ['false'], raise_after: 1}\nstate: volume/s\n")
				d := f.startDaemon()
				assert.Equal(t, monitor.Alarm, (<-f.notices).Kind)
				require.Eventually(t, func() bool {
					return strings.Contains(strings.Join(d.getStatus().Faults, "\n"), "cannot save the state")
				}, time.Minute, 20*time.Millisecond)
				response, err := http.Get(d.pageURL + "history.json")
				require.NoError(t, err)
				response.Body.Close()
				assert.Equal(t, http.StatusOK, response.StatusCode)

				require.NoError(t, syscall.Mount("", volume, "", syscall.MS_REMOUNT, "size=4m,nr_inodes=64"))
				require.NoError(t, d.Process.Signal(syscall.SIGHUP)) // This retries the writes, as the next minute would.
				require.Eventually(t, func() bool { return len(d.getStatus().Faults) == 0 }, time.Minute, 20*time.Millisecond)
				f.assertCommand(0, "acknowledged 1 incident", "ack", "a")
				require.NoError(t, d.stopWithSignal(syscall.SIGTERM))
				f.assertCommand(0, "still open.*acknowledged by ann", "history")
			})
		}
	}
}
