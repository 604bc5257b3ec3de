package fibernet

import (
	"github.com/bartender/bartender/internal/list"
	"github.com/bartender/bartender/internal/sys"
)

const (
	// maxGatherPartSize is the number of bytes of one buffer that a vectored write includes.
	maxGatherPartSize = 16 << 20
	// maxChunkSize is the capacity of the largest buffer that output is copied into.
	maxChunkSize = 256 << 10
	// outputMemoryUnit is the unit of outputQueue.memoryUnits. It is at least the size of a buffer struct.
	outputMemoryUnit = 128
)

// An outputState is the state of a Conn's sending side. It only increases.
type outputState uint8

const (
	outputUnused      outputState = iota
	outputWritten                 // data has been sent, which a reset on close could discard
	finRequested                  // shut down the sending side once the queue is empty
	closeNotifyQueued             // TLS close_notify is queued or sent; the FIN is not
	finSent
)

// An outputQueue is a Conn's write queue, in the order of the calls. It contains owned
// buffers, which are copies; shared buffers, which refer to a sharedBlock; and borrowed
// buffers, whose callers wait until they are sent.
type outputQueue struct {
	buffers       list.List[*buffer]
	queuedBytes   int    // unsent bytes in owned and shared buffers
	memoryUnits   uint32 // the sum of buffer.memoryUnits
	nextSizeClass uint8  // the size class of the next buffer
	state         outputState
	dirty         bool // in endpoint.dirtyConns
	stalled       bool // the send buffer is full; flush runs when the socket is writable
}

func (o *outputQueue) isEmpty() bool { return o.buffers.Front() == nil }

func (o *outputQueue) memory() int { return int(o.memoryUnits) * outputMemoryUnit }

func (o *outputQueue) advanceState(state outputState) { o.state = max(o.state, state) }

func (o *outputQueue) push(b *buffer) {
	o.buffers.Push(&b.link)
	o.memoryUnits += b.memoryUnits()
}

func (o *outputQueue) remove(b *buffer) {
	o.buffers.Remove(&b.link)
	o.memoryUnits -= b.memoryUnits()
}

// memoryUnits returns the memory that b adds to a queue. A sharedBlock counts its own bytes.
func (b *buffer) memoryUnits() uint32 {
	switch {
	case b.borrowed:
		return 0
	case b.shared != nil:
		return 1
	}
	return uint32(b.capacity() / outputMemoryUnit)
}

// appendParts copies parts, whose total length is n, to the end of the queue.
func (o *outputQueue) appendParts(parts [][]byte, n int) {
	o.queuedBytes += n
	last := o.buffers.Back()
	if last == nil || last.Value.borrowed || len(last.Value.freeSpace()) < n {
		o.growAndAppend(parts, n)
		return
	}
	b := last.Value
	data := b.data
	for _, part := range parts {
		data = append(data, part...)
	}
	b.data = b.data[:len(data)]
}

// growAndAppend is appendParts for data that does not fit in the last buffer. It grows
// that buffer for up to maxChunkSize/2 bytes, and otherwise adds chunks, so that each can
// be freed once it is sent.
func (o *outputQueue) growAndAppend(parts [][]byte, n int) {
	o.copyShortReference()
	var b *buffer
	switch last := o.buffers.Back(); {
	case last == nil || last.Value.borrowed:
	case last.Value.shared != nil:
		o.nextSizeClass = 0 // the next message is probably shared too
	case last.Value.len()+n <= maxChunkSize/2 || len(last.Value.freeSpace()) >= n:
		o.remove(last.Value)
		b = last.Value.reserve(n)
		o.push(b)
	}
	for _, part := range parts {
		for len(part) > 0 {
			if b == nil || len(b.freeSpace()) == 0 {
				b = getBuffer(min(max(n, minBufferSize<<o.nextSizeClass), maxChunkSize))
				o.push(b)
			}
			copied := copy(b.freeSpace(), part)
			b.data = b.data[:len(b.data)+copied]
			part = part[copied:]
			n -= copied
		}
	}
}

// gatherParts appends to parts the slices for one vectored write.
func (o *outputQueue) gatherParts(parts [][]byte) [][]byte {
	for b := range o.buffers.All {
		if b.pipeByteCount > 0 || len(parts) == sys.MaxSendBuffers {
			break
		}
		parts = append(parts, b.bytes()[:min(b.len(), maxGatherPartSize)])
		if b.len() > maxGatherPartSize {
			break
		}
	}
	return parts
}

// markSent marks the next n bytes as sent.
func (o *outputQueue) markSent(n int) {
	for b := range o.buffers.All {
		if n == 0 {
			break
		}
		chunkLen := min(n, b.len())
		b.offset += chunkLen
		n -= chunkLen
		if !b.borrowed {
			o.queuedBytes -= chunkLen
		}
	}
}

// popSent removes the fully sent buffers from the front of the queue.
func (o *outputQueue) popSent() {
	for first := o.buffers.Front(); first != nil && first.Value.unsentLen() == 0; first = o.buffers.Front() {
		b := first.Value
		o.remove(b)
		switch {
		case b.borrowed:
			b.sent = true
			b.waker.Wake() // wake only its owner, since thousands of writers may be blocked
		case b.shared != nil:
			b.recycle()
		default:
			o.nextSizeClass = sizeClass(min(len(b.data), maxChunkSize/4))
			b.recycle()
		}
	}
}

// removeBorrowed removes the borrowed buffer b before it is fully sent. If b is partly
// sent and more data is queued behind it, that data would be inserted into b's message. So
// in that case the remainder of b is copied to the queue, and counts as sent.
func (o *outputQueue) removeBorrowed(b *buffer) {
	if !b.link.Linked() {
		return
	}
	o.remove(b)
	if b.offset == 0 || b.len() <= 0 || !o.hasBytes() {
		return
	}
	remainder := getBuffer(b.len())
	remainder.data = append(remainder.data, b.bytes()...)
	b.offset = len(b.data)
	o.buffers.PushFront(&remainder.link)
	o.queuedBytes += remainder.len()
	o.memoryUnits += remainder.memoryUnits()
}

func (o *outputQueue) hasBytes() bool {
	for b := range o.buffers.All {
		if b.unsentLen() > 0 {
			return true
		}
	}
	return false
}

// removeAllBorrowed removes every borrowed buffer. A partly sent one is removed last,
// because removeBorrowed depends on what remains behind it.
func (o *outputQueue) removeAllBorrowed() {
	var partiallySent *buffer
	for b := range o.buffers.All {
		switch {
		case !b.borrowed:
		case b.offset > 0 && b.len() > 0:
			partiallySent = b
		default:
			o.remove(b)
		}
	}
	if partiallySent != nil {
		o.removeBorrowed(partiallySent)
	}
}

// discardAll empties the queue.
func (o *outputQueue) discardAll() {
	for b := range o.buffers.All {
		o.remove(b)
		if !b.borrowed {
			b.recycle()
		}
	}
	o.queuedBytes = 0
}
