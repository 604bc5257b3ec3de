//go:build linux

package ops

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"io"
	"net"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/bench/internal/child"
	"github.com/bartender/bartender/fibernet"
)

// bufioSize is generous, so that the standard library's side makes few system calls too.
const bufioSize = 64 << 10

var blankLine = []byte("\r\n\r\n")

// One framing operation queues a frame at one end of a TCP connection, and reads it at the other.
var socketOps = []Op{{
	Name: "read-line", Unit: "B", Sizes: []int{32, 320}, Against: "`bufio.Writer` and `ReadSlice`",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		measureFiberFrames(c, m, makeDelimitedFrame(size, []byte("\n")), func(conn *fibernet.Conn) []byte { return must(conn.ReadLine()) })
	},
	runStd: func(m *meter, size int) {
		measureStdFrames(m, makeDelimitedFrame(size, []byte("\n")), func(conn io.Reader) func() []byte {
			r := bufio.NewReaderSize(conn, bufioSize)
			return func() []byte { return must(r.ReadSlice('\n')) }
		})
	},
}, {
	Name: "read-until", Unit: "B", Sizes: []int{200, 2000}, Against: "`bufio.Writer` and `bufio.Scanner`",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		measureFiberFrames(c, m, makeDelimitedFrame(size, blankLine), func(conn *fibernet.Conn) []byte { return must(conn.ReadUntil(blankLine)) })
	},
	runStd: func(m *meter, size int) {
		measureStdFrames(m, makeDelimitedFrame(size, blankLine), func(conn io.Reader) func() []byte {
			s := bufio.NewScanner(conn)
			s.Buffer(make([]byte, bufioSize), bufioSize)
			s.Split(func(p []byte, _ bool) (int, []byte, error) {
				if i := bytes.Index(p, blankLine); i >= 0 {
					return i + len(blankLine), p[:i+len(blankLine)], nil
				}
				return 0, nil, nil
			})
			return func() []byte { s.Scan(); return s.Bytes() }
		})
	},
}, {
	Name: "read-n", Unit: "B", Sizes: []int{64, 640}, Against: "`bufio.Writer`, `Peek` and `Discard`; a length first",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		measureFiberFrames(c, m, makeLengthPrefixedFrame(size), func(conn *fibernet.Conn) []byte {
			return must(conn.ReadN(int(binary.BigEndian.Uint16(must(conn.Peek(2))))))
		})
	},
	runStd: func(m *meter, size int) {
		measureStdFrames(m, makeLengthPrefixedFrame(size), func(conn io.Reader) func() []byte {
			r := bufio.NewReaderSize(conn, bufioSize)
			return func() []byte {
				p := must(r.Peek(int(binary.BigEndian.Uint16(must(r.Peek(2))))))
				must(r.Discard(len(p)))
				return p
			}
		})
	},
}, {
	// Resets leave no port in TIME_WAIT, so a long measurement does not run out. Each dialer has its own
	// listener, so that it never resets a connection that another is still making.
	Name: "dial", Unit: "dialers", Sizes: []int{1, 10}, Against: "`net.Dial`, `Accept`, and a reset",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		measureDials(m, newFiberRunner(c), size, func() *fibernet.Listener { return must(fibernet.Listen(c, "tcp", child.Addr)) },
			func(ln *fibernet.Listener, addr string) {
				for _, conn := range [...]*fibernet.Conn{must(fibernet.Dial(c, "tcp", addr)), must(ln.AcceptConn())} {
					panicOnError(conn.Abort())
				}
			})
	},
	runStd: func(m *meter, size int) {
		measureDials(m, runGoroutines, size, func() net.Listener { return must(net.Listen("tcp", child.Addr)) },
			func(ln net.Listener, addr string) {
				for _, conn := range [...]net.Conn{must(net.Dial("tcp", addr)), must(ln.Accept())} {
					panicOnError(conn.(*net.TCPConn).SetLinger(0))
					panicOnError(conn.Close())
				}
			})
	},
}}

func measureDials[L net.Listener](m *meter, run workerRunner, size int, listen func() L, dial func(ln L, addr string)) {
	listeners := makeSlice(size, listen)
	m.measureBatches(size, func(n int) {
		run(size, func(i int) {
			addr := listeners[i].Addr().String()
			for range n {
				dial(listeners[i], addr)
			}
		})
	})
	for _, ln := range listeners {
		panicOnError(ln.Close())
	}
}

func makeDelimitedFrame(size int, suffix []byte) []byte {
	return append(bytes.Repeat([]byte{'x'}, size-len(suffix)), suffix...)
}

func makeLengthPrefixedFrame(size int) []byte {
	return append(binary.BigEndian.AppendUint16(nil, uint16(size)), make([]byte, size-2)...)
}

func measureFiberFrames(c *bartender.Context, m *meter, frame []byte, read func(*fibernet.Conn) []byte) {
	ln := must(fibernet.Listen(c, "tcp", child.Addr))
	defer ln.Close()
	w, r := must(fibernet.Dial(c, "tcp", ln.Addr().String())), must(ln.AcceptConn())
	defer w.Close()
	defer r.Close()
	measureFrames(m, newFiberRunner(c), frame, func() { panicOnError(w.Queue(frame)) }, w.Flush, func() []byte { return read(r) })
}

func measureStdFrames(m *meter, frame []byte, reader func(io.Reader) func() []byte) {
	ln := must(net.Listen("tcp", child.Addr))
	defer ln.Close()
	conn, r := must(net.Dial("tcp", ln.Addr().String())), must(ln.Accept())
	defer conn.Close()
	defer r.Close()
	w := bufio.NewWriterSize(conn, bufioSize)
	measureFrames(m, runGoroutines, frame, func() { must(w.Write(frame)) }, w.Flush, reader(r))
}

func measureFrames(m *meter, run workerRunner, frame []byte, write func(), flush func() error, read func() []byte) {
	m.measureBatches(1, func(n int) {
		run(2, func(i int) {
			if i == 0 {
				for range n {
					write()
				}
				panicOnError(flush())
				return
			}
			for range n {
				assertEqual(bytes.Equal(read(), frame), true)
			}
		})
	})
}
