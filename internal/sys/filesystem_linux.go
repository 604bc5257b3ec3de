package sys

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// A cacheReader implements File.ReadCached. The nil cacheReader reads nothing.
type cacheReader struct {
	conn     syscall.RawConn
	readFunc func(fd uintptr) // the method value r.read, allocated once

	// The arguments and the result of read.
	buffers [1][]byte
	offset  int64
	count   int
}

func newCacheReader(f *os.File, flag int) *cacheReader {
	conn, err := f.SyscallConn()
	if err != nil || flag&unix.O_DIRECT != 0 { // a direct read waits for the device even with RWF_NOWAIT
		return nil
	}
	r := &cacheReader{conn: conn}
	r.readFunc = r.read
	return r
}

func (r *cacheReader) read(fd uintptr) {
	r.count, _ = unix.Preadv2(int(fd), r.buffers[:], r.offset, unix.RWF_NOWAIT)
}

// ReadCached implements File.
func (r *cacheReader) ReadCached(p []byte, offset int64) int {
	if r == nil {
		return 0
	}
	r.buffers[0], r.offset, r.count = p, offset, 0
	_ = r.conn.Control(r.readFunc) // count stays zero if the file is closed
	r.buffers[0] = nil
	return max(r.count, 0)
}
