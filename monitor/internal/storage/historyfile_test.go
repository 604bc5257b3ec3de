package storage

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bartender/bartender/monitor/internal/history"
)

func openFiles(t *testing.T, statePath string) *Files[string] {
	files, _, err := Open(statePath, func(data []byte) (string, error) { return string(data), nil }, func(string) {})
	require.NoError(t, err)
	return files
}

func closeFiles(t *testing.T, files *Files[string]) {
	require.NoError(t, files.Close(func() error { return nil }))
}

func newUpdate(firstIndex, incidentCount int) history.Update {
	u := history.Update{Now: 5000, Configured: map[string]int64{"web": 1}}
	for i := firstIndex; i < firstIndex+incidentCount; i++ {
		u.Incidents = append(u.Incidents, history.Incident{Check: fmt.Sprint("check", i), ID: fmt.Sprint(i), Began: int64(i), Ended: int64(i + 1), Record: bytes.Repeat([]byte("x"), 300)})
	}
	return u
}

func countIncidents(files *Files[string]) (int, error) {
	return QueryHistory(files.History, func(v history.View) (int, error) {
		records, _ := v.FindIncidents(func(string) (bool, func([]byte) bool) { return true, nil }, history.Span{To: history.OpenEnded}, 1000)
		return len(records), nil
	})
}

// buildHistory returns the content of a history with 60 incidents, which has a branch page.
func buildHistory(t *testing.T) []byte {
	statePath := filepath.Join(t.TempDir(), "state")
	files := openFiles(t, statePath)
	require.NoError(t, files.History.Write(newUpdate(0, 60)))
	closeFiles(t, files)
	content, err := os.ReadFile(HistoryPath(statePath))
	require.NoError(t, err)
	return bytes.TrimRight(content, "\x00")
}

// requireRecovery damages a history before or after it is opened, and requires that concurrent
// reads and writes succeed and that it closes. It returns the number of renamed files.
func requireRecovery(t *testing.T, content []byte, whileOpen bool, damage func(*os.File)) int {
	statePath := filepath.Join(t.TempDir(), "state")
	require.NoError(t, os.WriteFile(HistoryPath(statePath), append(bytes.Clone(content), make([]byte, 8*os.Getpagesize())...), 0o600))
	file, err := os.OpenFile(HistoryPath(statePath), os.O_RDWR, 0)
	require.NoError(t, err)
	defer file.Close()
	if !whileOpen {
		damage(file)
	}
	files := openFiles(t, statePath)
	if whileOpen {
		count, err := countIncidents(files)
		require.NoError(t, err)
		require.Equal(t, 60, count)
		damage(file)
	}
	var readers sync.WaitGroup
	for range 3 {
		readers.Go(func() {
			_, err := countIncidents(files)
			assert.NoError(t, err)
		})
	}
	assert.NoError(t, files.History.Write(newUpdate(100, 1)))
	readers.Wait()
	assert.NoError(t, files.History.Write(history.Update{Now: 5001}))
	names, err := QueryHistory(files.History, func(v history.View) ([]string, error) { return v.CheckNames(), nil })
	assert.NoError(t, err)
	closeFiles(t, files)
	renamed, _ := filepath.Glob(HistoryPath(statePath) + ".damaged-*")
	assert.Len(t, files.ListFaults(), len(renamed))
	if len(renamed) > 0 {
		assert.Equal(t, []string{"web"}, names, "the replacement has the configured checks")
	}
	return len(renamed)
}

func TestDamagedHistoryIsReplacedAtStartOrLater(t *testing.T) {
	content, pageSize := buildHistory(t), os.Getpagesize()
	for _, whileOpen := range []bool{false, true} {
		var replacedCount int
		for offset := 2 * pageSize; offset < len(content); offset += pageSize {
			replacedCount += requireRecovery(t, content, whileOpen, func(f *os.File) { f.WriteAt(make([]byte, pageSize), int64(offset)) })
		}
		assert.GreaterOrEqual(t, replacedCount, 3) // Free pages do not matter.
		for _, size := range []int{1, 2 * pageSize, len(content) / 2} {
			assert.Equal(t, 1, requireRecovery(t, content, whileOpen, func(f *os.File) { f.Truncate(int64(size)) }), size)
		}
	}
}

func TestCycleOrHugeSizeInAPageIsDetected(t *testing.T) {
	content, pageSize := buildHistory(t), os.Getpagesize()
	for offset := 2 * pageSize; offset < len(content); offset += pageSize {
		if isBranch := binary.NativeEndian.Uint16(content[offset+8:]) == 1; isBranch {
			selfReference, hugeSize := content[offset:offset+8], []byte(strings.Repeat("\x7f", 4))
			for fieldOffset, value := range map[int][]byte{24: selfReference, 12: hugeSize, 20: hugeSize} {
				assert.Equal(t, 1, requireRecovery(t, content, false, func(f *os.File) { f.WriteAt(value, int64(offset+fieldOffset)) }))
			}
			return
		}
	}
	t.Skipf("no branch page with a page size of %d", pageSize)
}

func TestBitFlipsInPageHeadersNeverBlock(t *testing.T) {
	content, pageSize, random := buildHistory(t), os.Getpagesize(), rand.New(rand.NewPCG(1, 2))
	for range 40 {
		offset := random.IntN(len(content)/pageSize)*pageSize + random.IntN(48)
		flipped := []byte{content[offset] ^ 1<<random.IntN(8)}
		requireRecovery(t, content, false, func(f *os.File) { f.WriteAt(flipped, int64(offset)) })
	}
}
