package fibernet

import (
	"errors"
	"fmt"
	"io"
	"net"
)

var (
	// ErrFull reports that TryQueue would exceed the write queue's high-water mark or the
	// server's buffer limit, or that a loop is too far behind for Hub.Publish.
	ErrFull = errors.New("fibernet: the write queue is full")
	// ErrTooLong reports a message that is longer than the read limit.
	ErrTooLong = errors.New("fibernet: message too long")
	// ErrBufferLimit reports that a server aborted the connection to stay within the limit of
	// Listener.SetBufferLimit.
	ErrBufferLimit = errors.New("fibernet: server buffer limit exceeded")
	// ErrSlowSubscriber reports that a Hub aborted the connection at Hub.MaxBacklog or
	// Hub.StallTimeout.
	ErrSlowSubscriber = errors.New("fibernet: the subscriber is too slow")
	// ErrShutdown is returned by AwaitRequest when the server is shutting down.
	ErrShutdown = errors.New("fibernet: the server is shutting down")
	// ErrDetached reports that Detach or MoveTo has removed the Conn's socket. It matches
	// bartender.ErrClosed.
	ErrDetached = fmt.Errorf("fibernet: the connection was detached: %w", net.ErrClosed)

	errNilFunc = errors.New("fibernet: nil function")
)

// wrapError wraps err in a *net.OpError with op and the addresses of s.
func (s *socket) wrapError(op string, err error) error {
	if err == nil {
		return nil
	}
	return s.newOpError(op, err)
}

func (s *socket) newOpError(op string, err error) error {
	if err == io.EOF {
		return err
	}
	local := s.local.addr
	if remote := s.remoteAddr(); remote != nil {
		return wrapOpError(net.OpError{Op: op, Net: local.Network(), Source: local, Addr: remote}, err)
	}
	return wrapOpError(net.OpError{Op: op, Net: local.Network(), Addr: local}, err)
}

// wrapOpError returns a copy of opErr with Err set to err. It returns err unchanged if
// that is nil, a *net.OpError, or a sentinel that callers compare with ==.
func wrapOpError(opErr net.OpError, err error) error {
	_, wrapped := err.(*net.OpError)
	if wrapped || err == nil || err == io.EOF || err == io.ErrUnexpectedEOF || err == ErrFull {
		return err
	}
	opErr.Err = err
	return &opErr
}

// panicIfNotPositive panics if n, the argument of the method called name, is not positive.
func panicIfNotPositive(name string, n int) {
	if n <= 0 {
		panic(fmt.Errorf("fibernet: %s needs a positive size, not %d", name, n))
	}
}
