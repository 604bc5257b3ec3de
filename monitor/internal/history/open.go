package history

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime/debug"
	"strconv"
	"sync"
	"syscall"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

// Errors of a Store. After ErrCorrupt, all its methods but Close return that error.
var (
	ErrNewerFormat = errors.New("written by a newer release")
	ErrCorrupt     = errors.New("damaged")
)

// Store is an open history. Its methods block, and any goroutine may call them.
type Store struct {
	db *bolt.DB

	verifyMutex sync.Mutex
	verified    bool // verifyPages has succeeded

	corruptOnce sync.Once
	corrupt     chan struct{} // closed when corruptErr is set
	corruptErr  error
}

// recoverCorruption calls fn, and converts a panic or memory fault, which is how bbolt reports a corrupt page, to ErrCorrupt.
func recoverCorruption(fn func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		v := recover()
		if _, isMemoryFault := v.(interface{ Addr() uintptr }); isMemoryFault {
			v = "a page is beyond the end of the file, or cannot be read"
		}
		if v != nil {
			err = fmt.Errorf("%w: %v", ErrCorrupt, v)
		}
	}()
	return fn()
}

// Open opens the file at path. It creates a missing or empty file unless readOnly is true.
// It checks only the format version, so that its duration does not depend on the file's size.
func Open(path string, readOnly bool) (*Store, error) {
	info, err := os.Stat(path)
	isNew := errors.Is(err, fs.ErrNotExist) || err == nil && info.Size() == 0
	if isNew && readOnly {
		return nil, &fs.PathError{Op: "open", Path: path, Err: syscall.ENOENT}
	}
	s := &Store{corrupt: make(chan struct{})}
	err = recoverCorruption(func() (err error) {
		s.db, err = bolt.Open(path, 0o600, &bolt.Options{Timeout: time.Second, ReadOnly: readOnly})
		if err != nil {
			return classifyOpenError(err)
		}
		var hasSchema bool
		err = s.db.View(func(tx *bolt.Tx) error {
			firstBucket, _ := tx.Cursor().First()
			hasSchema = firstBucket != nil
			return checkVersion(tx)
		})
		if !hasSchema && !readOnly {
			return s.db.Update(initializeSchema)
		}
		return err
	})
	if err == nil {
		return s, nil
	}
	s.recordCorruption(err)
	s.Close()
	if isNew {
		os.Remove(path) // A full disk leaves a partial file, which the next call would take for a damaged one.
	}
	return nil, err
}

// classifyOpenError wraps err in ErrCorrupt, unless it is a system call error or a lock timeout.
func classifyOpenError(err error) error {
	_, isSyscallError := errors.AsType[syscall.Errno](err)
	if isSyscallError || errors.Is(err, bolterrors.ErrTimeout) {
		return err
	}
	return fmt.Errorf("%w: %w", ErrCorrupt, err)
}

func initializeSchema(tx *bolt.Tx) error {
	for _, name := range allBuckets {
		if _, err := tx.CreateBucket(name); err != nil {
			return err
		}
	}
	return tx.Bucket(metaBucket).Put(versionKey, []byte(strconv.Itoa(formatVersion)))
}

func checkVersion(tx *bolt.Tx) error {
	var fileVersion int
	if meta := tx.Bucket(metaBucket); meta != nil {
		fileVersion, _ = strconv.Atoi(string(meta.Get(versionKey)))
	}
	switch {
	case fileVersion > formatVersion:
		return fmt.Errorf("%w: format %d, but the latest supported format is %d", ErrNewerFormat, fileVersion, formatVersion)
	case fileVersion < 1:
		return fmt.Errorf("%w: no format version", ErrCorrupt)
	}
	return nil
}

// recordCorruption makes s unusable if err is ErrCorrupt.
func (s *Store) recordCorruption(err error) {
	if errors.Is(err, ErrCorrupt) {
		s.corruptOnce.Do(func() {
			s.corruptErr = err
			close(s.corrupt)
		})
	}
}

// verifyOnce calls verifyPages, unless that has already succeeded.
func (s *Store) verifyOnce() error {
	s.verifyMutex.Lock()
	defer s.verifyMutex.Unlock()
	if s.verified {
		return nil
	}
	err := s.db.View(verifyPages)
	s.verified = err == nil
	return err
}

// runGuarded calls fn on a new goroutine, and waits until it returns or any call finds s corrupt.
// A panic in bbolt can leave its locks held, after which every other call of it blocks forever.
func (s *Store) runGuarded(fn func() error) error {
	select {
	case <-s.corrupt:
		return s.corruptErr
	default:
	}
	result := make(chan error, 1)
	go func() {
		err := recoverCorruption(fn)
		s.recordCorruption(err)
		result <- err
	}()
	select {
	case err := <-result:
		return err
	case <-s.corrupt:
		return s.corruptErr
	}
}

// runVerified is like runGuarded, but first verifies the file's pages once.
func (s *Store) runVerified(fn func() error) error {
	return s.runGuarded(func() error {
		if err := s.verifyOnce(); err != nil {
			return err
		}
		return fn()
	})
}

// Close releases the file. It waits for other calls, unless s is corrupt. It does nothing if s is nil.
func (s *Store) Close() {
	if s == nil || s.db == nil {
		return
	}
	// Errors are ignored, because every write has been synced.
	if errors.Is(s.runGuarded(s.db.Close), ErrCorrupt) {
		go recoverCorruption(s.db.Close)
	}
}
