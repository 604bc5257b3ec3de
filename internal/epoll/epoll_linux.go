package epoll

import (
	"cmp"
	"os"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"github.com/bartender/bartender/internal/sys"
	"golang.org/x/sys/unix"
)

// disarmThreshold is the number of consecutive events after which the inner epoll is
// disarmed in the outer epoll.
const disarmThreshold = 1024

// An Instance does not block in epoll_wait. It parks in Go's poller, which leaves
// the thread free for other goroutines and lets one of them wake it with no
// system call. Go's poller rounds timeouts to milliseconds, so a timerfd
// implements them.
//
// Go's poller wakes an idle thread for every event of a registered descriptor, even
// while the loop is busy. So it is given an outer epoll instead, which contains only
// the inner one, and in which a busy loop disarms the inner one.
//
// The Instance does block where epolls cannot be nested (see probeNestedEpoll and Control),
// and briefly while events arrive at a high rate (see directPolicy).
type Instance struct {
	fd                        atomic.Int32
	outerFD, eventFD, timerFD int

	outerEpoll        *os.File // outerFD, in Go's poller
	raw               syscall.RawConn
	collect           func(uintptr) bool // in.collectOrArm, made once
	blockingMode      bool               // the inner epoll is not in the outer one
	disarmed          bool
	parked            atomic.Bool
	consecutiveEvents int // events since a poll last found none
	direct            directPolicy

	epoch   time.Time     // the next two are times since then
	timerAt time.Duration // zero if the timer is not running
	sleptAt time.Duration // when the latest sleep began
	didPark bool          // the current Wait has parked

	// The result of the latest epoll_wait.
	n     int
	errno syscall.Errno
	batch [sys.MaxPollEvents]unix.EpollEvent
}

// Open returns an Instance with nothing registered.
func Open() (*Instance, error) {
	outerFD, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	_ = unix.SetNonblock(outerFD, true) // makes NewFile use Go's poller; checked in open
	in := &Instance{outerFD: outerFD, outerEpoll: os.NewFile(uintptr(outerFD), "epoll"), eventFD: -1, timerFD: -1, epoch: time.Now()}
	in.fd.Store(-1)
	in.collect = in.collectOrArm
	if err := in.open(); err != nil {
		in.Close()
		return nil, err
	}
	return in, nil
}

func (in *Instance) open() (err error) {
	if err := in.outerEpoll.SetReadDeadline(time.Time{}); err != nil {
		return err
	}
	in.raw, err = in.outerEpoll.SyscallConn()
	if err != nil {
		return err
	}
	in.eventFD, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return os.NewSyscallError("eventfd", err)
	}
	in.timerFD, err = unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK)
	if err != nil {
		return os.NewSyscallError("timerfd_create", err)
	}
	works, err := probeNestedEpoll()
	if err != nil {
		return err
	}
	in.blockingMode = !works
	return in.Reset()
}

// Reset drops every registration, by replacing the kernel's epoll with a new one.
func (in *Instance) Reset() error {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("epoll_create1", err)
	}
	const edge = unix.EPOLLIN | unix.EPOLLET // so that they need not be read
	err = cmp.Or(
		epollControl(fd, unix.EPOLL_CTL_ADD, in.eventFD, edge, 0),
		epollControl(fd, unix.EPOLL_CTL_ADD, in.timerFD, edge, 0))
	if err == nil && !in.blockingMode {
		err = epollControl(in.outerFD, unix.EPOLL_CTL_ADD, fd, unix.EPOLLIN, 0)
	}
	if err != nil {
		unix.Close(fd)
		return os.NewSyscallError("epoll_ctl", err)
	}
	old := in.fd.Swap(int32(fd))
	unix.Close(int(old))
	in.consecutiveEvents, in.disarmed = 0, false
	return nil
}

// Control is epoll_ctl. The events of fd will have tag in their Pad field.
//
// Linux lets a file be in only 100 epolls that are nested as deeply as the
// inner one, and in any number that are not nested. So an Instance that exceeds the
// limit, such as the 101st to wait for one listener, switches to blockingMode.
func (in *Instance) Control(op, fd int, events uint32, tag int32) error {
	err := epollControl(in.Descriptor(), op, fd, events, tag)
	if err != unix.EINVAL || op != unix.EPOLL_CTL_ADD || in.blockingMode {
		return err
	}
	in.blockingMode = true
	_ = epollControl(in.outerFD, unix.EPOLL_CTL_DEL, in.Descriptor(), 0, 0) // cannot fail: it is registered
	return epollControl(in.Descriptor(), op, fd, events, tag)
}

func epollControl(epoll, op, fd int, events uint32, tag int32) error {
	return unix.EpollCtl(epoll, op, fd, &unix.EpollEvent{Events: events, Fd: int32(fd), Pad: tag})
}

// Wait returns the events of registered descriptors, which are valid until the
// next call. It may return none before the timeout.
func (in *Instance) Wait(timeout time.Duration) ([]unix.EpollEvent, error) {
	in.didPark = false
	if timeout == 0 {
		in.tryCollect()
	} else if err := in.sleep(timeout); err != nil {
		return nil, err
	}
	if in.errno != 0 && in.errno != unix.EINTR {
		return nil, os.NewSyscallError("epoll_wait", in.errno)
	}
	events := in.batch[:0]
	for _, e := range in.batch[:in.n] {
		switch int(e.Fd) {
		case in.timerFD:
			in.timerAt = 0
		case in.eventFD:
			in.direct.startCooldown(in.sleptAt)
		default:
			events = append(events, e)
		}
	}
	if in.didPark && len(events) > 0 {
		in.direct.recordPark(time.Since(in.epoch) - in.sleptAt)
	}
	return events, nil
}

// tryCollect fills the batch without waiting, and reports whether it has an event or an error.
func (in *Instance) tryCollect() bool {
	in.rawWait(0)
	in.consecutiveEvents = min(in.consecutiveEvents+in.n, disarmThreshold)
	if in.consecutiveEvents == disarmThreshold {
		in.setOuterEpollArmed(false)
	}
	return in.n != 0 || in.errno != 0
}

// rawWait is epoll_wait, without notifying Go's scheduler. The preemption
// signal interrupts it.
func (in *Instance) rawWait(milliseconds int) {
	n, _, errno := syscall.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(in.Descriptor()),
		uintptr(unsafe.Pointer(&in.batch)), sys.MaxPollEvents, uintptr(milliseconds), 0, 0)
	in.n, in.errno = max(int(n), 0), errno
}

// collectOrArm is tryCollect that, without a result, arms the outer epoll for parking.
func (in *Instance) collectOrArm(uintptr) bool {
	hasResult := in.tryCollect()
	if hasResult {
		return true
	}
	in.consecutiveEvents = 0
	if in.disarmed {
		in.setOuterEpollArmed(true)
		hasResult = in.tryCollect() // the outer epoll may not report an event that arrived before arming
	}
	in.didPark = in.didPark || !hasResult
	return hasResult
}

func (in *Instance) setOuterEpollArmed(armed bool) {
	if armed != in.disarmed || in.blockingMode {
		return
	}
	in.disarmed = !armed
	events := uint32(unix.EPOLLIN)
	if !armed {
		events = 0
	}
	_ = epollControl(in.outerFD, unix.EPOLL_CTL_MOD, in.Descriptor(), events, 0) // cannot fail: it is registered
}

// sleep fills the batch, and waits for an event in one of three ways.
func (in *Instance) sleep(timeout time.Duration) error {
	now := time.Since(in.epoch)
	in.sleptAt = now
	direct := in.direct.beginDirectWait(now)
	if direct {
		timeout = min(timeout, in.direct.periodEnd-now)
	}
	if err := in.setTimer(now, timeout); err != nil {
		return err
	}
	switch {
	case direct:
		in.setOuterEpollArmed(false)
		in.rawWait(-1)
	case in.blockingMode:
		in.block()
	default:
		return in.park()
	}
	return nil
}

func (in *Instance) park() error {
	in.n, in.errno = 0, 0
	in.parked.Store(true)
	err := in.raw.Read(in.collect)
	in.parked.Store(false)
	if err == os.ErrDeadlineExceeded { // from Wake
		in.direct.startCooldown(in.sleptAt)
		return in.outerEpoll.SetReadDeadline(time.Time{})
	}
	return err
}

// block fills the batch, and blocks the thread until there is an event.
func (in *Instance) block() {
	if in.tryCollect() {
		return // without the cost of telling Go's scheduler
	}
	n, err := unix.EpollWait(in.Descriptor(), in.batch[:], -1)
	in.n = max(n, 0)
	in.errno, _ = err.(syscall.Errno)
}

// setTimer keeps a timer that expires sooner, so that deadlines
// which are repeatedly extended cost no system call.
func (in *Instance) setTimer(now, timeout time.Duration) error {
	if in.timerAt != 0 && timeout == sys.MaxPollTimeout {
		return nil
	}
	// The caller read the clock a moment before, so one deadline looks a little
	// different each time.
	const jitter = 2 * time.Microsecond
	at := now + timeout
	if in.timerAt != 0 && in.timerAt <= at+jitter {
		return nil
	}
	in.timerAt = at
	spec := unix.ItimerSpec{Value: unix.NsecToTimespec(int64(timeout))}
	return os.NewSyscallError("timerfd_settime", unix.TimerfdSettime(in.timerFD, 0, &spec, nil))
}

// Wake ends the current or the next Wait. Any goroutine may call it.
func (in *Instance) Wake() {
	if in.parked.Load() {
		_ = in.outerEpoll.SetReadDeadline(time.Unix(1, 0))
		return
	}
	signalEventFD(in.eventFD)
}

// signalEventFD makes an eventfd readable. A write fails only if it is readable already.
func signalEventFD(eventFD int) {
	one := uint64(1)
	_, _ = unix.Write(eventFD, (*[8]byte)(unsafe.Pointer(&one))[:])
}

// Descriptor returns the kernel's epoll. Any goroutine may call it.
func (in *Instance) Descriptor() int { return int(in.fd.Load()) }

// Uses reports whether fd is one of the Instance's own descriptors.
func (in *Instance) Uses(fd int) bool {
	return fd == in.Descriptor() || fd == in.outerFD || fd == in.eventFD || fd == in.timerFD
}

// Close closes the Instance's descriptors.
func (in *Instance) Close() {
	in.outerEpoll.Close()
	unix.Close(in.Descriptor())
	unix.Close(in.eventFD)
	unix.Close(in.timerFD)
}
