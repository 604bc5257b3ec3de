package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberfs"
)

// openStore returns the store whose log is in directory, and creates both if they do not exist.
func openStore(loop *bartender.Context, directory string) (*store, error) {
	if err := fiberfs.MkdirAll(loop, directory, 0o700); err != nil {
		return nil, err
	}
	name := filepath.Join(directory, "kv.log")
	content, err := fiberfs.ReadFile(loop, name)
	if errors.Is(err, fs.ErrNotExist) {
		content = []byte(fileHeader)
		err = fiberfs.ReplaceFile(loop, name, content, 0o600)
	}
	if err != nil {
		return nil, err
	}
	s, deadlines := newStore(loop), map[string]int64{}
	lastStart, lastEnd, err := parseLog(content, func(r record) error { return errors.Join(s.replayRecord(r, deadlines), loop.Checkpoint()) })
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	if lastEnd < len(content) {
		loop.Logger().Warn("dropping an incomplete write at the end of the log", "file", name, "bytes", len(content)-lastEnd)
	}
	file, err := reopenLog(loop, name, int64(lastStart), content[lastStart:lastEnd])
	if err != nil {
		return nil, err
	}
	s.log = newCommitLog(loop, name, logFile{file, int64(lastEnd)})
	for _, key := range slices.Sorted(maps.Keys(s.entries)) { // sorted, so that a simulation is deterministic
		e := s.entries[key]
		s.log.trackEntry(key, e)
		e.logState.deadline = deadlines[key]
		if e.logState.deadline == 0 {
			continue
		}
		if ttl := time.UnixMilli(e.logState.deadline).Sub(loop.Now()); ttl > 0 {
			s.setExpiryAlarm([]byte(key), e, ttl)
		} else {
			s.removeEntry([]byte(key), e)
		}
	}
	return s, nil
}

// reopenLog opens the log for appending after lastFrame, which is at offset. It writes that frame
// again and syncs it: the previous process may have been killed before its fsync, and after a
// failed fsync the kernel can cache data that it will never write.
func reopenLog(loop *bartender.Context, name string, offset int64, lastFrame []byte) (*fiberfs.File, error) {
	_ = fiberfs.Remove(loop, name+compactionSuffix)
	file, err := fiberfs.OpenFile(loop, name, os.O_WRONLY|os.O_CREATE, 0o600) // with O_CREATE, Sync also syncs the directory
	if err != nil {
		return nil, err
	}
	if _, err := file.Seek(offset, io.SeekStart); err != nil {
		return nil, err
	}
	return file, cmp.Or(file.Queue(lastFrame), file.Truncate(offset+int64(len(lastFrame))), file.Sync())
}

// replayRecord applies r to s, which has no log yet. It stores the deadlines in deadlines, because
// a key must not expire before the later records have been applied.
func (s *store) replayRecord(r record, deadlines map[string]int64) error {
	switch e := s.entries[string(r.key)]; {
	case r.kind == recordSet:
		s.getOrCreateEntry(r.key).setValue(r.value)
	case r.kind == recordPush:
		e = s.getOrCreateEntry(r.key)
		e.items = append(e.items, bytes.Clone(r.value))
		return nil
	case r.kind == recordPop && e != nil && len(e.items) > 1:
		e.removeHead()
		return nil
	case r.kind == recordDelete:
		delete(s.entries, string(r.key))
	case r.kind != recordExpire || e == nil:
		return fmt.Errorf("a record of kind %q is invalid for key %.64q", r.kind, r.key)
	}
	if r.deadline == 0 {
		delete(deadlines, string(r.key))
	} else {
		deadlines[string(r.key)] = r.deadline
	}
	return nil
}

// lockDirectory creates directory, and locks it against other processes until unlock is called
// or this process ends. It blocks, so it is called before the loop starts.
func lockDirectory(directory string) (unlock func() error, err error) {
	if err := os.MkdirAll(directory, 0o700); err != nil {
		return nil, err
	}
	file, err := os.Open(directory)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		return nil, errors.Join(fmt.Errorf("cannot lock %s, which another process may be using: %w", directory, err), file.Close())
	}
	return file.Close, nil
}
