package disk

import (
	"io/fs"
	"os"
	"syscall"
	"time"

	"github.com/bartender/bartender/internal/sim/sched"
	"github.com/bartender/bartender/internal/sys"
)

// An fsync takes from minSyncLatency to maxSyncLatency or, with probability 1/slowSyncOdds, to
// maxSlowSyncLatency. Other calls take from minLatency to maxLatency.
const (
	minLatency         = 5 * time.Microsecond
	maxLatency         = 200 * time.Microsecond
	minSyncLatency     = 200 * time.Microsecond
	maxSyncLatency     = 5 * time.Millisecond
	maxSlowSyncLatency = 50 * time.Millisecond
	slowSyncOdds       = 16
)

// A fileSystem is the access of one process to a Disk.
type fileSystem struct {
	disk    *Disk
	process *sched.Process
}

// NewFileSystem returns the file system of the process p. After p is killed, its calls fail and
// have no effect.
func (d *Disk) NewFileSystem(p *sched.Process) sys.FileSystem { return fileSystem{d, p} }

// callAfter acquires the lock, blocks the calling task for the duration that latency returns, and
// calls fn unless the process has been killed.
func (s fileSystem) callAfter(latency func() time.Duration, fn func() error) error {
	s.disk.scheduler.Lock()
	defer s.disk.scheduler.Unlock()
	if !s.process.Killed() {
		s.process.SleepTask(latency)
	}
	if s.process.Killed() {
		return sched.ErrKilled
	}
	return fn()
}

// call is callAfter with the latency of a call other than fsync.
func (s fileSystem) call(fn func() error) error {
	return s.callAfter(func() time.Duration { return s.disk.scheduler.RandomDuration(minLatency, maxLatency) }, fn)
}

func (s fileSystem) OpenFile(name string, flag int, perm fs.FileMode) (sys.File, error) {
	f := &file{fileSystem: s, name: name, flag: flag}
	err := s.call(func() (err error) {
		if f.node, err = s.disk.open(name, flag, perm); err == nil {
			f.reportedErrorCount = f.node.syncErrorCount
		}
		return err
	})
	if err != nil {
		return nil, wrapError("open", name, err)
	}
	return f, nil
}

func (s fileSystem) Stat(name string) (info fs.FileInfo, err error) {
	err = s.call(func() error {
		n, err := s.disk.lookup(name)
		if err == nil {
			info = n.stat(name)
		}
		return err
	})
	return info, wrapError("stat", name, err)
}

func (s fileSystem) ReadDir(name string) (entries []fs.DirEntry, err error) {
	err = s.call(func() error {
		directory, err := s.disk.open(name, syscall.O_DIRECTORY, 0)
		if err != nil {
			return err
		}
		for _, entryName := range directory.sortedNames() {
			entries = append(entries, fs.FileInfoToDirEntry(directory.entries[entryName].stat(entryName)))
		}
		return nil
	})
	return entries, wrapError("open", name, err)
}

func (s fileSystem) MkdirAll(name string, perm fs.FileMode) error {
	return s.call(func() error { return s.disk.mkdirAll(name, perm) })
}

func (s fileSystem) Rename(oldName, newName string) error {
	err := s.call(func() error { return s.disk.rename(oldName, newName) })
	if err != nil {
		return &os.LinkError{Op: "rename", Old: oldName, New: newName, Err: err}
	}
	return nil
}

func (s fileSystem) Remove(name string) error {
	return wrapError("remove", name, s.call(func() error { return s.disk.remove(name) }))
}

func (s fileSystem) RealPath(name string) (string, fs.FileInfo, error) {
	info, err := s.Stat(name)
	return cleanPath(name), info, err
}
