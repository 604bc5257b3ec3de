package probe

import (
	"cmp"
	"context"

	"github.com/bartender/bartender/monitor"
)

// Swap checks the percentage of the machine's swap space that is in use. A machine without swap is
// OK. It requires Linux.
type Swap struct {
	Warning, Critical float64 // percent used; default 80 and 95
}

func (s Swap) thresholds() thresholds {
	return newThresholds(s.Warning, s.Critical, thresholds{80, 95})
}

// Validate checks the thresholds, and that /proc/meminfo is readable.
func (s Swap) Validate() error {
	_, err := readCounters(procDirectory + "/meminfo")
	return cmp.Or(s.thresholds().validate(100), wrapUnsupported(err))
}

// Check reads /proc/meminfo.
func (s Swap) Check(context.Context) monitor.Result {
	kiB, err := readCounters(procDirectory + "/meminfo")
	if err != nil {
		return monitor.Failed(err)
	}
	usage := memoryUsage{1024 * kiB["SwapTotal:"], 1024 * kiB["SwapFree:"]}
	if usage.total == 0 {
		return monitor.OK.Resultf("no swap space")
	}
	return s.thresholds().classify(usage.percentUsed()).Resultf("%.0f%% used, %.1f GiB free", usage.percentUsed(), usage.available/(1<<30))
}
