package child

import (
	"flag"
	"io"
	"net"
	"net/netip"
)

// Echo writes back what it reads from conn, until either fails.
func Echo(conn io.ReadWriter) {
	buf := make([]byte, *Buffer)
	for {
		n, err := conn.Read(buf)
		if err != nil {
			return
		}
		if _, err := conn.Write(buf[:n]); err != nil {
			return
		}
	}
}

// EchoLines writes each line that it reads to w, until either fails.
func EchoLines(w io.Writer, readLine func() ([]byte, error)) {
	for line, err := readLine(); err == nil; line, err = readLine() {
		if _, err := w.Write(line); err != nil {
			return
		}
	}
}

// EchoPackets announces addr, and returns each datagram to its sender.
func EchoPackets(addr net.Addr, read func([]byte) (int, netip.AddrPort, error), write func([]byte, netip.AddrPort) (int, error)) error {
	Listening(addr.String())
	for buf := make([]byte, *Buffer); ; {
		n, from, err := read(buf)
		for i := 0; i < *Replies && err == nil; i++ {
			_, err = write(buf[:n], from)
		}
		if err != nil {
			return err
		}
	}
}

// Replies is how often a UDP server answers each datagram.
var Replies = flag.Int("replies", 1, "answers to each datagram")

// A Stream is a connection whose directions end separately.
type Stream interface {
	io.ReadWriter
	CloseWrite() error
}

// Forward copies src to dst and passes on its end. The load generator notices any bytes that are lost.
func Forward(dst, src Stream) {
	io.Copy(dst, src)
	dst.CloseWrite()
}
