package probe

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/bartender/bartender/monitor"
)

// ticksPerSecond is USER_HZ, the unit of the times in procfs.
const ticksPerSecond = 100

// Process checks that a process is running, and optionally its use of resources. Exactly one of
// PIDFile and Name must be set. The limits apply to the sum over all processes that have Name, and
// require Linux.
type Process struct {
	PIDFile   string  // a file that contains the process ID
	Name      string  // the executable's base name; requires Linux
	MaxCPU    float64 // percent of one CPU, sampled as by [CPU]; 0 means no limit
	MaxMemory Size    // resident memory; 0 means no limit
}

func (p Process) hasLimits() bool { return p.MaxCPU > 0 || p.MaxMemory > 0 }

// Validate checks the fields and, for Name and the limits, that procfs is available.
func (p Process) Validate() error {
	switch {
	case (p.PIDFile == "") == (p.Name == ""):
		return errors.New("exactly one of pid_file or name is required")
	case !(p.MaxCPU >= 0) || p.MaxMemory < 0:
		return fmt.Errorf("max_cpu (%v) and max_memory (%v) must not be negative", p.MaxCPU, p.MaxMemory)
	case p.Name == "" && !p.hasLimits():
		return nil
	}
	_, err := os.Stat(procDirectory + "/self/stat")
	return wrapUnsupported(err)
}

// Check finds the process by Name or PIDFile, and applies the limits. On Linux, a zombie counts as
// not running.
func (p Process) Check(ctx context.Context) monitor.Result {
	find := p.findByPIDFile
	if p.Name != "" {
		find = p.findByName
	}
	processes, err := find()
	if err != nil {
		return monitor.Failed(err)
	}
	subject := fmt.Sprintf("process %d is running", processes[0].pid)
	if len(processes) > 1 {
		subject = fmt.Sprintf("%d processes are running", len(processes))
	}
	if !p.hasLimits() {
		return monitor.Result{Cause: subject}
	}
	var resident Size
	for _, process := range processes {
		if !process.isVisible {
			return monitor.Result{Level: monitor.Critical, Advisory: true, Cause: subject + ", but procfs does not show its use of resources to this user"}
		}
		resident += process.resident
	}
	usage := fmt.Sprintf("%s, with %v of memory", subject, resident)
	if p.MaxMemory > 0 && resident > p.MaxMemory {
		return monitor.Critical.Resultf("%s; max_memory is %v", usage, p.MaxMemory)
	}
	if p.MaxCPU == 0 {
		return monitor.Result{Cause: usage}
	}
	percent, err := sampleCPUPercent(ctx, processes)
	if err != nil {
		return monitor.Failed(err)
	}
	usage = fmt.Sprintf("%s and %.0f%% of a CPU", usage, percent)
	if percent > p.MaxCPU {
		return monitor.Critical.Resultf("%s; max_cpu is %v%%", usage, p.MaxCPU)
	}
	return monitor.Result{Cause: usage}
}

// sampleCPUPercent measures the CPU time of processes. One that exits meanwhile adds nothing.
func sampleCPUPercent(ctx context.Context, processes []processStat) (float64, error) {
	start, tickCount := time.Now(), int64(0)
	for i, process := range processes {
		processes[i] = readProcessStat(process.pid)
	}
	if err := waitSampleInterval(ctx); err != nil {
		return 0, err
	}
	for _, before := range processes {
		tickCount += max(readProcessStat(before.pid).cpuTicks-before.cpuTicks, 0)
	}
	return 100 * float64(tickCount) / ticksPerSecond / time.Since(start).Seconds(), nil
}

func (p Process) findByPIDFile() ([]processStat, error) {
	data, err := os.ReadFile(p.PIDFile)
	if err != nil {
		return nil, err
	}
	var pid int32
	if _, err := fmt.Sscan(string(data), &pid); err != nil || pid <= 0 {
		return nil, fmt.Errorf("%s contains no process ID", p.PIDFile)
	}
	process := readProcessStat(int(pid))
	if process.isZombie || syscall.Kill(int(pid), 0) == syscall.ESRCH {
		return nil, fmt.Errorf("process %d is not running", pid)
	}
	return []processStat{process}, nil
}

// findByName returns the processes that have p.Name: all of them if p has limits, and otherwise one.
func (p Process) findByName() (processes []processStat, err error) {
	entries, err := os.ReadDir(procDirectory)
	if err != nil {
		return nil, err
	}
	for _, e := range entries {
		pid, err := strconv.Atoi(e.Name())
		if err != nil {
			continue
		}
		if process := readProcessStat(pid); process.hasName(p.Name) && !process.isZombie {
			processes = append(processes, process)
			if !p.hasLimits() {
				break
			}
		}
	}
	if processes == nil {
		return nil, fmt.Errorf("no process is named %s", p.Name)
	}
	return processes, nil
}

// processStat is the content of /proc/PID/stat.
type processStat struct {
	pid       int
	isVisible bool // false if the file cannot be read, and the other fields are zero
	name      string
	isZombie  bool
	cpuTicks  int64
	resident  Size
}

func (s processStat) hasName(name string) bool {
	if len(s.name) == 15 && len(name) > 15 && strings.HasPrefix(name, s.name) { // The kernel truncates the name to 15 bytes; cmdline has all of it.
		args, _ := os.ReadFile(filepath.Join(procDirectory, strconv.Itoa(s.pid), "cmdline"))
		return strings.Contains(string(args), name)
	}
	return s.name == name
}

// readProcessStat parses "PID (NAME) STATE ...", where NAME may contain any character.
func readProcessStat(pid int) processStat {
	data, _ := os.ReadFile(filepath.Join(procDirectory, strconv.Itoa(pid), "stat"))
	_, rest, _ := strings.Cut(string(data), "(")
	name, rest, found := strings.CutLast(rest, ") ")
	if !found {
		return processStat{pid: pid}
	}
	fields := strings.Fields(rest)
	parseField := func(number int) (value int64) { // numbered as in proc_pid_stat(5), where STATE is 3
		if index := number - 3; index < len(fields) {
			value, _ = strconv.ParseInt(fields[index], 10, 64)
		}
		return value
	}
	const userTime, systemTime, residentPages = 14, 15, 24
	return processStat{pid: pid, isVisible: true, name: name, isZombie: strings.HasPrefix(rest, "Z"),
		cpuTicks: parseField(userTime) + parseField(systemTime), resident: Size(parseField(residentPages)) * Size(os.Getpagesize())}
}
