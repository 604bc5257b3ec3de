//go:build linux

// Bare is an echo server that is nothing but an epoll loop with raw system calls: the limit for the others.
package main

import (
	"bytes"
	"errors"
	"net"

	"golang.org/x/sys/unix"

	"github.com/bartender/bartender/bench/internal/child"
	"github.com/bartender/bartender/bench/internal/sys"
)

func main() {
	child.Main(map[string]func() error{
		"echo": func() error { return serve(-1) },
		"spin": func() error { return serve(0) },
	})
}

type server struct {
	epfd   int
	buf    []byte
	unsent map[int][]byte // connections that wait for room to write, and are not read meanwhile
}

// serve waits for events with a timeout of msec.
func serve(msec int) error {
	ln, err := net.Listen("tcp", child.Addr)
	child.Check(err)
	file, err := ln.(*net.TCPListener).File()
	child.Check(errors.Join(err, ln.Close()))
	defer file.Close()
	listener := int(file.Fd())
	epfd, err := unix.EpollCreate1(0)
	child.Check(errors.Join(err, sys.EpollCtl(epfd, unix.EPOLL_CTL_ADD, listener, listener, unix.EPOLLIN)))
	child.Listening(ln.Addr().String())

	s := server{epfd: epfd, buf: make([]byte, 64<<10), unsent: map[int][]byte{}}
	events := make([]unix.EpollEvent, 256)
	for {
		n, err := sys.EpollWait(epfd, events, msec)
		for err == unix.EINTR { // the runtime's preemption signal: retry through the scheduler
			n, err = unix.EpollWait(epfd, events, msec)
		}
		child.Check(err)
		for _, ev := range events[:n] {
			if fd := int(ev.Fd); fd == listener {
				s.accept(fd)
			} else if !s.echo(fd, ev.Events&unix.EPOLLOUT != 0) {
				delete(s.unsent, fd)
				unix.Close(fd)
			}
		}
	}
}

func (s *server) accept(listener int) {
	fd, _, err := unix.Accept(listener)
	child.Check(err)
	child.Check(unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1))
	child.Check(sys.EpollCtl(s.epfd, unix.EPOLL_CTL_ADD, fd, fd, unix.EPOLLIN))
}

// echo handles one event, and reports whether the connection is still good.
func (s *server) echo(fd int, writable bool) bool {
	var p []byte
	if writable {
		p = s.unsent[fd]
	} else {
		n, err := sys.Recv(fd, s.buf)
		if n == 0 {
			return err == unix.EAGAIN
		}
		p = s.buf[:n]
	}
	n, err := sys.Send(fd, p)
	switch {
	case err != nil && err != unix.EAGAIN:
		return false
	case n < len(p):
		s.unsent[fd] = bytes.Clone(p[n:])
		child.Check(sys.EpollCtl(s.epfd, unix.EPOLL_CTL_MOD, fd, fd, unix.EPOLLOUT))
	case writable:
		delete(s.unsent, fd)
		child.Check(sys.EpollCtl(s.epfd, unix.EPOLL_CTL_MOD, fd, fd, unix.EPOLLIN))
	}
	return true
}
