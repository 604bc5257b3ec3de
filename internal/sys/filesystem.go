package sys

import (
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// A FileSystem makes the system calls of package fiberfs. Its methods have the results and the
// errors of the functions of package os. They block, so they are called from tasks.
type FileSystem interface {
	OpenFile(name string, flag int, perm fs.FileMode) (File, error)
	Stat(name string) (fs.FileInfo, error)
	ReadDir(name string) ([]fs.DirEntry, error)
	MkdirAll(name string, perm fs.FileMode) error
	Rename(oldName, newName string) error
	Remove(name string) error
	// RealPath returns the absolute path of the existing file name, without symbolic links, and
	// the description of that file.
	RealPath(name string) (string, fs.FileInfo, error)
}

// A File is an open file of a FileSystem. Its methods are those of os.File, except for
// ReadCached.
type File interface {
	io.ReadWriteSeeker
	io.ReaderAt
	io.WriterAt
	Truncate(size int64) error
	Stat() (fs.FileInfo, error)
	Sync() error
	// Close may be called while another method is blocked.
	Close() error
	// ReadCached reads as much of p as it can without blocking, so a loop may call it. offset
	// may be CurrentOffset. It reports neither errors nor EOF: it returns a short count. Calls
	// must not overlap.
	ReadCached(p []byte, offset int64) int
}

// CurrentOffset makes File.ReadCached use and advance the file's offset, as Read does.
const CurrentOffset = -1

// OSFileSystem is the FileSystem that makes real system calls.
type OSFileSystem struct{}

type osFile struct {
	*os.File
	*cacheReader
}

// OpenFile implements FileSystem.
func (OSFileSystem) OpenFile(name string, flag int, perm fs.FileMode) (File, error) {
	f, err := os.OpenFile(name, flag, perm)
	if err != nil {
		return nil, err
	}
	return osFile{f, newCacheReader(f, flag)}, nil
}

// Stat implements FileSystem.
func (OSFileSystem) Stat(name string) (fs.FileInfo, error) { return os.Stat(name) }

// ReadDir implements FileSystem.
func (OSFileSystem) ReadDir(name string) ([]fs.DirEntry, error) { return os.ReadDir(name) }

// MkdirAll implements FileSystem.
func (OSFileSystem) MkdirAll(name string, perm fs.FileMode) error { return os.MkdirAll(name, perm) }

// Rename implements FileSystem.
func (OSFileSystem) Rename(oldName, newName string) error { return os.Rename(oldName, newName) }

// Remove implements FileSystem.
func (OSFileSystem) Remove(name string) error { return os.Remove(name) }

// RealPath implements FileSystem.
func (OSFileSystem) RealPath(name string) (string, fs.FileInfo, error) {
	info, err := os.Stat(name)
	if err != nil {
		return "", nil, err
	}
	if !filepath.IsAbs(name) {
		workingDirectory, err := os.Getwd()
		if err != nil {
			return "", nil, err
		}
		name = workingDirectory + "/" + name // filepath.Abs would resolve ".." before symbolic links
	}
	path, err := filepath.EvalSymlinks(name)
	return path, info, err
}
