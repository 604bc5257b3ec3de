package sys

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// Pipe returns the ends of a non-blocking, close-on-exec pipe.
func Pipe() (r, w int, err error) {
	var p [2]int
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	if err := unix.Pipe(p[:]); err != nil {
		return -1, -1, err
	}
	setNonblockCloseOnExec(p[0])
	setNonblockCloseOnExec(p[1])
	return p[0], p[1], nil
}

// setNonblockCloseOnExec sets O_NONBLOCK and FD_CLOEXEC. It cannot fail on a newly opened fd.
func setNonblockCloseOnExec(fd int) {
	unix.CloseOnExec(fd)
	_ = unix.SetNonblock(fd, true)
}

// A WakePipe is a self-pipe that interrupts the Wait of a Poller that watches ReadEnd.
type WakePipe struct{ ReadEnd, writeEnd int }

// OpenWakePipe opens a non-blocking, close-on-exec WakePipe.
func OpenWakePipe() (p WakePipe, err error) {
	p.ReadEnd, p.writeEnd, err = Pipe()
	return p, os.NewSyscallError("pipe", err)
}

// Wake makes ReadEnd readable. It ignores write errors, because a full pipe is already
// readable.
func (p WakePipe) Wake() { _, _ = unix.Write(p.writeEnd, []byte{0}) }

// Drain discards up to 64 bytes that Wake wrote.
func (p WakePipe) Drain() {
	var buf [64]byte
	_, _ = unix.Read(p.ReadEnd, buf[:])
}

// Uses reports whether fd is either end.
func (p WakePipe) Uses(fd int) bool { return fd == p.ReadEnd || fd == p.writeEnd }

// Close closes both ends.
func (p WakePipe) Close() {
	unix.Close(p.ReadEnd)
	unix.Close(p.writeEnd)
}
