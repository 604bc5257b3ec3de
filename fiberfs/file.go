package fiberfs

import (
	"cmp"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/list"
	"github.com/bartender/bartender/internal/sys"
)

// maxCachedRead is the size of the largest read that is attempted on the loop. Copying that much
// takes about 0.1 ms, beside which the cost of a task is small.
const maxCachedRead = 1 << 20

// A File is an open file that the fibers of one Context may share. Its operations take effect
// one at a time, in the order of the calls.
//
// After a write or an fsync has failed, every later write, Flush, Sync and Close returns that
// error, because the kernel may have dropped the data.
//
// Closing the Context writes what is queued, and closes the File.
type File struct {
	loop    *bartender.Context
	name    string
	flag    int
	file    sys.File
	release list.Link[func() error] // in Config.OpenFiles until file is closed

	operations  list.List[*operation] // the first is running
	uncontended operation             // reused by the calls that find operations empty
	queuedBytes int                   // the size of the data of the batches in operations
	closed      bool                  // Close has been called
	writeErr    error                 // from the first write or fsync that failed
	errReturned bool                  // a caller has received writeErr

	// directory, if not nil, is synced and closed after the first fsync of file. It is kept open,
	// because its name may change before that.
	directory sys.File
}

// OpenFile is os.OpenFile. With os.O_CREATE, the first Sync also syncs the file's directory. It
// does so even if the file existed, since its creator may have been killed before a Sync.
// Can wait.
func OpenFile(c *bartender.Context, name string, flag int, perm fs.FileMode) (*File, error) {
	f := &File{loop: c, name: name, flag: flag}
	err := callOnPath(c, "open", name, func(fileSystem sys.FileSystem) (err error) {
		f.file, err = fileSystem.OpenFile(name, flag, perm)
		if err != nil || flag&os.O_CREATE == 0 {
			return err
		}
		f.directory, err = openDirectory(fileSystem, filepath.Dir(resolvePath(fileSystem, name)))
		if err = ignoreUnsyncable(err); err != nil {
			_ = f.file.Close()
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	f.release.Value = f.closeWithContext
	config.Of(c).OpenFiles.Push(&f.release)
	return f, nil
}

// Name returns the name that was passed to OpenFile. Any goroutine.
func (f *File) Name() string { return f.name }

// Read is os.File.Read. Can wait.
func (f *File) Read(p []byte) (int, error) {
	cachedCount, n, err := f.read(p, sys.CurrentOffset)
	if cachedCount > 0 {
		err = nil // the next call reports it
	}
	return n, err
}

// ReadAt is os.File.ReadAt. Can wait.
func (f *File) ReadAt(p []byte, offset int64) (int, error) {
	if offset < 0 {
		return runOperation(f, "read", func() (int, error) { return f.file.ReadAt(p, offset) })
	}
	_, n, err := f.read(p, offset)
	return n, err
}

// read copies what the kernel has cached on the loop, and reads the rest of p in a task. n
// includes cachedCount.
func (f *File) read(p []byte, offset int64) (cachedCount, n int, err error) {
	op, err := f.beginOperation("read")
	if err != nil {
		return 0, 0, err
	}
	defer f.endOperation(op)
	if err := f.loop.Checkpoint(); err != nil {
		return 0, 0, f.wrapError("read", err)
	}
	if len(p) > 0 && len(p) <= maxCachedRead {
		cachedCount = f.file.ReadCached(p, offset)
		if cachedCount == len(p) {
			return cachedCount, cachedCount, nil
		}
	}
	remainder, remainderOffset := p[cachedCount:], offset+int64(cachedCount)
	n, err = offloadOnPath(f.loop, "read", f.name, func() (int, error) {
		if offset == sys.CurrentOffset {
			return f.file.Read(remainder)
		}
		return f.file.ReadAt(remainder, remainderOffset)
	})
	return cachedCount, cachedCount + n, err
}

// Write is os.File.Write. Each call takes a task and a system call, so Queue is faster for small
// writes. Can wait.
func (f *File) Write(p []byte) (int, error) {
	return f.runWrite("write", true, func() (int, error) { return f.file.Write(p) })
}

// WriteAt is os.File.WriteAt. Can wait.
func (f *File) WriteAt(p []byte, offset int64) (int, error) {
	return f.runWrite("write", offset >= 0 && f.flag&os.O_APPEND == 0, func() (int, error) { return f.file.WriteAt(p, offset) })
}

// Truncate is os.File.Truncate. It counts as a write. Can wait.
func (f *File) Truncate(size int64) error {
	_, err := f.runWrite("truncate", size >= 0, func() (int, error) { return 0, f.file.Truncate(size) })
	return err
}

// runWrite runs write as an operation, and records its failure in f.writeErr. An invalid call
// fails without changing the file, so its error is not recorded.
func (f *File) runWrite(opName string, hasValidArguments bool, write func() (int, error)) (int, error) {
	op, err := f.beginOperation(opName)
	if err != nil {
		return 0, err
	}
	defer f.endOperation(op)
	if f.writeErr != nil {
		return 0, f.returnWriteError()
	}
	n, err, startErr := offload(f.loop, write)
	if err != nil && hasValidArguments && f.isWritable() {
		f.writeErr, f.errReturned = err, true
	}
	return n, cmp.Or(err, f.wrapError(opName, startErr))
}

func (f *File) isWritable() bool { return f.flag&(os.O_WRONLY|os.O_RDWR) != 0 }

func (f *File) returnWriteError() error {
	f.errReturned = f.writeErr != nil
	return f.writeErr
}

// Seek is os.File.Seek. Can wait.
func (f *File) Seek(offset int64, whence int) (int64, error) {
	return runOperation(f, "seek", func() (int64, error) { return f.file.Seek(offset, whence) })
}

// Stat is os.File.Stat. Can wait.
func (f *File) Stat() (fs.FileInfo, error) { return runOperation(f, "stat", f.file.Stat) }

// Close waits for the earlier operations and the queued data, closes the file, and returns the
// error of any failed write. It does not sync. It also works in a cancelled fiber. Can wait.
func (f *File) Close() error {
	if err := f.checkOpenInFiber(); err != nil {
		return f.wrapError("close", err)
	}
	f.closed = true
	b := f.getPendingBatch()
	b.closesFile = true
	err := f.loop.Shield(func() error { return f.waitForBatch("close", b) })
	return cmp.Or(err, b.closeErr)
}

// closeWithContext closes f after its Context has closed. It returns an error if data was lost
// and no caller has been told.
func (f *File) closeWithContext() error {
	config.Of(f.loop).OpenFiles.Remove(&f.release)
	f.closed = true
	closeErr := f.file.Close()
	if f.directory != nil {
		_ = f.directory.Close()
	}
	switch {
	case f.errReturned:
		return nil
	case f.queuedBytes > 0:
		return cmp.Or(f.writeErr, f.wrapError("write", errDropped))
	}
	return cmp.Or(f.writeErr, closeErr)
}

// checkOpenInFiber returns an error unless f is open and the caller is a fiber of f.loop. It
// never yields.
func (f *File) checkOpenInFiber() error {
	switch {
	case !f.loop.OnLoop() || f.loop.Waker() == bartender.Waker{}:
		return f.loop.Park() // outside a fiber it fails immediately, with the cause
	case f.closed:
		return os.ErrClosed
	}
	return nil
}

// checkCall is checkOpenInFiber that also fails in a cancelled fiber, and wraps its error.
func (f *File) checkCall(opName string) error {
	err := f.checkOpenInFiber()
	if err == nil {
		err = f.loop.Err()
	}
	return f.wrapError(opName, err)
}

func (f *File) wrapError(opName string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: opName, Path: f.name, Err: err}
}
