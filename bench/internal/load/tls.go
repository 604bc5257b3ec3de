//go:build linux

package load

import (
	"crypto/tls"
	"fmt"
	"net"

	"golang.org/x/sys/unix"
)

// A tlsTransport is the net.Conn of a TLS client. After the handshake its Read returns EAGAIN instead of waiting, which
// crypto/tls treats as a temporary error.
type tlsTransport struct {
	net.Conn      // nil: only Read and Write are called
	fd            int
	handshakeDone bool
}

func handshake(fd int) (*tls.Conn, error) {
	s := &tlsTransport{fd: fd}
	// The server is a child process on loopback, with a certificate that it has just generated.
	conn := tls.Client(s, &tls.Config{InsecureSkipVerify: true})
	err := conn.Handshake()
	s.handshakeDone = true
	return conn, err
}

func (s *tlsTransport) Read(p []byte) (int, error) {
	if !s.handshakeDone {
		if err := awaitInput(s.fd); err != nil {
			return 0, err
		}
	}
	return receive(s.fd, p)
}

func (s *tlsTransport) Write(p []byte) (int, error) { return unix.Write(s.fd, p) }

func awaitInput(fd int) error {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(replyTimeout.Milliseconds()))
		if n == 0 {
			return fmt.Errorf("no reply for %v", replyTimeout)
		}
		if err != unix.EINTR {
			return err
		}
	}
}
