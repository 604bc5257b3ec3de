// Chat sends each line that a client types to everyone in the same room. Join with
//
//	nc 127.0.0.1 7778
//
// and type "/join NAME" to change rooms. It uses every core, and each room is a topic of one Hub.
// Each core accepts up to 1,000 connections and lines of up to 1 KiB. A guest with more than
// 4 MiB of unsent output is disconnected.
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"strings"
	"sync/atomic"
	"syscall"
	"time"
	"unicode"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
)

func main() {
	addr := flag.String("addr", "127.0.0.1:7778", "address to listen on")
	minInterval := flag.Duration("pause", 10*time.Millisecond, "minimum interval between the lines of one guest")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once

	s := newServer(*minInterval)
	err := fibernet.ServeCores(ctx, "tcp", *addr, 0, func(_ *bartender.Context, l *fibernet.Listener) error {
		if l.Core() == 0 {
			fmt.Println("listening on", l.Addr())
		}
		return s.serve(l)
	})
	if err != nil && !errors.Is(err, context.Canceled) {
		log.Fatal(err)
	}
}

// A guest is the Value of a connection.
type guest struct {
	id   int64
	room string
}

// A server is the state that the cores share.
type server struct {
	hub         fibernet.Hub
	lastGuestID atomic.Int64
	minInterval time.Duration
}

func newServer(minInterval time.Duration) *server {
	return &server{hub: fibernet.Hub{MaxBacklog: 4 << 20}, minInterval: minInterval}
}

func (s *server) serve(l *fibernet.Listener) error {
	l.SetMaxConns(1000)
	return l.ServeRequests(fibernet.Handler{
		Open: func(conn *fibernet.Conn) error {
			conn.SetReadLimit(1 << 10)
			return s.joinRoom(conn, guest{s.lastGuestID.Add(1), "lobby"})
		},
		Request: func(conn *fibernet.Conn) error {
			if err := s.handleLine(conn); err != nil {
				return err
			}
			return l.Context().Sleep(s.minInterval) // rate limit: one guest cannot flood a room
		},
		Close: func(conn *fibernet.Conn, err error) {
			if errors.Is(err, fibernet.ErrTooLong) {
				conn.TryQueue([]byte("* that line is longer than 1 KiB\n"))
			}
			s.leaveRoom(conn)
		},
	})
}

func (s *server) handleLine(conn *fibernet.Conn) error {
	line, err := conn.ReadLine()
	if err == io.ErrUnexpectedEOF { // a last line with no newline
		line, err = conn.ReadN(conn.Buffered())
	}
	if err != nil {
		return err
	}
	g, text := conn.Value.(guest), string(bytes.Map(dropControlRune, line))
	room, isJoin := strings.CutPrefix(text, "/join ")
	if !isJoin {
		return s.hub.Publish(g.room, fmt.Appendf(nil, "guest %d: %s\n", g.id, text))
	}
	return errors.Join(s.leaveRoom(conn), s.joinRoom(conn, guest{g.id, strings.TrimSpace(room)}))
}

func (s *server) joinRoom(conn *fibernet.Conn, g guest) error {
	conn.Value = g
	if err := s.hub.Subscribe(conn, g.room); err != nil {
		return err
	}
	return s.hub.Publish(g.room, fmt.Appendf(nil, "* guest %d has joined %s\n", g.id, g.room))
}

func (s *server) leaveRoom(conn *fibernet.Conn) error {
	g := conn.Value.(guest)
	s.hub.Unsubscribe(conn, g.room)
	return s.hub.Publish(g.room, fmt.Appendf(nil, "* guest %d has left\n", g.id))
}

// dropControlRune is a bytes.Map function that removes line endings, and the control codes that
// other guests' terminals would interpret.
func dropControlRune(r rune) rune {
	if unicode.IsControl(r) && r != '\t' {
		return -1
	}
	return r
}
