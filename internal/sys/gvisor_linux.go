package sys

import (
	"sort"

	"golang.org/x/sys/unix"
)

// minSendBufferSize is the minimum SO_SNDBUF under gVisor.
const minSendBufferSize = 4 << 10

// estimateUnacknowledged implements Unacknowledged for gVisor, whose SIOCOUTQ is always zero.
//
// A gVisor socket is writable exactly while fewer than SO_SNDBUF bytes are queued. A binary
// search over SO_SNDBUF therefore finds the byte count, rounded down to a multiple of
// minSendBufferSize. SO_SNDBUF is restored, but gVisor no longer auto-tunes it afterwards. A
// half-closed socket is always writable, so its TCP state is used to tell whether output is
// unacknowledged.
func (k *System) estimateUnacknowledged(fd int) int {
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return -1
	}
	switch info.State {
	case unix.BPF_TCP_FIN_WAIT1, unix.BPF_TCP_CLOSING, unix.BPF_TCP_LAST_ACK:
		return 1
	}
	size, err := k.Option(fd, unix.SOL_SOCKET, unix.SO_SNDBUF)
	if err != nil {
		return -1
	}
	setBufferSize := func(n int) {
		_ = k.SetOption(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, n/2) // the kernel doubles it
	}
	defer setBufferSize(size)
	isQueuedAtMost := func(steps int) bool {
		setBufferSize((steps + 1) * minSendBufferSize)
		return k.Ready(fd, Writable)
	}
	if isQueuedAtMost(0) {
		return 0 // the usual case, without a search
	}
	return sort.Search(size/minSendBufferSize, isQueuedAtMost) * minSendBufferSize
}
