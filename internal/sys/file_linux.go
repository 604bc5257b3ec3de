package sys

import (
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	pipeAtomicWriteSize = 4096 // PIPE_BUF
	ioctlGetTermios     = unix.TCGETS
)

func getStatusFlags(fd int) (int, error) {
	return convertSyscallResult(syscall.RawSyscall(unix.SYS_FCNTL, uintptr(fd), unix.F_GETFL, 0))
}

// reopenNonblocking opens a pipe or pseudo-terminal slave again, with O_NONBLOCK. Other
// devices are excluded: opening one could create a new instance, or change a serial line's
// control signals.
func reopenNonblocking(fd, flags int, st *unix.Stat_t) (reopenedFD int, ok bool) {
	const firstSlave, lastSlave = 136, 143 // major device numbers
	fileType, major := st.Mode&unix.S_IFMT, unix.Major(uint64(st.Rdev))
	isSlave := fileType == unix.S_IFCHR && firstSlave <= major && major <= lastSlave
	if fileType != unix.S_IFIFO && !isSlave || flags&unix.O_DIRECT != 0 { // open cannot request a packet-mode pipe
		return -1, false
	}
	mode := flags&unix.O_ACCMODE | unix.O_NONBLOCK | unix.O_NOCTTY | unix.O_CLOEXEC
	reopenedFD, err := unix.Open("/proc/self/fd/"+strconv.Itoa(fd), mode, 0)
	return reopenedFD, err == nil
}

// isInputShutDown reports whether the message socket fd is at EOF. gVisor may not report
// POLLRDHUP, so there a SOCK_SEQPACKET socket is at EOF if it is readable with no unread
// bytes.
func isInputShutDown(fd int) bool {
	eofEvent := int16(unix.POLLRDHUP)
	if socketType, _ := getSocketType(fd); socketType == unix.SOCK_SEQPACKET && OnGVisor {
		eofEvent = unix.POLLIN
	}
	if pollFD(fd, eofEvent)&(eofEvent|unix.POLLHUP) == 0 {
		return false
	}
	unreadBytes, _ := unix.IoctlGetUint32(fd, unix.SIOCINQ)
	return unreadBytes == 0
}
