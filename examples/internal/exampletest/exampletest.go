// Package exampletest runs the examples' servers in tests, and provides a TCP client for them.
package exampletest

import (
	"bufio"
	"context"
	"io"
	"net"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Timeout is the deadline of a Peer's connection, so that a test fails instead of hanging.
const Timeout = time.Minute

// StartServer runs serve on a loopback port until t ends, and returns the address. The server
// must then stop cleanly, without leaks.
func StartServer(t *testing.T, serve func(*bartender.Context, *fibernet.Listener) error, opts ...bartender.Option) string {
	looptest.CheckLeaks(t)
	addr, result := make(chan string, 1), make(chan error, 1)
	go func() {
		defer close(addr)
		result <- bartender.Run(t.Context(), func(c *bartender.Context) error {
			l, err := fibernet.Listen(c, "tcp", "127.0.0.1:0")
			if err != nil {
				return err
			}
			addr <- l.Addr().String()
			return serve(c, l)
		}, opts...)
	}()
	t.Cleanup(func() { assert.ErrorIs(t, <-result, context.Canceled) })
	return <-addr
}

// A Peer is the test's end of a connection. Its methods block, and fail the test on an error.
type Peer struct {
	Conn *net.TCPConn
	*bufio.Reader
	t *testing.T
}

// Dial connects to addr. The connection is closed when t ends.
func Dial(t *testing.T, addr string) Peer {
	conn, err := net.Dial("tcp", addr)
	require.NoError(t, err)
	return newPeer(t, conn)
}

// Accept accepts a connection from l. The connection is closed when t ends.
func Accept(t *testing.T, l net.Listener) Peer {
	conn, err := l.Accept()
	require.NoError(t, err)
	return newPeer(t, conn)
}

func newPeer(t *testing.T, conn net.Conn) Peer {
	t.Cleanup(func() { conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(Timeout)))
	return Peer{conn.(*net.TCPConn), bufio.NewReader(conn), t}
}

// Send writes text.
func (p Peer) Send(text string) {
	p.t.Helper()
	_, err := io.WriteString(p.Conn, text)
	require.NoError(p.t, err)
}

// Expect reads len(expected) bytes, and requires that they equal expected.
func (p Peer) Expect(expected string) {
	p.t.Helper()
	actual := make([]byte, len(expected))
	n, err := io.ReadFull(p, actual)
	require.Equal(p.t, expected, string(actual[:n]), "read error: %v", err)
}

// NextLine reads one line, including its newline.
func (p Peer) NextLine() string {
	p.t.Helper()
	line, err := p.ReadString('\n')
	require.NoError(p.t, err)
	return line
}

// ReadToEOF reads the remaining input, and requires that it ends without an error.
func (p Peer) ReadToEOF() string {
	p.t.Helper()
	rest, err := io.ReadAll(p)
	require.NoError(p.t, err)
	return string(rest)
}
