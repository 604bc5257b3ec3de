package lock

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"sync"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberfs"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
)

type table struct {
	sync.RWMutex
	mutex sync.Mutex
	count int
}

func (t *table) reply(conn *fibernet.Conn) { conn.Write(nil) }

func (t *table) replyUnlocked(conn *fibernet.Conn) {
	t.mutex.Unlock()
	defer t.mutex.Lock()
	conn.Write(nil)
}

func (t *table) withLock(action func()) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	action()
}

func holdLocks(c *bartender.Context, l *fibernet.Listener, t *table, file *fiberfs.File) {
	l.Serve(func(conn *fibernet.Conn) {
		t.mutex.Lock()
		defer t.mutex.Unlock()
		conn.TryQueue(nil)
		c.Go(func() { c.Sleep(1) })
		c.Sleep(1)          // expected: t.mutex, locked at line \d+, is held while bartender.Context.Sleep can wait
		t.reply(conn)       // expected: table.reply → fibernet.Conn.Write can wait
		fmt.Fprint(conn, 1) // expected: fibernet.Conn.Write can wait
		file.Sync()         // expected: fiberfs.File.Sync can wait
	})
	l.Serve(func(conn *fibernet.Conn) {
		t.RLock()
		if t.count == 0 {
			t.RUnlock()
			conn.Write(nil)
			return
		}
		conn.Flush() // expected: t, locked at line
		t.RUnlock()
	})
}

func releaseLocks(c *bartender.Context, l *fibernet.Listener, t *table) {
	l.Serve(func(conn *fibernet.Conn) {
		defer conn.Flush()
		for range 3 {
			t.mutex.Lock()
			t.count++
			t.mutex.Unlock()
			c.Sleep(1)
		}
		if t.count > 0 {
			t.Lock()
		}
		if t.count > 0 {
			t.Unlock()
		}
		t.withLock(func() { t.count++ })
		conn.Write(nil)
		t.mutex.Lock()
		t.replyUnlocked(conn)
		t.mutex.Unlock()
		go func() {
			t.mutex.Lock()
			defer t.mutex.Unlock()
			conn.Write(nil)
		}()
	})
}

func holdLockInHandlers(l *fibernet.Listener, t *table) {
	handle := func(w http.ResponseWriter, r *http.Request) {
		t.Lock()
		defer t.Unlock()
		io.ReadAll(r.Body) // expected: mutex t, .* while http.Request.Body.Read can wait
		r.Body.Close()
		fmt.Fprint(w, t.count)
	}
	fiberhttp.Serve(l, http.HandlerFunc(handle))
	fiberhttp.Serve(l, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
		t.Lock()
		defer t.Unlock()
		io.ReadAll(r.Body)
	}))
	fiberhttp.Serve(l, fiberhttp.Blocking(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		t.Lock()
		defer t.Unlock()
		io.ReadAll(r.Body)
	})))
}

func holdLockOnAcceptedConn(c *bartender.Context, l *fibernet.Listener, t *table) {
	conn, _ := l.Accept()
	c.Go(func() {
		t.Lock()
		defer t.Unlock()
		conn.Write(nil) // expected: net.Conn.Write can wait
	})
}

func initializeOnce(c *bartender.Context, l *fibernet.Listener, t *table, once *sync.Once) {
	l.Serve(func(*fibernet.Conn) {
		once.Do(func() { t.count = 1 })
		once.Do(func() { fiberfs.ReadFile(c, "config") }) // expected: sync.Once is locked while .*fiberfs.ReadFile can wait
	})
}
