package probe

import (
	"cmp"
	"context"

	"github.com/bartender/bartender/monitor"
)

// Load checks the five-minute load average per CPU. The kernel has one average for the whole
// machine, so the divisor is the machine's CPU count, even in a container that may use only some
// of the CPUs.
type Load struct {
	Warning, Critical float64 // load per CPU; default 1.5 and 3
}

func (l Load) thresholds() thresholds {
	return newThresholds(l.Warning, l.Critical, thresholds{1.5, 3})
}

// Validate checks the thresholds, and that the load average and the CPU count are readable.
func (l Load) Validate() error {
	_, loadErr := readLoadAverage()
	_, cpuCountErr := countMachineCPUs()
	return cmp.Or(l.thresholds().validate(10000), wrapUnsupported(loadErr), wrapUnsupported(cpuCountErr))
}

// Check reads the load average.
func (l Load) Check(context.Context) monitor.Result {
	load, err := readLoadAverage()
	if err != nil {
		return monitor.Failed(err)
	}
	cpuCount, err := countMachineCPUs()
	if err != nil {
		return monitor.Failed(err)
	}
	return l.thresholds().classify(load/float64(cpuCount)).Resultf("load %.2f on %d CPUs", load, cpuCount)
}
