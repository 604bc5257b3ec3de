//go:build !linux

package probe

// readCgroupMemory returns nil: only Linux has cgroups.
func readCgroupMemory() []memoryUsage { return nil }
