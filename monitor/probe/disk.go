package probe

import (
	"cmp"
	"context"
	"os"

	"github.com/moby/sys/mountinfo"

	"github.com/bartender/bartender/monitor"
)

// Disk checks a file system's usage of space and of inodes, and reports the worse. As in df, space
// reserved for root does not count as free.
type Disk struct {
	Path              string  // any path on the file system; default /
	Warning, Critical float64 // percent used; default 85 and 95
	Mounted           bool    // Critical unless Path is a mount point
}

// fileSystemStats is the result of statfs, with the same field types on every platform.
type fileSystemStats struct{ blockSize, blocks, free, available, inodes, freeInodes float64 }

func (d Disk) thresholds() thresholds {
	return newThresholds(d.Warning, d.Critical, thresholds{85, 95})
}

// Validate checks the thresholds. A missing Path is not a configuration error, because it may be
// an unmounted volume; Check reports it.
func (d Disk) Validate() error {
	if d.Mounted {
		if _, err := mountinfo.GetMounts(nil); err != nil {
			return wrapUnsupported(err)
		}
	}
	return d.thresholds().validate(100)
}

// Check calls statfs on Path and compares the usage with the thresholds.
func (d Disk) Check(context.Context) monitor.Result {
	path := cmp.Or(d.Path, "/")
	s, err := statfs(path)
	if err != nil {
		return monitor.Failed(&os.PathError{Op: "statfs", Path: path, Err: err})
	}
	if d.Mounted {
		mounted, err := mountinfo.Mounted(path)
		if err != nil {
			return monitor.Failed(err)
		}
		if !mounted {
			return monitor.Critical.Resultf("nothing is mounted on %s", path)
		}
	}
	return d.evaluateUsage(s)
}

func (d Disk) evaluateUsage(s fileSystemStats) monitor.Result {
	available := max(s.available, 0) // negative on the BSDs when root uses reserved blocks
	used := 100 * (s.blocks - s.free) / max(s.blocks-s.free+available, 1)
	if inodes := 100 * (s.inodes - s.freeInodes) / max(s.inodes, 1); d.thresholds().classify(inodes) > d.thresholds().classify(used) {
		return d.thresholds().classify(inodes).Resultf("%.0f%% of inodes used", inodes)
	}
	return d.thresholds().classify(used).Resultf("%.0f%% used, %.1f GiB free", used, available*s.blockSize/(1<<30))
}
