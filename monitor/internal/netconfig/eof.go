package netconfig

import (
	"errors"
	"io"
	"regexp"
)

var eofPattern = regexp.MustCompile(`(unexpected )?EOF$`)

// DescribeEOF returns err, with a message that says what a final "EOF" means on a connection.
func DescribeEOF(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return closedError{err}
	}
	return err
}

type closedError struct{ wrapped error }

func (e closedError) Error() string {
	return eofPattern.ReplaceAllString(e.wrapped.Error(), "the server closed the connection")
}

func (e closedError) Unwrap() error { return e.wrapped }
