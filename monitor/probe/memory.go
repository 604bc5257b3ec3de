package probe

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/bartender/bartender/monitor"
)

// Memory checks the percentage of memory that is not available to new processes. If a cgroup
// limits this process, as in a container, the higher of the cgroup's and the machine's percentage
// is used. It requires Linux.
type Memory struct {
	Warning, Critical float64 // percent used; default 90 and 97
}

// memoryUsage is the total and the available memory, in bytes.
type memoryUsage struct{ total, available float64 }

func (u memoryUsage) percentUsed() float64 { return 100 * (u.total - u.available) / u.total }

func (m Memory) thresholds() thresholds {
	return newThresholds(m.Warning, m.Critical, thresholds{90, 97})
}

// Validate checks the thresholds, and that /proc/meminfo reports MemAvailable.
func (m Memory) Validate() error {
	_, err := readMachineMemory()
	return cmp.Or(m.thresholds().validate(100), wrapUnsupported(err))
}

// Check reads /proc/meminfo and the control groups.
func (m Memory) Check(context.Context) monitor.Result {
	machine, err := readMachineMemory()
	if err != nil {
		return monitor.Failed(err)
	}
	highest, suffix := machine, ""
	for _, group := range readCgroupMemory() {
		if group.total < machine.total && group.percentUsed() > highest.percentUsed() {
			highest = group
			suffix = fmt.Sprintf(" of the control group's %.1f GiB", group.total/(1<<30))
		}
	}
	return m.thresholds().classify(highest.percentUsed()).Resultf("%.0f%% used, %.1f GiB available%s", highest.percentUsed(), highest.available/(1<<30), suffix)
}

func readMachineMemory() (memoryUsage, error) {
	kiB, err := readCounters(procDirectory + "/meminfo")
	if err != nil {
		return memoryUsage{}, err
	}
	available, found := kiB["MemAvailable:"]
	if !found || kiB["MemTotal:"] == 0 {
		return memoryUsage{}, fmt.Errorf("%s/meminfo lacks MemTotal or MemAvailable", procDirectory)
	}
	return memoryUsage{1024 * kiB["MemTotal:"], 1024 * available}, nil
}

// readCounters parses a file in which each line is a name and a number.
func readCounters(path string) (map[string]float64, error) {
	data, err := os.ReadFile(path)
	counters := map[string]float64{}
	for line := range strings.Lines(string(data)) {
		if fields := strings.Fields(line); len(fields) >= 2 {
			counters[fields[0]], _ = strconv.ParseFloat(fields[1], 64)
		}
	}
	return counters, err
}
