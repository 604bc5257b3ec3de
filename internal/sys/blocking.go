package sys

import (
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// This file reads and writes files that are in blocking mode, without blocking.
//
// O_NONBLOCK is shared with every process that has the same open file description, such as a
// shell, and their calls would fail if it changed. Readiness is not sufficient either: another
// process may consume the input or the buffer space first, and a terminal blocks until it has
// VMIN bytes, or space for the whole write. So where the system allows, a pipe or terminal is
// reopened with O_NONBLOCK for one call. Otherwise a write to a pipe is limited to PIPE_BUF
// bytes, which readiness guarantees, and a terminal has O_NONBLOCK set during the call.

// terminalModeMutex is write-locked while O_NONBLOCK is temporarily set on a terminal.
var terminalModeMutex sync.RWMutex

// transferNonblocking reads (ev is Readable) or writes p once, on any type of file, without
// blocking on a peer.
func (k *System) transferNonblocking(fd int, ev Events, p []byte) (int, error) {
	terminalModeMutex.RLock()
	flags, err := getStatusFlags(fd)
	terminalModeMutex.RUnlock()
	if err != nil || flags&unix.O_NONBLOCK != 0 {
		return readOrWrite(fd, ev, p)
	}
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		return 0, err
	}
	fileType := st.Mode & unix.S_IFMT
	switch {
	case fileType == unix.S_IFREG:
		return readOrWrite(fd, ev, p)
	case fileType == unix.S_IFSOCK && ev == Readable:
		return k.Recv(fd, p)
	case fileType == unix.S_IFSOCK:
		return k.Send(fd, p)
	case !Ready(fd, ev) && flags&unix.O_ACCMODE != oppositeAccessMode(ev):
		return 0, unix.EAGAIN
	}
	if reopenedFD, ok := reopenNonblocking(fd, flags, &st); ok {
		defer unix.Close(reopenedFD)
		return readOrWrite(reopenedFD, ev, p)
	}
	if fileType == unix.S_IFIFO && ev == Writable {
		p = p[:min(len(p), pipeAtomicWriteSize)]
	}
	if IsTerminal(fd) {
		terminalModeMutex.Lock()
		defer terminalModeMutex.Unlock()
		_ = unix.SetNonblock(fd, true) // readOrWrite reports an invalid fd
		defer unix.SetNonblock(fd, false)
	}
	return readOrWrite(fd, ev, p)
}

// oppositeAccessMode returns the access mode that does not permit ev. A file in that mode
// never becomes ready for ev, and the call fails immediately.
func oppositeAccessMode(ev Events) int {
	if ev == Readable {
		return unix.O_WRONLY
	}
	return unix.O_RDONLY
}

func readOrWrite(fd int, ev Events, p []byte) (int, error) {
	if ev == Readable {
		return clampCount(syscall.Read(fd, p))
	}
	return clampCount(syscall.Write(fd, p))
}

// ensureNonblocking sets O_NONBLOCK on fd before accept or connect, which have no per-call
// flag for it. All descriptors of a socket share the mode, and os/exec clears it when it
// passes one to a child process.
func ensureNonblocking(fd int) {
	if flags, err := getStatusFlags(fd); err == nil && flags&unix.O_NONBLOCK == 0 {
		_ = unix.SetNonblock(fd, true) // the next system call reports an invalid fd
	}
}
