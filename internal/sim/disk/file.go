package disk

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"syscall"
	"time"

	"github.com/bartender/bartender/internal/sys"
)

// These have the text of the unexported errors of package os.
var (
	errNegativeOffset      = errors.New("negative offset")
	errWriteAtInAppendMode = errors.New("os: invalid use of WriteAt on file opened with O_APPEND")
)

// A file is an open inode. It implements sys.File.
type file struct {
	fileSystem fileSystem
	node       *inode
	name       string
	flag       int
	offset     int64

	reportedErrorCount int // node.syncErrorCount at the open or the latest fsync
}

func (f *file) isWritable() bool { return f.flag&(os.O_WRONLY|os.O_RDWR) != 0 }

func (f *file) call(op string, fn func() error) error {
	return wrapError(op, f.name, f.fileSystem.call(fn))
}

// readNow copies from the cache. offset may be sys.CurrentOffset.
func (f *file) readNow(p []byte, offset int64) (n int, err error) {
	switch {
	case len(p) == 0:
		return 0, nil
	case f.flag&os.O_WRONLY != 0:
		return 0, syscall.EBADF
	case f.node.isDir():
		return 0, syscall.EISDIR
	case offset == sys.CurrentOffset:
		offset = f.offset
		defer func() { f.offset += int64(n) }()
	}
	return copy(p, f.node.data[min(offset, int64(len(f.node.data))):]), nil
}

func (f *file) read(p []byte, offset int64) (n int, err error) {
	err = f.call("read", func() (err error) {
		n, err = f.readNow(p, offset)
		return err
	})
	return n, err
}

// ReadCached misses the cache in half of its calls, so that a read may or may not yield.
func (f *file) ReadCached(p []byte, offset int64) (n int) {
	s := f.fileSystem.disk.scheduler
	s.Lock()
	defer s.Unlock()
	if !f.fileSystem.process.Killed() && s.OneIn(2) {
		n, _ = f.readNow(p, offset)
	}
	return n
}

func (f *file) Read(p []byte) (int, error) {
	n, err := f.read(p, sys.CurrentOffset)
	if err == nil && n == 0 && len(p) > 0 {
		err = io.EOF
	}
	return n, err
}

func (f *file) ReadAt(p []byte, offset int64) (int, error) {
	if offset < 0 {
		return 0, wrapError("readat", f.name, errNegativeOffset)
	}
	n, err := f.read(p, offset)
	if err == nil && n < len(p) {
		err = io.EOF
	}
	return n, err
}

// writeNow writes to the cache. If the Disk has an error, it writes a random prefix of p.
func (f *file) writeNow(p []byte, offset int64) (n int, err error) {
	d := f.fileSystem.disk
	switch {
	case !f.isWritable():
		return 0, syscall.EBADF
	case len(p) == 0:
		return 0, nil
	case offset > maxFileSize-int64(len(p)):
		return 0, syscall.EFBIG
	case d.Err != 0 && d.scheduler.OneIn(2): // otherwise the error is left for the fsync
		p, err = p[:d.scheduler.Rand.IntN(len(p))], d.Err
		d.recordEvent("fails to write", cleanPath(f.name)+": "+err.Error())
	}
	if len(p) > 0 {
		d.changeFile(f.node, int(offset), bytes.Clone(p))
	}
	if f.flag&os.O_SYNC != 0 && err == nil {
		err = f.syncNow(d.changeCount)
	}
	return len(p), err
}

func (f *file) Write(p []byte) (n int, err error) {
	err = f.call("write", func() (err error) {
		offset := f.offset
		if f.flag&os.O_APPEND != 0 {
			offset = int64(len(f.node.data))
		}
		n, err = f.writeNow(p, offset)
		if n > 0 {
			f.offset = offset + int64(n)
		}
		return err
	})
	return n, err
}

func (f *file) WriteAt(p []byte, offset int64) (n int, err error) {
	switch {
	case f.flag&os.O_APPEND != 0:
		return 0, errWriteAtInAppendMode
	case offset < 0:
		return 0, wrapError("writeat", f.name, errNegativeOffset)
	case len(p) == 0:
		return 0, nil
	}
	err = f.call("write", func() (err error) {
		n, err = f.writeNow(p, offset)
		return err
	})
	return n, err
}

func (f *file) Seek(offset int64, whence int) (int64, error) {
	err := f.call("seek", func() error {
		switch whence {
		case io.SeekStart:
		case io.SeekCurrent:
			offset += f.offset
		case io.SeekEnd:
			offset += int64(len(f.node.data))
		default:
			return syscall.EINVAL
		}
		if offset < 0 {
			return syscall.EINVAL
		}
		f.offset = offset
		return nil
	})
	if err != nil {
		return 0, err
	}
	return offset, nil
}

func (f *file) Truncate(size int64) error {
	return f.call("truncate", func() error {
		switch {
		case size < 0 || !f.isWritable():
			return syscall.EINVAL
		case size > maxFileSize:
			return syscall.EFBIG
		}
		f.fileSystem.disk.changeFile(f.node, int(size), nil)
		return nil
	})
}

func (f *file) Stat() (info fs.FileInfo, err error) {
	err = f.call("stat", func() error {
		info = f.node.stat(f.name)
		return nil
	})
	return info, err
}

// Sync covers the changes that were made before it began, and takes effect when it ends.
func (f *file) Sync() error {
	d := f.fileSystem.disk
	var lastSequence uint64
	beginSync := func() time.Duration {
		lastSequence = d.changeCount
		limit := maxSyncLatency
		if d.scheduler.OneIn(slowSyncOdds) {
			limit = maxSlowSyncLatency
		}
		d.AtSync.reach()
		return d.scheduler.RandomDuration(minSyncLatency, limit)
	}
	return wrapError("sync", f.name, f.fileSystem.callAfter(beginSync, func() error { return f.syncNow(lastSequence) }))
}

// syncNow also fails, as on Linux, if the fsync of another open file of the inode has failed since
// that of f: it may have dropped the writes of f.
func (f *file) syncNow(lastSequence uint64) (err error) {
	d := f.fileSystem.disk
	switch {
	case d.Err != 0:
		d.failSync(f.node)
		err = d.Err
	case f.reportedErrorCount != f.node.syncErrorCount:
		err = f.node.syncErr
	default:
		d.syncInode(f.node, lastSequence)
		d.recordEvent("syncs", cleanPath(f.name))
		return nil
	}
	f.reportedErrorCount = f.node.syncErrorCount
	d.recordEvent("fails to sync", cleanPath(f.name)+": "+err.Error())
	return err
}

// Close does not block, because a closing Context calls it on its loop.
func (f *file) Close() error { return nil }
