package trace

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
)

// maxHeadSize is the size of the largest HTTP head in which an upgrade is recognized.
const maxHeadSize = 8 << 10

// A WebSocketDecoder makes one direction of a connection readable once it has been upgraded to
// WebSocket (RFC 6455). Its zero value is ready.
type WebSocketDecoder struct {
	upgraded bool
	pending  []byte // an incomplete HTTP head or frame header

	// The state of the current frame.
	remainingSize uint64
	maskKey       [4]byte
	maskIndex     uint8
}

// Decode consumes the next bytes of the stream. Before an upgrade it returns data. After one, each
// frame header is replaced by a label such as "[text] ", and the payload is unmasked. Only the
// beginning of a long result is returned.
func (d *WebSocketDecoder) Decode(data []byte) []byte {
	var text []byte
	if !d.upgraded {
		headSize := d.scanHead(data)
		if !d.upgraded {
			return data
		}
		text, data = bytes.Clone(data[:headSize]), data[headSize:]
	}
	for len(data) > 0 {
		if d.remainingSize == 0 {
			d.pending, data = append(d.pending, data[0]), data[1:]
			text = append(text, d.parseFrameHeader()...)
			continue
		}
		size := int(min(uint64(len(data)), d.remainingSize))
		for i, b := range data[:min(size, max(detailedPrefixLength+1-len(text), 0))] {
			text = append(text, b^d.maskKey[(int(d.maskIndex)+i)%4])
		}
		d.remainingSize -= uint64(size)
		d.maskIndex += uint8(size)
		data = data[size:]
	}
	return text
}

// scanHead looks for the head of an upgrade request or response, which must begin a chunk. If
// that head ends in data, it sets d.upgraded and returns the size of the part that is in data.
func (d *WebSocketDecoder) scanHead(data []byte) (size int) {
	if len(d.pending) == 0 && !canBeginUpgrade(data) {
		return 0
	}
	oldSize := len(d.pending)
	d.pending = append(d.pending, data[:min(len(data), maxHeadSize)]...)
	head, rest, complete := bytes.Cut(d.pending, []byte("\r\n\r\n"))
	size = len(d.pending) - len(rest) - oldSize
	d.upgraded = complete && bytes.Contains(bytes.ToLower(head), []byte("\nupgrade: websocket"))
	isHTTP := canBeginUpgrade(head) && (!bytes.Contains(head, []byte("\n")) || bytes.Contains(head, []byte("HTTP/1.1")))
	if complete || !isHTTP || len(d.pending) >= maxHeadSize {
		d.pending = d.pending[:0]
	}
	return size
}

func canBeginUpgrade(data []byte) bool {
	for _, start := range [...]string{"GET /", "HTTP/1.1 101"} {
		if n := min(len(data), len(start)); string(data[:n]) == start[:n] {
			return true
		}
	}
	return false
}

var opcodeNames = [16]string{0: "continuation", 1: "text", 2: "binary", 8: "close", 9: "ping", 10: "pong"}

// parseFrameHeader begins a frame and returns its label, or "" if d.pending is incomplete.
func (d *WebSocketDecoder) parseFrameHeader() (label string) {
	const maskBit, compressedBit = 0x80, 0x40
	header := d.pending
	if len(header) < 2 {
		return ""
	}
	size, keyOffset, keySize := uint64(header[1]&^maskBit), 2, 0
	switch size {
	case 126:
		keyOffset += 2
	case 127:
		keyOffset += 8
	}
	if header[1]&maskBit != 0 {
		keySize = len(d.maskKey)
	}
	if len(header) < keyOffset+keySize {
		return ""
	}
	switch size {
	case 126:
		size = uint64(binary.BigEndian.Uint16(header[2:]))
	case 127:
		size = binary.BigEndian.Uint64(header[2:])
	}
	*d = WebSocketDecoder{upgraded: true, pending: header[:0], remainingSize: size}
	copy(d.maskKey[:], header[keyOffset:])
	name := cmp.Or(opcodeNames[header[0]&0x0f], "reserved")
	if header[0]&compressedBit != 0 {
		name += ", compressed"
	}
	return fmt.Sprintf("[%s] ", name)
}
