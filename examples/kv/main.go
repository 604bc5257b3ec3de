// Kv is a key-value server that implements the Redis protocol without locks. It supports PING,
// ECHO, QUIT, GET, SET (with EX or PX), DEL, INCR, EXPIRE, LPUSH, BLPOP, SUBSCRIBE and PUBLISH,
// pipelined or inline. Try it with
//
//	redis-cli -p 6380
//
// With -dir, it keeps a log in that directory, and replies only when the changes that a reply
// depends on are durable. It exits if the disk fails.
//
// It serves 10,000 clients and commands of up to 16 MiB. It has no authentication or eviction, so
// expose it only to trusted clients.
package main

import (
	"cmp"
	"container/list"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
)

func main() {
	addr := flag.String("addr", "127.0.0.1:6380", "address to listen on")
	directory := flag.String("dir", "", "directory of the log; without it, data is kept only in memory")
	flag.Parse()
	if *directory != "" {
		unlock, err := lockDirectory(*directory)
		if err != nil {
			log.Fatal(err)
		}
		defer unlock()
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once

	err := bartender.Run(ctx, func(c *bartender.Context) (err error) {
		s := newStore(c)
		if *directory != "" {
			if s, err = openStore(c, *directory); err != nil {
				return err
			}
		}
		l, err := fibernet.Listen(c, "tcp", *addr)
		if err != nil {
			return err
		}
		fmt.Println("listening on", l.Addr())
		return s.serve(l)
	})
	if err != nil && !errors.Is(err, context.Canceled) {
		log.Fatal(err)
	}
}

// serve serves the clients of l until it is cancelled or the log fails.
func (s *store) serve(l *fibernet.Listener) error {
	if s.log == nil {
		return s.serveClients(l)
	}
	return s.loop.Group(func(g *bartender.Group) error {
		g.Go(s.log.run)
		return s.serveClients(l)
	})
}

func (s *store) serveClients(l *fibernet.Listener) error {
	l.SetMaxConns(10_000)
	return l.ServeRequests(fibernet.Handler{
		Open: func(conn *fibernet.Conn) error {
			conn.Value = &client{store: s, conn: conn}
			return nil
		},
		Request: func(conn *fibernet.Conn) error {
			c := conn.Value.(*client)
			return cmp.Or(c.handleRequest(), c.releaseReplies())
		},
		Close: func(conn *fibernet.Conn, _ error) { conn.Value.(*client).unsubscribeAll() },
	})
}

type client struct {
	*store
	conn     *fibernet.Conn
	parser   parser
	channels map[string]*list.Element // its subscriptions: the elements of store.subscribers, by channel

	heldReplies      []byte // replies that wait for the log
	requiredSequence uint64 // of the latest record that its replies depend on
}

// handleRequest runs every complete command in the connection's read buffer, without copying it.
// If there is none, it waits for one. The replies are queued, so they are sent in one write.
func (c *client) handleRequest() error {
	defer c.parser.releaseInput()
	for {
		input, err := c.conn.Peek(min(c.conn.Buffered(), maxCommandSize))
		if err != nil {
			return err
		}
		consumed := 0
		for {
			args, n, err := c.parser.parseCommand(input[consumed:])
			if err != nil {
				return errors.Join(err, c.replyError("ERR Protocol error: %v", err))
			}
			if n == 0 {
				break
			}
			if consumed == 0 && n < len(input) {
				c.prefetcher.prefetch(c.entries, input)
			}
			consumed += n
			if err := c.runCommand(args); err != nil {
				return err
			}
		}
		if consumed > 0 {
			_, err := c.conn.Discard(consumed)
			return err
		}
		if _, err := c.conn.Peek(len(input) + 1); err != nil {
			return err
		}
	}
}
