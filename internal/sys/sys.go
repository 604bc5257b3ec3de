// Package sys is the OS interface of a loop: a Poller for readiness, a FileSystem for files,
// and a Kernel for every other system call. System is the real Kernel, and abstracts the
// differences between the supported systems. Tests wrap or replace these interfaces.
package sys

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"net/netip"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Events is a bit mask of readiness conditions.
type Events uint8

// The events.
const (
	Readable Events = 1 << iota
	Writable
	// OneShot, passed to Poller.Set, allows the Poller to remove the registration after one
	// event. A Poller that does so sets OneShot in that event.
	OneShot

	ReadWrite = Readable | Writable
)

// A Readiness is one result of a poll.
type Readiness struct {
	FD     int32
	Events Events
}

// A Poller reports level-triggered readiness. It invokes no callbacks.
type Poller interface {
	// Set changes the event mask of fd from old to requested. fd may refer to a different file
	// than when old was set.
	Set(fd int, old, requested Events) error
	// Wait appends the ready descriptors to events. It may return before timeout has elapsed.
	Wait(timeout time.Duration, events []Readiness) ([]Readiness, error)
	// Wake interrupts the current or the next Wait. Any goroutine may call it.
	Wake()
	// Descriptor returns a file descriptor that is readable when Wait has events to report, or
	// -1. Any goroutine may call it.
	Descriptor() int
	// Uses reports whether fd is one of the Poller's own descriptors.
	Uses(fd int) bool
	Close()
}

const (
	// MaxPollEvents is the maximum number of events that one epoll or kqueue call returns.
	MaxPollEvents = 512
	// MaxPollTimeout is the maximum timeout for Poller.Wait. Every supported kernel accepts
	// it.
	MaxPollTimeout = 24 * time.Hour
)

// MaxSendBuffers is the maximum number of slices in one SendBuffers call.
const MaxSendBuffers = 16

// ErrUnpollable is returned by Poller.Set for a file that is always ready, such as a regular
// file.
var ErrUnpollable = errors.New("file descriptor does not support polling")

// A Kernel makes the system calls of one loop. Only Listen and LookupIP may block. A call that
// fails returns an unwrapped syscall.Errno and a count of zero. No call retains a slice
// argument.
type Kernel interface {
	// Check returns EBADF unless fd is open.
	Check(fd int) error
	// Ready reports whether a read (ev is Readable) or a write (ev is Writable) would not
	// block.
	Ready(fd int, ev Events) bool
	// Read and Write accept any type of file, in blocking mode too, and preserve its flags.
	// Read returns io.EOF at EOF, and (0, nil) for an empty message.
	Read(fd int, p []byte, hint *FileHint) (int, error)
	Write(fd int, p []byte, hint *FileHint) (int, error)
	Close(fd int) error
	// Kqueue opens a kqueue, or returns errors.ErrUnsupported.
	Kqueue() (Kqueue, error)

	// Listen opens a stream listener or a UDP socket with config, and returns config's errors.
	// The caller must remove the file of a Unix socket.
	Listen(ctx context.Context, config net.ListenConfig, network, address string) (fd int, err error)
	// LookupIP is resolver.LookupNetIP, except that addresses keep their zones.
	LookupIP(ctx context.Context, resolver *net.Resolver, network, host string) ([]netip.Addr, error)
	// Socket and Accept return non-blocking, close-on-exec sockets.
	Socket(family, socketType int) (int, error)
	Accept(listener int) (fd int, peer netip.AddrPort, err error)
	// Adopt returns a non-blocking, close-on-exec duplicate of sc's socket, whose SO_TYPE must
	// be socketType.
	Adopt(sc syscall.Conn, socketType int) (fd int, err error)
	Bind(fd int, to syscall.Sockaddr) error
	Connect(fd int, to syscall.Sockaddr) error
	LocalAddr(fd int) (syscall.Sockaddr, error)
	PeerAddr(fd int) (syscall.Sockaddr, error)
	Option(fd, level, name int) (int, error)
	SetOption(fd, level, name, value int) error
	// Lstat and Remove are those of package os, for the file of a Unix socket.
	Lstat(path string) (fs.FileInfo, error)
	Remove(path string) error

	// Recv returns (0, nil) at EOF.
	Recv(fd int, p []byte) (int, error)
	Send(fd int, p []byte) (int, error)
	// SendBuffers takes up to MaxSendBuffers slices.
	SendBuffers(fd int, parts [][]byte) (int, error)
	RecvFrom(fd int, p []byte) (int, netip.AddrPort, error)
	SendTo(fd, family int, p []byte, to netip.AddrPort) error
	// RecvBatch and SendBatch transfer at least the first datagram of batch, or fail.
	// RecvBatch fills each Data up to its capacity. For SendBatch, a zero Addr means the
	// connected peer.
	RecvBatch(fd int, batch []Datagram) (int, error)
	SendBatch(fd, family int, batch []Datagram) (int, error)
	// CloseWrite shuts down the write side of a socket, for every descriptor that refers to
	// it.
	CloseWrite(fd int) error
	// ResetOnClose makes Close drop unsent output and reset the connection.
	ResetOnClose(fd int) error
	// Unacknowledged returns the number of bytes written to a TCP socket that its peer has not
	// acknowledged, or -1 if the system does not report it.
	Unacknowledged(fd int) int

	// SplicePipe opens a pipe with a capacity of about size bytes, or returns
	// errors.ErrUnsupported. SpliceIn moves up to n bytes from socket to pipe, and SpliceOut
	// from pipe to socket.
	SplicePipe(size int) (r, w int, err error)
	SpliceIn(socket, pipe, n int) (int, error)
	SpliceOut(pipe, socket, n int) (int, error)
}

// System is the Kernel that makes real system calls.
type System struct{}

// IsRetryable reports whether a call that failed with err should be retried when its
// descriptor is ready.
func IsRetryable(err error) bool {
	return err == unix.EAGAIN || err == unix.EINTR || err == unix.ENOBUFS || err == unix.ENOMEM
}

// NoEscape returns p, hidden from escape analysis, for use as an argument of one Kernel call.
// The compiler assumes that the arguments of an interface method escape, and would otherwise
// move a caller's stack buffer to the heap. A Kernel must therefore not store a pointer to its
// argument on the heap, even during the call.
func NoEscape[E any](p []E) []E {
	address := uintptr(unsafe.Pointer(unsafe.SliceData(p)))
	return unsafe.Slice(*(**E)(unsafe.Pointer(&address)), len(p))
}

// clampCount replaces the -1 that package syscall returns from a failed call with 0.
func clampCount(n int, err error) (int, error) { return max(n, 0), err }
