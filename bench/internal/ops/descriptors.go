//go:build linux

package ops

import (
	"errors"
	"io"
	"os"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bartender/bartender"
)

var descriptorOps = []Op{{
	Name: "read-write", Unit: "pairs", Sizes: []int{1, 10, 100}, Against: "`os.File`; 64 B there and back on a socket pair",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		measureExchanges(m, newFiberRunner(c), size, func(fd int) io.ReadWriteCloser { return loopFD{c, fd} })
	},
	runStd: func(m *meter, size int) {
		measureExchanges(m, runGoroutines, size, func(fd int) io.ReadWriteCloser { return newFile(fd) })
	},
}, {
	Name: "read-timeout", Unit: "pairs", Sizes: []int{10, 100}, Against: "the same with `SetReadDeadline` before each read",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		measureExchanges(m, newFiberRunner(c), size, func(fd int) io.ReadWriteCloser { return timedLoopFD{loopFD{c, fd}} })
	},
	runStd: func(m *meter, size int) {
		measureExchanges(m, runGoroutines, size, func(fd int) io.ReadWriteCloser { return timedFile{newFile(fd)} })
	},
}, {
	Name: "stream", Unit: "B", Sizes: []int{4096, 40960}, Against: "`os.File`; one way on a socket pair",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		measureStream(m, newFiberRunner(c), size, func(fd int) io.ReadWriteCloser { return loopFD{c, fd} })
	},
	runStd: func(m *meter, size int) {
		measureStream(m, runGoroutines, size, func(fd int) io.ReadWriteCloser { return newFile(fd) })
	},
}, {
	// A byte goes round a ring of socket pairs, so one descriptor of many is ready at a time.
	Name: "watch-event", Unit: "fds", Sizes: []int{10, 100, 1000}, Against: "a goroutine per `os.File`",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		ring, token := makeSlice(size, socketPair), []byte{1}
		hops, done := 0, c.Waker()
		for i, pair := range ring {
			defer closePair(c, pair)
			panicOnError(c.Watch(bartender.Readable, pair[0], func() {
				assertEqual(must(unix.Read(pair[0], token)), 1)
				hops--
				if hops == 0 {
					done.Wake()
					return
				}
				must(unix.Write(ring[(i+1)%size][1], token))
			}))
		}
		m.measureBatches(size, func(n int) {
			hops, done = n*size, c.Waker()
			must(unix.Write(ring[0][1], token))
			panicOnError(c.Park())
		})
	},
	runStd: func(m *meter, size int) {
		ring := makeSlice(size, func() [2]*os.File { pair := socketPair(); return [2]*os.File{newFile(pair[0]), newFile(pair[1])} })
		m.measureBatches(size, func(n int) {
			must(ring[0][1].Write([]byte{1}))
			runGoroutines(size, func(i int) {
				for token, left := []byte{0}, n; left > 0; left-- {
					assertEqual(must(ring[i][0].Read(token)), 1)
					if left > 1 || i < size-1 {
						must(ring[(i+1)%size][1].Write(token))
					}
				}
			})
		})
	},
}, {
	Name: "watch-unwatch", Unit: "fds", Sizes: []int{10, 100}, Against: "a goroutine in `Read`, stopped by a deadline",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		pairs := makeSlice(size, socketPair)
		m.measureCalls(size, func() {
			for _, pair := range pairs {
				panicOnError(c.Watch(bartender.Readable, pair[0], noop))
			}
			panicOnError(c.Yield())
			for _, pair := range pairs {
				c.Unwatch(bartender.Readable, pair[0])
			}
		})
		for _, pair := range pairs {
			closePair(c, pair)
		}
	},
	runStd: func(m *meter, size int) {
		var wg sync.WaitGroup
		files := makeSlice(size, func() *os.File { return newFile(socketPair()[0]) })
		m.measureCalls(size, func() {
			for _, f := range files {
				panicOnError(f.SetReadDeadline(time.Time{}))
				wg.Go(func() {
					_, err := f.Read(make([]byte, 1))
					assertEqual(errors.Is(err, os.ErrDeadlineExceeded), true)
				})
			}
			runtime.Gosched()
			for _, f := range files {
				panicOnError(f.SetReadDeadline(time.Unix(1, 0)))
			}
			wg.Wait()
		})
	},
}}

func socketPair() [2]int {
	return must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0))
}

func closePair(c *bartender.Context, pair [2]int) {
	panicOnError(errors.Join(c.CloseFD(pair[0]), c.CloseFD(pair[1])))
}

func newFile(fd int) *os.File { return os.NewFile(uintptr(fd), "socket") }

type loopFD struct {
	c  *bartender.Context
	fd int
}

func (b loopFD) Read(p []byte) (int, error)  { return b.c.Read(b.fd, p) }
func (b loopFD) Write(p []byte) (int, error) { return b.c.Write(b.fd, p) }
func (b loopFD) Close() error                { return b.c.CloseFD(b.fd) }

type timedLoopFD struct{ loopFD }

func (b timedLoopFD) Read(p []byte) (n int, err error) {
	err = b.c.Timeout(time.Minute, func() (err error) {
		n, err = b.loopFD.Read(p)
		return err
	})
	return n, err
}

type timedFile struct{ *os.File }

func (f timedFile) Read(p []byte) (int, error) {
	panicOnError(f.SetReadDeadline(time.Now().Add(time.Minute)))
	return f.File.Read(p)
}

// An endpoint is one end of a socket pair, with a buffer of the message's size.
type endpoint struct {
	io.ReadWriteCloser
	buf []byte
}

func (e endpoint) send()    { must(e.Write(e.buf)) }
func (e endpoint) receive() { must(io.ReadFull(e.ReadWriteCloser, e.buf)) }

func newEndpoints(size int, open func(fd int) io.ReadWriteCloser) (a, b endpoint) {
	pair := socketPair()
	return endpoint{open(pair[0]), make([]byte, size)}, endpoint{open(pair[1]), make([]byte, size)}
}

func measureExchanges(m *meter, run workerRunner, pairs int, open func(fd int) io.ReadWriteCloser) {
	a, b := make([]endpoint, pairs), make([]endpoint, pairs)
	for i := range pairs {
		a[i], b[i] = newEndpoints(64, open)
		defer a[i].Close()
		defer b[i].Close()
	}
	m.measurePairs(run, pairs, func(i int) { a[i].send(); a[i].receive() }, func(i int) { b[i].receive(); b[i].send() })
}

func measureStream(m *meter, run workerRunner, size int, open func(fd int) io.ReadWriteCloser) {
	a, b := newEndpoints(size, open)
	defer a.Close()
	defer b.Close()
	m.measurePairs(run, 1, func(int) { a.send() }, func(int) { b.receive() })
}
