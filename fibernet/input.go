package fibernet

import (
	"bytes"
)

// The read size starts at initialReadSize. It doubles when a read fills the buffer and
// halves when a read uses at most a quarter, so memory use follows the input rate.
const (
	initialReadSize = 2 << 10
	maxReadSize     = 128 << 10
	// shrinkThreshold is the capacity from which shrink replaces a nearly empty buffer.
	shrinkThreshold = 32 << 10
)

// An inputBuffer contains the bytes that a Conn has received and not yet consumed.
type inputBuffer struct {
	buf           *buffer // nil if there is no input and no valid view
	readSizeClass uint8   // the size class of the next read
	hasViews      bool    // a caller may have a view into buf
	consumed      bool    // set by consume; callRequest clears it to detect a lack of progress
}

func (in *inputBuffer) len() int { return in.buf.len() }

// read copies buffered bytes to p and consumes them.
func (in *inputBuffer) read(p []byte) int {
	if in.buf == nil {
		return 0
	}
	n := copy(p, in.buf.bytes())
	in.consume(n)
	in.releaseIfEmpty()
	return n
}

// newView returns the next n bytes, which are not moved or overwritten until expireViews.
func (in *inputBuffer) newView(n int) []byte {
	if n == 0 {
		return nil
	}
	in.hasViews = true
	return in.buf.bytes()[:n:n]
}

func (in *inputBuffer) consume(n int) {
	if n > 0 {
		in.buf.offset += n
		in.consumed = true
	}
}

func (in *inputBuffer) expireViews() {
	in.hasViews = false
	in.releaseIfEmpty()
}

// findSeparatorEnd returns the offset just past the first sep, if that is at most limit.
// Otherwise it returns a lower bound for that offset, which exceeds in.len() or limit. sep
// must not end within the first searched bytes.
func (in *inputBuffer) findSeparatorEnd(sep []byte, searched, limit int) int {
	from, to := max(searched-len(sep)+1, 0), min(in.len(), limit)
	if from >= to {
		return to + 1
	}
	var i int
	if unsearched := in.buf.bytes()[from:to]; len(sep) == 1 {
		i = bytes.IndexByte(unsearched, sep[0])
	} else {
		i = bytes.Index(unsearched, sep)
	}
	if i < 0 {
		return to + 1
	}
	return from + i + len(sep)
}

// prepareRead returns the free space for the next read. The caller must then call
// commitRead.
func (in *inputBuffer) prepareRead() []byte {
	if in.buf == nil {
		in.buf = getBuffer(minBufferSize << in.readSizeClass)
	} else if minFreeSpace := minBufferSize << in.readSizeClass / 2; len(in.buf.freeSpace()) < minFreeSpace {
		in.reallocate(minFreeSpace)
	}
	return in.buf.freeSpace()
}

// reserveFrame grows a nearly full buffer to fit a large frame of n bytes, once a third of it
// has arrived. That saves the last doubling and its copy for a frame just above a power of two.
func (in *inputBuffer) reserveFrame(n int) {
	if n > 8*maxReadSize && n > 2*in.len() && n <= 3*in.len() && n > in.buf.capacity() && len(in.buf.freeSpace()) < maxReadSize/2 {
		in.reallocate(n - in.len() + maxReadSize/2)
	}
}

// commitRead appends the n bytes that were read into prepareRead's result, and adapts the
// read size.
func (in *inputBuffer) commitRead(n int) {
	size, full := minBufferSize<<in.readSizeClass, n == len(in.buf.freeSpace())
	in.buf.data = in.buf.data[:len(in.buf.data)+n]
	switch {
	case n == 0:
		in.releaseIfEmpty()
	case full && size < maxReadSize:
		in.readSizeClass++
	case n <= size/4 && in.readSizeClass > 0:
		in.readSizeClass--
	}
}

// reallocate copies the input to a new buffer with n bytes of free space. Existing views
// keep the old buffer.
func (in *inputBuffer) reallocate(n int) {
	replacement := in.buf.clone(n)
	in.releaseBuffer()
	in.buf = replacement
}

// shrink replaces a large buffer that is less than 1/8 full. It is called before a wait.
func (in *inputBuffer) shrink() {
	if size := in.buf.capacity(); size >= shrinkThreshold && in.len() < size/8 && !in.hasViews {
		in.reallocate(0)
	}
}

// releaseIfEmpty releases the buffer if it is empty and no view refers to it.
func (in *inputBuffer) releaseIfEmpty() {
	if in.buf != nil && in.buf.offset == len(in.buf.data) && !in.hasViews {
		in.releaseBuffer()
	}
}

// releaseBuffer discards the buffer and its contents. It is recycled unless a view refers
// to it.
func (in *inputBuffer) releaseBuffer() {
	if in.buf != nil && !in.hasViews {
		in.buf.recycle()
	}
	in.buf = nil
}

// cloneBytes returns a copy of the buffered bytes.
func (in *inputBuffer) cloneBytes() []byte {
	if in.len() == 0 {
		return nil
	}
	return bytes.Clone(in.buf.bytes())
}

// takeAll consumes all buffered bytes, and returns a copy of them.
func (in *inputBuffer) takeAll() []byte {
	data := in.cloneBytes()
	in.consume(len(data))
	in.releaseIfEmpty()
	return data
}

// appendBytes appends a copy of p.
func (in *inputBuffer) appendBytes(p []byte) {
	if len(p) > 0 {
		in.buf = in.buf.reserve(len(p))
		in.buf.data = append(in.buf.data, p...)
	}
}
