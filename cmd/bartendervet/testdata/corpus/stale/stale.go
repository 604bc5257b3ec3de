package stale

import (
	"encoding/json"
	"net/http"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/fiberws"
)

type bank struct {
	balances       map[string]int
	total, version int
	pending        []int
}

func (b *bank) deposit(conn *fibernet.Conn, name string) {
	balance := b.balances[name]
	conn.Write(nil)
	b.balances[name] = balance + 1 // expected: value read at line \d+, but fibernet.Conn.Write at line \d+ can wait
}

func loseUpdates(c *bartender.Context, l *fibernet.Listener, jobs *bartender.Chan[int]) {
	b, count := &bank{balances: map[string]int{}}, 0
	for range 1000 {
		c.Go(func() {
			next := count + 1
			jobs.Send(next)
			count = next // expected: stale read
		})
	}
	c.Every(1, func() { b.pending = append(b.pending, 1) })
	c.Go(func() {
		pending := b.pending
		c.Sleep(1)
		b.pending = pending[1:] // expected: stale read
	})
	l.Serve(func(conn *fibernet.Conn) { b.deposit(conn, "a") })
}

func advanceCursor(c *bartender.Context, cursor int) int {
	c.Sleep(1)
	return cursor + 1
}

type session struct{ sequence int }

func (s *session) send(conn *fibernet.Conn) {
	sequence := s.sequence
	conn.Write(nil)
	s.sequence = sequence + 1
}

func keepUpdates(c *bartender.Context, l *fibernet.Listener) {
	b, cursor, semaphore := &bank{}, 0, bartender.NewSemaphore(c, 1)
	c.Go(func() {
		for {
			next := advanceCursor(c, cursor)
			cursor = next
		}
	})
	l.Serve(func(conn *fibernet.Conn) {
		new(session).send(conn)
		own := &session{}
		c.Go(func() { own.send(conn) })

		n, _ := conn.Read(nil)
		b.total += n
		b.total += advanceCursor(c, 0)

		batch := b.pending
		b.pending = nil
		conn.Flush()
		b.pending = append(b.pending, batch...)

		sent := b.pending
		conn.Flush()
		b.pending = b.pending[len(sent):]

		semaphore.Do(func() error {
			total := b.total
			conn.Flush()
			b.total = total + 1
			return nil
		})

		total, version := b.total, b.version
		conn.Flush()
		if b.version == version {
			b.total = total + 1
		}
	})
	l.ServeRequests(fibernet.Handler{Request: func(conn *fibernet.Conn) error {
		conn.Value.(*session).send(conn)
		return nil
	}})
}

func loseUpdatesInHandler(l *fibernet.Listener) {
	b := &bank{}
	fiberhttp.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		total, amount := b.total, 0
		r.Body = http.MaxBytesReader(w, r.Body, 100)
		json.NewDecoder(r.Body).Decode(&amount)
		b.total = total + amount // expected: http.Request.Body.Read at line \d+ can wait
	}))
}

// ServeWebSocket has no caller in this package. Its variables belong to one connection.
func ServeWebSocket(w http.ResponseWriter, r *http.Request) {
	s, count := &session{}, 0
	fiberws.Accept(w, r, fiberws.Handler{
		Open: func(*fiberws.Conn) error { s.sequence = 1; return nil },
		Message: func(conn *fiberws.Conn, t fiberws.Type, p []byte) error {
			nextCount, nextSequence := count+1, s.sequence+1
			err := conn.Send(t, p)
			count, s.sequence = nextCount, nextSequence
			return err
		},
	})
}

func excludeWithFlag(c *bartender.Context, l *fibernet.Listener) {
	b, isBusy, isStarted, idle := &bank{}, false, false, bartender.NewCond(c)
	l.Serve(func(conn *fibernet.Conn) {
		for isBusy {
			idle.Wait()
		}
		isBusy = true
		total := b.total
		conn.Flush()
		b.total = total + 1
		isBusy = false
		idle.Signal()
	})
	l.Serve(func(conn *fibernet.Conn) {
		isStarted = true // not tested, so it excludes nothing
		version := b.version
		conn.Flush()
		b.version = version + 1 // expected: stale read
	})
	print(isStarted)
}
