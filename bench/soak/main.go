// Soak runs an echo server on loopback under every kind of fault at once, on each backend in turn.
//
//	go run -C bench ./soak           # 10,000 connections and a million exchanges for each backend
//	go run -C bench ./soak -short    # about ten seconds
//
// Clients reset, half-close, stall and send byte by byte. Descriptors run out, fibers are cancelled, other goroutines post,
// write and close, and system calls are cut short or fail with EINTR, ENOBUFS and EMFILE. The server uses Serve
// and ServeRequests, Write and Queue, and TLS for a tenth of the connections.
//
// A second stage puts the same failures under servers on three cores: HTTP in fibers and under Blocking, WebSocket,
// and an echo that keeps moving its connections from core to core.
//
// It exits with status 1 unless all of these hold:
//   - Every frame arrives once, in order, at the right peer, with the right checksum, and comes back the same.
//   - What a connection had accepted when another goroutine closed it, or its fiber was cancelled, is delivered.
//   - No reply takes a minute. With every client paused and no descriptor left, the loop is idle.
//   - Once the clients have gone, the running loop has no more descriptors, fibers, watches or alarms than before.
//   - After Close, descriptors and goroutines are at their initial counts, and the heap within 1 MiB of it.
//   - Each kind of event and fault has occurred.
//
// The seed fixes each process's random numbers, but not how the kernel interleaves the two.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"math/rand/v2"
	"os"
	"os/exec"
	"runtime/pprof"
	"syscall"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/bench/internal/child"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/faults"
)

func main() {
	var p soakConfig
	flag.Uint64Var(&p.Seed, "seed", 1, "seed of the random choices")
	flag.IntVar(&p.Conns, "conns", 10_000, "connections open at once")
	flag.IntVar(&p.Exchanges, "exchanges", 1_000_000, "least number of exchanges on each backend")
	short := flag.Bool("short", false, "short for -conns 800 -exchanges 150000")
	only := flag.String("backend", "", fmt.Sprint("run only one of ", bartender.Backends()))
	limit := flag.Duration("limit", 5*time.Minute, "time after which a backend's run counts as hung")
	clients := flag.Bool("clients", false, "be the child process that runs the clients")
	flag.Parse()
	log.SetFlags(0)
	if *clients {
		child.Check(runClients())
		return
	}
	if *short {
		p.Conns, p.Exchanges = 800, 150_000
	}
	child.Check(p.validate())
	backends := bartender.Backends()
	if *only != "" {
		backends = []bartender.Backend{bartender.Backend(*only)}
	}
	preallocateGoroutines(3 * p.Conns)
	var faults int64
	for _, backend := range backends {
		fmt.Printf("%s, seed %d\n", backend, p.Seed)
		watchdog := time.AfterFunc(*limit, func() {
			pprof.Lookup("goroutine").WriteTo(os.Stderr, 1)
			log.Fatalf("FAULT: still running after %v", *limit)
		})
		faults += soakBackend(p, backend)
		watchdog.Stop()
	}
	if faults > 0 {
		log.Fatalf("FAIL: %d faults", faults)
	}
	fmt.Println("ok")
}

func (p soakConfig) validate() error {
	const spareFDs, maxConns = 200, 1 << 32 / maxClientConns
	var fds syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &fds); err != nil {
		return err
	}
	if p.Conns < 1 || p.Conns >= maxConns || p.Exchanges/p.Conns >= maxClientConns {
		return fmt.Errorf("-conns must be from 1 to %d, with under %d exchanges for each", maxConns-1, maxClientConns)
	}
	if uint64(fds.Cur) < uint64(p.Conns+spareFDs) {
		return fmt.Errorf("%d connections need ulimit -n %d, and it is %d", p.Conns, p.Conns+spareFDs, fds.Cur)
	}
	return nil
}

func printMetric(name string, value any) { fmt.Printf("  %-33s %v\n", name, value) }

// soakBackend runs both stages on backend, prints the counters, and returns the number of faults.
func soakBackend(p soakConfig, backend bartender.Backend) int64 {
	t, began, before := newCounters(), time.Now(), measureResourceUsage()
	logger := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
	err := bartender.Run(context.Background(), func(loop *bartender.Context) error { return serveClients(loop, backend, p, t) },
		bartender.WithBackend(backend), faults.Option, bartender.WithGrace(replyTimeout), bartender.WithLogger(logger))
	if err != nil {
		t.reportFault("%v", err)
		return t.faults.Load()
	}
	soakWebServers(p, t, bartender.WithBackend(backend), faults.Option)
	var after resourceUsage
	if !waitUntil(func() bool { after = measureResourceUsage(); return after.hasReturnedTo(before) }) {
		t.reportFault("resources leaked: before=%v, after=%v", before, after)
	}
	for _, e := range listEvents() {
		printMetric(string(e), t.counts[e])
		if t.counts[e] == 0 {
			t.reportFault("counter %q is 0", e)
		}
	}
	printMetric("before", before)
	printMetric("after", after)
	printMetric("time", time.Since(began).Round(100*time.Millisecond))
	return t.faults.Load()
}

// serveClients is the main fiber. It serves until the clients have finished.
func serveClients(loop *bartender.Context, backend bartender.Backend, p soakConfig, t *counters) error {
	s := &server{counters: t, loop: loop, backend: backend, rng: rand.New(rand.NewPCG(p.Seed, 1<<63)), acceptedBytes: map[uint32]int{}}
	return loop.Group(func(g *bartender.Group) error {
		defer g.Cancel()
		for _, serve := range []func(*fibernet.Listener) error{s.serve, s.serveRequests} {
			plain, plainErr := fibernet.Listen(loop, "tcp", child.Addr)
			secure, secureErr := fibernet.ListenTLS(loop, "tcp", child.Addr, child.TLSConfig())
			if err := errors.Join(plainErr, secureErr); err != nil {
				return err
			}
			p.Plain, p.TLS = append(p.Plain, plain.Addr().String()), append(p.TLS, secure.Addr().String())
			g.Go(func() error { return serve(plain) })
			g.Go(func() error { return serve(secure) })
		}
		_, err := bartender.Offload(loop, func(ctx context.Context) (struct{}, error) { return struct{}{}, runScenario(ctx, p, s) })
		return err
	})
}

// runScenario runs the clients' child process and the faultInjector, from outside the loop.
func runScenario(ctx context.Context, p soakConfig, s *server) error {
	measureActivity(s.loop) // gives the listeners time to block in Accept
	before := s.getLoopResources()
	self, err := os.Executable()
	cmd := exec.CommandContext(ctx, self, "-clients")
	cmd.Stderr = os.Stderr
	stdin, inErr := cmd.StdinPipe()
	stdout, outErr := cmd.StdoutPipe()
	if err := errors.Join(err, inErr, outErr, cmd.Start()); err != nil {
		return err
	}
	to, from := json.NewEncoder(stdin), json.NewDecoder(stdout)
	ask := func(command, answer any) {
		if err := errors.Join(to.Encode(command), from.Decode(answer)); err != nil {
			log.Fatalf("FAULT: the clients' process has ended: %v", err)
		}
	}

	injector := &faultInjector{counters: s.counters, loop: s.loop, seed: p.Seed}
	stop := injector.start()
	ask(p, new(string))
	stop()
	injector.withFDsExhausted(func() {
		ask("dial", new(string))
		s.checkIdle(p.Conns)
	})
	var r report
	stop = injector.start()
	ask("resume", &r)
	stop()
	if err := cmd.Wait(); err != nil {
		return err
	}

	var after loopResources
	if !waitUntil(func() bool { after = s.getLoopResources(); return after == before }) {
		s.reportFault("the loop had %+v before the clients, and has %+v after", before, after)
	}
	s.closers.Wait()
	return s.loop.Do(func() error { s.verifyReport(r); return nil })
}

// loopResources counts what a running server has allocated. Close would release these and so hide a leak.
type loopResources struct {
	connections, descriptors int
	fibers, watches, alarms  int64
}

func (s *server) countConnections() (n int) {
	child.Check(s.loop.Do(func() error { n = s.openConnCount; return nil }))
	return n
}

func (s *server) getLoopResources() loopResources {
	stats := s.loop.Stats()
	return loopResources{s.countConnections(), countDescriptors(), stats.Fibers, stats.Watches, stats.Alarms}
}

func (s *server) checkIdle(conns int) {
	var a activity
	if !waitUntil(func() bool { a = measureActivity(s.loop); return a.isIdle(s.backend) }) {
		s.reportFault("the loop is not idle while all clients are paused: %v", a)
	}
	open := s.countConnections()
	if open != conns {
		s.reportFault("%d clients have an open connection, and the server has %d", conns, open)
	}
	printMetric("open at once", open)
	printMetric("while idle", a)
}

// verifyReport adds the clients' counters to the server's, and checks that every accepted byte was delivered.
func (s *server) verifyReport(r report) {
	s.faults.Add(r.Faults)
	for e, n := range r.Counts {
		s.add(e, n)
	}
	for conn, accepted := range s.acceptedBytes {
		if actual := r.Received[conn]; actual < accepted {
			s.reportFault("connection %d accepted %d bytes before it closed, and delivered %d", conn, accepted, actual)
		}
	}
}
