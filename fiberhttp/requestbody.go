package fiberhttp

import (
	"io"
	"net/http"
)

// maxDrainBytes limits how much of an unread request body the server discards in order to
// reuse the connection.
const maxDrainBytes = 256 << 10

// A continueState is the progress of a request with "Expect: 100-continue".
type continueState uint8

const (
	continueNotRequested continueState = iota
	continuePending                    // the first read of the body sends 100 Continue
	continueDone                       // 100 Continue has been sent, or the client has not waited for it
)

// disableContinue prevents a later read from sending 100 Continue.
func (x *exchange) disableContinue() {
	if x.continueState == continuePending {
		x.continueState = continueDone
	}
}

// sendContinue asks the client for the body. That is impossible once the final response has
// begun, so the body is then unreadable, as in net/http, unless it has begun to arrive.
func (x *exchange) sendContinue() error {
	if x.headerCommitted && x.conn.Buffered() == 0 {
		return http.ErrBodyReadAfterClose
	}
	x.disableContinue()
	if x.headerCommitted {
		return nil
	}
	return x.queueOutput([]byte("HTTP/1.1 100 Continue\r\n\r\n"))
}

// A requestBody is the view of an exchange that implements the request's Body.
type requestBody exchange

func (b *requestBody) Read(p []byte) (int, error) {
	x := (*exchange)(b)
	if err := x.checkOnLoop(); err != nil {
		return 0, err
	}
	if x.bodyClosed || x.state != stateHandling {
		return 0, http.ErrBodyReadAfterClose
	}
	if x.continueState == continuePending {
		if err := x.sendContinue(); err != nil {
			return 0, err
		}
	}
	if n := x.readAhead.read(p); n > 0 {
		return n, nil
	}
	n, err := x.readBody(p)
	if err != nil && x.body.chunkDecoder == nil && isTimeoutOrCancel(err) {
		x.body.err = nil // no input was lost, so the handler may read again
	}
	if !x.body.isComplete() && x.body.connErr != nil && !isTimeoutOrCancel(x.body.connErr) {
		x.handleDisconnect(x.body.connErr)
	}
	if x.headerCommitted {
		x.fullDuplex = true // implied by a read after the header was committed
	}
	x.watchDisconnect()
	return n, err
}

// readBody reads the request body. After a half-close it shields the read from the resulting
// cancellation, so that the input received before it is not lost.
func (x *exchange) readBody(p []byte) (n int, err error) {
	x.unwatchDisconnect()
	loop := x.server.loop
	receivedEOF := x.clientDisconnected && x.writeErr == nil // a write error sets clientDisconnected too
	if !receivedEOF || loop.Err() == nil {
		return x.body.Read(p)
	}
	err = loop.Shield(func() (err error) {
		n, err = x.body.Read(p) // does not wait, because EOF has been received
		return err
	})
	return n, err
}

// Close does not read. The server drains the unread bytes after the handler returns.
func (b *requestBody) Close() error {
	x := (*exchange)(b)
	if !x.server.loop.OnLoop() {
		return errOffLoop
	}
	x.bodyClosed = true
	x.readAhead.takeAll()
	x.watchDisconnect()
	return nil
}

// drainBody discards the unread part of the request body, or sets x.closeAfterReply if it
// cannot.
func (x *exchange) drainBody() {
	if x.body.isComplete() || x.closeAfterReply {
		return
	}
	lastReadFailed := x.body.connErr != nil
	if !lastReadFailed && x.continueState == continueNotRequested && x.body.remainingBytes < maxDrainBytes {
		_ = x.server.loop.Timeout(x.server.HeaderTimeout, func() error {
			_, err := io.CopyN(io.Discard, &x.body, maxDrainBytes+1)
			return err
		})
	}
	x.closeAfterReply = !x.body.isComplete()
}
