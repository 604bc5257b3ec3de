package probe

import (
	"fmt"
	"os"
	"regexp"
)

func readLoadAverage() (float64, error) {
	data, err := os.ReadFile(procDirectory + "/loadavg")
	if err != nil {
		return 0, err
	}
	var oneMinute, fiveMinutes float64
	_, err = fmt.Sscan(string(data), &oneMinute, &fiveMinutes)
	return fiveMinutes, err
}

var cpuLinePattern = regexp.MustCompile(`(?m)^cpu\d+ `)

// countMachineCPUs counts the online CPUs, regardless of this process's affinity.
func countMachineCPUs() (int, error) {
	data, err := os.ReadFile(procDirectory + "/stat")
	return max(len(cpuLinePattern.FindAllIndex(data, -1)), 1), err
}
