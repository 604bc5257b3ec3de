package probe

import (
	"container/list"
	"fmt"
	"io"
	"sync"
	"syscall"
)

const (
	maxBufferedBytes = 32 << 20 // total for all bodies that are being received
	blockSize        = 8 << 10
)

type block [blockSize]byte

// blockPool reuses blocks, so that receiving a body creates no garbage.
var blockPool = sync.Pool{New: func() any { return new(block) }}

// bufferedBodies tracks the response bodies that this process is receiving. When they exceed
// maxBufferedBytes, the least recently extended one is evicted: its data is discarded, but it is
// still read. A stalled response therefore still times out, and uses no memory that a healthy one
// needs.
var bufferedBodies struct {
	sync.Mutex
	lru        list.List // of *bodyBuffer, least recently extended first
	blockCount int
}

var errBodyEvicted = fmt.Errorf("buffered response bodies exceed the limit of %d MiB: %w", maxBufferedBytes>>20, syscall.ENOBUFS)

// bodyBuffer stores the full blocks of one body. bufferedBodies.Mutex guards its fields.
type bodyBuffer struct {
	blocks    []*block
	element   *list.Element
	discarded bool
}

// readBuffered reads r until EOF, and returns the data and its length. If retain is false, it
// returns only the length.
func readBuffered(r io.Reader, retain bool) (body []byte, length int, err error) {
	buffer := &bodyBuffer{discarded: !retain}
	defer buffer.releaseBlocks()
	current, filled := blockPool.Get().(*block), 0
	defer func() { blockPool.Put(current) }()
	for err == nil {
		var n int
		n, err = r.Read(current[filled:])
		filled += n
		length += n
		if filled == blockSize {
			current, filled = buffer.appendBlock(current), 0
		}
	}
	if err != io.EOF {
		return nil, length, err
	}
	if !retain {
		return nil, length, nil
	}
	body, err = buffer.joinBlocks(current[:filled])
	return body, length, err
}

// appendBlock takes ownership of full, and returns the block to fill next.
func (b *bodyBuffer) appendBlock(full *block) *block {
	bufferedBodies.Lock()
	defer bufferedBodies.Unlock()
	if b.discarded {
		return full
	}
	if b.element == nil {
		b.element = bufferedBodies.lru.PushBack(b)
	}
	bufferedBodies.lru.MoveToBack(b.element)
	b.blocks = append(b.blocks, full)
	bufferedBodies.blockCount++
	if bufferedBodies.blockCount > maxBufferedBytes/blockSize {
		bufferedBodies.lru.Front().Value.(*bodyBuffer).discardLocked()
	}
	return blockPool.Get().(*block)
}

func (b *bodyBuffer) discardLocked() {
	if b.element != nil {
		bufferedBodies.lru.Remove(b.element)
	}
	for _, block := range b.blocks {
		blockPool.Put(block)
	}
	bufferedBodies.blockCount -= len(b.blocks)
	*b = bodyBuffer{discarded: true}
}

func (b *bodyBuffer) releaseBlocks() {
	bufferedBodies.Lock()
	defer bufferedBodies.Unlock()
	b.discardLocked()
}

// joinBlocks returns the concatenation of b.blocks and tail, or errBodyEvicted.
func (b *bodyBuffer) joinBlocks(tail []byte) ([]byte, error) {
	bufferedBodies.Lock()
	defer bufferedBodies.Unlock()
	if b.discarded {
		return nil, errBodyEvicted
	}
	body := make([]byte, 0, len(b.blocks)*blockSize+len(tail))
	for _, block := range b.blocks {
		body = append(body, block[:]...)
	}
	return append(body, tail...), nil
}
