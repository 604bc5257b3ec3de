package fibernet

import (
	"bytes"
	"sync"
	"unsafe"
)

// A sharedBlock is output that several write queues refer to. It counts once against the
// buffer limit of a server.
type sharedBlock struct {
	data []byte // only appended to
	// storage is the pooled buffer that contains data. It is recycled with the last reference,
	// so only one loop may use such a block. It is nil for a block that several loops share.
	storage   *buffer
	onRelease func() // optional; called when storage is recycled

	mu       sync.Mutex // guards the next three
	refCount int
	limiter  *memoryLimiter // where size is counted; nil until a served Conn refers to the block
	size     int64          // cap(data)
}

// allocate gives an unreferenced block empty storage for at least n bytes.
func (b *sharedBlock) allocate(n int) {
	b.storage = getBuffer(n)
	b.data = b.storage.data
}

// retain adds a reference. s is the server of the Conn that has it, or nil.
func (b *sharedBlock) retain(s *server) {
	b.mu.Lock()
	b.refCount++
	mustCount := s != nil && b.limiter == nil
	if mustCount {
		b.limiter, b.size = s.account.limiter, int64(cap(b.data))
	}
	b.mu.Unlock()
	if mustCount {
		s.publishMemoryUsage(int64(cap(b.data)))
	}
}

// release removes a reference.
func (b *sharedBlock) release() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.refCount--
	if b.refCount > 0 {
		return
	}
	if b.limiter != nil {
		b.limiter.usedBytes.Add(-b.size)
		b.limiter = nil
	}
	if b.storage != nil {
		b.storage.recycle()
		b.storage, b.data = nil, nil
	}
	if b.onRelease != nil {
		b.onRelease()
	}
}

// bytesPerReference returns the share of b's memory that is attributed to one reference.
func (b *sharedBlock) bytesPerReference() int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.size / int64(b.refCount)
}

// A copyKey identifies the slice that a block was copied from.
type copyKey struct {
	address uintptr
	length  int
}

// findOrMakeCopy returns a block that contains a copy of p, for the caller to retain. A
// server's connections on one loop share that copy while the same slice, with the same contents,
// is queued on them: a broadcast, or a cached response.
func (c *Conn) findOrMakeCopy(p []byte) *sharedBlock {
	s, key := c.server(), copyKey{uintptr(unsafe.Pointer(unsafe.SliceData(p))), len(p)}
	if s != nil {
		if b := s.account.copies[key]; b != nil && bytes.Equal(b.data, p) {
			return b
		}
	}
	b := new(sharedBlock)
	b.allocate(len(p))
	b.data = append(b.data, p...)
	if s != nil {
		s.account.addCopy(key, b)
	}
	return b
}

func (a *memoryAccount) addCopy(key copyKey, b *sharedBlock) {
	if a.copies == nil {
		a.copies = map[copyKey]*sharedBlock{}
	}
	a.copies[key] = b
	b.onRelease = func() {
		if a.copies[key] == b {
			delete(a.copies, key)
		}
	}
}

// appendShared queues block.data[start:end] without copying it, and returns the buffer that
// refers to it. Consecutive ranges of a block use one buffer.
func (c *Conn) appendShared(block *sharedBlock, start, end int) *buffer {
	o := &c.out
	o.queuedBytes += end - start
	if last := o.buffers.Back(); last != nil && last.Value.shared == block && len(last.Value.data) == start {
		last.Value.data = block.data[:end:end]
		return last.Value
	}
	o.copyShortReference()
	block.retain(c.server())
	b := referencePool.Get().(*buffer)
	b.shared, b.data, b.offset = block, block.data[:end:end], start
	o.push(b)
	return b
}

// copyShortReference replaces the last buffer by a copy if it refers to fewer than
// minBufferSize shared bytes. It is called before another buffer is added, so that interleaved
// small messages do not use a buffer each.
func (o *outputQueue) copyShortReference() {
	last := o.buffers.Back()
	if last == nil || last.Value.shared == nil || last.Value.oversize || last.Value.len() >= minBufferSize {
		return
	}
	b := last.Value
	o.remove(b)
	o.queuedBytes -= b.len()
	o.appendParts([][]byte{b.bytes()}, b.len())
	b.recycle()
}

// sharedMemory returns the sum of bytesPerReference over the queue.
func (o *outputQueue) sharedMemory() (n int64) {
	for b := range o.buffers.All {
		if b.shared != nil {
			n += b.shared.bytesPerReference()
		}
	}
	return n
}
