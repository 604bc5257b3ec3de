// Package child is the part that all measured programs share: their flags, and their end of the runner's commands.
//
// A program prints "listening on ADDR". After that it answers each line of its standard input with a line of Stats
// in JSON, and exits when that input ends. The commands are "stats", "collect", "profile FILE", "unprofile" and, for a
// program that generates its own load, "run DURATION".
package child

import (
	"bufio"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"strings"
	"sync/atomic"
	"time"
)

// Addr is the address that every server listens on.
const Addr = "127.0.0.1:0"

// MessageSize is the size of a broadcast message.
const MessageSize = 64

// Greeting is what a broadcast server sends a client once it has joined.
var Greeting = []byte{'+'}

// The flags that servers may use.
var (
	Buffer   = flag.Int("buffer", 4096, "size of the read buffer, for servers with one per connection")
	Compress = flag.Bool("compress", false, "accept permessage-deflate, for WebSocket servers")
	To       = flag.String("to", "", "address that a proxy forwards to")
)

// Stats holds a server's running totals.
type Stats struct {
	Allocs uint64 // heap objects allocated
	Live   uint64 // bytes of heap and stacks in use
	Jobs   uint64 // jobs done by the busy goroutines
	Slice  Slice  `json:",omitzero"` // the result of the command "run"
}

// A Slice is the work that a program did in one time slice.
type Slice struct {
	Count        int // operations completed
	Elapsed, CPU time.Duration
	Allocs       uint64
	Latencies    []time.Duration // only for operations that are timed individually
}

var jobs atomic.Uint64

// Main runs the server that the first argument after the flags names. It does not return.
func Main(servers map[string]func() error) {
	busy := flag.Int("busy", 0, "number of goroutines that compute beside the server")
	flag.Parse()
	serve, ok := servers[flag.Arg(0)]
	if !ok {
		log.Fatalf("unknown server %q", flag.Arg(0))
	}
	for range *busy {
		go runBusyJobs()
	}
	go serveCommands(nil)
	log.Fatalf("server ended: %v", serve())
}

// Listening tells the harness that the server is ready.
func Listening(addr string) { fmt.Println("listening on", addr) }

// Check ends the process if err is not nil.
func Check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// startProfile starts a CPU profile, which pprof.StopCPUProfile ends.
func startProfile(path string) {
	f, err := os.Create(path)
	Check(err)
	Check(pprof.StartCPUProfile(f))
}

// ServeSlices is Main for a program that generates its own load. It executes commands on the calling goroutine or
// fiber, and calls runSlice for each "run". It does not return. A Context that calls it needs WithStallReport(0):
// the wait for a command looks like a blocked loop, after which the loop would time every fiber switch.
func ServeSlices(runSlice func(time.Duration) Slice) {
	Listening("stdin")
	serveCommands(runSlice)
}

func serveCommands(runSlice func(time.Duration) Slice) {
	var mem runtime.MemStats
	out := json.NewEncoder(os.Stdout)
	for in := bufio.NewScanner(os.Stdin); in.Scan(); {
		var slice Slice
		switch command, arg, _ := strings.Cut(in.Text(), " "); command {
		case "run":
			d, err := time.ParseDuration(arg)
			Check(err)
			slice = runSlice(d)
		case "collect":
			runtime.GC() // a sync.Pool lasts for two collections
			debug.FreeOSMemory()
		case "profile":
			startProfile(arg)
		case "unprofile":
			pprof.StopCPUProfile()
		}
		runtime.ReadMemStats(&mem)
		Check(out.Encode(Stats{Allocs: mem.Mallocs, Live: mem.HeapAlloc + mem.StackInuse, Jobs: jobs.Load(), Slice: slice}))
	}
	os.Exit(0)
}

// runBusyJobs simulates the rest of an application: it computes and allocates, and never waits.
func runBusyJobs() {
	const doc = `{"id":[1,2,3,4,5,6,7,8],"price":[9.5,12.25,100],"stock":[0,14,250,3]}`
	for {
		var v map[string][]float64
		Check(json.Unmarshal([]byte(doc), &v))
		jobs.Add(1)
	}
}
