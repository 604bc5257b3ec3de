package storage

import (
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"syscall"

	"github.com/bartender/bartender/monitor/internal/history"
)

// HistoryFile is a history database that is opened again after a failure, and replaced
// whenever it is found corrupt. Its methods block, and any goroutine may call them.
type HistoryFile struct {
	path       string
	lock       func() error // locks the state file, which must precede any write
	quarantine func(path string, cause error) error

	mutex      sync.Mutex
	store      *history.Store // nil while the file is not open for writing
	corruptErr error          // set while a corrupt file has not been renamed
	closed     bool
	replaced   bool             // the file has been renamed since the last write
	configured map[string]int64 // the last Update.Configured, which a replacement needs too
}

// openStore returns the store, and first opens it for writing if necessary.
func (h *HistoryFile) openStore() (*history.Store, error) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	if h.closed {
		return nil, fs.ErrClosed
	}
	if h.store != nil {
		return h.store, nil
	}
	err := h.lock()
	if err != nil {
		return nil, err
	}
	if h.corruptErr == nil {
		h.store, err = history.Open(h.path, false)
		if !errors.Is(err, history.ErrCorrupt) {
			return h.store, err
		}
		h.corruptErr = err
	}
	if err := h.quarantine(h.path, h.corruptErr); err != nil {
		return nil, err
	}
	h.corruptErr, h.replaced = nil, true
	h.store, err = history.Open(h.path, false)
	return h.store, err
}

// discardIfCorrupt closes store if err is history.ErrCorrupt, so that openStore replaces its file. It reports whether err is.
func (h *HistoryFile) discardIfCorrupt(store *history.Store, err error) bool {
	if !errors.Is(err, history.ErrCorrupt) {
		return false
	}
	h.mutex.Lock()
	defer h.mutex.Unlock()
	if h.store == store {
		store.Close()
		h.store, h.corruptErr = nil, err
	}
	return true
}

// Write applies u. Calls must not overlap.
func (h *HistoryFile) Write(u history.Update) error {
	store, err := h.writeOnce(u)
	if store != nil && h.discardIfCorrupt(store, err) {
		_, err = h.writeOnce(u)
	}
	return err
}

func (h *HistoryFile) writeOnce(u history.Update) (*history.Store, error) {
	store, err := h.openStore()
	if err != nil {
		return nil, err
	}
	h.mutex.Lock()
	if u.Configured != nil {
		h.configured = u.Configured
	}
	replaced := h.replaced
	if replaced { // The earlier downtime is lost, so the earlier uptime must be unknown.
		u.Configured = make(map[string]int64, len(h.configured))
		for name := range h.configured {
			u.Configured[name] = u.Now
		}
	}
	h.replaced = false
	h.mutex.Unlock()
	err = store.Write(u)
	if err != nil && replaced {
		h.mutex.Lock()
		h.replaced = true
		h.mutex.Unlock()
	}
	return store, err
}

// QueryHistory returns the result of query on a view of h. If query or the database reports
// history.ErrCorrupt, it replaces the file and calls query again. A nil h is empty.
func QueryHistory[T any](h *HistoryFile, query func(history.View) (T, error)) (T, error) {
	if h == nil {
		return history.Read(nil, query)
	}
	store, err := h.openStore()
	if err == nil {
		result, readErr := history.Read(store, query)
		if !h.discardIfCorrupt(store, readErr) {
			return result, readErr
		}
		store, err = h.openStore()
	}
	switch {
	case err == nil:
		return history.Read(store, query)
	case errors.Is(err, fs.ErrClosed):
		return *new(T), err
	}
	// The disk is full or read-only, which Recorder reports.
	store, err = history.Open(h.path, true)
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENOTDIR) {
		return *new(T), fmt.Errorf("history: %w", err)
	}
	defer store.Close()
	return history.Read(store, query)
}

func (h *HistoryFile) close() {
	h.mutex.Lock()
	store := h.store
	h.store, h.closed = nil, true
	h.mutex.Unlock()
	store.Close()
}
