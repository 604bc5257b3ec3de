package fiberws

import (
	"bytes"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/klauspost/compress/flate"
	"github.com/bartender/bartender/fibernet"
)

const (
	// minDeflateSize is the size of the smallest message that is compressed. Without context
	// takeover, a smaller one rarely saves more than a few bytes.
	minDeflateSize = 256
	// syncMarker ends the empty stored block of a flush. The sender removes it from each message
	// (RFC 7692, section 7.2.1).
	syncMarker = "\x00\x00\xff\xff"
	// inflateSuffix restores syncMarker, and adds an empty final block so that the decompressor
	// reports io.EOF.
	inflateSuffix = syncMarker + "\x01" + syncMarker
	// maxFinalBlocks limits the blocks with BFINAL set in one message, because each one that is
	// followed by more input costs a copy of the window.
	maxFinalBlocks = 1024
)

var errTooManyFinalBlocks = fmt.Errorf("%d or more DEFLATE blocks have BFINAL set", maxFinalBlocks)

// Compressors and decompressors are used only within calls that do not wait, so the pools have
// about one for each thread, however many connections there are.
var (
	deflaterPools [maxWindowBits + 1]sync.Pool // of *deflater, by windowBits
	inflaterPool  = sync.Pool{New: func() any {
		d := new(inflater)
		d.decompressor = flate.NewReader(&d.input).(decompressor)
		return d
	}}
)

type deflater struct {
	compressor *flate.Writer
	chunk      [4 << 10]byte // input is copied here, so that the argument of Send does not escape to the heap
}

func getDeflater(bits windowBits) *deflater {
	d, ok := deflaterPools[bits].Get().(*deflater)
	if ok {
		return d
	}
	d = new(deflater)
	if bits == maxWindowBits { // neither constructor fails for these arguments
		d.compressor, _ = flate.NewWriter(nil, flate.BestSpeed)
	} else {
		d.compressor, _ = flate.NewWriterWindow(nil, bits.Bytes())
	}
	return d
}

// deflateMessage returns the compressed payload for message, in a buffer from bufferPool. It
// returns nil if message should be sent uncompressed: bits is zero, message is small, or
// compression does not shrink it.
func deflateMessage(message []byte, bits windowBits) *bytes.Buffer {
	if bits == 0 || len(message) < minDeflateSize {
		return nil
	}
	d, payload := getDeflater(bits), getBuffer()
	d.compressor.Reset(payload)
	for chunk := range slices.Chunk(message, len(d.chunk)) {
		_, _ = d.compressor.Write(d.chunk[:copy(d.chunk[:], chunk)]) // writing to a bytes.Buffer cannot fail
	}
	_ = d.compressor.Flush()
	d.compressor.Reset(nil)
	deflaterPools[bits].Put(d)
	payload.Truncate(payload.Len() - len(syncMarker))
	if payload.Len() >= len(message) {
		putBuffer(payload)
		return nil
	}
	return payload
}

// computeMaxDeflatedSize returns the limit on the compressed payload of a message of at most
// maxMessageBytes. DEFLATE expands incompressible data by up to an eighth, plus block headers.
func computeMaxDeflatedSize(maxMessageBytes int) int {
	return maxMessageBytes + maxMessageBytes/4 + 1<<10
}

type decompressor interface {
	io.Reader
	flate.Resetter
}

type inflater struct {
	input        bytes.Buffer
	decompressor decompressor
	limiter      io.LimitedReader // reads decompressor
}

// inflateMessage appends inflateSuffix to payload, and decompresses it into message, which
// must be empty. It returns fibernet.ErrTooLong as soon as message exceeds maxBytes.
func inflateMessage(message, payload *bytes.Buffer, maxBytes int) error {
	payload.WriteString(inflateSuffix)
	d := inflaterPool.Get().(*inflater)
	defer func() {
		d.input = bytes.Buffer{}
		inflaterPool.Put(d)
	}()
	d.input = *bytes.NewBuffer(payload.Bytes())
	d.limiter = io.LimitedReader{R: d.decompressor, N: int64(maxBytes) + 1}
	// The decompressor stops after a block with BFINAL set, but RFC 7692 lets more blocks follow.
	for range maxFinalBlocks {
		if d.input.Len() == 0 || d.input.Len() == len(inflateSuffix) {
			return nil
		}
		window := message.Bytes()[max(message.Len()-maxWindowBits.Bytes(), 0):]
		_ = d.decompressor.Reset(&d.input, window) // always returns nil
		_, err := message.ReadFrom(&d.limiter)
		switch {
		case message.Len() > maxBytes:
			return fibernet.ErrTooLong
		case err == io.ErrUnexpectedEOF:
			return fmt.Errorf("the DEFLATE stream is truncated after %d bytes of output", message.Len())
		case err != nil:
			return err
		}
	}
	return errTooManyFinalBlocks
}
