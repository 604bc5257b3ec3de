//go:build !linux

package sys

import (
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	pipeAtomicWriteSize = 512 // PIPE_BUF
	ioctlGetTermios     = unix.TIOCGETA
)

func getStatusFlags(fd int) (int, error) { return unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0) }

// reopenNonblocking always fails on these systems, where opening /dev/fd/N only duplicates the
// descriptor.
func reopenNonblocking(_, _ int, _ *unix.Stat_t) (reopenedFD int, ok bool) { return -1, false }

// isInputShutDown reports whether the message socket fd is at EOF. recvfrom returns a source
// address for an empty message, and none at EOF.
func isInputShutDown(fd int) bool {
	var first [1]byte
	n, from, err := syscall.Recvfrom(fd, first[:], unix.MSG_PEEK|unix.MSG_DONTWAIT)
	return n == 0 && from == nil && err == nil
}
