package main

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
)

// A closeMode is how a connection ends. The client chooses it and sends it in every
// header, so both sides know which errors are expected and which are faults.
type closeMode uint8

const (
	clientCloses closeMode = iota
	clientHalfCloses
	clientResets // in the middle of a frame
	serverCloses // straight after its last reply
	serverCopies // with io.Copy, until a half-close
	fiberCancelled
	goroutineCloses
	goroutineAborts
	closeModeCount
)

func (f closeMode) String() string {
	return [closeModeCount]string{
		"closed by the client", "half-closed by the client", "reset by the client", "closed by the handler",
		"echoed with io.Copy", "ended by a cancellation", "closed by another goroutine", "aborted by another goroutine",
	}[f]
}

// isAsynchronous reports whether the server ends the connection at a random time.
func (f closeMode) isAsynchronous() bool { return f >= fiberCancelled }

// A header starts a frame. It is followed by size bytes of payload and a CRC-32 of
// header and payload. The server checks each frame and sends it back.
type header struct {
	conn, seq, size uint32
	closeMode       closeMode
	last            bool
}

const (
	headerSize = 14
	maxPayload = 300 << 10
)

var (
	byteOrder     = binary.BigEndian
	randomPayload = func() []byte {
		b := make([]byte, 2*maxPayload)
		rand.NewChaCha8([32]byte{}).Read(b)
		return b
	}()
)

func (h header) frameSize() int { return headerSize + int(h.size) + crc32.Size }

func appendFrame(out []byte, h header, rng *rand.Rand) []byte {
	start, last := len(out), byte(0)
	if h.last {
		last = 1
	}
	out = byteOrder.AppendUint32(byteOrder.AppendUint32(byteOrder.AppendUint32(out, h.conn), h.seq), h.size)
	out = append(append(out, byte(h.closeMode), last), randomPayload[rng.IntN(maxPayload):][:h.size]...)
	return byteOrder.AppendUint32(out, crc32.ChecksumIEEE(out[start:]))
}

// A corruptionError reports received bytes that differ from those sent. It is a fault under every closeMode.
type corruptionError string

func (c corruptionError) Error() string { return string(c) }

func parseHeader(b []byte) (header, error) {
	h := header{byteOrder.Uint32(b), byteOrder.Uint32(b[4:]), byteOrder.Uint32(b[8:]), closeMode(b[12]), b[13] == 1}
	if h.size > maxPayload || h.closeMode >= closeModeCount {
		return header{}, corruptionError(fmt.Sprintf("not a header: %x", b[:headerSize]))
	}
	return h, nil
}

// checkFrame fails unless frame is whole, and is number seq of connection conn.
func checkFrame(frame []byte, conn, seq uint32) error {
	h, err := parseHeader(frame)
	switch end := len(frame) - crc32.Size; {
	case err != nil:
		return err
	case crc32.ChecksumIEEE(frame[:end]) != byteOrder.Uint32(frame[end:]):
		return corruptionError(fmt.Sprintf("frame %d has a wrong checksum", seq))
	case h.conn != conn || h.seq != seq:
		return corruptionError(fmt.Sprintf("frame %d of connection %d arrived instead of frame %d", h.seq, h.conn, seq))
	}
	return nil
}
