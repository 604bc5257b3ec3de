//go:build linux

package ops

import (
	"io"
	"os"
	"runtime"
	"sync"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberfs"
)

const (
	recordSize   = 100
	readFileSize = 256 << 20
)

// Files lists the operations on files. They wait for the disk, so only the wall clock compares their sides.
var Files = []Op{{
	Name: "append", Unit: "writers", Sizes: []int{1, 256}, Against: "`os.File`, with `Write` and `Sync` for each 100 B record",
	runBartender: measureFiberAppends,
	runStd: func(m *meter, size int) {
		file, record := openUnlinkedFile(os.OpenFile), make([]byte, recordSize)
		defer file.Close()
		m.measureConcurrent(runGoroutines, size, func() {
			must(file.Write(record))
			panicOnError(file.Sync())
		})
	},
}, {
	Name: "group-commit", Unit: "writers", Sizes: []int{16, 256}, Against: "the same with a group commit on goroutines",
	runBartender: measureFiberAppends,
	runStd: func(m *meter, size int) {
		log, record := newGroupCommitLog(openUnlinkedFile(os.OpenFile)), make([]byte, recordSize)
		defer close(log.hasPending)
		m.measureConcurrent(runGoroutines, size, func() { log.appendRecord(record) })
	},
}, {
	Name: "read", Unit: "KiB", Sizes: []int{4, 64, 4096}, Against: "`os.File`; sequential reads of a cached 256 MiB file",
	runBartender: func(c *bartender.Context, m *meter, size int) { measureReads(m, openFiberFile(c), size<<10) },
	runStd:       func(m *meter, size int) { measureReads(m, openUnlinkedFile(os.OpenFile), size<<10) },
}}

// openUnlinkedFile opens a temporary file with open and removes its name, because the process ends by SIGKILL.
func openUnlinkedFile[F any](open func(string, int, os.FileMode) (F, error)) F {
	created := must(os.CreateTemp("", "bench"))
	defer created.Close()
	defer os.Remove(created.Name())
	return must(open(created.Name(), os.O_RDWR|os.O_APPEND, 0))
}

func openFiberFile(c *bartender.Context) *fiberfs.File {
	return openUnlinkedFile(func(name string, flag int, perm os.FileMode) (*fiberfs.File, error) {
		return fiberfs.OpenFile(c, name, flag, perm)
	})
}

func measureFiberAppends(c *bartender.Context, m *meter, size int) {
	file, record := openFiberFile(c), make([]byte, recordSize)
	m.measureConcurrent(newFiberRunner(c), size, func() {
		panicOnError(file.Queue(record))
		panicOnError(file.Sync())
	})
}

// A groupCommitLog has a goroutine that writes and syncs all the records that arrived during its previous fsync.
type groupCommitLog struct {
	mu         sync.Mutex
	pending    []byte
	committed  chan struct{} // closed when pending is durable
	hasPending chan struct{}
}

func newGroupCommitLog(file *os.File) *groupCommitLog {
	log := &groupCommitLog{committed: make(chan struct{}), hasPending: make(chan struct{}, 1)}
	go func() {
		defer file.Close()
		var batch []byte
		for range log.hasPending {
			log.mu.Lock()
			committed := log.committed
			batch, log.pending, log.committed = log.pending, batch[:0], make(chan struct{})
			log.mu.Unlock()
			must(file.Write(batch))
			panicOnError(file.Sync())
			close(committed)
			runtime.Gosched() // lets the woken writers join the next batch
		}
	}()
	return log
}

func (log *groupCommitLog) appendRecord(record []byte) {
	log.mu.Lock()
	if len(log.pending) == 0 {
		log.hasPending <- struct{}{}
	}
	log.pending = append(log.pending, record...)
	committed := log.committed
	log.mu.Unlock()
	<-committed
}

type syncedFile interface {
	io.ReadWriteSeeker
	io.Closer
	Sync() error
}

func measureReads(m *meter, file syncedFile, bufferSize int) {
	defer file.Close()
	block, buffer := make([]byte, 4<<20), make([]byte, bufferSize)
	for range readFileSize / len(block) {
		must(file.Write(block))
	}
	panicOnError(file.Sync())
	remaining := 0
	m.measureCalls(1, func() {
		if remaining < bufferSize {
			must(file.Seek(0, io.SeekStart))
			remaining = readFileSize
		}
		assertEqual(must(file.Read(buffer)), bufferSize)
		remaining -= bufferSize
	})
}
