package fibernet

import (
	"crypto/tls"
	"fmt"
	"net"
	"time"
)

const (
	// maxEncryptSize is the maximum number of plaintext bytes that are encrypted before the
	// socket has accepted them.
	maxEncryptSize = 60 << 10
	// maxPendingRecordBytes limits the unsent records, such as key update responses, that a
	// peer can cause without reading them.
	maxPendingRecordBytes = 1 << 20
)

// A tlsState is the handshake state of a tlsSession.
type tlsState uint8

const (
	tlsHandshaking tlsState = iota
	tlsEstablished
	tlsFailed // the handshake failed
)

// A tlsSession is the TLS state of a Conn. crypto/tls keeps mutexes locked during I/O, so
// a fiber must never wait inside it. After the handshake, tlsTransport.Read returns EAGAIN
// instead of waiting, and tlsTransport.Write only appends to pendingRecords. EAGAIN is a
// temporary net.Error, so crypto/tls returns it and stays usable, and the Conn does the
// waiting.
type tlsSession struct {
	owner          *Conn
	conn           *tls.Conn
	state          tlsState
	handshake      *handshake    // nil once the session is established
	leftoverInput  []byte        // ciphertext received with the last handshake message
	pendingRecords *buffer       // ciphertext not yet sent; nil if there is none
	inputRecords   recordTracker // follows the ciphertext that crypto/tls has read
	encrypting     bool          // encrypt is running inside flush, so no scheduleFlush is needed
}

// tls returns nil for a connection without TLS.
func (c *Conn) tls() *tlsSession {
	if c.sock.optional == nil {
		return nil
	}
	return c.sock.optional.tls
}

func (c *Conn) isHandshaking() bool {
	t := c.tls()
	return t != nil && t.state == tlsHandshaking
}

// memory returns the bytes that t uses beyond the fixed size of every session.
func (t *tlsSession) memory() int {
	if t.state == tlsHandshaking {
		return t.pendingRecords.capacity() + t.handshake.memory
	}
	return t.pendingRecords.capacity()
}

// read decrypts input into p without waiting. It returns bytes or an error, never both.
func (t *tlsSession) read(p []byte) (int, error) {
	if t.state != tlsEstablished {
		return 0, t.owner.sock.firstError(dirRead)
	}
	n, err := t.conn.Read(p)
	if n > 0 {
		return n, nil // crypto/tls returns a permanent error again on the next Read
	}
	return 0, err
}

// encrypt appends records for a prefix of p to pendingRecords, and returns the length of
// that prefix.
func (t *tlsSession) encrypt(p []byte) int {
	p = p[:min(len(p), maxEncryptSize)]
	t.pendingRecords = t.pendingRecords.reserve(len(p) + len(p)/32 + 64)
	t.encrypting = true
	n, err := t.conn.Write(p)
	t.encrypting = false
	if err != nil {
		t.owner.failWrites(err)
		return 0
	}
	return n
}

// markSent marks n bytes of pendingRecords as sent.
func (t *tlsSession) markSent(n int) {
	if t.pendingRecords == nil {
		return
	}
	t.pendingRecords.offset += n
	if t.pendingRecords.len() == 0 {
		t.pendingRecords.recycle()
		t.pendingRecords = nil
	}
}

// appendRecords appends the ciphertext p to pendingRecords.
func (t *tlsSession) appendRecords(p []byte) {
	c := t.owner
	if t.pendingRecords.len() > maxPendingRecordBytes {
		c.sock.endInput(fmt.Errorf("the peer does not read the TLS records that it requests: over %d bytes unsent", maxPendingRecordBytes))
		c.failWrites(nil)
	}
	if len(p) == 0 || c.sock.firstError(dirWrite) != nil || c.out.state == finSent || c.sock.fd.Number() < 0 {
		return // p cannot be sent; discard it, so that reads can continue
	}
	t.pendingRecords = t.pendingRecords.reserve(len(p))
	t.pendingRecords.data = append(t.pendingRecords.data, p...)
}

// A tlsTransport is the net.Conn that crypto/tls reads and writes.
type tlsTransport struct{ *tlsSession }

func (t tlsTransport) Read(p []byte) (int, error) {
	n, err := t.readCiphertext(p)
	if n > 0 {
		t.inputRecords.advance(p[:n])
	}
	return n, err
}

func (t tlsTransport) readCiphertext(p []byte) (int, error) {
	switch {
	case t.handshake != nil:
		return t.handshake.read(p)
	case len(t.leftoverInput) > 0:
		return takePrefix(p, &t.leftoverInput), nil
	}
	return t.owner.recv(p)
}

// takePrefix moves bytes from the front of *from to p.
func takePrefix(p []byte, from *[]byte) int {
	n := copy(p, *from)
	*from = (*from)[n:]
	if len(*from) == 0 {
		*from = nil
	}
	return n
}

func (t tlsTransport) Write(p []byte) (int, error) {
	if t.handshake != nil {
		t.handshake.output = append(t.handshake.output, p...)
		return len(p), nil
	}
	t.appendRecords(p)
	if !t.encrypting {
		t.owner.scheduleFlush() // an alert, or the response to a key update
	}
	return len(p), nil
}

func (t tlsTransport) LocalAddr() net.Addr  { return t.owner.LocalAddr() }
func (t tlsTransport) RemoteAddr() net.Addr { return t.owner.RemoteAddr() }

// The owning Conn implements closing and deadlines.
func (tlsTransport) Close() error                     { return nil }
func (tlsTransport) SetDeadline(time.Time) error      { return nil }
func (tlsTransport) SetReadDeadline(time.Time) error  { return nil }
func (tlsTransport) SetWriteDeadline(time.Time) error { return nil }
