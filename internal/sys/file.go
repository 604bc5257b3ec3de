package sys

import (
	"io"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// maxTransferSize limits one read or write, because macOS and FreeBSD reject 2 GiB or more.
const maxTransferSize = 1 << 30

// A FileHint caches the file type of a descriptor, as inferred from earlier calls. A stale
// hint affects only speed. Socket calls are tried first, because MSG_DONTWAIT makes a check of
// O_NONBLOCK unnecessary.
type FileHint struct{ notSocket bool }

// Read implements Kernel.
func (k *System) Read(fd int, p []byte, hint *FileHint) (int, error) {
	p = p[:min(len(p), maxTransferSize)]
	n, err := k.readOnce(fd, p, hint)
	switch {
	case n > 0 || err != nil:
		return n, err
	case isMessageSocket(fd) && !isInputShutDown(fd):
		return 0, nil // an empty message
	case !isRawTerminal(fd):
		return 0, io.EOF
	case !Ready(fd, Readable):
		return 0, unix.EAGAIN // with VMIN 0, a terminal without input returns 0 bytes
	}
	n, err = k.readOnce(fd, p, hint) // input has just arrived, or the terminal has hung up
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	return n, err
}

func (k *System) readOnce(fd int, p []byte, hint *FileHint) (int, error) {
	if !hint.notSocket {
		n, err := k.Recv(fd, p)
		if err != unix.ENOTSOCK {
			return n, err
		}
		hint.notSocket = true
	}
	return k.transferNonblocking(fd, Readable, p)
}

// Write implements Kernel.
func (k *System) Write(fd int, p []byte, hint *FileHint) (int, error) {
	p = p[:min(len(p), maxTransferSize)]
	if !hint.notSocket {
		n, err := k.Send(fd, p)
		if err != unix.ENOTSOCK {
			return n, err
		}
		hint.notSocket = true
	}
	return k.transferNonblocking(fd, Writable, p)
}

// isMessageSocket reports whether fd is a socket that preserves message boundaries. On such a
// socket, a read of zero bytes can be an empty message.
func isMessageSocket(fd int) bool {
	socketType, err := getSocketType(fd)
	return err == nil && socketType != unix.SOCK_STREAM
}

func getSocketType(fd int) (int, error) { return unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE) }

// isRawTerminal reports whether fd is a terminal in non-canonical mode, which has no EOF
// character.
func isRawTerminal(fd int) bool {
	mode, err := unix.IoctlGetTermios(fd, ioctlGetTermios)
	return err == nil && mode.Lflag&unix.ICANON == 0
}

// Check implements Kernel.
func (*System) Check(fd int) error { return Check(fd) }

// Ready implements Kernel.
func (*System) Ready(fd int, ev Events) bool { return Ready(fd, ev) }

// Close implements Kernel. It clears a positive SO_LINGER, with which close would block even
// in non-blocking mode. The kernel still sends the remaining output in the background.
func (*System) Close(fd int) error {
	linger, err := unix.GetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER)
	if err == nil && linger.Onoff != 0 && linger.Linger != 0 {
		_ = unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, new(unix.Linger)) // fails on macOS only if close would not block
	}
	if err == unix.ENOTSOCK && IsTerminal(fd) {
		return closeTerminal(fd)
	}
	return unix.Close(fd)
}

// closeTerminal closes fd. If output is queued, the final close would block until it drains,
// as on a serial line, so a goroutine performs that close on a duplicate.
func closeTerminal(fd int) error {
	if unsentBytes, _ := unix.IoctlGetInt(fd, unix.TIOCOUTQ); unsentBytes != 0 {
		if lastFD, err := duplicateFD(fd); err == nil {
			defer func() { go unix.Close(lastFD) }()
		}
	}
	return unix.Close(fd)
}

// duplicateFD returns a close-on-exec duplicate of fd with the lowest free number.
func duplicateFD(fd int) (int, error) { return unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0) }

// Check returns EBADF unless fd is open.
func Check(fd int) error {
	if fd != int(int32(fd)) {
		return unix.EBADF
	}
	_, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
	return err
}

// Ready reports whether a read (ev is Readable) or a write (ev is Writable) on fd would not
// block.
func Ready(fd int, ev Events) bool {
	events := int16(unix.POLLIN)
	if ev == Writable {
		events = unix.POLLOUT
	}
	revents := pollFD(fd, events)
	if runtime.GOOS == "darwin" && (revents&unix.POLLNVAL != 0 || revents == 0 && isNamedPipe(fd)) {
		return isReadyBySelect(fd, ev) // poll on macOS rejects devices, and does not report EOF on a FIFO
	}
	return revents != 0
}

// pollFD calls poll(2) on fd with a zero timeout, and returns revents.
func pollFD(fd int, events int16) int16 {
	p := [1]unix.PollFd{{Fd: int32(fd), Events: events}}
	for {
		if _, err := unix.Poll(p[:], 0); err != unix.EINTR {
			return p[0].Revents
		}
	}
}

// isNamedPipe reports whether fd is a FIFO. It is valid only on macOS, where an anonymous pipe
// has st_dev 0.
func isNamedPipe(fd int) bool {
	var st unix.Stat_t
	return unix.Fstat(fd, &st) == nil && st.Mode&unix.S_IFMT == unix.S_IFIFO && st.Dev != 0
}

// isReadyBySelect implements Ready with select(2). A closed fd counts as ready, because a call
// on it fails immediately.
func isReadyBySelect(fd int, ev Events) bool {
	if fd >= FDSetSize { // macOS rejects descriptors at or above FD_SETSIZE
		lowFD, err := duplicateFD(fd)
		if err != nil {
			return err == unix.EBADF
		}
		defer unix.Close(lowFD)
		fd = lowFD
	}
	if fd >= FDSetSize {
		return false
	}
	var set unix.FdSet
	set.Set(fd)
	reads, writes := &set, (*unix.FdSet)(nil)
	if ev == Writable {
		reads, writes = writes, reads
	}
	n, err := unix.Select(fd+1, reads, writes, nil, new(unix.Timeval))
	return n > 0 || err == unix.EBADF
}

// FileType returns the S_IFMT bits of fd's mode.
func FileType(fd int) (uint32, error) {
	var st unix.Stat_t
	err := unix.Fstat(fd, &st)
	return uint32(st.Mode) & unix.S_IFMT, err
}

// IsTerminal reports whether fd is a terminal.
func IsTerminal(fd int) bool {
	_, err := unix.IoctlGetWinsize(fd, unix.TIOCGWINSZ)
	return err == nil
}

// Dup returns a close-on-exec duplicate of sc's descriptor.
func Dup(sc syscall.Conn) (fd int, err error) {
	raw, err := sc.SyscallConn()
	if err != nil {
		return -1, err
	}
	controlErr := raw.Control(func(old uintptr) { fd, err = duplicateFD(int(old)) })
	if controlErr != nil {
		return -1, controlErr
	}
	return fd, err
}
