package main

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"sync"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/bench/internal/child"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/fiberws"
	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/faults"
)

const webCores = 3

// A webStage is the second stage of the soak: servers on several cores, whose system calls fail.
type webStage struct {
	*counters
	seed    uint64
	options []bartender.Option
	servers sync.WaitGroup
}

// soakWebServers runs that stage, with clients in this process.
func soakWebServers(p soakConfig, t *counters, options ...bartender.Option) {
	quiet := bartender.WithLogger(slog.New(slog.DiscardHandler)) // client disconnects are expected
	s := &webStage{counters: t, seed: p.Seed, options: append(options, quiet)}
	ctx, stop := context.WithCancel(context.Background())
	defer s.servers.Wait()
	defer stop()
	runWebClients(p, t, s.start(ctx, s.serveWeb), s.start(ctx, s.serveMigrating))
}

// start runs serve on each core until ctx is done, and returns the address.
func (s *webStage) start(ctx context.Context, serve func(*fibernet.Listener) error) string {
	addr := make(chan string, webCores)
	s.servers.Go(func() {
		err := fibernet.ServeCores(ctx, "tcp", child.Addr, webCores, func(c *bartender.Context, l *fibernet.Listener) error {
			injector := &faultInjector{counters: s.counters, seed: s.seed + uint64(l.Core())}
			faults.Inject(config.Of(c).Kernel, injector.chooseFault)
			addr <- l.Addr().String()
			return serve(l)
		}, s.options...)
		if !errors.Is(err, context.Canceled) {
			child.Check(err)
		}
	})
	return <-addr
}

func (s *webStage) serveWeb(l *fibernet.Listener) error {
	echo := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil {
			panic(http.ErrAbortHandler)
		}
		w.Write(body) // the client checks that it comes
	})
	sockets := fiberws.Handler{Message: (*fiberws.Conn).Send}
	mux := http.NewServeMux()
	mux.Handle("/fiber", echo)
	mux.Handle("/blocking", fiberhttp.Blocking(echo))
	mux.HandleFunc("/socket", func(w http.ResponseWriter, r *http.Request) { fiberws.Accept(w, r, sockets) })
	return fiberhttp.Serve(l, mux)
}

// serveMigrating echoes frames, and often sends the connection to another core with more
// of them unread and replies unsent.
func (s *webStage) serveMigrating(l *fibernet.Listener) error {
	rng := rand.New(rand.NewPCG(s.seed, uint64(l.Core())))
	return l.ServeRequests(fibernet.Handler{Request: func(conn *fibernet.Conn) error {
		head, err := conn.Peek(headerSize)
		if err != nil {
			return err
		}
		h, err := parseHeader(head)
		if err != nil {
			s.reportFault("after a move: %v", err)
			return err
		}
		frame, err := conn.ReadN(h.frameSize())
		if err != nil {
			return err
		}
		if err := conn.Queue(frame); err != nil || rng.IntN(3) > 0 {
			return err
		}
		s.add(moves, 1)
		return conn.MoveTo(l.Cores()[(l.Core()+1+rng.IntN(webCores-1))%webCores])
	}})
}
