package fibernet

import (
	"errors"
	"io"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/sys"
	"golang.org/x/sys/unix"
)

// Read implements io.Reader. It returns buffered input first. Can wait.
func (c *Conn) Read(p []byte) (n int, err error) {
	s := &c.sock
	if !s.onLoop() {
		return callOnLoop(s, "read", func() (int, error) { return c.Read(p) })
	}
	if err := c.beginRead(); err != nil {
		return 0, s.wrapError("read", err)
	}
	n = c.in.read(p)
	for n == 0 && len(p) > 0 && err == nil {
		if t := c.tls(); t != nil {
			n, err = t.read(p)
		} else if err = s.cachedRecvError(); err == nil {
			n, err = s.local.kernel.Recv(s.fd.Number(), p)
			err = c.recordRecv(n, len(p), err)
		}
		if err == unix.EAGAIN {
			err = c.waitRead()
		}
	}
	c.in.consumed = c.in.consumed || n > 0
	s.unlock(dirRead)
	return n, s.wrapError("read", err)
}

// beginRead is lockInput that also invalidates earlier views.
func (c *Conn) beginRead() error {
	err := c.sock.lock(dirRead)
	if err == nil {
		c.resumeFromIdle()
		c.expireViews()
	}
	return err
}

// lockInput takes the read lock. If c is idle, it starts a worker fiber, which blocks on
// the read lock until the caller releases it.
func (c *Conn) lockInput() error {
	err := c.sock.lock(dirRead)
	if err == nil {
		c.resumeFromIdle()
	}
	return err
}

// recv makes at most one receive system call, and never waits. It returns bytes or an
// error, never both.
func (c *Conn) recv(p []byte) (int, error) {
	s := &c.sock
	if err := s.cachedRecvError(); err != nil {
		return 0, err
	}
	n, err := s.local.kernel.Recv(s.fd.Number(), p)
	return n, c.recordRecv(n, len(p), err)
}

// cachedRecvError returns the result of a receive if inputState already determines it:
// EAGAIN, io.EOF or the stored read error. It returns nil if the system call is needed.
func (s *socket) cachedRecvError() error {
	switch {
	case s.inputState == inputPossible:
		return nil
	case s.inputState != inputEnded:
		return unix.EAGAIN
	case s.firstError(dirRead) != nil:
		return s.firstError(dirRead)
	}
	return io.EOF
}

// recordRecv updates inputState after a receive into bufferSize bytes returned n and
// err. It returns nil if n > 0, and otherwise EAGAIN, io.EOF or the read error.
func (c *Conn) recordRecv(n, bufferSize int, err error) error {
	s := &c.sock
	if n > 0 {
		s.fd.Tried(bartender.Readable, true)
		if n < bufferSize {
			s.inputState = inputLikelyEmpty
		}
		c.lifecycle.idleSince = notIdle
		c.recordProgress(dirRead)
		return nil
	}
	err = s.recordSyscall(dirRead, "read", err)
	if err == unix.EAGAIN {
		s.inputState = inputEmpty
		return unix.EAGAIN
	}
	if writeErr := s.firstError(dirWrite); err == nil && !errors.Is(writeErr, unix.EPIPE) {
		err = writeErr // the kernel reports ECONNRESET once, and a write may have consumed it
	}
	s.endInput(err)
	return s.cachedRecvError()
}

// endInput makes every later read fail with err, or with io.EOF if that is nil.
func (s *socket) endInput(err error) {
	s.inputState = inputEnded
	if err != nil {
		s.ensureFailure().firstErr[dirRead] = err
	}
}

// waitRead is socket.wait for reading, limited by the idle timeout. After nil the caller
// retries its receive.
func (c *Conn) waitRead() error {
	c.in.shrink()
	c.updateMemoryUsage()
	if c.idleTimeout() > 0 {
		return c.waitReadWithIdleTimeout()
	}
	return c.sock.wait(dirRead)
}

func (c *Conn) waitReadWithIdleTimeout() (err error) {
	s := &c.sock
	remaining := c.remainingIdleTime()
	if remaining > 0 {
		err = s.loop().Timeout(remaining, func() error { return s.wait(dirRead) })
	}
	switch {
	case err == bartender.ErrNotInFiber:
		return s.wait(dirRead) // Timeout fails in a callback, where wait does not block
	case err == bartender.ErrTimeout && s.checkUsable(dirRead) == nil:
		return nil // retry once: input may have arrived while the loop was busy
	case remaining > 0:
		return err
	case s.inputState == inputLikelyEmpty && s.local.kernel.Ready(s.fd.Number(), sys.Readable):
		s.expectInput()
		return nil
	}
	s.expectInput()
	c.lifecycle.idleSince = notIdle // the next read gets the full idle timeout
	return bartender.ErrTimeout
}

// fill runs a checkpoint, and then waits until it has added at least one byte to c.in.
func (c *Conn) fill() error {
	err := c.sock.beginCall(dirRead)
	for err == nil {
		if err = c.tryFill(); err != unix.EAGAIN {
			break
		}
		err = c.waitRead()
	}
	return err
}

// tryFill adds plaintext to c.in without waiting. It returns EAGAIN if there is none.
func (c *Conn) tryFill() (err error) {
	var n int
	if t := c.tls(); t != nil {
		n, err = t.read(c.in.prepareRead())
	} else if err = c.sock.cachedRecvError(); err != nil {
		return err // before a buffer is taken from the pool
	} else {
		n, err = c.recv(c.in.prepareRead())
	}
	c.in.commitRead(n)
	if c.in.buf.capacity() > initialReadSize {
		c.updateMemoryUsage() // waitRead accounts for a smaller buffer
	}
	return err
}
