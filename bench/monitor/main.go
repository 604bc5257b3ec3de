//go:build linux

// Monitor measures the event queue and barwatch, and prints Markdown tables.
//
//	go run -C bench ./monitor [-rows REGEXP]
//
// It takes about three minutes and two idle cores: one for the measured process, and one for the
// server that it checks. The check row needs Debian's prometheus-blackbox-exporter. All traffic
// stays on loopback.
package main

import (
	"flag"
	"fmt"
	"os"
	"regexp"
	"time"

	"github.com/bartender/bartender/bench/internal/table"
)

func main() {
	r := &table.Runner{Out: os.Stdout, Rows: new(regexp.Regexp), Sides: regexp.MustCompile("")}
	flag.TextVar(r.Rows, "rows", regexp.MustCompile(""), "run the rows whose names match this `regexp`")
	flag.IntVar(&r.Rounds, "rounds", 5, "measurements of each side, except in the scale, hung and history rows")
	flag.DurationVar(&r.Duration, "duration", 150*time.Millisecond, "length of one measurement of events; one of checks takes ten times this")
	flag.Parse()
	if err := r.Run(r.Choose([]table.Table{newEventsTable(), newCheckTable(), newScaleTable(), newHungChecksTable(), newHistoryTable()})); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}
