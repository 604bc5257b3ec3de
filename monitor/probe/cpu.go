package probe

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"time"

	"github.com/bartender/bartender/monitor"
)

// maxSampleInterval is the time between the two readings of a CPU counter.
const maxSampleInterval = time.Second

// CPU checks the percentage of the machine's CPU time that is neither idle nor waiting for I/O.
// Each run samples it for one second, or for half of its timeout if that is less. It requires Linux.
type CPU struct {
	Warning, Critical float64 // percent of all CPUs; default 90 and 98
}

func (c CPU) thresholds() thresholds { return newThresholds(c.Warning, c.Critical, thresholds{90, 98}) }

// Validate checks the thresholds, and that /proc/stat is readable.
func (c CPU) Validate() error {
	_, err := readCPUTicks()
	return cmp.Or(c.thresholds().validate(100), wrapUnsupported(err))
}

// Check reads /proc/stat before and after the sample interval.
func (c CPU) Check(ctx context.Context) monitor.Result {
	before, err := readCPUTicks()
	if err := cmp.Or(err, waitSampleInterval(ctx)); err != nil {
		return monitor.Failed(err)
	}
	after, err := readCPUTicks()
	if err != nil {
		return monitor.Failed(err)
	}
	return c.evaluateTicks(before, after)
}

func (c CPU) evaluateTicks(before, after cpuTicks) monitor.Result {
	busy, idle := max(after.busy-before.busy, 0), max(after.idle-before.idle, 0) // iowait can decrease
	percent := 100 * busy / max(busy+idle, 1)
	return c.thresholds().classify(percent).Resultf("%.0f%% used", percent)
}

type cpuTicks struct{ busy, idle float64 }

// readCPUTicks parses the first line of /proc/stat. Guest time is already part of user time.
func readCPUTicks() (cpuTicks, error) {
	data, err := os.ReadFile(procDirectory + "/stat")
	if err != nil {
		return cpuTicks{}, err
	}
	var user, nice, system, idle, iowait, irq, softirq, steal float64
	if _, err := fmt.Sscanf(string(data), "cpu %f %f %f %f %f %f %f %f", &user, &nice, &system, &idle, &iowait, &irq, &softirq, &steal); err != nil {
		return cpuTicks{}, fmt.Errorf("parsing %s/stat: %w", procDirectory, err)
	}
	return cpuTicks{busy: user + nice + system + irq + softirq + steal, idle: idle + iowait}, nil
}

// waitSampleInterval waits for maxSampleInterval, or for half of the time until ctx's deadline.
func waitSampleInterval(ctx context.Context) error {
	select {
	case <-time.After(min(maxSampleInterval, timeUntilDeadline(ctx)/2)):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// timeUntilDeadline returns the time left in ctx, or the monitor's default timeout if it has no deadline.
func timeUntilDeadline(ctx context.Context) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return time.Until(deadline)
	}
	return 10 * time.Second
}
