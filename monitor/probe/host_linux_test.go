package probe

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/bartender/bartender/monitor"
	"golang.org/x/sys/unix"
)

func TestDiskUsesFragmentSizeAsBlockSize(t *testing.T) {
	s := convertStatfs(&unix.Statfs_t{Bsize: 1 << 20, Frsize: 4096, Blocks: 1 << 20, Bfree: 1 << 19, Bavail: 1 << 19})
	assert.Equal(t, "50% used, 2.0 GiB free", Disk{}.evaluateUsage(s).Cause)
}

func TestMemoryUsesCgroupLimit(t *testing.T) {
	defer func(original string) { procDirectory = original }(procDirectory)
	const gib = 1 << 30
	for _, tc := range []struct{ fsType, mountRoot, membership, limited string }{
		{"cgroup2", "/", "0::/", "."},
		{"cgroup2", "/", "0::/pod/app", "pod"},
		{"cgroup", "/docker/abc", "5:cpu:/elsewhere\n4:memory:/docker/abc\n0::/", "."},
	} {
		procDirectory = t.TempDir()
		v, dir := cgroupVersions[tc.fsType], procDirectory+"/groups/"+tc.limited+"/"
		writeFile(t, procDirectory+"/meminfo", "MemTotal: 67108864 kB\nMemAvailable: 60000000 kB\n")
		writeFile(t, procDirectory+"/self/cgroup", tc.membership+"\n")
		writeFile(t, procDirectory+"/self/mountinfo", fmt.Sprintf("40 36 0:36 %s %s/groups rw - %s cgroup rw\n", tc.mountRoot, procDirectory, tc.fsType))
		writeFile(t, dir+v.limitFile, fmt.Sprintln(int64(10*gib)))
		writeFile(t, dir+v.usageFile, fmt.Sprintln(int64(10*gib)))
		writeFile(t, dir+"memory.stat", fmt.Sprintf("%sactive_file %d\n%[1]sinactive_file %[2]d\n", v.statPrefix, gib/4))
		assertResult(t, Memory{}, "warning: 95% used, 0.5 GiB available of the control group's 10.0 GiB$")
		if v.kernelUsageFile == "" {
			writeFile(t, dir+"memory.stat", fmt.Sprintf("slab_reclaimable %d\nslab_unreclaimable %[1]d\n", int64(4*gib)))
		} else {
			writeFile(t, dir+"memory.stat", "")
			writeFile(t, dir+v.kernelUsageFile, fmt.Sprintln(int64(4*gib)))
		}
		assertResult(t, Memory{}, "ok: 60% used")
		for _, unlimited := range []string{"max\n", "9223372036854771712\n"} {
			writeFile(t, dir+v.limitFile, unlimited)
			assertResult(t, Memory{}, "ok: 11% used, 57.2 GiB available$")
		}
	}
}

func TestCPUCountsNeitherIdleNorIOWaitTime(t *testing.T) {
	assertResult(t, CPU{}, `\w+: \d+% used$`)
	defer func(original string) { procDirectory = original }(procDirectory)
	procDirectory = t.TempDir()
	writeFile(t, procDirectory+"/stat", "cpu  60 10 15 3 2 4 3 3 50 0\ncpu0 1 1 1 1 1 1 1 1 1 1\n")
	ticks, err := readCPUTicks()
	assert.NoError(t, err)
	assert.Equal(t, "95% used", CPU{}.evaluateTicks(cpuTicks{}, ticks).Cause)
	assert.Equal(t, monitor.Warning, CPU{}.evaluateTicks(cpuTicks{}, ticks).Level)
	assert.Equal(t, monitor.OK, CPU{}.evaluateTicks(ticks, ticks).Level)
}

func TestProcessLimits(t *testing.T) {
	pidFile := writeFile(t, t.TempDir()+"/pid", fmt.Sprintln(os.Getpid()))
	assertResult(t, Process{PIDFile: pidFile, MaxMemory: 1e12}, `ok: process \d+ is running, with [\d.]+ [MG]B of memory$`)
	assertResult(t, Process{PIDFile: pidFile, MaxMemory: 1e6}, `critical: .*; max_memory is 1 MB$`)

	go func() {
		for t.Context().Err() == nil {
		}
	}()
	assertResult(t, Process{PIDFile: pidFile, MaxCPU: 0.1}, `critical: .* of a CPU; max_cpu is 0.1%$`)

	defer func(original string) { procDirectory = original }(procDirectory)
	procDirectory = t.TempDir()
	for _, pid := range []string{"self", "7", "8"} {
		writeFile(t, procDirectory+"/"+pid+"/stat", fmt.Sprint("7 (worker) S", strings.Repeat(" 5", 20), " ", 1<<30/os.Getpagesize()))
	}
	assertResult(t, Process{Name: "worker", MaxMemory: 2e9}, "critical: 2 processes are running, with 2.147 GB of memory")
	assert.True(t, Process{PIDFile: pidFile, MaxMemory: 1}.Check(t.Context()).Advisory, "procfs hides the process")
}
