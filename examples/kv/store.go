package main

import (
	"bytes"
	"container/list"
	"time"

	"github.com/bartender/bartender"
)

// A store is the state that all clients share. Only one client runs at a time, so it has no
// lock.
type store struct {
	loop        *bartender.Context
	entries     map[string]*entry
	popWaiters  map[string]*list.List // of *popWaiter, in FIFO order
	subscribers map[string]*list.List // of *client; ordered, so that a simulation is deterministic
	prefetcher  prefetcher
	log         *commitLog // nil if the store is only in memory
}

func newStore(loop *bartender.Context) *store {
	return &store{loop: loop, entries: map[string]*entry{}, popWaiters: map[string]*list.List{}, subscribers: map[string]*list.List{}}
}

// An entry is a string or, if it has items, a list. It fits in one 64-byte cache line.
type entry struct {
	value    []byte
	items    [][]byte         // the head is last
	expiry   *bartender.Alarm // nil if it does not expire
	logState *entryLogState   // nil if the store has no log
}

// getOrCreateEntry returns the entry for key, and creates it if it does not exist.
func (s *store) getOrCreateEntry(key []byte) *entry {
	e := s.entries[string(key)]
	if e == nil {
		e = new(entry)
		key := string(key)
		s.entries[key] = e
		if s.log != nil {
			s.log.trackEntry(key, e)
		}
	}
	return e
}

// setValue copies value into e. It reuses the old buffer unless that is more than about twice
// the size.
func (e *entry) setValue(value []byte) {
	e.items = nil
	if cap(e.value) > 2*len(value)+16 {
		e.value = nil
	}
	e.value = append(e.value[:0], value...)
}

// logValue logs the value and the deadline of the string e.
func (s *store) logValue(key []byte, e *entry) {
	if s.log != nil {
		s.log.appendRecord(e, record{kind: recordSet, key: key, value: e.value})
	}
}

// setExpiry makes key expire after ttl, or never if ttl is zero. The caller logs the change.
func (s *store) setExpiry(key []byte, e *entry, ttl time.Duration) {
	if s.log != nil {
		e.logState.deadline = 0
		if ttl > 0 {
			e.logState.deadline = s.loop.Now().Add(ttl).UnixMilli()
		}
	}
	s.setExpiryAlarm(key, e, ttl)
}

// setExpiryAlarm sets an alarm that removes key after ttl, or none if ttl is zero. So reads need
// not check the clock.
func (s *store) setExpiryAlarm(key []byte, e *entry, ttl time.Duration) {
	if e.expiry != nil {
		s.loop.DeleteAlarm(*e.expiry)
		e.expiry = nil
	}
	if ttl > 0 {
		key := bytes.Clone(key)
		e.expiry = new(s.loop.After(ttl, func() { s.removeEntry(key, e) }))
	}
}

func (s *store) removeEntry(key []byte, e *entry) {
	s.setExpiry(key, e, 0)
	delete(s.entries, string(key))
	s.log.appendRecord(e, record{kind: recordDelete, key: key})
}

// removeHead removes and returns the head of the list e.
func (e *entry) removeHead() (item []byte) {
	head := len(e.items) - 1
	item, e.items[head], e.items = e.items[head], nil, e.items[:head]
	return item
}

// popItem removes the head of the list e, and returns BLPOP's reply.
func (s *store) popItem(key []byte, e *entry) []byte {
	reply := encodeArray(2, key, e.removeHead())
	if len(e.items) == 0 {
		s.removeEntry(key, e)
	} else {
		s.log.appendRecord(e, record{kind: recordPop, key: key})
	}
	return reply
}

// A popWaiter is a client that is blocked in BLPOP.
type popWaiter struct {
	waker bartender.Waker
	reply []byte
}

// pushItems adds items to the list at key, and then pops one for each waiter. It returns the
// length of the list before those pops.
func (s *store) pushItems(key []byte, items [][]byte) int {
	e := s.getOrCreateEntry(key)
	for _, item := range items {
		e.items = append(e.items, bytes.Clone(item))
		s.log.appendRecord(e, record{kind: recordPush, key: key, value: item})
	}
	n := len(e.items)
	for waitQueue := s.popWaiters[string(key)]; waitQueue != nil && waitQueue.Len() > 0 && len(e.items) > 0; {
		// Wake returns false if the wait has already ended, so a waiter that has disconnected or
		// timed out gets no item.
		waiter := waitQueue.Remove(waitQueue.Front()).(*popWaiter)
		woken := waiter.waker.Wake()
		if woken {
			waiter.reply = s.popItem(key, e)
		}
	}
	return n
}

// waitForPush waits until an item is pushed to one of keys, and returns BLPOP's reply.
func (s *store) waitForPush(keys [][]byte) ([]byte, error) {
	waiter := &popWaiter{waker: s.loop.Waker()}
	for _, key := range keys {
		waitQueue := s.popWaiters[string(key)]
		if waitQueue == nil {
			waitQueue = list.New()
			s.popWaiters[string(key)] = waitQueue
		}
		element := waitQueue.PushBack(waiter)
		defer func() {
			waitQueue.Remove(element)
			if waitQueue.Len() == 0 && s.popWaiters[string(key)] == waitQueue {
				delete(s.popWaiters, string(key))
			}
		}()
	}
	err := s.loop.Park()
	return waiter.reply, err
}
