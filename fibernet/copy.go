package fibernet

import (
	"io"
	"os"
	"time"

	"github.com/bartender/bartender/internal/sys"
	"golang.org/x/sys/unix"
)

const (
	// spliceThreshold is the read size from which WriteTo switches to splice(2).
	spliceThreshold = 32 << 10
	pipeSize        = 1 << 20
	// pipeIdleTimeout is how long spliceTo keeps its pipe while it waits for either peer.
	pipeIdleTimeout = 100 * time.Millisecond
)

// WriteTo copies c to w until the end of input; io.Copy calls it. On the loop it keeps no
// buffer or pipe while c is idle, and if w fails, the bytes that w did not accept can
// still be read from c. On Linux, bulk data for another Conn of the same Context is
// spliced in the kernel, unless either uses TLS, came from Adopt or has had its
// SyscallConn used. Can wait.
func (c *Conn) WriteTo(w io.Writer) (total int64, err error) {
	if !c.sock.onLoop() {
		return io.Copy(w, struct{ io.Reader }{c})
	}
	if err := c.beginRead(); err != nil {
		return 0, c.sock.wrapError("read", err)
	}
	defer c.sock.unlock(dirRead)
	for err == nil {
		var readErr error
		if c.in.len() == 0 {
			readErr = c.fill()
		} else {
			readErr = c.sock.beginCall(dirRead)
		}
		if readErr == io.EOF {
			return total, nil
		}
		if readErr != nil {
			return total, c.sock.wrapError("read", readErr)
		}
		var n int
		n, err = c.writeBuffered(w)
		total += int64(n)
		if dst, _ := w.(*Conn); err == nil && n >= spliceThreshold && c.canSpliceTo(dst) {
			total += c.spliceTo(dst)
		}
	}
	return total, err
}

func (c *Conn) writeBuffered(w io.Writer) (int, error) {
	bufferedLen := c.in.len()
	n, err := w.Write(c.newView(bufferedLen))
	if !c.sock.isClosed() {
		c.in.consume(min(n, bufferedLen))
	}
	c.expireViews()
	if err == nil && n < bufferedLen {
		err = io.ErrShortWrite
	}
	return n, err
}

// canSpliceTo reports whether c can be spliced to dst. It excludes a socket with fdExposed
// set: other code may have put it in blocking mode, and then no flag prevents splice(2)
// from blocking.
func (c *Conn) canSpliceTo(dst *Conn) bool {
	canSplice := func(c *Conn) bool { return c.tls() == nil && !c.sock.fdExposed }
	return dst != nil && dst.sock.loop() == c.sock.loop() && canSplice(c) && canSplice(dst)
}

// spliceTo copies c to dst through a pipe until either side fails or stalls for
// pipeIdleTimeout. The next ordinary read or write reports any error.
func (c *Conn) spliceTo(dst *Conn) (total int64) {
	kernel := c.sock.local.kernel
	r, w, err := kernel.SplicePipe(pipeSize)
	if err != nil {
		return 0
	}
	defer kernel.Close(r)
	defer kernel.Close(w)
	for n := c.spliceIn(w); n > 0; n = c.spliceIn(w) {
		sent := 0
		if dst.checkWrite() == nil && c.canSpliceTo(dst) {
			sent = dst.spliceOut(r, n)
		}
		total += int64(sent)
		if sent < n {
			c.drainPipeToInput(r, n-sent)
			break
		}
	}
	return total
}

// spliceOut sends up to n bytes from pipe, and returns the number sent.
func (c *Conn) spliceOut(pipe, n int) (sent int) {
	_ = c.sock.loop().Timeout(pipeIdleTimeout, func() (err error) {
		b := borrowBuffer(nil)
		b.pipeFD, b.pipeByteCount = pipe, n
		sent, err = c.sendBorrowed(b)
		return err
	})
	return sent
}

// drainPipeToInput moves the n bytes that remain in pipe to c.in, which is empty.
func (c *Conn) drainPipeToInput(pipe, n int) {
	var hint sys.FileHint
	for remaining := make([]byte, n); len(remaining) > 0 && !c.sock.isClosed(); {
		readCount, err := c.sock.local.kernel.Read(pipe, remaining, &hint)
		if err != nil && !sys.IsRetryable(err) {
			c.sock.endInput(os.NewSyscallError("read", err))
			return
		}
		c.in.appendBytes(remaining[:readCount])
		remaining = remaining[readCount:]
	}
	c.updateMemoryUsage()
}

// spliceIn moves bytes from the socket into an empty pipe, and returns their number. Zero
// implies neither EOF nor that waiting would help: splice(2) also stops at TCP urgent
// data, which only a read skips.
func (c *Conn) spliceIn(pipe int) int {
	s := &c.sock
	err := s.beginCall(dirRead)
	if err == nil {
		if err = s.cachedRecvError(); err == unix.EAGAIN {
			err = s.loop().Timeout(pipeIdleTimeout, func() error { return s.wait(dirRead) })
		}
	}
	if err != nil || s.fdExposed {
		return 0
	}
	n, err := s.local.kernel.SpliceIn(s.fd.Number(), pipe, pipeSize)
	if n > 0 || err != nil && !sys.IsRetryable(err) {
		_ = c.recordRecv(n, pipeSize, err) // stores the error, since the kernel reports ECONNRESET only once
	}
	return n
}
