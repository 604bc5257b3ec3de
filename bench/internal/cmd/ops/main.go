//go:build linux

// Ops runs one side of one operation, in slices that the runner requests.
package main

import (
	"flag"
	"log"
	"slices"

	"github.com/bartender/bartender/bench/internal/child"
	"github.com/bartender/bartender/bench/internal/ops"
)

func main() {
	name := flag.String("op", "", "name of the operation")
	side := flag.String("side", ops.Epoll, "implementation to run")
	size := flag.Int("size", 1, "size of the work")
	flag.Parse()
	all := slices.Concat(ops.All, ops.Files)
	i := slices.IndexFunc(all, func(op ops.Op) bool { return op.Name == *name })
	if i < 0 {
		log.Fatalf("unknown operation %q", *name)
	}
	child.Check(all[i].Run(*side, *size, child.ServeSlices))
}
