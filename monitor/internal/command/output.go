package command

import (
	"io"
	"os"
	"strings"
	"syscall"
	"time"
)

// maxOutputBytes limits the captured output of each stream.
const maxOutputBytes = 64 << 10

// outputPipe captures one output stream of a subprocess. Package os/exec is not used for this:
// when WaitDelay expires it discards the unread bytes in the pipe, which on an overloaded machine
// can be the whole output.
type outputPipe struct {
	r, w   *os.File
	buffer limitedBuffer
	done   chan struct{} // closed when the goroutine that fills buffer has exited
}

func newOutputPipe() (*outputPipe, error) {
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	o := &outputPipe{r: r, w: w, done: make(chan struct{})}
	go func() {
		defer close(o.done)
		io.Copy(&o.buffer, r) // Both EOF and the read deadline are normal ends.
	}()
	return o, nil
}

// collectOutput waits for EOF or deadline, and returns all that was written until then.
func (o *outputPipe) collectOutput(deadline time.Time) string {
	o.r.SetReadDeadline(deadline)
	<-o.done
	if raw, err := o.r.SyscallConn(); err == nil {
		raw.Control(o.readRemaining)
	}
	return strings.TrimSpace(string(o.buffer))
}

// readRemaining appends the unread bytes of the pipe to o.buffer. It does not block, because
// os.Pipe sets O_NONBLOCK.
func (o *outputPipe) readRemaining(fd uintptr) {
	var buf [4096]byte
	for len(o.buffer) < maxOutputBytes {
		n, _ := syscall.Read(int(fd), buf[:])
		if n <= 0 {
			return
		}
		o.buffer.Write(buf[:n])
	}
}

func (o *outputPipe) close() {
	o.r.Close()
	o.w.Close()
}

// limitedBuffer is an io.Writer that stores the first maxOutputBytes bytes and discards the rest.
type limitedBuffer []byte

func (b *limitedBuffer) Write(p []byte) (int, error) {
	*b = append(*b, p[:min(len(p), maxOutputBytes-len(*b))]...)
	return len(p), nil
}
