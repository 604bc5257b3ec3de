//go:build linux

package main

import (
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/bartender/bartender/bench/internal/proc"
	"github.com/bartender/bartender/bench/internal/table"
)

var (
	wallSeconds = table.Column{Name: "Seconds", Better: table.Lower}
	wallEach    = table.Column{Name: "µs per exchange or seed"}
)

// simSuite times whole test processes, from start to exit. Its work is fixed, so it ignores -duration.
func simSuite() []table.Table {
	ring, replica := module+"/bench/internal/simload", module+"/examples/replica"
	ringRow := func(name string, hosts, senderCount, seconds int) table.Row {
		return simRow(name, senderCount*seconds, ring, nil,
			"-hosts", strconv.Itoa(hosts), "-talkers", strconv.Itoa(senderCount), "-seconds", strconv.Itoa(seconds))
	}
	const seeds, exchanges = 1000, 60_000
	return []table.Table{{Title: "Simulation", Columns: []table.Column{wallSeconds, wallEach}, Rows: []table.Row{
		ringRow("sim/hour/3hosts", 3, 3, 3600),
		simRow(fmt.Sprintf("sim/replica/%dseeds", seeds), seeds, replica, []string{fmt.Sprint("SIM_SEEDS=", seeds)}, "-test.run", "NoAcknowledgedWrite"),
		ringRow("sim/hosts/3", 3, 3, exchanges/3),
		ringRow("sim/hosts/100", 100, 100, exchanges/100),
		ringRow("sim/hosts/100-97idle", 100, 3, exchanges/3),
		ringRow("sim/hosts/1000", 1000, 1000, exchanges/1000),
	}}}
}

func simRow(name string, count int, testPackage string, env []string, args ...string) table.Row {
	return table.Row{Name: name, Sides: []table.Side{{Name: "bartender", Role: table.Ours, Measure: func(t table.Trial) (table.Sample, error) {
		program, err := proc.Source{Baseline: t.Baseline}.BuildTest(testPackage)
		if err != nil {
			return nil, err
		}
		began := time.Now()
		_, err = proc.BothCores.Output("env", slices.Concat(env, []string{program}, args)...)
		took := time.Since(began)
		return table.Sample{wallSeconds: took.Seconds(), wallEach: toMicroseconds(took) / float64(count)}, err
	}}}}
}
