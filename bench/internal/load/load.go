//go:build linux

// Package load generates traffic on loopback from an epoll loop of its own, and checks every byte that comes back.
package load

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bartender/bartender/bench/internal/sys"
)

// replyTimeout is how long a server may stay silent before the run fails.
const replyTimeout = 10 * time.Second

// MaxSize is the size of the largest message.
const MaxSize = 1 << 20

// A Generator keeps connections to one server.
type Generator interface {
	// Run starts requests for d, at least one, and returns when all have been answered. So a server's
	// costs between the call and its return belong to exactly the requests in the Result.
	Run(d time.Duration) (Result, error)
	// Close resets the connections.
	Close()
}

// A Result describes one run.
type Result struct {
	Count     int // requests answered, or messages delivered
	Elapsed   time.Duration
	Latencies []time.Duration // valid until the next Run
}

// lineSize divides every message's size and offset, so each message is whole lines of text.
const lineSize = 64

const offsetCount = 2039 // a prime: each connection goes through them all

var payloadText = func() []byte {
	random := rand.New(rand.NewPCG(1, 2))
	p := make([]byte, offsetCount*lineSize+MaxSize)
	for i := range p {
		p[i] = byte('!' + random.IntN(94))
		if i%lineSize == lineSize-1 {
			p[i] = '\n'
		}
	}
	return p
}()

// getPayload returns different bytes for adjacent values of conn and seq, so a stale or misdirected reply is detected.
func getPayload(conn, seq, size int) []byte {
	return payloadText[(conn+seq%offsetCount*601)%offsetCount*lineSize:][:size]
}

// A loop is the part that the generators share.
type loop struct {
	server        unix.SockaddrInet4
	spin          bool
	epfd          int
	fds           []int // by connection; -1 if closed
	events        []unix.EpollEvent
	buf           []byte
	epoch         time.Time
	lastEventTime time.Duration // when the last event came
	latencies     []time.Duration
}

func newLoop(addr string, conns int, spin bool) (*loop, error) {
	server, err := netip.ParseAddrPort(addr)
	if err != nil || !server.Addr().Is4() || !server.Addr().IsLoopback() {
		return nil, fmt.Errorf("%q is not an IPv4 loopback address with a port", addr)
	}
	epfd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	return &loop{
		server: unix.SockaddrInet4{Addr: server.Addr().As4(), Port: int(server.Port())},
		spin:   spin, epfd: epfd, fds: slices.Repeat([]int{-1}, conns),
		events: make([]unix.EpollEvent, 256), buf: make([]byte, 256<<10), epoch: time.Now(),
		latencies: make([]time.Duration, 0, 1<<18),
	}, nil
}

// dial opens connection id, from the address from unless that is nil. On loopback a blocking connect is immediate.
func (l *loop) dial(id, kind int, from unix.Sockaddr) error {
	fd, err := unix.Socket(unix.AF_INET, kind|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	l.fds[id] = fd
	if kind == unix.SOCK_STREAM {
		err = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
	}
	if from != nil {
		err = errors.Join(err, unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1), unix.Bind(fd, from))
	}
	return errors.Join(err, os.NewSyscallError("connect", unix.Connect(fd, &l.server)),
		sys.EpollCtl(l.epfd, unix.EPOLL_CTL_ADD, fd, id, unix.EPOLLIN))
}

func (l *loop) now() time.Duration { return time.Since(l.epoch) }

// beginRun starts a run, and returns the time.
func (l *loop) beginRun() time.Duration {
	l.latencies, l.lastEventTime = l.latencies[:0], l.now()
	return l.lastEventTime
}

// poll hands one batch of events to handle. A spinning loop never sleeps, so the server does not pay for waking it.
func (l *loop) poll(handle func(id int, events uint32) error) error {
	msec := 100
	if l.spin {
		msec = 0
	}
	n, err := sys.EpollWait(l.epfd, l.events, msec)
	if err != nil && err != unix.EINTR {
		return os.NewSyscallError("epoll_wait", err)
	}
	if n > 0 {
		l.lastEventTime = l.now()
	} else if l.now()-l.lastEventTime > replyTimeout {
		return fmt.Errorf("no reply for %v", replyTimeout)
	}
	for _, ev := range l.events[:n] {
		if err := handle(int(ev.Fd), ev.Events); err != nil {
			return fmt.Errorf("connection %d: %w", ev.Fd, err)
		}
	}
	return nil
}

func (l *loop) buildResult(count int, start time.Duration) Result {
	return Result{Count: count, Elapsed: l.now() - start, Latencies: l.latencies}
}

// Close resets the connections, which leaves none in TIME_WAIT.
func (l *loop) Close() {
	for _, fd := range l.fds {
		if fd >= 0 {
			unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
			unix.Close(fd)
		}
	}
	unix.Close(l.epfd)
}

// write waits until connection id has taken all of p.
func (l *loop) write(id int, p []byte) error {
	for len(p) > 0 {
		n, err := unix.Write(l.fds[id], p)
		if err != nil && err != unix.EINTR {
			return err
		}
		p = p[max(n, 0):]
	}
	return nil
}

// receive reads without waiting, and names the end of input as an error.
func receive(fd int, p []byte) (int, error) {
	n, err := sys.Recv(fd, p)
	if n == 0 && err == nil {
		return 0, io.ErrUnexpectedEOF
	}
	return n, err
}

var errWrongBytes = errors.New("the bytes received are not those that were sent")
