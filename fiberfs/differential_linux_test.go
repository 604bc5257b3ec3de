package fiberfs_test

import (
	"context"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberfs"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/require"
)

var seedCount = flag.Int("seeds", 20, "number of seeds of the differential test")

var tooLongName = strings.Repeat("n", 256)

// A testFile is an os.File or a fiberfs.File.
type testFile interface {
	io.ReadWriteSeeker
	io.ReaderAt
	io.WriterAt
	io.Closer
	Truncate(size int64) error
	Stat() (fs.FileInfo, error)
	Sync() error
}

// A fileAPI is the functions of package os or of package fiberfs.
type fileAPI struct {
	openFile    func(name string, flag int) (testFile, error)
	readFile    func(name string) ([]byte, error)
	replaceFile func(name string, data []byte) error
	rename      func(oldName, newName string) error
	remove      func(name string) error
	mkdirAll    func(name string) error
	readDir     func(name string) ([]fs.DirEntry, error)
	stat        func(name string) (fs.FileInfo, error)
	queue       func(f testFile, p []byte) error
}

var osAPI = fileAPI{
	openFile: func(name string, flag int) (testFile, error) { return os.OpenFile(name, flag, 0o666) },
	readFile: os.ReadFile,
	replaceFile: func(name string, data []byte) error {
		if err := os.WriteFile("temporary", data, 0o600); err != nil {
			return err
		}
		defer os.Remove("temporary")
		return os.Rename("temporary", name)
	},
	rename:   os.Rename,
	remove:   os.Remove,
	mkdirAll: func(name string) error { return os.MkdirAll(name, 0o777) },
	readDir:  os.ReadDir,
	stat:     os.Stat,
	queue: func(f testFile, p []byte) error {
		_, err := f.Write(p)
		return err
	},
}

func newFiberAPI(c *bartender.Context) fileAPI {
	return fileAPI{
		openFile:    func(name string, flag int) (testFile, error) { return fiberfs.OpenFile(c, name, flag, 0o666) },
		readFile:    func(name string) ([]byte, error) { return fiberfs.ReadFile(c, name) },
		replaceFile: func(name string, data []byte) error { return fiberfs.ReplaceFile(c, name, data, 0o600) },
		rename:      func(oldName, newName string) error { return fiberfs.Rename(c, oldName, newName) },
		remove:      func(name string) error { return fiberfs.Remove(c, name) },
		mkdirAll:    func(name string) error { return fiberfs.MkdirAll(c, name, 0o777) },
		readDir:     func(name string) ([]fs.DirEntry, error) { return fiberfs.ReadDir(c, name) },
		stat:        func(name string) (fs.FileInfo, error) { return fiberfs.Stat(c, name) },
		queue: func(f testFile, p []byte) error {
			if err := f.(*fiberfs.File).Queue(p[:len(p)/2], p[len(p)/2:]); err != nil {
				return err
			}
			return f.(*fiberfs.File).Flush()
		},
	}
}

// A callGenerator makes random calls, and records their results.
type callGenerator struct {
	*rand.Rand
	api     fileAPI
	files   []testFile
	results []string
}

func (g *callGenerator) record(call string, result any, err error) {
	g.results = append(g.results, fmt.Sprintf("%s = %v, %T %v", call, result, err, err))
}

func (g *callGenerator) randomPath() string {
	paths := []string{"a", "a", "b", "b", "c", "d", "d/a", "d/b", "d/e", "d/e/a", "a/b", "a/", "d/", "./b", "d/../a", "d//a", "d/.", "d/e/..", "",
		"a\x00", tooLongName}
	return paths[g.IntN(len(paths))]
}

func (g *callGenerator) randomData() []byte {
	return []byte(strings.Repeat(string(rune('a'+g.IntN(26))), g.IntN(4)*g.IntN(400)))
}

func formatInfo(info fs.FileInfo, err error) (string, error) {
	switch {
	case err != nil:
		return "", err
	case info.IsDir():
		return fmt.Sprint(info.Name(), info.Mode()), nil // the size of a directory depends on the file system
	}
	return fmt.Sprint(info.Name(), info.Mode(), info.Size()), nil
}

func (g *callGenerator) callOnPath() {
	name := g.randomPath()
	switch g.IntN(10) {
	case 0:
		content, err := g.api.readFile(name)
		g.record("ReadFile "+name, string(content), err)
	case 1:
		g.record("ReplaceFile "+name, g.api.replaceFile(name, g.randomData()) == nil, nil)
	case 2:
		newName := g.randomPath()
		err := g.api.rename(name, newName)
		if name == tooLongName || newName == tooLongName {
			g.record("Rename with a name that is too long", err == nil, nil) // the other name may be invalid too
		} else {
			g.record("Rename "+name+" "+newName, nil, err)
		}
	case 3:
		g.record("Remove "+name, nil, g.api.remove(name))
	case 4:
		g.record("MkdirAll "+name, nil, g.api.mkdirAll(name))
	case 5:
		entries, err := g.api.readDir(name)
		g.record("ReadDir "+name, entries, err)
	case 6:
		info, err := formatInfo(g.api.stat(name))
		g.record("Stat "+name, info, err)
	default:
		flag := []int{os.O_RDONLY, os.O_WRONLY, os.O_RDWR, os.O_RDWR}[g.IntN(4)]
		for _, option := range []int{os.O_CREATE, os.O_CREATE, os.O_CREATE, os.O_EXCL, os.O_TRUNC, os.O_APPEND} {
			if g.IntN(4) == 0 {
				flag |= option
			}
		}
		f, err := g.api.openFile(name, flag)
		g.record(fmt.Sprintf("OpenFile %s %#x", name, flag), nil, err)
		if err == nil {
			g.files = append(g.files, f)
		}
	}
}

func (g *callGenerator) callOnFile() {
	index := max(len(g.files)-1-g.IntN(3), 0)
	f, data, offset := g.files[index], g.randomData(), g.Int64N(1500)-100
	record := func(method string, result any, err error) {
		g.record(fmt.Sprintf("file %d: %s, size %d, offset %d", index, method, len(data), offset), result, err)
	}
	info, statErr := f.Stat()
	if statErr != nil {
		data, offset = []byte("x"), 0 // package os checks some arguments before it checks for a closed file
	}
	switch choice := g.IntN(17); choice / 2 {
	case 0:
		n, err := f.Read(data)
		record("Read", string(data[:n]), err)
	case 1:
		n, err := f.ReadAt(data, offset)
		record("ReadAt", string(data[:n]), err)
	case 2:
		n, err := f.Write(data)
		record("Write", n, err)
	case 3:
		if statErr == nil {
			n, err := f.WriteAt(data, offset)
			record("WriteAt", n, err)
		}
	case 4:
		if whence := g.IntN(3); statErr != nil || !info.IsDir() {
			newOffset, err := f.Seek(offset-200, whence)
			record("Seek", newOffset, err)
		}
	case 5:
		record("Truncate", nil, f.Truncate(offset))
	case 6:
		record("Queue", nil, g.api.queue(f, data))
	case 7:
		text, err := formatInfo(info, statErr)
		record("Stat", text, err)
		if choice%2 == 0 {
			record("Sync", nil, f.Sync())
		}
	default:
		record("Close", nil, f.Close())
	}
}

func runRandomCalls(seed uint64, api fileAPI) []string {
	g := &callGenerator{Rand: rand.New(rand.NewPCG(seed, 0)), api: api}
	for range 300 {
		if len(g.files) > 0 && g.IntN(2) == 0 {
			g.callOnFile()
		} else {
			g.callOnPath()
		}
	}
	for _, f := range g.files {
		g.record("Close", nil, f.Close())
	}
	return g.results
}

func requireSameResults(t *testing.T, expected, actual []string) {
	t.Helper()
	for i := range min(len(expected), len(actual)) {
		require.Equal(t, expected[i], actual[i], "call %d, after:\n%.2000s", i, strings.Join(expected[max(i-5, 0):i], "\n"))
	}
	require.Len(t, actual, len(expected))
}

func TestRandomCallsHaveTheResultsOfPackageOSOnTheRealAndTheSimulatedDisk(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o022))
	for seed := range uint64(*seedCount) {
		passed := t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			var actual []string
			main := func(c *bartender.Context) error {
				actual = runRandomCalls(seed, newFiberAPI(c))
				return nil
			}
			t.Chdir(t.TempDir())
			expected := runRandomCalls(seed, osAPI)

			t.Chdir(t.TempDir())
			require.NoError(t, bartender.Run(context.Background(), main))
			requireSameResults(t, expected, actual)

			sim.Run(t, seed, func(t *testing.T, w *sim.World) { require.NoError(t, w.Host("test", main).Wait()) })
			requireSameResults(t, expected, actual)
		})
		if !passed {
			return
		}
	}
}
