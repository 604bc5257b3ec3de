//go:build linux

// Bench measures Bartender beside its peers and prints the figures as Markdown tables.
//
// Usage, from the root of the repository:
//
//	go run -C bench . [flags] [echo] [sockets] [http] [ws] [ops] [sim] [self] [headline]
//
// README.md describes the method and the flags.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"time"

	"github.com/bartender/bartender/bench/internal/table"
)

var suites = map[string]func() []table.Table{
	"echo": echoSuite, "sockets": socketsSuite, "http": httpSuite, "ws": webSocketSuite, "ops": opsSuite, "sim": simSuite,
	"files": filesSuite, "self": selfSuite, "headline": headlineSuite,
}

func main() {
	if err := run(os.Args[1:], os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(args []string, out io.Writer) error {
	runtime.LockOSThread() // children get SIGKILL when the thread that started them exits; see load.DialIsolated
	defer runtime.UnlockOSThread()
	r := &table.Runner{Out: out, Rows: new(regexp.Regexp), Sides: new(regexp.Regexp)}
	flags := flag.NewFlagSet("bench", flag.ExitOnError)
	flags.TextVar(r.Rows, "rows", regexp.MustCompile(""), "run the rows whose names match this `regexp`")
	flags.TextVar(r.Sides, "servers", regexp.MustCompile(""), "run the sides whose names match this `regexp`")
	flags.IntVar(&r.Rounds, "rounds", 3, "how many times each side is started in a new process")
	flags.DurationVar(&r.Duration, "duration", 500*time.Millisecond, "measured time per side and round")
	flags.DurationVar(&r.Slice, "slice", 50*time.Millisecond, "how long one side runs before the next")
	flags.StringVar(&r.Baseline, "baseline", "", "also run Bartender's sides with the library in this `directory`")
	flags.StringVar(&r.ProfileDir, "cpuprofile", "", "write CPU profiles of Bartender's sides to this `directory`")
	flags.BoolFunc("quick", "short for -rounds 1 -duration 200ms", func(string) error {
		r.Rounds, r.Duration = 1, 200*time.Millisecond
		return nil
	})
	chart := flags.String("chart", "", "end with a table of the headline rows, and draw them in this SVG `file`")
	list := flags.Bool("list", false, "print the names of the rows and their sides, and measure nothing")

	var names []string
	for flags.Parse(args); flags.NArg() > 0; flags.Parse(flags.Args()[1:]) {
		names = append(names, flags.Arg(0))
	}
	if names == nil {
		names = []string{"self", "echo", "sockets", "http", "ws", "ops", "sim"}
	}
	if r.Rounds < 1 || r.Duration <= 0 || r.Slice <= 0 {
		return fmt.Errorf("-rounds (%d), -duration (%v) and -slice (%v) must be positive", r.Rounds, r.Duration, r.Slice)
	}
	if r.Baseline != "" {
		if err := checkBaseline(r.Baseline); err != nil {
			return fmt.Errorf("-baseline %q is not the root of a checkout: %w", r.Baseline, err)
		}
	}
	var tables []table.Table
	for _, name := range names {
		suite, ok := suites[name]
		if !ok {
			return fmt.Errorf("unknown suite %q: the suites are %s", name, slices.Sorted(maps.Keys(suites)))
		}
		tables = append(tables, suite()...)
	}
	tables = r.Choose(tables)
	if len(tables) == 0 {
		return errors.New("nothing matches -rows and -servers; -list alone prints the names")
	}
	if *list {
		r.List(tables)
		return nil
	}
	if r.ProfileDir != "" {
		if err := os.MkdirAll(r.ProfileDir, 0o777); err != nil {
			return err
		}
	}
	fmt.Fprintf(out, "%s on %s, %d rounds of %v per side, in slices of %v. A ratio is to the best peer; above 1, Bartender is ahead.\n",
		runtime.Version(), runtime.GOARCH, r.Rounds, r.Duration, min(r.Slice, r.Duration))
	if err := r.Run(tables); err != nil || *chart == "" {
		return err
	}
	return os.WriteFile(*chart, []byte(r.Chart(headlines)), 0o666)
}

// checkBaseline returns an error unless directory contains the library's go.mod.
func checkBaseline(directory string) error {
	modFile, err := os.ReadFile(filepath.Join(directory, "go.mod"))
	if err == nil && !regexp.MustCompile(`(?m)^module `+regexp.QuoteMeta(module)+`\s`).Match(modFile) {
		return fmt.Errorf("its go.mod does not declare module %s", module)
	}
	return err
}
