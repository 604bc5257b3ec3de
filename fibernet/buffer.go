package fibernet

import (
	"math/bits"
	"sync"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/list"
)

// Buffer capacities are powers of two. Buffers up to maxPooledSize are pooled, and a
// connection keeps one only while it contains data.
const (
	minBufferSize  = 512
	sizeClassCount = 17
	maxPooledSize  = minBufferSize << (sizeClassCount - 1)
)

var (
	bufferPools   [sizeClassCount]sync.Pool
	referencePool = sync.Pool{New: func() any { return newBuffer(nil) }} // buffers whose data is nil
)

// A buffer contains the bytes data[offset:]. In an outputQueue it may instead refer to the
// slice of a blocked Write, to bytes in a pipe, or to a range of a sharedBlock.
type buffer struct {
	data          []byte
	offset        int
	link          list.Link[*buffer]
	waker         bartender.Waker // of the fiber that owns a borrowed buffer
	borrowed      bool            // a caller owns data, and waits until the buffer is dequeued
	sent          bool            // it was dequeued because the kernel accepted all of it
	oversize      bool            // it contains a message that is larger than the high-water mark
	shared        *sharedBlock    // if not nil, data is a prefix of shared.data, with no free space
	pipeFD        int             // the pipe's read end, if pipeByteCount is not zero
	pipeByteCount int
}

func newBuffer(data []byte) *buffer {
	b := &buffer{data: data}
	b.link.Value = b
	return b
}

// sizeClass returns the smallest size class with a capacity of at least n bytes.
func sizeClass(n int) uint8 { return uint8(bits.Len(uint(max(n, 1)-1) / minBufferSize)) }

// getBuffer returns an empty buffer with a capacity of at least n bytes.
func getBuffer(n int) *buffer {
	if n > maxPooledSize {
		return newBuffer(make([]byte, 0, n))
	}
	class := sizeClass(n)
	b, ok := bufferPools[class].Get().(*buffer)
	if ok {
		return b
	}
	return newBuffer(make([]byte, 0, minBufferSize<<class))
}

// borrowBuffer returns a buffer that refers to p without copying it.
func borrowBuffer(p []byte) *buffer {
	b := referencePool.Get().(*buffer)
	b.data, b.borrowed = p, true
	return b
}

// recycle returns b to its pool. No reference to its bytes may remain.
func (b *buffer) recycle() {
	b.data, b.offset = b.data[:0], 0
	switch {
	case b.borrowed:
		b.data, b.waker, b.borrowed, b.sent, b.pipeByteCount = nil, bartender.Waker{}, false, false, 0
		referencePool.Put(b)
	case b.shared != nil:
		b.shared.release()
		b.data, b.shared, b.oversize = nil, nil, false
		referencePool.Put(b)
	case cap(b.data) <= maxPooledSize:
		bufferPools[sizeClass(cap(b.data))].Put(b)
	}
}

// len is zero for a nil buffer.
func (b *buffer) len() int {
	if b == nil {
		return 0
	}
	return len(b.data) - b.offset
}

// capacity returns cap(b.data), or zero if b is nil.
func (b *buffer) capacity() int {
	if b == nil {
		return 0
	}
	return cap(b.data)
}

// unsentLen returns the number of bytes, in data or in the pipe, that remain to be sent.
func (b *buffer) unsentLen() int { return max(b.len(), 0) + b.pipeByteCount }

func (b *buffer) bytes() []byte { return b.data[b.offset:] }

func (b *buffer) freeSpace() []byte { return b.data[len(b.data):cap(b.data)] }

// reserve returns b, or a larger buffer that replaces it, with n bytes of free space. b
// may be nil. The capacity at least doubles, so appending takes amortized linear time.
func (b *buffer) reserve(n int) *buffer {
	if b == nil {
		return getBuffer(n)
	}
	if len(b.freeSpace()) >= n {
		return b
	}
	grown := b.clone(n)
	b.recycle()
	return grown
}

// clone returns a copy of b with at least n bytes of free space.
func (b *buffer) clone(n int) *buffer {
	c := getBuffer(b.len() + max(n, b.len()))
	c.data = append(c.data, b.bytes()...)
	return c
}
