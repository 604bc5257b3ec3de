package bartender

import (
	"fmt"
	"io"
	"os"
	"time"

	"github.com/bartender/bartender/internal/sys"
)

// maxConsecutiveWrites is how many system calls one Write makes before it waits for the poller.
const maxConsecutiveWrites = 64

// An Event is a kind of readiness. Hang-ups and errors count as both kinds.
type Event uint8

// The events. Inside the package an Event is also a set of them.
const (
	Readable = Event(sys.Readable)
	Writable = Event(sys.Writable)
)

// String returns "readable" or "writable".
func (ev Event) String() string {
	switch ev {
	case Readable:
		return "readable"
	case Writable:
		return "writable"
	}
	return fmt.Sprintf("Event(%d)", uint8(ev))
}

// index returns 0 for Readable and 1 for Writable.
func (ev Event) index() int { return int(ev>>1) & 1 }

func (ev Event) isValid() bool { return ev == Readable || ev == Writable }

func (ev Event) validate() error {
	if !ev.isValid() {
		return fmt.Errorf("bartender: unknown event %d: expected Readable or Writable", uint8(ev))
	}
	return nil
}

func (ev Event) mustBeValid() {
	if !ev.isValid() {
		panic(ev.validate())
	}
}

// Watch calls fn on the loop in every turn in which fd is ready for ev, until
// Unwatch. It replaces an earlier Watch of the pair, and returns ErrBusy if a
// fiber waits for it. A file that cannot be polled is always ready. The
// descriptor stays the caller's: close it after Unwatch, or with CloseFD.
func (c *Context) Watch(ev Event, fd int, fn func()) error {
	lock, err := c.lock()
	if err != nil {
		return err
	}
	defer lock.unlock()
	if fn == nil {
		return errNilFunc
	}
	admitted := c.shutdown.admitWork(c.sched.running.requiredExemption())
	if !admitted {
		return ErrClosed
	}
	h, err := c.borrow(ev, fd)
	if err != nil {
		return err
	}
	defer h.endBorrow()
	return c.fds.watch(h, ev, fn)
}

// Unwatch removes the Watch of the pair, if there is one. Its callback is not
// called again, even for an event that has arrived already.
func (c *Context) Unwatch(ev Event, fd int) {
	ev.mustBeValid()
	defer c.mustLock().unlock()
	c.fds.unwatch(c.fds.lookup(fd), ev)
}

// WaitIO returns nil once fd is ready for ev. It returns ErrBusy if a watch or
// another fiber has the pair, and ErrClosed if CloseFD comes first. Can wait.
func (c *Context) WaitIO(ev Event, fd int) error { return c.WaitIOTimeout(ev, fd, forever) }

// WaitIOTimeout is WaitIO that returns ErrTimeout once d has passed. Readiness
// wins a tie, but if d is not positive it fails without looking. Can wait.
func (c *Context) WaitIOTimeout(ev Event, fd int, d time.Duration) error {
	co, err := c.currentCoroutine()
	if err != nil {
		return err
	}
	h, err := c.beginIO(ev, fd)
	if err != nil {
		return err
	}
	defer h.endBorrow()
	if d <= 0 {
		return ErrTimeout
	}
	if d < forever {
		alarm := c.alarms.Add(c.clock.FromNow(d), 0, co.wakeWithTimeout)
		defer c.alarms.Delete(alarm)
	}
	err = h.Wait(ev)
	if err == ErrTimeout && c.config.Kernel.Ready(fd, sys.Events(ev)) {
		return nil // the descriptor did not fit in the poll's batch
	}
	return err
}

// Read reads from fd as an io.Reader does, with io.EOF at the end. It leaves
// fd's flags as they were, and does not block the loop on a pipe, socket or terminal
// in blocking mode. Can wait; in a callback it works if it need not.
func (c *Context) Read(fd int, p []byte) (int, error) {
	lock, err := c.lock()
	if err != nil {
		return 0, err
	}
	defer lock.unlock()
	h, err := c.beginIO(Readable, fd)
	if err != nil {
		return 0, err
	}
	defer h.endBorrow()
	if len(p) == 0 {
		return 0, nil
	}
	return h.readOrWrite(Readable, p)
}

// Write writes all of p to fd, or returns how much it wrote and an error. It
// treats fd as Read does. Can wait; in a callback it works if it need not.
func (c *Context) Write(fd int, p []byte) (n int, err error) {
	lock, err := c.lock()
	if err != nil {
		return 0, err
	}
	defer lock.unlock()
	h, err := c.beginIO(Writable, fd)
	if err != nil {
		return 0, err
	}
	defer h.endBorrow()
	for calls := 1; n < len(p) && err == nil; calls++ {
		var written int
		written, err = h.readOrWrite(Writable, p[n:])
		n += written
		switch {
		case err != nil || n == len(p):
		case written == 0:
			err = io.ErrShortWrite
		case calls%maxConsecutiveWrites == 0 && c.sched.running.fiber != nil && h.claimed&Writable == 0:
			err = h.Wait(Writable) // otherwise a fast reader would keep this fiber running indefinitely
		}
	}
	return n, err
}

// readOrWrite makes one successful read or write, and waits after each EAGAIN.
func (h *FD) readOrWrite(ev Event, p []byte) (n int, err error) {
	kernel := h.c.config.Kernel
	for {
		if ev == Readable {
			n, err = kernel.Read(int(h.fd), sys.NoEscape(p), &h.hint)
		} else {
			n, err = kernel.Write(int(h.fd), sys.NoEscape(p), &h.hint)
		}
		h.c.sched.callsLeft -= n / bytesPerCall
		h.Tried(ev, !sys.IsRetryable(err))
		if err == nil || err == io.EOF {
			return n, err
		}
		if !sys.IsRetryable(err) {
			return 0, os.NewSyscallError([...]string{"read", "write"}[ev.index()], err)
		}
		if err := h.Wait(ev); err != nil {
			return 0, err
		}
	}
}

// Stream returns an io.Reader and io.Writer that call Read and Write for fd, so
// that bufio, encoding/json and the like can use a descriptor in a fiber.
// Any goroutine.
func (c *Context) Stream(fd int) io.ReadWriter { return stream{c, fd} }

type stream struct {
	c  *Context
	fd int
}

func (s stream) Read(p []byte) (int, error)  { return s.c.Read(s.fd, p) }
func (s stream) Write(p []byte) (int, error) { return s.c.Write(s.fd, p) }

// CloseFD removes fd's watches, fails its waiters with ErrClosed, even those
// that were woken and have not run yet, and closes it.
func (c *Context) CloseFD(fd int) error {
	lock, err := c.lock()
	if err != nil {
		return err
	}
	defer lock.unlock()
	if err := c.fds.removeNumber(fd); err != nil {
		return wrapFDError(fd, err)
	}
	return c.closeNumber(fd)
}

func (c *Context) closeNumber(fd int) error {
	return os.NewSyscallError("close", c.config.Kernel.Close(fd))
}

func (c *Context) borrow(ev Event, fd int) (*FD, error) {
	if !ev.isValid() {
		return nil, ev.validate()
	}
	return c.fds.borrow(c, fd)
}

// beginIO borrows fd before the checkpoint, so that a CloseFD during a forced
// yield is noticed.
func (c *Context) beginIO(ev Event, fd int) (*FD, error) {
	h, err := c.borrow(ev, fd)
	if err != nil {
		_ = c.Checkpoint() // a fiber that retries a failing call must still yield
		return nil, err
	}
	err = c.Checkpoint()
	switch {
	case err != nil:
	case h.state == removed:
		err = ErrClosed
	case h.waiters[ev.index()] != nil:
		err = h.newBusyError(ev)
	default:
		return h, nil
	}
	h.endBorrow()
	return nil, err
}
