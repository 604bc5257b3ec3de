package probe

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
)

// cgroupVersion contains the names that differ between cgroup v1 and v2.
type cgroupVersion struct {
	controller           string // in /proc/self/cgroup
	limitFile, usageFile string // in the cgroup's directory
	kernelUsageFile      string // in version 1 only
	statPrefix           string // of the counters in memory.stat that include descendant cgroups
}

var cgroupVersions = map[string]cgroupVersion{ // by file system type
	"cgroup":  {"memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "memory.kmem.usage_in_bytes", "total_"},
	"cgroup2": {"", "memory.max", "memory.current", "", ""},
}

// readCgroupMemory returns the usage of each cgroup that limits this process's memory: its own
// cgroup and the visible ancestors.
func readCgroupMemory() (usages []memoryUsage) {
	mountTable, err := os.Open(procDirectory + "/self/mountinfo")
	if err != nil {
		return nil
	}
	defer mountTable.Close()
	mounts, _ := mountinfo.GetMountsFromReader(mountTable, mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	for _, mount := range mounts {
		version := cgroupVersions[mount.FSType]
		// A container may have only its own subtree mounted.
		group, err := filepath.Rel(mount.Root, findOwnCgroup(version.controller))
		if err != nil || !filepath.IsLocal(group) {
			continue
		}
		for {
			if usage, limited := version.readUsage(filepath.Join(mount.Mountpoint, group)); limited {
				usages = append(usages, usage)
			}
			if group == "." {
				break
			}
			group = filepath.Dir(group)
		}
	}
	return usages
}

// findOwnCgroup returns the path of this process's cgroup for controller, or "".
func findOwnCgroup(controller string) string {
	data, _ := os.ReadFile(procDirectory + "/self/cgroup")
	for line := range strings.Lines(string(data)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) == 3 && slices.Contains(strings.Split(fields[1], ","), controller) {
			return fields[2]
		}
	}
	return ""
}

// readUsage reads the cgroup in dir. The page cache and reclaimable slab count as available, as
// in /proc/meminfo. Version 1 does not report which kernel memory is reclaimable, so there all of
// it counts as available.
func (v cgroupVersion) readUsage(dir string) (usage memoryUsage, limited bool) {
	readNumber := func(file string) float64 {
		data, _ := os.ReadFile(filepath.Join(dir, file))
		n, _ := strconv.ParseFloat(strings.TrimSpace(string(data)), 64) // "max" parses as 0, which means no limit.
		return n
	}
	limit := readNumber(v.limitFile)
	if limit <= 0 {
		return usage, false
	}
	stat, err := readCounters(filepath.Join(dir, "memory.stat"))
	used := readNumber(v.usageFile) - stat[v.statPrefix+"active_file"] - stat[v.statPrefix+"inactive_file"]
	used -= cmp.Or(stat["slab_reclaimable"], readNumber(v.kernelUsageFile))
	return memoryUsage{limit, limit - min(max(used, 0), limit)}, err == nil
}
