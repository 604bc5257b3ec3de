package view

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"slices"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/fiberws"
)

type request struct{ name, body []byte }

type session struct {
	conn *fibernet.Conn
	line []byte
}

func (s *session) readTrimmed() ([]byte, error) {
	line, err := s.conn.ReadLine()
	return bytes.TrimSpace(line), err
}

func (s *session) readCopy() []byte {
	line, _ := s.conn.ReadLine()
	return bytes.Clone(line)
}

type cache struct{ values map[string][]byte }

func (c *cache) set(key string, value []byte) {
	c.values[key] = value // expected: the view from fibernet.Conn.ReadN is stored
}

func (c *cache) setCopy(key string, value []byte) { c.values[key] = slices.Clone(value) }

var lastLine []byte

func useLate(l *fibernet.Listener) {
	l.Serve(func(conn *fibernet.Conn) {
		first, _ := conn.ReadLine()
		second, _ := conn.ReadLine()
		fmt.Println(len(first), second)
		conn.Write(first) // expected: view from fibernet.Conn.ReadLine at line \d+ is used after fibernet.Conn.ReadLine at line \d+
	})
	l.Serve(func(conn *fibernet.Conn) {
		header, _ := conn.Peek(4)
		conn.Read(make([]byte, 4))
		fmt.Printf("%s", header) // expected: Conn.Peek
	})
	l.Serve(func(conn *fibernet.Conn) {
		s := &session{conn: conn}
		line, _ := s.readTrimmed()
		name, _, _ := bytes.Cut(line, []byte(" "))
		copied := s.readCopy()
		conn.Write(name) // expected: used after view.session.readCopy → fibernet.Conn.ReadLine
		s.readCopy()
		conn.Write(copied)
	})
	l.Serve(func(conn *fibernet.Conn) {
		var lines [][]byte
		for range 3 {
			line, _ := conn.ReadLine()
			lines = append(lines, line) // expected: is used after
		}
	})
	l.Serve(func(conn *fibernet.Conn) {
		args := make([][]byte, conn.Buffered())
		for i := range args {
			args[i], _ = conn.ReadN(1)
		}
		conn.Queue(args...) // expected: is used after
	})
}

func storeViews(c *bartender.Context, l *fibernet.Listener, lines *bartender.Chan[[]byte]) {
	shared := &cache{values: map[string][]byte{}}
	var requests []request
	l.Serve(func(conn *fibernet.Conn) {
		line, _ := conn.ReadN(4)
		lastLine = line[1:]                              // expected: is stored
		requests = append(requests, request{body: line}) // expected: is stored
		lines.Send(line)                                 // expected: passed to bartender.Chan.Send
		c.Go(func() { fmt.Println(line) })               // expected: passed to bartender.Context.Go
		go fmt.Println(line)                             // expected: passed to a goroutine
		shared.set("key", line)
	})
}

func useCorrectly(c *bartender.Context, l *fibernet.Listener, peers []*fibernet.Conn) {
	shared := &cache{values: map[string][]byte{}}
	var log []byte
	l.Serve(func(conn *fibernet.Conn) {
		s := &session{conn: conn}
		var fields [][]byte
		for {
			line, err := conn.ReadLine()
			if err != nil {
				return
			}
			s.line = line
			fields = append(fields[:0], bytes.Fields(line)...)
			shared.setCopy(string(fields[0]), line)
			log = append(log, line...)
			peers[0].ReadLine()
			c.Sleep(1)
			c.Do(func() error { return conn.TryQueue(line) })
			bartender.Offload(c, func(context.Context) (int, error) { return len(line), nil })
			conn.Queue(line)
		}
	})
	l.Serve(func(conn *fibernet.Conn) {
		line, _ := conn.ReadLine()
		line = bytes.Clone(line)
		c.Go(func() { fmt.Println(line) })
		var r request
		r.name, _ = conn.ReadLine()
		r.name = bytes.Clone(r.name)
		r.body, _ = conn.ReadLine()
		fmt.Println(r)
		var replies [][]byte
		for _, peer := range peers {
			reply, _ := peer.ReadLine()
			replies = append(replies, reply)
		}
		conn.Queue(replies...)
	})
}

func readInChildFiber(c *bartender.Context, l *fibernet.Listener) {
	l.Serve(func(conn *fibernet.Conn) {
		var frame []byte
		c.Go(func() { frame, _ = conn.ReadN(4) }).Wait()
		c.Go(func() {
			n, _ := conn.Write(frame)
			frame = frame[n:]
		}).Wait()
		line, _ := conn.ReadLine()
		c.Go(func() { conn.Write(line) }).Wait()
	})
}

func readThroughCall(c *bartender.Context, conn *fibernet.Conn) (line []byte, err error) {
	err = c.Call(context.Background(), func() error {
		line, err = conn.ReadLine()
		return err
	})
	return line, err
}

func keepLineInSession(l *fibernet.Listener) {
	sessions := map[*fibernet.Conn]*session{}
	l.ServeRequests(fibernet.Handler{
		Open: func(conn *fibernet.Conn) error { sessions[conn] = &session{}; return nil },
		Request: func(conn *fibernet.Conn) (err error) {
			sessions[conn].line, err = conn.ReadLine()
			return err
		},
	})
}

func acceptWebSocket(w http.ResponseWriter, r *http.Request) {
	var history [][]byte
	fiberws.Accept(w, r, fiberws.Handler{Message: func(conn *fiberws.Conn, kind fiberws.Type, message []byte) error {
		if len(history) > 9 {
			history = history[1:]
		}
		history = append(history, bytes.Clone(message))
		history = append(history, message) // expected: the message slice of a handler is stored
		return conn.Send(kind, message)
	}})
	fiberws.Accept(w, r, fiberws.Handler{Message: (&room{}).handleMessage})
}

type room struct{ latest []byte }

func (r *room) handleMessage(_ *fiberws.Conn, _ fiberws.Type, message []byte) error {
	r.latest = message // expected: is stored
	return nil
}

func readWebSocket(c *bartender.Context) {
	c.Go(func() {
		conn, _ := fiberws.Dial(c, "ws://localhost")
		kind, first, _ := conn.Read()
		conn.Read()
		conn.Send(kind, first) // expected: fiberws.Conn.Read
	})
}
