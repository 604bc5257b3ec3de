package fakebsd

import (
	"encoding/binary"
	"io"
	"time"

	"github.com/bartender/bartender/internal/sys"
	"golang.org/x/sys/unix"
)

// A Kqueue is a sys.Kqueue that behaves as kqueue(2) describes, over real
// descriptors:
//
//   - There is one filter, and one event, per (descriptor, direction).
//   - EV_EOF is set on a read filter when the peer has shut down its write side, even
//     with unread data, and on a write filter when the peer has disconnected.
//   - Closing a descriptor removes its filters, even if a duplicate is open.
//   - A change fails with EBADF for a closed descriptor, with ENOENT for deleting an
//     unregistered filter, and with EPIPE for a write filter on a pipe with no reader.
//   - A regular file is readable only before EOF, and has no write filter.
//   - Devices other than terminals are rejected with ENODEV.
//   - As on macOS, a FIFO reports data and buffer space, but never EOF.
//   - The kqueue itself stays readable from an event until the next Collect.
type Kqueue struct {
	epollFD         int     // an epoll instance with the same registrations, returned by Descriptor
	eventFD         int     // registered in epollFD; readable while signaled is true
	signaled        bool    // the latest Collect returned events
	eventFDBuffer   [8]byte // for reads and writes of eventFD
	registrations   []registration
	pollFDs         []unix.PollFd
	nextFD          int        // the descriptor at which the next poll starts, to prevent starvation
	BrokenPipeErrno unix.Errno // for a write filter on a pipe with no reader: EPIPE, or EBADF as on NetBSD
}

// A registration stores the filters of one descriptor and the identity of its file.
type registration struct {
	filters sys.Events
	file    fileID
}

type fileID struct {
	device, inode uint64
	fileType      uint32
	accessMode    int // distinguishes the two ends of a pipe
}

func getFileID(fd int) (fileID, error) {
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		return fileID{}, err
	}
	flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0)
	return fileID{uint64(st.Dev), st.Ino, st.Mode & unix.S_IFMT, flags & unix.O_ACCMODE}, err
}

// OpenKqueue returns a Kqueue with no filters.
func OpenKqueue() (*Kqueue, error) {
	epollFD, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, err
	}
	eventFD, err := openEventFD(epollFD + 16)
	if err != nil {
		unix.Close(epollFD)
		return nil, err
	}
	q := &Kqueue{epollFD: epollFD, eventFD: eventFD, BrokenPipeErrno: unix.EPIPE}
	return q, unix.EpollCtl(epollFD, unix.EPOLL_CTL_ADD, eventFD, &unix.EpollEvent{Events: unix.EPOLLIN})
}

// openEventFD opens an eventfd numbered minFD or higher. A real kqueue uses only one
// descriptor, so the lower numbers must stay free.
func openEventFD(minFD int) (int, error) {
	originalFD, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return -1, err
	}
	defer unix.Close(originalFD)
	fd, err := unix.FcntlInt(uintptr(originalFD), unix.F_DUPFD_CLOEXEC, minFD)
	if err == unix.EINVAL { // minFD exceeds RLIMIT_NOFILE
		err = unix.EMFILE
	}
	return fd, err
}

// MissesEOF implements sys.Kqueue.
func (*Kqueue) MissesEOF(fd int) bool {
	if fileType, _ := sys.FileType(fd); fileType != unix.S_IFIFO {
		return false
	}
	var fs unix.Statfs_t
	return unix.Fstatfs(fd, &fs) == nil && fs.Type != unix.PIPEFS_MAGIC
}

// getRegistration returns the registration of fd. It resets the registration if fd has been
// closed or now refers to another file.
func (q *Kqueue) getRegistration(fd int) (*registration, error) {
	for fd >= len(q.registrations) {
		q.registrations = append(q.registrations, registration{})
	}
	file, err := getFileID(fd)
	if reg := &q.registrations[fd]; reg.file != file {
		*reg = registration{file: file}
	}
	return &q.registrations[fd], err
}

// Change implements sys.Kqueue.
func (q *Kqueue) Change(fd int, filter sys.Events, add bool) error {
	reg, err := q.getRegistration(fd)
	switch fileType := reg.file.fileType; {
	case err != nil:
		return err
	case !add && reg.filters&filter == 0:
		return unix.ENOENT
	case !add:
		reg.filters &^= filter
	case fileType == unix.S_IFCHR && !sys.IsTerminal(fd):
		return unix.ENODEV
	case fileType == unix.S_IFREG && filter == sys.Writable:
		return unix.EINVAL
	case fileType == unix.S_IFIFO && filter == sys.Writable && isHungUp(fd) && !q.MissesEOF(fd):
		return q.BrokenPipeErrno
	default:
		reg.filters |= filter
	}
	_ = unix.EpollCtl(q.epollFD, unix.EPOLL_CTL_DEL, fd, nil)
	if reg.filters != 0 && !q.MissesEOF(fd) { // epoll always reports EPOLLHUP
		_ = unix.EpollCtl(q.epollFD, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: uint32(reg.pollEvents())})
	}
	return nil
}

func (reg *registration) pollEvents() (events int16) {
	if reg.filters&sys.Readable != 0 {
		events |= unix.POLLIN | unix.POLLRDHUP
	}
	if reg.filters&sys.Writable != 0 {
		events |= unix.POLLOUT
	}
	return events
}

const hangupEvents = unix.POLLHUP | unix.POLLERR

func isHungUp(fd int) bool { return pollFD(fd, 0)&hangupEvents != 0 }

func pollFD(fd int, events int16) int16 {
	p := [1]unix.PollFd{{Fd: int32(fd), Events: events}}
	_, _ = unix.Poll(p[:], 0)
	return p[0].Revents
}

func isAtEOF(fd int) bool {
	var st unix.Stat_t
	offset, _ := unix.Seek(fd, 0, io.SeekCurrent)
	return unix.Fstat(fd, &st) == nil && offset == st.Size
}

// Collect implements sys.Kqueue.
func (q *Kqueue) Collect(events []sys.Kevent, timeout time.Duration) (int, error) {
	if q.signaled {
		_, _ = unix.Read(q.eventFD, q.eventFDBuffer[:])
	}
	count, err := q.pollRegistrations(events, timeout)
	q.signaled = count > 0
	if q.signaled {
		binary.NativeEndian.PutUint64(q.eventFDBuffer[:], 1)
		_, _ = unix.Write(q.eventFD, q.eventFDBuffer[:])
	}
	return count, err
}

// isAtUnreportedEOF reports whether fd is at an EOF for which kqueue generates no event.
func (q *Kqueue) isAtUnreportedEOF(fd int) bool {
	switch reg := &q.registrations[fd]; reg.file.fileType {
	case unix.S_IFREG:
		return isAtEOF(fd)
	case unix.S_IFIFO:
		revents := pollFD(fd, reg.pollEvents())
		return revents&hangupEvents != 0 && revents&^hangupEvents == 0 && q.MissesEOF(fd)
	}
	return false
}

func (q *Kqueue) pollRegistrations(events []sys.Kevent, timeout time.Duration) (count int, err error) {
	q.pollFDs = q.pollFDs[:0]
	for i := range q.registrations {
		fd := (q.nextFD + i) % len(q.registrations)
		if reg := &q.registrations[fd]; reg.filters != 0 && !q.isAtUnreportedEOF(fd) {
			q.pollFDs = append(q.pollFDs, unix.PollFd{Fd: int32(fd), Events: reg.pollEvents()})
		}
	}
	ts := unix.NsecToTimespec(int64(timeout))
	if _, err := unix.Ppoll(q.pollFDs, &ts, nil); err != nil {
		return 0, err
	}
	for _, p := range q.pollFDs {
		if p.Revents == 0 || q.isAtUnreportedEOF(int(p.Fd)) {
			continue
		}
		fd := int(p.Fd)
		if count+2 > len(events) {
			q.nextFD = fd
			break
		}
		reg, _ := q.getRegistration(fd)
		if eof := p.Revents&(hangupEvents|unix.POLLRDHUP) != 0; reg.filters&sys.Readable != 0 && (eof || p.Revents&unix.POLLIN != 0) {
			events[count] = sys.Kevent{FD: fd, Filter: sys.Readable, EOF: eof}
			count++
		}
		if eof := p.Revents&hangupEvents != 0; reg.filters&sys.Writable != 0 && (eof || p.Revents&unix.POLLOUT != 0) {
			events[count] = sys.Kevent{FD: fd, Filter: sys.Writable, EOF: eof}
			count++
		}
	}
	return count, nil
}

// Descriptor implements sys.Kqueue.
func (q *Kqueue) Descriptor() int { return q.epollFD }

// Close implements sys.Kqueue.
func (q *Kqueue) Close() {
	unix.Close(q.epollFD)
	unix.Close(q.eventFD)
}
