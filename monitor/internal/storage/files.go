// Package storage persists the monitor's state file and history. [Files] does the
// blocking I/O. [Saver] and [Recorder] schedule it from the loop. The caller
// supplies the types of the state and of an incident record.
package storage

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/bartender/bartender/monitor/internal/history"
)

// ErrLocked means that another process, or another Files, has locked the state file.
var ErrLocked = errors.New("in use by another monitor")

// closeTimeout bounds the last write of the history. The state file has the same records, so none is lost.
const closeTimeout = 10 * time.Second

// Files is a state file with content of type S, and its history database. Its methods block.
//
// It opens even if nothing can be created or written, because the monitor must be able to report
// a full disk. Each write first repeats the steps that have failed so far, such as locking.
type Files[S any] struct {
	History *HistoryFile

	statePath      string
	unreadStateErr error // why Open could not read the state file; set until prepareSave has renamed that
	onFault        func(string)
	faults         atomic.Pointer[[]string]

	mutex    sync.Mutex // guards lockFile, and updates of faults
	lockFile *os.File   // nil until the lock is acquired
}

// resolveSymlinks resolves path if it exists, so that all names of a state file share one lock and one history.
func resolveSymlinks(path string) string {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		return target
	}
	return path
}

// HistoryPath returns the path of the history database for statePath.
func HistoryPath(statePath string) string { return resolveSymlinks(statePath) + ".history" }

// Open locks and reads the state file at path, and opens its history. Whenever either file is
// found corrupt, it is renamed and replaced by an empty one, and onFault is called on any goroutine.
func Open[S any](path string, decode func([]byte) (S, error), onFault func(string)) (_ *Files[S], state S, err error) {
	path, err = filepath.Abs(resolveSymlinks(path))
	if err != nil {
		return nil, state, err
	}
	info, statErr := os.Stat(path)
	if statErr == nil && !info.Mode().IsRegular() {
		return nil, state, errors.New("not a regular file")
	}
	f := &Files[S]{statePath: path, onFault: onFault}
	f.faults.Store(new([]string))
	f.History = &HistoryFile{path: HistoryPath(path), lock: f.ensureLocked,
		quarantine: func(path string, cause error) error { return f.quarantineFile("history", path, cause) }}
	switch err := f.ensureLocked(); {
	case errors.Is(err, ErrLocked):
		return nil, state, err
	case err != nil && statErr != nil:
		// A missing directory is not created, because it may be on a volume that is not mounted yet.
		f.unreadStateErr = fmt.Errorf("not accessible at start: %w", statErr)
		return f, state, nil
	}
	state, err = ReadState(path, decode)
	if errors.Is(err, history.ErrCorrupt) {
		f.unreadStateErr, err = err, nil
		f.prepareSave() // Save repeats this, and reports the error.
	}
	if err == nil {
		if _, historyErr := f.History.openStore(); errors.Is(historyErr, history.ErrNewerFormat) {
			err = fmt.Errorf("history file %s: %w", f.History.path, historyErr)
		}
	}
	if err != nil {
		f.Close(func() error { return nil })
		return nil, state, err
	}
	return f, state, nil
}

// ensureLocked acquires the lock, unless f has it. The lock is a separate file, because Save replaces the state file's inode.
func (f *Files[S]) ensureLocked() error {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	if f.lockFile != nil {
		return nil
	}
	file, err := os.OpenFile(f.statePath+".lock", os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		var readErr error
		if file, readErr = os.Open(f.statePath + ".lock"); readErr != nil { // flock also works on a read-only file system.
			return err
		}
	}
	if err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		file.Close()
		if err == syscall.EWOULDBLOCK {
			return ErrLocked
		}
		return os.NewSyscallError("flock", err)
	}
	f.lockFile = file
	return nil
}

// Close calls flushHistory, closes the history and releases the lock. It waits at most closeTimeout for the history.
func (f *Files[S]) Close(flushHistory func() error) (err error) {
	result := make(chan error, 1)
	go func() {
		err := flushHistory()
		f.History.close()
		result <- err
	}()
	select {
	case err = <-result:
	case <-time.After(closeTimeout):
		err = fmt.Errorf("timed out after %v", closeTimeout)
	}
	f.mutex.Lock()
	defer f.mutex.Unlock()
	if f.lockFile != nil {
		// Unlock explicitly, because a child process shares the lock between fork and exec.
		syscall.Flock(int(f.lockFile.Fd()), syscall.LOCK_UN)
		f.lockFile.Close()
	}
	return err
}

// ListFaults returns one message for each corrupt file that was renamed. It does not block, and the caller must not modify the result.
func (f *Files[S]) ListFaults() []string { return *f.faults.Load() }

// ReadState reads a state file without locking it. A missing file gives the zero S.
// An error of decode other than history.ErrNewerFormat is wrapped in history.ErrCorrupt.
func ReadState[S any](path string, decode func([]byte) (S, error)) (state S, err error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return state, nil
	}
	if err != nil {
		return state, err
	}
	state, err = decode(data)
	if err != nil && !errors.Is(err, history.ErrNewerFormat) {
		err = fmt.Errorf("%w: %w", history.ErrCorrupt, err)
	}
	return state, err
}

// quarantineFile renames the file at path, if there is one, and adds a fault with cause.
func (f *Files[S]) quarantineFile(description, path string, cause error) error {
	newPath := path + ".damaged-" + time.Now().UTC().Format("20060102T150405.000000")
	if err := os.Rename(path, newPath); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return fmt.Errorf("the %s is %v, and cannot be renamed: %w", description, cause, err)
	}
	fault := fmt.Sprintf("the %s was %v. It is kept as %s", description, cause, newPath)
	f.mutex.Lock()
	f.faults.Store(new(append(slices.Clip(f.ListFaults()), fault)))
	f.mutex.Unlock()
	f.onFault(fault)
	return nil
}

// prepareSave acquires the lock and renames a state file that Open could not read, if that has not been done.
func (f *Files[S]) prepareSave() error {
	if err := f.ensureLocked(); err != nil || f.unreadStateErr == nil {
		return err
	}
	err := f.quarantineFile("state file", f.statePath, f.unreadStateErr)
	if err == nil {
		f.unreadStateErr = nil
	}
	return err
}

// Save replaces the state file atomically and durably.
func (f *Files[S]) Save(state S) error {
	if err := f.prepareSave(); err != nil {
		return err
	}
	tempPath := f.statePath + ".new"
	os.Remove(tempPath) // It may exist after a crash. If removal fails, OpenFile reports an error.
	file, err := os.OpenFile(tempPath, os.O_CREATE|os.O_EXCL|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	if err := errors.Join(json.NewEncoder(file).Encode(state), file.Sync(), file.Close()); err != nil {
		os.Remove(tempPath) // On a full disk, the history may need its blocks.
		return err
	}
	if err := os.Rename(tempPath, f.statePath); err != nil {
		return err
	}
	directory, err := os.Open(filepath.Dir(f.statePath))
	if err != nil {
		return err
	}
	return errors.Join(directory.Sync(), directory.Close())
}
