package fibernet

import "golang.org/x/sys/unix"

// HasPendingInput reports whether anything that the peer has sent is unread: bytes in c's
// buffer, in the kernel or in a TLS record, even an incomplete one, or else EOF or an error.
// It also reports true if c is closed or a read is in progress. A connection pool calls it
// before reusing c. It consumes nothing, and makes a system call unless input is buffered.
func (c *Conn) HasPendingInput() (pending bool) {
	s := &c.sock
	s.mustDoOnLoop(func() {
		if s.isClosed() || s.isLocked(dirRead) || c.in.len() > 0 {
			pending = true
			return
		}
		c.resumeFromIdle()
		s.expectInput()
		pending = c.tryFill() != unix.EAGAIN || c.tls() != nil && c.tls().inputRecords.isInsideRecord()
	})
	return pending
}

const tlsRecordHeaderSize = 5 // type, version (2 bytes), payload length (2 bytes)

// A recordTracker follows the record boundaries in a TLS stream, because crypto/tls does not
// report that it has buffered part of a record.
type recordTracker struct {
	headerByteCount  uint8  // how much of the current header has been seen
	remainingPayload uint16 // valid once the header is complete
}

func (r *recordTracker) isInsideRecord() bool { return r.headerByteCount > 0 }

// advance accounts for the next bytes of the stream.
func (r *recordTracker) advance(p []byte) {
	for len(p) > 0 {
		if r.headerByteCount < tlsRecordHeaderSize {
			r.headerByteCount++
			r.remainingPayload = r.remainingPayload<<8 | uint16(p[0]) // keeps the last two bytes
			p = p[1:]
		} else {
			n := min(len(p), int(r.remainingPayload))
			r.remainingPayload -= uint16(n)
			p = p[n:]
		}
		if r.headerByteCount == tlsRecordHeaderSize && r.remainingPayload == 0 {
			r.headerByteCount = 0
		}
	}
}
