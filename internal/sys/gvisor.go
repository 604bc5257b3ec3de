package sys

import (
	"strings"

	"golang.org/x/sys/unix"
)

// OnGVisor is true if the kernel is gVisor, which emulates Linux with some differences. It is
// detected by the release name or the fixed build date that uname returns.
var OnGVisor = func() bool {
	var name unix.Utsname
	_ = unix.Uname(&name) // an empty name is not gVisor's
	release, version := unix.ByteSliceToString(name.Release[:]), unix.ByteSliceToString(name.Version[:])
	return strings.Contains(release, "gvisor") || version == "#1 SMP Sun Jan 10 15:06:54 PST 2016"
}()

// maxWriteChunkSize is the maximum size of one write to a Unix socket under gVisor. gVisor
// frees buffer space only when a whole write has been read, so after a large write a slow
// reader would appear stalled.
const maxWriteChunkSize = 16 << 10

// needsChunking reports whether parts must be sent with sendChunks under gVisor: fd is a Unix
// stream socket, and parts total more than maxWriteChunkSize bytes.
func needsChunking(fd int, parts ...[]byte) bool {
	total := 0
	for _, part := range parts {
		total += len(part)
	}
	if total <= maxWriteChunkSize || isMessageSocket(fd) {
		return false
	}
	addr, _ := unix.Getsockname(fd) // the send reports an invalid fd
	_, isUnix := addr.(*unix.SockaddrUnix)
	return isUnix
}

// sendChunks sends parts in writes of at most maxWriteChunkSize bytes, until the send buffer
// is full.
func (k *System) sendChunks(fd int, parts ...[]byte) (sent int, err error) {
	for _, part := range parts {
		for len(part) > 0 {
			n, err := k.Send(fd, part[:min(len(part), maxWriteChunkSize)])
			if n == 0 && sent == 0 {
				return 0, err
			}
			if n == 0 {
				return sent, nil // the next call returns the error
			}
			sent += n
			part = part[n:]
		}
	}
	return sent, nil
}
