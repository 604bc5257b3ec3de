package store

import (
	"database/sql"
	"sync"
)

type Store struct {
	DB    *sql.DB
	mutex sync.Mutex
}

func (s *Store) Save() { s.DB.Exec("") }

func (s *Store) Update(action func()) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	action() // expected: s.mutex, locked at line \d+, is held while func literal → bartender.Context.Yield
}
