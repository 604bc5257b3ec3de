//go:build !linux

package probe

import (
	"encoding/binary"
	"fmt"

	"golang.org/x/sys/unix"
)

// readLoadAverage returns the five-minute average from struct loadavg: three uint32 averages, then a long scale.
func readLoadAverage() (float64, error) {
	raw, err := unix.SysctlRaw("vm.loadavg")
	if err != nil {
		return 0, err
	}
	var scale float64
	switch len(raw) {
	case 16:
		scale = float64(binary.NativeEndian.Uint32(raw[12:]))
	case 24:
		scale = float64(binary.NativeEndian.Uint64(raw[16:]))
	default:
		return 0, fmt.Errorf("vm.loadavg has %d bytes, expected 16 or 24", len(raw))
	}
	return float64(binary.NativeEndian.Uint32(raw[4:])) / scale, nil
}

func countMachineCPUs() (int, error) {
	n, err := unix.SysctlUint32("hw.ncpu")
	return int(n), err
}
