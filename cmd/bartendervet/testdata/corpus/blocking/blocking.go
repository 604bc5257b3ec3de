package blocking

import (
	"bufio"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"database/sql"
	"encoding/json"
	"fmt"
	"io"
	"iter"
	"log"
	"log/slog"
	"maps"
	"net"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/events"
	"github.com/bartender/bartender/fibernet"
)

func blockInEachWay(ctx context.Context, db *sql.DB, file *os.File, numbers chan int) error {
	time.Sleep(time.Second)
	<-numbers
	return bartender.Run(ctx, func(c *bartender.Context) error {
		time.Sleep(time.Second) // expected: ^time.Sleep blocks the loop; use Context.Sleep$
		numbers <- 1            // expected: channel send blocks
		<-numbers               // expected: channel receive blocks
		<-ctx.Done()            // expected: ctx.Done\(\) blocks
		for range numbers {     // expected: channel receive blocks
		}
		select { // expected: select without default blocks
		case <-ctx.Done():
		case <-time.After(time.Second):
		}
		var group sync.WaitGroup
		group.Go(func() { time.Sleep(time.Second) })
		group.Wait() // expected: sync.WaitGroup.Wait blocks the loop; use Context.Group
		var errorGroup errgroup.Group
		errorGroup.Go(db.Ping)
		errorGroup.Wait()               // expected: errgroup.Group.Wait → sync.WaitGroup.Wait blocks
		exec.Command("true").Run()      // expected: exec.Cmd.Run blocks
		db.QueryRow("select 1").Scan()  // expected: sql.DB.QueryRow blocks
		net.LookupHost("localhost")     // expected: net.LookupHost blocks
		defer file.Sync()               // expected: os.File.Sync blocks
		conn, _ := net.Dial("tcp", "a") // expected: net.Dial blocks
		conn.Read(nil)                  // expected: net.Conn.Read blocks
		bufio.NewScanner(conn).Scan()   // expected: net.Conn.Read blocks
		return conn.Close()
	})
}

func iterateOffloadedRows(c *bartender.Context, db *sql.DB) {
	rows, _ := bartender.Offload(c, func(ctx context.Context) (*sql.Rows, error) { return db.QueryContext(ctx, "") })
	for rows.Next() { // expected: sql.Rows.Next blocks
	}
}

func useNonBlockingCalls(c *bartender.Context, numbers chan int, db *sql.DB) {
	var once sync.Once
	var mutex sync.Mutex
	result := make(chan error, 1)
	c.Go(func() {
		slog.Info("started")
		log.Println(fmt.Sprint(1))
		json.NewEncoder(os.Stdout).Encode(sha256.Sum256([]byte(rand.Text())))
		once.Do(func() { regexp.MustCompile("a") })
		mutex.Lock()
		mutex.Unlock()
		db.SetMaxOpenConns(db.Stats().Idle)
		select {
		case numbers <- 1:
		default:
		}
		for len(numbers) > 0 {
			<-numbers
		}
		go func() { numbers <- <-numbers }()
		time.AfterFunc(time.Second, func() { numbers <- 1 })
		bartender.Offload(c, func(context.Context) (int, error) { return <-numbers, db.Ping() })
		bartender.StartTask(c, func(context.Context) (int, error) { return <-numbers, nil })
		conn, _ := fibernet.Dial(c, "tcp", "a")
		readAll(conn)
		result <- nil
	})
}

func readAll(conn net.Conn) { io.ReadAll(conn) }

func limitConcurrency(c *bartender.Context, permits chan struct{}) {
	select {
	case permits <- struct{}{}:
		c.Go(func() { <-permits })
	default:
	}
}

func retry()   { backOff() }
func backOff() { time.Sleep(time.Second) }

func recurse(depth int) {
	if depth > 0 {
		recurse(depth - 1)
	}
}

func receiveFirst[T any](values <-chan T) T { return <-values }

type store interface{ save() }

type diskStore struct{ file *os.File }

func (s diskStore) save() { s.file.Sync() }

type memoryStore struct{}

func (memoryStore) save() {}

type embeddingStore struct{ store }

func saveAll(s store) { s.save() }

func callHelpers(c *bartender.Context, unknown store, callback func(), numbers chan int) {
	saveAll(diskStore{})
	c.Go(func() {
		retry()                               // expected: ^blocking.retry → blocking.backOff → time.Sleep blocks
		receiveFirst(numbers)                 // expected: receiveFirst → channel receive blocks
		saveAll(diskStore{})                  // expected: saveAll → blocking.diskStore.save → os.File.Sync blocks
		saveAll(&embeddingStore{diskStore{}}) // expected: os.File.Sync blocks
		saveAll(memoryStore{})
		saveAll(unknown)
		callback()
		recurse(3)
	})
}

func countUp(yield func(int) bool) { yield(1) }

func iterate(c *bartender.Context, table map[int]int, unknown iter.Seq[int]) {
	c.Go(func() {
		for range countUp {
			time.Sleep(1) // expected: time.Sleep blocks
		}
		for range maps.Keys(table) {
			time.Sleep(1) // expected: time.Sleep blocks
		}
		for range unknown {
		}
		slices.SortFunc([]int{}, func(a, b int) int { return a - b })
	})
}

func startEachKindOfRoot(c, other *bartender.Context, l *fibernet.Listener, group *sync.WaitGroup) {
	c.GoPriority(bartender.Low, func() { retry() })       // expected: time.Sleep blocks
	c.After(1, func() { retry() })                        // expected: this is a callback, so start a fiber
	c.Every(1, func() { retry() })                        // expected: time.Sleep blocks
	c.Watch(bartender.Readable, 0, func() { retry() })    // expected: time.Sleep blocks
	c.Post(func() { retry() })                            // expected: time.Sleep blocks
	c.Call(c.Ctx(), func() error { retry(); return nil }) // expected: time.Sleep blocks
	c.CallOn(other, func() error { retry(); return nil }) // expected: time.Sleep blocks
	c.Timeout(1, func() error { retry(); return nil })    // expected: time.Sleep blocks
	c.Go(group.Wait)                                      // expected: WaitGroup.Wait blocks
	l.Serve(func(*fibernet.Conn) { retry() })             // expected: time.Sleep blocks
	c.Group(func(g *bartender.Group) error {
		g.Go(func() error { retry(); return nil }) // expected: time.Sleep blocks
		return nil
	})
	events.New(c).Bind("tick", events.Timer, func(events.Event) error { retry(); return nil }) // expected: time.Sleep blocks
}

type server struct {
	handler  fibernet.Handler
	commands map[string]func()
	onExit   func()
}

func newServer() *server {
	s := &server{onExit: func() { time.Sleep(1) }}
	s.handler = fibernet.Handler{Request: s.handleRequest}
	s.handler.Close = func(*fibernet.Conn, error) { retry() } // expected: time.Sleep blocks
	s.commands = map[string]func(){"save": s.save}
	return s
}

func (s *server) handleRequest(conn *fibernet.Conn) error {
	s.commands["save"]()
	return nil
}

func (s *server) save() { retry() } // expected: time.Sleep blocks

func runServer(ctx context.Context) {
	s := newServer()
	defer s.onExit()
	fibernet.ServeCores(ctx, "tcp", ":0", 0, func(c *bartender.Context, l *fibernet.Listener) error {
		return l.ServeRequests(s.handler)
	})
}

func sleepAnywhere(c *bartender.Context) {
	if c.OnLoop() {
		c.Sleep(1)
	} else {
		time.Sleep(1)
	}
}

func sleepInBothModes(c *bartender.Context) {
	c.Go(func() { sleepAnywhere(c) })
	go sleepAnywhere(c)
}

func offloadVoid(c *bartender.Context, work func()) {
	bartender.Offload(c, func(context.Context) (any, error) { work(); return nil, nil })
}

func measure(work func()) { work() }

func passFunctions(c *bartender.Context) {
	c.Go(func() {
		offloadVoid(c, func() { measure(retry) })
		measure(func() {})
	})
}
