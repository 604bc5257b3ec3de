//go:build linux

// Package sys makes the system calls of the load generator and the bare server without telling Go's scheduler.
package sys

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// Recv receives into p without waiting.
func Recv(fd int, p []byte) (int, error) {
	return transfer(unix.SYS_RECVFROM, fd, p, unix.MSG_DONTWAIT)
}

// Send sends as much of p as fits without waiting.
func Send(fd int, p []byte) (int, error) {
	return transfer(unix.SYS_SENDTO, fd, p, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
}

func transfer(call uintptr, fd int, p []byte, flags uintptr) (int, error) {
	return result(unix.RawSyscall6(call, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)), flags, 0, 0))
}

// EpollWait waits for up to msec milliseconds, or for ever if that is negative. It keeps its share of the
// scheduler meanwhile, so the runtime interrupts a long wait with EINTR.
func EpollWait(epfd int, events []unix.EpollEvent, msec int) (int, error) {
	return result(unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(epfd), uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), uintptr(msec), 0, 0))
}

func result(n, _ uintptr, errno unix.Errno) (int, error) {
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}

// EpollCtl adds or changes the interest in fd, whose events will carry id in their Fd field.
func EpollCtl(epfd, op, fd, id int, events uint32) error {
	return unix.EpollCtl(epfd, op, fd, &unix.EpollEvent{Events: events, Fd: int32(id)})
}
