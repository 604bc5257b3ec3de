// Package disk is the simulated disk of a host, with a sys.FileSystem for each of its processes.
//
// Each inode has two states: the kernel's cache, which calls read and write, and what is durable.
// A log of pending changes leads from the second to the first. An fsync applies part of that log,
// and a power cut applies a random part and discards the rest.
//
// The methods that implement sys.FileSystem and sys.File acquire the Scheduler's lock. Everything
// else is called with it locked.
package disk

import (
	"io/fs"
	"maps"
	"slices"
	"syscall"
	"time"

	"github.com/bartender/bartender/internal/sim/sched"
)

const (
	sectorSize = 512
	// maxFileSize bounds the memory of a simulation. A larger file gives EFBIG.
	maxFileSize = 1 << 30
	umask       = 0o022
)

// A Disk is the file system of one host.
type Disk struct {
	scheduler   *sched.Scheduler
	recordEvent func(verb, object string)
	root        *inode

	changeCount      uint64 // the sequence number of the latest change
	directoryChanges []directoryChange
	dirtyFiles       []*inode // the files that have had pending changes since the last power cut

	// Err, if not zero, is the error of writes and syncs.
	Err syscall.Errno
	// AtSync is reached when an fsync begins, and AtRename when a rename has taken effect.
	AtSync, AtRename CrashPoint
}

// A CrashPoint is a kind of moment just after which a crash is likely to expose a bug.
type CrashPoint struct {
	Name       string
	WasReached bool
	Callback   func() // if not nil, it is called whenever the point is reached
}

func (p *CrashPoint) reach() {
	p.WasReached = true
	if p.Callback != nil {
		p.Callback()
	}
}

// New returns an empty Disk that passes its trace events to recordEvent.
func New(s *sched.Scheduler, recordEvent func(verb, object string)) *Disk {
	return &Disk{
		scheduler: s, recordEvent: recordEvent, root: newInode(fs.ModeDir | 0o755),
		AtSync: CrashPoint{Name: "fsync"}, AtRename: CrashPoint{Name: "rename"},
	}
}

// An inode is a regular file or a directory.
type inode struct {
	mode    fs.FileMode
	modTime time.Time

	data, durableData []byte
	changes           []fileChange // pending, in order
	isListed          bool         // it is in Disk.dirtyFiles

	// The number of fsyncs that have failed with pending changes, and the error of the latest.
	syncErrorCount int
	syncErr        error

	entries, durableEntries map[string]*inode
}

func newInode(mode fs.FileMode) *inode {
	n := &inode{mode: mode &^ umask, modTime: time.Now()}
	if mode.IsDir() {
		n.entries, n.durableEntries = map[string]*inode{}, map[string]*inode{}
	}
	return n
}

func (n *inode) isDir() bool { return n.mode.IsDir() }

func (n *inode) sortedNames() []string { return slices.Sorted(maps.Keys(n.entries)) }

// A fileChange is a write of data at offset or, if data is nil, a truncation to offset.
type fileChange struct {
	sequence uint64
	offset   int
	data     []byte
}

// applyTo returns content after the change.
func (change fileChange) applyTo(content []byte) []byte {
	if change.data == nil {
		return resize(content, change.offset)
	}
	content = resize(content, max(len(content), change.offset+len(change.data)))
	copy(content[change.offset:], change.data)
	return content
}

// resize truncates content to size, or extends it with zeros.
func resize(content []byte, size int) []byte {
	if size <= len(content) {
		return content[:size]
	}
	return append(content, make([]byte, size-len(content))...)
}

// changeFile applies a fileChange to the cache of n. It retains data.
func (d *Disk) changeFile(n *inode, offset int, data []byte) {
	d.changeCount++
	change := fileChange{d.changeCount, offset, data}
	n.data, n.modTime = change.applyTo(n.data), time.Now()
	n.changes = append(n.changes, change)
	if !n.isListed {
		n.isListed = true
		d.dirtyFiles = append(d.dirtyFiles, n)
	}
}

// An entry is a name in a directory, which need not exist.
type entry struct {
	directory *inode
	name      string
}

// A directoryChange is a creation, a removal or a rename, which a power cut keeps or loses as a
// whole. It removes the entry from and makes the entry to refer to node. Either entry may be
// zero.
type directoryChange struct {
	sequence    uint64
	from, to    entry
	node        *inode
	description string
}

func (change directoryChange) applyTo(getEntries func(*inode) map[string]*inode) {
	if change.from.directory != nil {
		delete(getEntries(change.from.directory), change.from.name)
	}
	if change.to.directory != nil {
		getEntries(change.to.directory)[change.to.name] = change.node
	}
}

// changeDirectory applies change to the cache.
func (d *Disk) changeDirectory(change directoryChange) {
	d.changeCount++
	change.sequence = d.changeCount
	change.applyTo(func(directory *inode) map[string]*inode {
		directory.modTime = time.Now()
		return directory.entries
	})
	d.directoryChanges = append(d.directoryChanges, change)
}
