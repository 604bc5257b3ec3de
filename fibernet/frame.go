package fibernet

import (
	"bytes"
	"errors"
	"fmt"
	"io"

	"github.com/bartender/bartender/internal/race"
	"golang.org/x/sys/unix"
)

// fastPathSearchLimit is the number of bytes that readFrame's fast path searches for a
// separator. It bounds how many the slow path searches again.
const fastPathSearchLimit = 1 << 10

var newline = []byte{'\n'}

// ReadN returns the next n bytes as a view: a slice of the Conn's buffer that is valid
// until the next read of this Conn, or until the handler returns. Under the race detector
// an expired view is overwritten, so that tests detect misuse. A caller on another
// goroutine gets a copy.
//
// If it fails it consumes nothing. At the end of input it returns io.EOF, or
// io.ErrUnexpectedEOF if part of a message is left. Can wait.
func (c *Conn) ReadN(n int) ([]byte, error) { return c.readFrame(n, nil, true) }

// ReadUntil is ReadN for the bytes up to and including the next sep. Can wait.
func (c *Conn) ReadUntil(sep []byte) ([]byte, error) {
	if len(sep) == 0 {
		return nil, c.sock.wrapError("read", errors.New("empty separator"))
	}
	return c.readFrame(0, sep, true)
}

// ReadLine is ReadUntil with "\n". Can wait.
func (c *Conn) ReadLine() ([]byte, error) { return c.readFrame(0, newline, true) }

// ReadByte reads one byte, as an io.ByteReader does. Can wait.
func (c *Conn) ReadByte() (byte, error) {
	p, err := c.readFrame(1, nil, true)
	if err != nil {
		return 0, err
	}
	return p[0], nil
}

// Peek is ReadN without consuming. If fewer than n bytes are available, it returns those
// with the error. Can wait.
func (c *Conn) Peek(n int) ([]byte, error) { return c.readFrame(n, nil, false) }

// readFrame returns a view of the next n bytes or, if sep is not nil, of the bytes up to
// and including sep.
func (c *Conn) readFrame(n int, sep []byte, consume bool) ([]byte, error) {
	if !c.sock.onLoop() {
		return c.readFrameOffLoop(n, sep, consume)
	}
	// A frame that is already buffered needs no lock. A Conn with buffered input is never idle.
	if c.in.len() > 0 && len(sep) <= 1 && c.sock.canUseFastPath(dirRead) {
		if len(sep) == 1 {
			n = bytes.IndexByte(c.in.buf.bytes()[:min(c.in.len(), fastPathSearchLimit)], sep[0]) + 1
		}
		if n > 0 && c.canViewBytes(n) {
			c.poisonView()
			return c.takeView(n, consume), nil
		}
	}
	err := c.beginRead()
	if err != nil {
		return nil, c.sock.wrapError("read", err)
	}
	for searched, waited := 0, false; err == nil; {
		if sep != nil {
			n = c.in.findSeparatorEnd(sep, searched, c.readLimit())
			searched = c.in.len()
		}
		if c.canViewBytes(n) {
			break
		}
		if !waited {
			err = c.checkFrameRefill(n)
		}
		if err == nil {
			c.in.reserveFrame(n)
			err = c.tryFill()
		}
		if waited = err == unix.EAGAIN; waited {
			err = c.waitRead()
		}
	}
	c.sock.unlock(dirRead)
	if err != nil {
		return c.finishPartialFrame(n, consume, err)
	}
	return c.takeView(n, consume), nil
}

func (c *Conn) readLimit() int { return c.sock.limits().readLimit }

// canViewBytes reports whether n bytes are buffered and n is within the read limit.
func (c *Conn) canViewBytes(n int) bool { return uint(n) <= uint(min(c.in.len(), c.readLimit())) }

// takeView returns a view of the next n bytes, and consumes them if consume is set.
func (c *Conn) takeView(n int, consume bool) []byte {
	view := c.newView(n)
	if consume {
		c.in.consume(n)
	}
	return view
}

func (c *Conn) readFrameOffLoop(n int, sep []byte, consume bool) ([]byte, error) {
	return callOnLoop(&c.sock, "read", func() ([]byte, error) {
		view, err := c.readFrame(n, sep, consume)
		return bytes.Clone(view), err
	})
}

func (c *Conn) finishPartialFrame(n int, consume bool, err error) (view []byte, _ error) {
	if err == io.EOF && c.in.len() > 0 {
		err = io.ErrUnexpectedEOF
	}
	if !consume && n > 0 {
		view = c.newView(min(n, c.in.len()))
	}
	return view, c.sock.wrapError("read", err)
}

// checkFrameRefill returns an error if readFrame must not receive more input for a frame
// of n bytes. A frame can take any number of receives without a wait, so each further one
// runs a checkpoint.
func (c *Conn) checkFrameRefill(n int) error {
	switch limit := c.readLimit(); {
	case n < 0:
		return newNegativeCountError(n)
	case n > limit:
		return newTooLongError(limit)
	case c.in.buf != nil:
		return c.sock.beginCall(dirRead)
	}
	return nil
}

// The error constructors are not inlined, to keep readFrame's stack frame small.

//go:noinline
func newNegativeCountError(n int) error { return fmt.Errorf("negative count %d", n) }

//go:noinline
func newTooLongError(limit int) error {
	return fmt.Errorf("%w: the read limit is %d bytes", ErrTooLong, limit)
}

// newView is inputBuffer.newView. Under the race detector it returns a copy, which
// poisonView later overwrites.
func (c *Conn) newView(n int) []byte {
	view := c.in.newView(n)
	if race.Enabled && n > 0 {
		view = bytes.Clone(view)[:n:n]
		c.sock.ensureOptional().viewCopy = new(view)
	}
	return view
}

func (c *Conn) expireViews() {
	c.poisonView()
	c.in.expireViews()
}

// poisonView overwrites the latest view, under the race detector.
func (c *Conn) poisonView() {
	if x := c.sock.optional; race.Enabled && x != nil && x.viewCopy != nil {
		const poison = 0xDB
		for i := range *x.viewCopy {
			(*x.viewCopy)[i] = poison
		}
		x.viewCopy = nil
	}
}

// RetainView keeps the latest view valid across later reads, at the cost of copying the unread
// input to a new buffer. No read may be in progress. It is for protocol packages.
func (c *Conn) RetainView() {
	c.sock.mustDoOnLoop(func() {
		if c.in.buf != nil && c.in.hasViews {
			c.in.reallocate(0)
			c.in.expireViews()
		}
		if x := c.sock.optional; x != nil {
			x.viewCopy = nil
		}
	})
}

// Buffered returns how many bytes can be read without a system call.
func (c *Conn) Buffered() int {
	if c.sock.onLoop() {
		return c.in.len()
	}
	var n int
	c.sock.mustDoOnLoop(func() { n = c.in.len() })
	return n
}

// Discard skips n bytes, which may be more than the read limit, and returns
// how many it skipped. Views stay valid if n is at most Buffered. Can wait.
func (c *Conn) Discard(n int) (skipped int, err error) {
	if !c.sock.onLoop() {
		return callOnLoop(&c.sock, "read", func() (int, error) { return c.Discard(n) })
	}
	if n < 0 {
		return 0, c.sock.wrapError("read", newNegativeCountError(n))
	}
	if err := c.lockInput(); err != nil {
		return 0, c.sock.wrapError("read", err)
	}
	for err == nil {
		chunkLen := min(n-skipped, c.in.len())
		c.in.consume(chunkLen)
		skipped += chunkLen
		if skipped == n {
			break
		}
		c.expireViews()
		err = c.fill()
	}
	c.in.releaseIfEmpty()
	c.sock.unlock(dirRead)
	return skipped, c.sock.wrapError("read", err)
}

// SetReadLimit sets the size of the largest view, 16 MiB by default. A longer
// message gives ErrTooLong. It panics unless n is positive.
func (c *Conn) SetReadLimit(n int) {
	panicIfNotPositive("SetReadLimit", n)
	c.sock.mustDoOnLoop(func() { c.sock.ensureOptional().readLimit = n })
}
