package sim_test

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberfs"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const sectorSize = 512

// collectDiskOutcomes runs main to its end for each of 100 seeds, calls stop, and returns the
// distinct results of describe, sorted.
func collectDiskOutcomes(t *testing.T, main func(*bartender.Context) error, stop func(*sim.Host), describe func(*sim.Disk) string) []string {
	outcomes := map[string]bool{}
	for seed := range uint64(100) {
		sim.Run(t, seed, func(t *testing.T, w *sim.World) {
			h := w.Host("server", func(c *bartender.Context) error {
				assert.NoError(t, main(c))
				return c.Sleep(time.Hour)
			})
			w.Sleep(time.Minute)
			stop(h)
			outcomes[describe(h.Disk())] = true
		})
	}
	return slices.Sorted(maps.Keys(outcomes))
}

// describeFiles returns "path=content" for every file.
func describeFiles(d *sim.Disk) string {
	var files []string
	for _, name := range d.ListFiles() {
		content, _ := d.ReadFile(name)
		files = append(files, fmt.Sprintf("%s=%s", name, bytes.ReplaceAll(content, []byte{0}, []byte("0"))))
	}
	return strings.Join(files, " ")
}

// writeFile opens the file name with flag, writes content and closes it.
func writeFile(c *bartender.Context, name string, flag int, content string, sync bool) error {
	f, err := fiberfs.OpenFile(c, name, os.O_WRONLY|flag, 0o666)
	if err != nil {
		return err
	}
	err = f.Queue([]byte(content))
	if sync {
		err = errors.Join(err, f.Sync())
	}
	return errors.Join(err, f.Close())
}

func TestCrashKeepsSyncedDataAndARandomPartOfTheRest(t *testing.T) {
	for name, c := range map[string]struct {
		main     func(*bartender.Context) error
		expected []string
	}{
		"synced creation": {
			func(c *bartender.Context) error { return writeFile(c, "a", os.O_CREATE, "x", true) },
			[]string{"/a=x"},
		},
		"unsynced creation": {
			func(c *bartender.Context) error { return writeFile(c, "a", os.O_CREATE, "x", false) },
			[]string{"", "/a=", "/a=0", "/a=x"},
		},
		"append to a synced sector": {
			func(c *bartender.Context) error {
				return errors.Join(writeFile(c, "a", os.O_CREATE, "x", true), writeFile(c, "a", os.O_APPEND, "y", false))
			},
			[]string{"/a=x", "/a=x0", "/a=xy"},
		},
		"truncation": {
			func(c *bartender.Context) error {
				return errors.Join(writeFile(c, "a", os.O_CREATE, "old", true), writeFile(c, "a", os.O_TRUNC, "n", false))
			},
			[]string{"/a=", "/a=0", "/a=n", "/a=old"},
		},
		"rename before sync": {
			func(c *bartender.Context) error {
				return errors.Join(writeFile(c, "a", os.O_CREATE, "old", true), writeFile(c, "b", os.O_CREATE, "n", false),
					fiberfs.Rename(c, "b", "a"), fiberfs.SyncDir(c, "."))
			},
			[]string{"/a=", "/a=0", "/a=n"},
		},
		"rename without SyncDir": {
			func(c *bartender.Context) error {
				return errors.Join(writeFile(c, "a", os.O_CREATE, "x", true), fiberfs.Rename(c, "a", "b"))
			},
			[]string{"/a=x", "/b=x"},
		},
		"rotation": {
			func(c *bartender.Context) error {
				return errors.Join(writeFile(c, "a", os.O_CREATE, "x", true), fiberfs.Rename(c, "a", "b"), writeFile(c, "a", os.O_CREATE, "", false))
			},
			[]string{"/a= /b=x", "/a=x", "/b=x"},
		},
		"independent removals": {
			func(c *bartender.Context) error {
				return errors.Join(writeFile(c, "a", os.O_CREATE, "x", true), writeFile(c, "b", os.O_CREATE, "y", true),
					fiberfs.Remove(c, "a"), fiberfs.Remove(c, "b"))
			},
			[]string{"", "/a=x", "/a=x /b=y", "/b=y"},
		},
		"MkdirAll and ReplaceFile": {
			func(c *bartender.Context) error {
				return errors.Join(fiberfs.MkdirAll(c, "d/e", 0o777), fiberfs.ReplaceFile(c, "d/e/a", []byte("x"), 0o666))
			},
			[]string{"/d/e/a=x"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			assert.Equal(t, c.expected, collectDiskOutcomes(t, c.main, (*sim.Host).Crash, describeFiles))
		})
	}
}

func TestCrashTearsAWriteAtSectorBoundaries(t *testing.T) {
	outcomes := collectDiskOutcomes(t, func(c *bartender.Context) error {
		return errors.Join(writeFile(c, "a", os.O_CREATE, strings.Repeat("o", 2*sectorSize), true),
			writeFile(c, "a", 0, strings.Repeat("n", 2*sectorSize), false))
	}, (*sim.Host).Crash, func(d *sim.Disk) string {
		return strings.NewReplacer(strings.Repeat("o", sectorSize), "[old]", strings.Repeat("n", sectorSize), "[new]").Replace(describeFiles(d))
	})
	assert.Equal(t, []string{"/a=[new][new]", "/a=[new][old]", "/a=[old][new]", "/a=[old][old]"}, outcomes)
}

func TestKillKeepsUnsyncedDataUntilACrash(t *testing.T) {
	main := func(c *bartender.Context) error { return writeFile(c, "a", os.O_CREATE, "x", false) }
	assert.Equal(t, []string{"/a=x"}, collectDiskOutcomes(t, main, func(h *sim.Host) { h.Kill(); h.Restart() }, describeFiles))
	assert.Contains(t, collectDiskOutcomes(t, main, func(h *sim.Host) { h.Kill(); h.Crash() }, describeFiles), "")
	assert.Contains(t, collectDiskOutcomes(t, main, (*sim.Host).Restart, describeFiles), "")
}

func TestReplaceFileIsAtomicAndDurableAtAnyCrash(t *testing.T) {
	sim.Explore(t, 200, func(t *testing.T, w *sim.World) {
		formatVersion := func(version int) []byte { return bytes.Repeat([]byte{byte('a' + version)}, 3*sectorSize) }
		acknowledged := 0
		h := w.Host("server", func(c *bartender.Context) error {
			for fiberfs.ReplaceFile(c, "state", formatVersion(acknowledged+1), 0o666) == nil {
				acknowledged++
			}
			return nil
		})
		require.NoError(t, h.Disk().WriteFile("state", formatVersion(0)))
		w.Sleep(time.Duration(w.Rand().Int64N(int64(30 * time.Millisecond))))
		h.Crash()
		content, err := h.Disk().ReadFile("state")
		require.NoError(t, err)
		assert.Contains(t, [][]byte{formatVersion(acknowledged), formatVersion(acknowledged + 1)}, content)
	})
}

func TestADeadProcessCannotChangeTheDisk(t *testing.T) {
	sim.Explore(t, 30, func(t *testing.T, w *sim.World) {
		h := w.Host("server", func(c *bartender.Context) error {
			f, err := fiberfs.OpenFile(c, "log", os.O_WRONLY|os.O_CREATE, 0o666)
			if err != nil {
				return err
			}
			defer c.Shield(func() error {
				return errors.Join(f.Queue([]byte("late")), f.Close(), fiberfs.ReplaceFile(c, "late", nil, 0o666), fiberfs.Remove(c, "log"))
			})
			for err == nil {
				err = errors.Join(f.Queue([]byte("x")), f.Flush())
			}
			return err
		})
		w.Sleep(10 * time.Millisecond)
		[]func(){h.Kill, h.Crash}[w.Seed()%2]()
		expected := describeFiles(h.Disk())
		w.Sleep(time.Minute)
		assert.Equal(t, expected, describeFiles(h.Disk()))
	})
}

func TestAFailedSyncDropsDataThatASecondSyncDoesNotRestore(t *testing.T) {
	outcomes := map[string]bool{}
	sim.Explore(t, 30, func(t *testing.T, w *sim.World) {
		var h *sim.Host
		h = w.Host("server", func(c *bartender.Context) error {
			assert.NoError(t, errors.Join(writeFile(c, "a", os.O_CREATE, "x", true), writeFile(c, "a", os.O_APPEND, "y", false)))
			h.Disk().SetError(syscall.EIO)
			assert.ErrorIs(t, writeFile(c, "a", 0, "", true), syscall.EIO)
			h.Disk().SetError(0)
			return writeFile(c, "a", 0, "", true)
		})
		require.NoError(t, h.Wait())
		h.Crash()
		outcomes[describeFiles(h.Disk())] = true
	})
	assert.Equal(t, map[string]bool{"/a=x0": true, "/a=xy": true}, outcomes)
}

func TestAFailedSyncIsReportedToEveryFileThatWasOpen(t *testing.T) {
	exploreSeeds(t, func(t *testing.T, w *sim.World) {
		var h *sim.Host
		h = w.Host("server", func(c *bartender.Context) error {
			f, err := fiberfs.OpenFile(c, "a", os.O_WRONLY|os.O_CREATE, 0o666)
			require.NoError(t, err)
			require.NoError(t, errorOf(f.Write([]byte("x"))))
			h.Disk().SetError(syscall.EIO)
			assert.ErrorIs(t, writeFile(c, "a", 0, "", true), syscall.EIO) // it may drop the data of f
			h.Disk().SetError(0)
			return f.Sync()
		})
		assert.ErrorIs(t, h.Wait(), syscall.EIO)
	})
}

func TestDisturbInjectsAndRepairsDiskErrors(t *testing.T) {
	errnos := map[syscall.Errno]bool{}
	sim.Explore(t, 20, func(t *testing.T, w *sim.World) {
		successCount := 0
		w.Host("server", func(c *bartender.Context) error {
			for c.Sleep(10*time.Millisecond) == nil {
				err := fiberfs.ReplaceFile(c, "state", []byte("x"), 0o666)
				if errno, ok := errors.AsType[syscall.Errno](err); ok {
					errnos[errno] = true
					return err
				}
				successCount++
			}
			return nil
		})
		w.Disturb(time.Second, sim.DiskErrors)
		successCount = 0
		w.Sleep(time.Second)
		assert.Positive(t, successCount)
	})
	assert.Equal(t, map[syscall.Errno]bool{syscall.ENOSPC: true, syscall.EIO: true}, errnos)
}

func TestATestCanPrepareAndRemoveTheFilesOfOneHost(t *testing.T) {
	sim.Explore(t, 10, func(t *testing.T, w *sim.World) {
		readFile := func(c *bartender.Context) error {
			content, err := fiberfs.ReadFile(c, "/d/a")
			assert.True(t, err != nil || string(content) == "x")
			return err
		}
		prepared, other := w.Host("prepared", readFile), w.Host("other", readFile)
		d := prepared.Disk()
		require.NoError(t, errors.Join(d.WriteFile("d/a", []byte("x")), d.WriteFile("d/b", nil), d.Remove("d/b")))
		assert.NoError(t, prepared.Wait())
		assert.ErrorIs(t, other.Wait(), fs.ErrNotExist)
		prepared.Crash()
		assert.Equal(t, "/d/a=x", describeFiles(d))
	})
}

func TestDisturbCrashesAHostInTheShortTimeAfterARename(t *testing.T) {
	hitCount := 0
	for seed := range uint64(20) {
		sim.Run(t, seed, func(t *testing.T, w *sim.World) {
			isAfterRename, isRunning := false, false
			w.Host("server", func(c *bartender.Context) error {
				if isAfterRename {
					hitCount++
				}
				isAfterRename, isRunning = false, true
				defer func() { isRunning = false }()
				for c.Sleep(time.Second) == nil && writeFile(c, "a", os.O_CREATE, "x", false) == nil && fiberfs.Rename(c, "a", "b") == nil {
					isAfterRename = fiberfs.SyncDir(c, ".") != nil
				}
				return nil
			})
			w.Disturb(time.Minute, sim.Crashes)
			w.Sleep(time.Second)
			assert.True(t, isRunning)
		})
	}
	assert.GreaterOrEqual(t, hitCount, 5, "the host is in that state for 0.5% of the time")
}
