// Package faults injects errors and short transfers into the system calls of one Context. A
// call that is allowed is forwarded to the wrapped sys.Kernel, so it runs the production code.
package faults

import (
	"net/netip"
	"sync/atomic"
	"syscall"

	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/sys"
)

// An Op is a kind of system call.
type Op int

// The calls that can be made to fail.
const (
	Read Op = iota
	Write
	Accept
)

// A Fault is called before each system call that would transfer n bytes, or a batch of n
// datagrams, on fd. It returns the count that the call may transfer, or a non-zero errno for
// the call to fail with.
type Fault func(op Op, fd, n int) (int, syscall.Errno)

// Option lets faults be injected into a Context. It must follow any option that
// replaces the kernel.
func Option(c *config.Config) { c.Kernel = &faultKernel{Kernel: c.Kernel} }

// Inject applies f to the system calls of k until removeFault is called. k is the kernel of a
// Context that was created with Option. Any goroutine may call either function.
func Inject(k sys.Kernel, f Fault) (removeFault func()) {
	fault := &k.(*faultKernel).fault
	fault.Store(&f)
	return func() { fault.Store(nil) }
}

type faultKernel struct {
	sys.Kernel
	fault atomic.Pointer[Fault]
}

// callWithFault runs call with the count that the injected Fault allows, or returns its errno.
// Without a Fault, the count is n.
func (k *faultKernel) callWithFault(op Op, fd, n int, call func(n int) (int, error)) (int, error) {
	fault := k.fault.Load()
	if fault == nil {
		return call(n)
	}
	allowedCount, errno := (*fault)(op, fd, n)
	if errno != 0 {
		return 0, errno
	}
	return call(allowedCount)
}

func (k *faultKernel) Read(fd int, p []byte, hint *sys.FileHint) (int, error) {
	return k.callWithFault(Read, fd, len(p), func(n int) (int, error) { return k.Kernel.Read(fd, p[:n], hint) })
}

func (k *faultKernel) Write(fd int, p []byte, hint *sys.FileHint) (int, error) {
	return k.callWithFault(Write, fd, len(p), func(n int) (int, error) { return k.Kernel.Write(fd, p[:n], hint) })
}

func (k *faultKernel) Recv(fd int, p []byte) (int, error) {
	return k.callWithFault(Read, fd, len(p), func(n int) (int, error) { return k.Kernel.Recv(fd, p[:n]) })
}

func (k *faultKernel) Send(fd int, p []byte) (int, error) {
	return k.callWithFault(Write, fd, len(p), func(n int) (int, error) { return k.Kernel.Send(fd, p[:n]) })
}

func (k *faultKernel) SendBuffers(fd int, parts [][]byte) (int, error) {
	totalBytes := 0
	for _, part := range parts {
		totalBytes += len(part)
	}
	return k.callWithFault(Write, fd, totalBytes, func(n int) (int, error) {
		var truncated [sys.MaxSendBuffers][]byte // not on the heap, because parts may point into the stack
		for i, part := range parts {
			truncated[i] = part[:min(len(part), n)]
			n -= len(truncated[i])
		}
		return k.Kernel.SendBuffers(fd, sys.NoEscape(truncated[:len(parts)]))
	})
}

func (k *faultKernel) SpliceIn(socket, pipe, n int) (int, error) {
	return k.callWithFault(Read, socket, n, func(n int) (int, error) { return k.Kernel.SpliceIn(socket, pipe, n) })
}

func (k *faultKernel) SpliceOut(pipe, socket, n int) (int, error) {
	return k.callWithFault(Write, socket, n, func(n int) (int, error) { return k.Kernel.SpliceOut(pipe, socket, n) })
}

func (k *faultKernel) Accept(listener int) (fd int, peer netip.AddrPort, err error) {
	fd, err = k.callWithFault(Accept, listener, 0, func(int) (fd int, err error) {
		fd, peer, err = k.Kernel.Accept(listener)
		return fd, err
	})
	return fd, peer, err
}

// Datagrams are never truncated: RecvFrom and SendTo use only the Fault's errno.

func (k *faultKernel) RecvFrom(fd int, p []byte) (n int, from netip.AddrPort, err error) {
	n, err = k.callWithFault(Read, fd, len(p), func(int) (n int, err error) {
		n, from, err = k.Kernel.RecvFrom(fd, p)
		return n, err
	})
	return n, from, err
}

func (k *faultKernel) SendTo(fd, family int, p []byte, to netip.AddrPort) error {
	_, err := k.callWithFault(Write, fd, len(p), func(int) (int, error) { return 0, k.Kernel.SendTo(fd, family, p, to) })
	return err
}

func (k *faultKernel) RecvBatch(fd int, batch []sys.Datagram) (int, error) {
	return k.callWithFault(Read, fd, len(batch), func(n int) (int, error) { return k.Kernel.RecvBatch(fd, batch[:max(n, 1)]) })
}

func (k *faultKernel) SendBatch(fd, family int, batch []sys.Datagram) (int, error) {
	return k.callWithFault(Write, fd, len(batch), func(n int) (int, error) { return k.Kernel.SendBatch(fd, family, batch[:max(n, 1)]) })
}
