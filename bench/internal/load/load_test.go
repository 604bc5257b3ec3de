//go:build linux

package load

import (
	"io"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/redcon"
	"golang.org/x/sys/unix"

	"github.com/bartender/bartender/bench/internal/child"
)

const size = child.MessageSize

// serve answers each message with what reply makes of it, or hangs up if that is nil.
func serve(t *testing.T, greeting []byte, reply func(message []byte) []byte) string {
	ln, err := net.Listen("tcp", child.Addr)
	require.NoError(t, err)
	t.Cleanup(func() { ln.Close() })
	go func() {
		for conn, err := ln.Accept(); err == nil; conn, err = ln.Accept() {
			go func() {
				defer conn.Close()
				for p := greeting; p != nil; p = reply(p) {
					conn.Write(p)
					p = make([]byte, size)
					if _, err := io.ReadFull(conn, p); err != nil {
						return
					}
				}
			}()
		}
	}()
	return ln.Addr().String()
}

func TestCountsTheRequestsThatTheServerSaw(t *testing.T) {
	for _, e := range []Echo{{Conns: 3}, {Conns: 3, Rate: 2000}, {Conns: 3, Reconnect: true}} {
		var seen atomic.Int64
		e.Size, e.Shared = size, true
		g, err := e.Dial(serve(t, []byte{}, func(p []byte) []byte { seen.Add(1); return p }))
		require.NoError(t, err)
		defer g.Close()
		res, err := g.Run(10 * time.Millisecond)
		require.NoError(t, err)
		assert.EqualValues(t, seen.Load(), res.Count)
		if e.Rate > 0 {
			assert.Equal(t, 20, res.Count)
		}
	}
}

func TestWrongRepliesFailTheRun(t *testing.T) {
	for name, fault := range map[string]struct {
		reply    func([]byte) []byte
		expected error
	}{
		"changed": {func(p []byte) []byte { p[size/2]++; return p }, errWrongBytes},
		"doubled": {func(p []byte) []byte { return append(p, p...) }, errWrongBytes},
		"missing": {func([]byte) []byte { return nil }, io.ErrUnexpectedEOF},
	} {
		echo, err := Echo{Conns: 1, Size: size}.Dial(serve(t, []byte{}, fault.reply))
		require.NoError(t, err)
		room, err := Broadcast{Conns: 1}.Dial(serve(t, child.Greeting, fault.reply))
		require.NoError(t, err)
		for _, g := range []Generator{echo, room} {
			_, err := g.Run(replyTimeout)
			assert.ErrorIs(t, err, fault.expected, name)
			g.Close()
		}
	}
}

func TestIsolatedGeneratorUsesItsOwnDescriptorTable(t *testing.T) {
	addr := serve(t, []byte{}, func(p []byte) []byte { return p })
	g, err := DialIsolated(Echo{Conns: 1, Size: size, Shared: true}.Dial, addr)
	require.NoError(t, err)
	defer g.Close()
	result, err := g.Run(0)
	require.NoError(t, err)
	assert.Equal(t, 1, result.Count)

	// In the shared table, the client's descriptor number is closed or refers to another file.
	isolated := g.(*isolatedGenerator)
	fd := isolated.inner.(*echoClients).fds[0]
	var inIsolatedTable, inSharedTable unix.Stat_t
	isolated.callOnThread(func() { err = unix.Fstat(fd, &inIsolatedTable) })
	require.NoError(t, err)
	_ = unix.Fstat(fd, &inSharedTable)
	assert.NotEqual(t, inIsolatedTable.Ino, inSharedTable.Ino)
}

func TestKVChecksTheValueOfEachGet(t *testing.T) {
	for storedValue, expected := range map[string]error{"000": nil, "001": errWrongBytes} {
		ln, err := net.Listen("tcp", child.Addr)
		require.NoError(t, err)
		defer ln.Close()
		go redcon.Serve(ln, func(conn redcon.Conn, cmd redcon.Command) {
			if string(cmd.Args[0]) == "SET" {
				conn.WriteString("OK")
			} else {
				conn.WriteBulkString(storedValue)
			}
		}, nil, nil)
		g, err := KV{Conns: 1, Pipeline: 4, KeyCount: 1}.Dial(ln.Addr().String())
		require.NoError(t, err)
		defer g.Close()
		result, err := g.Run(0)
		assert.ErrorIs(t, err, expected)
		if expected == nil {
			assert.Equal(t, 4, result.Count)
		}
	}
}
