package faults

import (
	"io"
	"io/fs"
	"syscall"

	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/sys"
)

// A FileFault is called before each operation on the open file name. op is "read", "write",
// "truncate", "sync" or "close", and n is the size of a read or write. It returns the count that
// a write transfers, and a non-zero errno for the operation to fail with after that. It runs on
// a task's goroutine, so it may block to delay the operation.
type FileFault func(op, name string, n int) (int, syscall.Errno)

// WithFileFault returns the option that applies f to the files of a Context, and makes every
// read miss the cache. It must follow any option that replaces the file system.
func WithFileFault(f FileFault) func(*config.Config) {
	return func(c *config.Config) { c.FileSystem = faultFileSystem{c.FileSystem, f} }
}

type faultFileSystem struct {
	sys.FileSystem
	fault FileFault
}

func (s faultFileSystem) OpenFile(name string, flag int, perm fs.FileMode) (sys.File, error) {
	file, err := s.FileSystem.OpenFile(name, flag, perm)
	if err != nil {
		return nil, err
	}
	return faultFile{file, name, s.fault}, nil
}

type faultFile struct {
	sys.File
	name  string
	fault FileFault
}

func (f faultFile) callFault(op string, n int) (int, error) {
	allowedCount, errno := f.fault(op, f.name, n)
	if errno != 0 {
		return allowedCount, &fs.PathError{Op: op, Path: f.name, Err: errno}
	}
	return allowedCount, nil
}

func (f faultFile) ReadCached([]byte, int64) int { return 0 }

func (f faultFile) Read(p []byte) (int, error) {
	if _, err := f.callFault("read", len(p)); err != nil {
		return 0, err
	}
	return f.File.Read(p)
}

func (f faultFile) ReadAt(p []byte, offset int64) (int, error) {
	if _, err := f.callFault("read", len(p)); err != nil {
		return 0, err
	}
	return f.File.ReadAt(p, offset)
}

func (f faultFile) Write(p []byte) (int, error) { return f.writeWithFault(p, f.File.Write) }

func (f faultFile) WriteAt(p []byte, offset int64) (int, error) {
	return f.writeWithFault(p, func(p []byte) (int, error) { return f.File.WriteAt(p, offset) })
}

func (f faultFile) writeWithFault(p []byte, write func([]byte) (int, error)) (int, error) {
	allowedCount, injected := f.callFault("write", len(p))
	n, err := write(p[:allowedCount])
	switch {
	case err != nil:
		return n, err
	case injected == nil && n < len(p):
		return n, io.ErrShortWrite
	}
	return n, injected
}

func (f faultFile) Truncate(size int64) error {
	if _, err := f.callFault("truncate", 0); err != nil {
		return err
	}
	return f.File.Truncate(size)
}

func (f faultFile) Sync() error {
	if _, err := f.callFault("sync", 0); err != nil {
		return err
	}
	return f.File.Sync()
}

// Close closes the file even if it fails, as close(2) does.
func (f faultFile) Close() error {
	_, injected := f.callFault("close", 0)
	if err := f.File.Close(); err != nil {
		return err
	}
	return injected
}
