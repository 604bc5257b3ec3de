package epoll

import (
	"cmp"
	"os"

	"golang.org/x/sys/unix"
)

// probeNestedEpoll reports whether a nested epoll that is never waited on reports every
// event to its parent. Under gVisor it reports only the first. An epoll_wait on it before
// each sleep would also fix that, but would cost a system call on every kernel.
func probeNestedEpoll() (bool, error) {
	source, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return false, os.NewSyscallError("eventfd", err)
	}
	defer unix.Close(source)
	var epolls [2]int
	for i := range epolls {
		epolls[i], err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
		if err != nil {
			return false, os.NewSyscallError("epoll_create1", err)
		}
		defer unix.Close(epolls[i])
	}
	inner, outer := epolls[0], epolls[1]
	err = cmp.Or(
		epollControl(inner, unix.EPOLL_CTL_ADD, source, unix.EPOLLIN, 0),
		epollControl(outer, unix.EPOLL_CTL_ADD, inner, unix.EPOLLIN|unix.EPOLLET, 0)) // as Go's poller does
	if err != nil {
		return false, os.NewSyscallError("epoll_ctl", err)
	}
	isReported := func() bool {
		signalEventFD(source)
		n, _ := unix.EpollWait(outer, make([]unix.EpollEvent, 1), 0)
		_, _ = unix.Read(source, make([]byte, 8))
		return n == 1
	}
	first, second := isReported(), isReported()
	return first && second, nil
}
