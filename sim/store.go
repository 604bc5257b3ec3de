package sim

import (
	"bytes"
	"maps"
	"runtime/debug"
	"slices"
)

// A Store is a map that survives a crash. Each write is atomic and immediately durable. Writes
// from a crashed process are ignored, so a deferred save is lost, as in a real crash. The test may
// read and write it at any time.
type Store struct {
	host   *Host
	values map[string][]byte
	owner  *process // the process that called Host.Store, or nil
}

// Store returns the host's always-durable storage. A function that time.AfterFunc runs belongs to
// no process, so it must use a Store that its process has obtained beforehand.
func (h *Host) Store() *Store {
	h.world.scheduler.Lock()
	defer h.world.scheduler.Unlock()
	owner, _ := h.world.findCallingProcess()
	return &Store{host: h, values: h.storeValues, owner: owner}
}

// Get returns a copy of the value for key.
func (s *Store) Get(key string) (value []byte, ok bool) {
	s.host.world.scheduler.Lock()
	defer s.host.world.scheduler.Unlock()
	value, ok = s.values[key]
	return bytes.Clone(value), ok
}

// Keys returns the keys in sorted order.
func (s *Store) Keys() []string {
	s.host.world.scheduler.Lock()
	defer s.host.world.scheduler.Unlock()
	return slices.Sorted(maps.Keys(s.values))
}

// Put stores a copy of value.
func (s *Store) Put(key string, value []byte) {
	s.applyWrite(func() { s.values[key] = bytes.Clone(value) })
}

// Append appends data to the value for key.
func (s *Store) Append(key string, data []byte) {
	s.applyWrite(func() { s.values[key] = append(s.values[key], data...) })
}

// Delete removes key.
func (s *Store) Delete(key string) { s.applyWrite(func() { delete(s.values, key) }) }

func (s *Store) applyWrite(fn func()) {
	h, w := s.host, s.host.world
	w.scheduler.Lock()
	defer w.scheduler.Unlock()
	caller, known := w.findCallingProcess()
	if !known {
		caller, known = s.owner, s.owner != nil
	}
	switch {
	case known && caller == nil: // the test
		fn()
	case h.process.exited || known && caller.exited:
	case !known && slices.ContainsFunc(w.processes, func(p *process) bool { return p.host == h && p.exited }):
		w.failTest(h, "host "+h.Name()+" has restarted, and its Store was written by a goroutine that may belong to the dead process, "+
			"such as one of time.AfterFunc. Call Host.Store in the host's main function and use that result, or use Context.After\n\n"+string(debug.Stack()))
	default:
		fn()
	}
}
