package fiberws

import (
	"errors"
	"fmt"
	"io"
	"net/http"
)

// The most common close codes. Codes from 4000 to 4999 are reserved for applications.
const (
	CloseNormal          = 1000
	CloseGoingAway       = 1001
	CloseProtocolError   = 1002
	CloseUnsupportedData = 1003
	CloseNoStatus        = 1005 // never sent: the peer's close frame had no code
	CloseAbnormal        = 1006 // never sent: the input ended without a close frame
	CloseInvalidData     = 1007
	ClosePolicyViolation = 1008
	CloseTooBig          = 1009
	CloseInternalError   = 1011
)

// ErrProtocol reports that the peer violated RFC 6455.
var ErrProtocol = errors.New("fiberws: protocol error")

// A CloseError reports that the peer closed the connection. It matches io.EOF if
// the code is CloseNormal, CloseGoingAway or CloseNoStatus, and
// io.ErrUnexpectedEOF if it is CloseAbnormal.
type CloseError struct {
	Code   int
	Reason string
}

// Error returns the code and the reason.
func (e *CloseError) Error() string {
	switch {
	case e.Code == CloseAbnormal:
		return "fiberws: the peer disconnected without a close frame"
	case e.Reason == "":
		return fmt.Sprintf("fiberws: the peer closed with code %d", e.Code)
	}
	return fmt.Sprintf("fiberws: the peer closed with code %d: %q", e.Code, e.Reason)
}

// Unwrap returns the error of package io that e matches, if there is one.
func (e *CloseError) Unwrap() error {
	switch e.Code {
	case CloseNormal, CloseGoingAway, CloseNoStatus:
		return io.EOF
	case CloseAbnormal:
		return io.ErrUnexpectedEOF
	}
	return nil
}

// A HandshakeError reports that the server's response to Dial was not a valid WebSocket
// handshake.
type HandshakeError struct {
	// Response is the server's response. Its Body is in memory, contains at most the first 64
	// KiB, and need not be closed.
	Response *http.Response

	reason string
}

// Error describes what was invalid in the response.
func (e *HandshakeError) Error() string { return e.reason }
