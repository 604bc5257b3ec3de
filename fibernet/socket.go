package fibernet

import (
	"context"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/sys"
	"golang.org/x/sys/unix"
)

// A socket is the state common to Conn, Listener and PacketConn: a descriptor, and a
// deadline and a lock for each direction.
type socket struct {
	local      *endpoint
	fd         *bartender.FD
	optional   *optionalState // nil until needed
	peerIP     netip.Addr
	peerPort   uint16
	flags      [2]callFlags // by direction
	inputState inputState
	fdExposed  bool // Adopt or SyscallConn was used, so other code may have a duplicate
}

// An endpoint is the state shared by the sockets of one local address on one loop.
type endpoint struct {
	loop       *bartender.Context
	kernel     sys.Kernel
	addr       net.Addr
	peer       net.Addr // set for a Unix connection or a connected UDP socket, which do not share endpoints
	server     *server
	dirtyConns dirtyList
}

func newEndpoint(loop *bartender.Context, addr net.Addr) *endpoint {
	return &endpoint{loop: loop, kernel: config.Of(loop).Kernel, addr: addr}
}

// optionalState has the fields that most sockets never use. It is allocated on demand, to
// keep idle sockets small.
type optionalState struct {
	waitQueues  *[2]waitQueue // nil until a deadline is set or a caller parks
	failure     *failureState // nil until an error is recorded
	releaseHold func()        // returned by Context.Hold

	// The remaining fields are used only by a Conn.
	limits
	tls                 *tlsSession
	subscriber          *subscriberState
	externalBytes       int // from SetHeld
	progressTimer       *progressTimer
	hasBlockedQueueCall bool       // a Queue call may be waiting for canResumeWriters
	isMoving            bool       // MoveTo has passed the descriptor to another loop, which may return it
	viewCopy            *[]byte    // under the race detector, the copy returned as the latest view
	idleTimer           *idleTimer // nil until the Conn is idle with a deadline or its own idle timeout
	onShutdown          func()
	shutdownFiber       *bartender.Fiber   // runs onShutdown
	onRequest           func(*Conn) error  // from SwitchProtocol
	onClose             func(*Conn, error) // from SwitchProtocol
	onHangUp            func(error)
	stopHangUpWatch     func() // the result of WatchHangUp, allocated once
}

// failureState has the errors that later calls on a socket return.
type failureState struct {
	firstErr   [2]error // by direction
	closeCause error    // the reason for closing, if it was not a call of Close
}

func (s *socket) ensureFailure() *failureState {
	x := s.ensureOptional()
	if x.failure == nil {
		x.failure = new(failureState)
	}
	return x.failure
}

// limits are the settings of a Conn.
type limits struct {
	readLimit   int
	readAhead   int
	highWater   int
	idleTimeout time.Duration // or inheritIdleTimeout
}

// inheritIdleTimeout as limits.idleTimeout selects the Handler.IdleTimeout of the Conn's
// server, if any.
const inheritIdleTimeout = -1

var defaultLimits = limits{readLimit: 16 << 20, readAhead: DefaultReadAhead, highWater: 1 << 20, idleTimeout: inheritIdleTimeout}

func (s *socket) ensureOptional() *optionalState {
	if s.optional == nil {
		s.optional = &optionalState{limits: defaultLimits}
	}
	return s.optional
}

func (s *socket) limits() *limits {
	if s.optional == nil {
		return &defaultLimits
	}
	return &s.optional.limits
}

// An inputState is what is known about a socket's receive buffer. Polling is
// level-triggered, so after a short read a reader can wait without first getting EAGAIN,
// and a request costs one receive system call.
//
//	inputPossible ── short read ───► inputLikelyEmpty ── wait ──► inputPossible
//	inputPossible ── EAGAIN ───────► inputEmpty ──────── wait ──► inputPossible
//	inputPossible ── EOF or error ─► inputEnded
type inputState uint8

const (
	inputPossible inputState = iota
	inputLikelyEmpty
	inputEmpty
	inputEnded
)

// expectInput makes the next read perform a system call, unless the input has ended.
func (s *socket) expectInput() {
	if s.inputState != inputEnded {
		s.inputState = inputPossible
	}
}

// recordSyscall reports the result of a system call to FD.Tried. It returns nil, EAGAIN,
// or err wrapped in an *os.SyscallError.
func (s *socket) recordSyscall(d direction, syscallName string, err error) error {
	wouldBlock := sys.IsRetryable(err)
	s.fd.Tried(d.event(), !wouldBlock)
	if wouldBlock {
		return unix.EAGAIN
	}
	return os.NewSyscallError(syscallName, err)
}

func (s *socket) loop() *bartender.Context { return s.local.loop }

func (s *socket) onLoop() bool { return s.local.loop.OnLoop() }

// takeOwnership passes fd to Context.Own, and closes fd on failure.
func (s *socket) takeOwnership(fd int, owner bartender.Owner) (err error) {
	s.fd, err = s.loop().Own(fd, owner)
	if err != nil {
		_ = s.local.kernel.Close(fd)
	}
	return err
}

// A closeOnlyOwner is the bartender.Owner of a descriptor that does not linger: Release
// calls the function.
type closeOnlyOwner func() error

func (closeOnlyOwner) Ready(bartender.Event) {}
func (close closeOnlyOwner) Release(bool)    { _ = close() }

// callOnLoop runs call, which can wait, in a fiber for a caller that is not on the loop.
// From then on, s keeps the loop running until it is closed.
func callOnLoop[T any](s *socket, op string, call func() (T, error)) (T, error) {
	var result T
	err := s.loop().Call(context.Background(), func() (err error) {
		s.holdLoop()
		result, err = call()
		return err
	})
	return result, s.wrapError(op, err)
}

// callOnLoopErr is callOnLoop for a call that returns only an error.
func (s *socket) callOnLoopErr(op string, call func() error) error {
	_, err := callOnLoop(s, op, func() (struct{}, error) { return struct{}{}, call() })
	return err
}

// doOnLoop runs call, which must not wait, through Context.Do. Any goroutine.
func (s *socket) doOnLoop(op string, call func() error) error {
	return s.wrapError(op, s.runAsLoopOwner(call))
}

// runAsLoopOwner is Context.Do. Libraries call Close and SetDeadline with a mutex locked, so
// in a simulation the caller must not wait to be scheduled.
func (s *socket) runAsLoopOwner(call func() error) error {
	if doAtomically := config.Of(s.loop()).DoAtomically; doAtomically != nil {
		return doAtomically(call)
	}
	return s.loop().Do(call)
}

// mustDoOnLoop is doOnLoop for methods that return no error. It panics if Context.Do
// fails, which occurs only in an iter.Pull iterator or in another Context's fiber.
func (s *socket) mustDoOnLoop(call func()) {
	err := s.runAsLoopOwner(func() error {
		call()
		return nil
	})
	if err != nil {
		panic(err)
	}
}

// holdLoop keeps the loop running until s is closed.
func (s *socket) holdLoop() {
	if !s.isClosed() && s.ensureOptional().releaseHold == nil {
		s.optional.releaseHold = s.loop().Hold()
	}
}

// markClosed makes blocked and later calls fail. It leaves the descriptor open.
func (s *socket) markClosed() {
	s.flags[dirRead] |= flagClosed
	s.flags[dirWrite] |= flagClosed
	s.wakeWaiters(dirRead)
	s.wakeWaiters(dirWrite)
	if s.optional != nil && s.optional.releaseHold != nil {
		s.optional.releaseHold()
	}
}

// closedErr returns the error for calls on a closed socket.
func (s *socket) closedErr() error {
	if cause := s.closeCause(); cause != nil {
		return cause
	}
	return bartender.ErrClosed
}

func (s *socket) closeCause() error {
	if s.optional == nil || s.optional.failure == nil {
		return nil
	}
	return s.optional.failure.closeCause
}

func (s *socket) firstError(d direction) error {
	if s.optional == nil || s.optional.failure == nil {
		return nil
	}
	return s.optional.failure.firstErr[d]
}

func (s *socket) setOption(level, name, value int) error {
	return s.doOnLoop("set", func() error {
		if s.isClosed() {
			return s.closedErr()
		}
		return os.NewSyscallError("setsockopt", s.local.kernel.SetOption(s.fd.Number(), level, name, value))
	})
}

func (s *socket) peer() netip.AddrPort { return netip.AddrPortFrom(s.peerIP, s.peerPort) }

func (s *socket) setPeer(peer netip.AddrPort) { s.peerIP, s.peerPort = peer.Addr(), peer.Port() }

// remoteAddr returns nil unless s is connected.
func (s *socket) remoteAddr() net.Addr {
	if s.peerIP.IsValid() {
		return net.TCPAddrFromAddrPort(s.peer())
	}
	return s.local.peer
}
