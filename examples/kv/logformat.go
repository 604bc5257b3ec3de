package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
)

// The log is fileHeader followed by frames. Integers are little-endian, and checksums are CRC-32C.
//
//	frame:  payload size (8 bytes), payload checksum (4), header checksum (4), payload
//	record: kind (1 byte), deadline (uvarint), key size (uvarint), key, value size (uvarint), value
//
// A payload is the records of whole commands. The header checksum covers the frame's offset in the
// file too, so a frame that is stored in a value is not valid. A frame is appended only when the
// previous one is durable, so a crash can damage only the last.
const (
	fileHeaderPrefix = "bartender kv log, version "
	fileHeader       = fileHeaderPrefix + "1\n"
	frameHeaderSize  = 16
	sectorSize       = 512
)

var (
	castagnoliTable    = crc32.MakeTable(crc32.Castagnoli)
	errMalformedRecord = errors.New("malformed record")
)

type recordKind byte

const (
	recordSet    recordKind = 'S' // key becomes the string value, with deadline
	recordDelete recordKind = 'D'
	recordExpire recordKind = 'E' // key gets deadline
	recordPush   recordKind = 'L' // value becomes the head of the list at key
	recordPop    recordKind = 'P' // the head of the list at key is removed
)

// A record is one change of one key.
type record struct {
	kind       recordKind
	key, value []byte
	deadline   int64 // Unix time in milliseconds, or zero for none
}

func (r record) appendTo(payload []byte) []byte {
	payload = binary.AppendUvarint(append(payload, byte(r.kind)), uint64(r.deadline))
	payload = append(binary.AppendUvarint(payload, uint64(len(r.key))), r.key...)
	return append(binary.AppendUvarint(payload, uint64(len(r.value))), r.value...)
}

// parseRecord returns the first record of payload, which is not empty, and the rest of payload.
func parseRecord(payload []byte) (r record, rest []byte, err error) {
	deadline, n := binary.Uvarint(payload[1:])
	if n <= 0 {
		return r, nil, errMalformedRecord
	}
	r, rest = record{kind: recordKind(payload[0]), deadline: int64(deadline)}, payload[1+n:]
	for _, field := range []*[]byte{&r.key, &r.value} {
		size, n := binary.Uvarint(rest)
		if n <= 0 || size > uint64(len(rest)-n) {
			return r, nil, errMalformedRecord
		}
		*field, rest = rest[n:][:size], rest[n:][size:]
	}
	return r, rest, nil
}

func encodeFrameHeader(offset int64, payload []byte) []byte {
	header := binary.LittleEndian.AppendUint64(make([]byte, 0, frameHeaderSize), uint64(len(payload)))
	header = binary.LittleEndian.AppendUint32(header, crc32.Checksum(payload, castagnoliTable))
	return binary.LittleEndian.AppendUint32(header, computeHeaderChecksum(offset, header))
}

func computeHeaderChecksum(offset int64, header []byte) uint32 {
	return crc32.Update(uint32(offset), castagnoliTable, header[:frameHeaderSize-4])
}

// parseFrame reports whether there is a valid frame at content[offset]. If its header is invalid,
// end is the end of the header. end is above len(content) if the frame is incomplete.
func parseFrame(content []byte, offset int) (end int, isValid bool) {
	start := offset + frameHeaderSize
	if start > len(content) {
		return start, false
	}
	header := content[offset:start]
	if binary.LittleEndian.Uint32(header[12:]) != computeHeaderChecksum(int64(offset), header) {
		return start, false
	}
	end = start + int(min(binary.LittleEndian.Uint64(header), uint64(len(content))))
	return end, end <= len(content) && binary.LittleEndian.Uint32(header[8:]) == crc32.Checksum(content[start:end], castagnoliTable)
}

// isTornFrame reports whether a crash explains the invalid frame content[offset:end]: it is
// incomplete or its part of some sector is zero, and no valid frame follows.
func isTornFrame(content []byte, offset, end int) bool {
	if end > len(content) {
		return true
	}
	hasZeroSector := false
	for start := offset; start < end && !hasZeroSector; start = (start/sectorSize + 1) * sectorSize {
		sector := content[start:min((start/sectorSize+1)*sectorSize, len(content))]
		hasZeroSector = len(bytes.TrimLeft(sector, "\x00")) == 0
	}
	for next := end; hasZeroSector && next < len(content); next++ {
		if _, isValid := parseFrame(content, next); isValid {
			return false
		}
	}
	return hasZeroSector
}

// parseLog calls apply for each record of content. It returns the bounds of the last valid frame.
// What follows that is a torn frame, which was never acknowledged. Other damage is an error.
func parseLog(content []byte, apply func(record) error) (lastStart, lastEnd int, err error) {
	if version, ok := bytes.CutPrefix(content, []byte(fileHeaderPrefix)); !ok {
		return 0, 0, fmt.Errorf("not a log: it does not begin with %q", fileHeaderPrefix)
	} else if !bytes.HasPrefix(content, []byte(fileHeader)) {
		version, _, _ = bytes.Cut(version, []byte("\n"))
		return 0, 0, fmt.Errorf("unsupported log version %.16q", version)
	}
	for lastStart, lastEnd = len(fileHeader), len(fileHeader); lastEnd < len(content); {
		offset := lastEnd
		end, isValid := parseFrame(content, offset)
		if !isValid && isTornFrame(content, offset, end) {
			break
		} else if !isValid {
			return 0, 0, fmt.Errorf("the frame at offset %d is corrupt; restore a backup, or truncate the file to that size to drop the later writes", offset)
		}
		for payload := content[offset+frameHeaderSize : end]; len(payload) > 0; {
			var r record
			if r, payload, err = parseRecord(payload); err == nil {
				err = apply(r)
			}
			if err != nil {
				return 0, 0, fmt.Errorf("the frame at offset %d: %w", offset, err)
			}
		}
		lastStart, lastEnd = offset, end
	}
	return lastStart, lastEnd, nil
}
