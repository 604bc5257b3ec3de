package fiberws

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"math"

	"github.com/gobwas/ws"
)

// The layout of a frame's first two bytes. Package ws reads and writes headers
// only through interfaces, which would cost an allocation for each frame.
const (
	finBit     = 0x80
	deflateBit = 0x40 // RSV1: the message is compressed
	maskBit    = 0x80
	length16   = 126 // the length follows, in two bytes
	length64   = 127 // the length follows, in eight bytes
	maskLength = 4
)

// computeHeaderSize returns the size of the frame header that starts with p[0] and p[1].
func computeHeaderSize(p []byte) int {
	size := ws.MinHeaderSize
	switch p[1] &^ maskBit {
	case length16:
		size += 2
	case length64:
		size += 8
	}
	if p[1]&maskBit != 0 {
		size += maskLength
	}
	return size
}

// parseHeader decodes p, which is exactly one frame header. A 64-bit length whose most
// significant bit is set is returned as negative.
func parseHeader(p []byte) ws.Header {
	h := ws.Header{
		Fin:    p[0]&finBit != 0,
		Rsv:    p[0] >> 4 & 0x7,
		OpCode: ws.OpCode(p[0] & 0xf),
		Masked: p[1]&maskBit != 0,
		Length: int64(p[1] &^ maskBit),
	}
	switch h.Length {
	case length16:
		h.Length = int64(binary.BigEndian.Uint16(p[2:]))
	case length64:
		h.Length = int64(binary.BigEndian.Uint64(p[2:]))
	}
	if h.Masked {
		h.Mask = [maskLength]byte(p[len(p)-maskLength:])
	}
	return h
}

// appendHeader appends the header of a final, unmasked frame with n bytes of payload.
// opBits is the opcode, with deflateBit if the payload is compressed.
func appendHeader(p []byte, opBits byte, n int) []byte {
	firstByte := finBit | opBits
	switch {
	case n < length16:
		return append(p, firstByte, byte(n))
	case n <= math.MaxUint16:
		return binary.BigEndian.AppendUint16(append(p, firstByte, length16), uint16(n))
	}
	return binary.BigEndian.AppendUint64(append(p, firstByte, length64), uint64(n))
}

// writeMaskedFrame writes a final frame with a random mask to b, which must be empty.
func writeMaskedFrame(b *bytes.Buffer, opBits byte, payload []byte) {
	var mask [maskLength]byte
	rand.Read(mask[:])
	b.Grow(ws.MaxHeaderSize + len(payload))
	header := append(appendHeader(b.AvailableBuffer(), opBits, len(payload)), mask[:]...)
	header[1] |= maskBit
	b.Write(header)
	b.Write(payload)
	ws.Cipher(b.Bytes()[len(header):], mask, 0)
}
