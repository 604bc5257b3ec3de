package fibernet

// A rawConn is the syscall.RawConn of a socket. Its functions run on the loop.
type rawConn struct {
	sock *socket
	conn *Conn // nil unless sock belongs to a Conn
}

func (r rawConn) Control(fn func(fd uintptr)) error {
	return r.sock.doOnLoop("raw-control", func() error {
		if r.sock.isClosed() {
			return r.sock.closedErr()
		}
		fn(r.exposeFD())
		return nil
	})
}

func (r rawConn) exposeFD() uintptr {
	r.sock.fdExposed = true
	if r.conn != nil {
		r.conn.out.advanceState(outputWritten) // the caller may write
	}
	return uintptr(r.sock.fd.Number())
}

func (r rawConn) Read(fn func(fd uintptr) bool) error {
	return r.retryUntilDone("raw-read", dirRead, fn)
}
func (r rawConn) Write(fn func(fd uintptr) bool) error {
	return r.retryUntilDone("raw-write", dirWrite, fn)
}

func (r rawConn) retryUntilDone(op string, d direction, fn func(fd uintptr) bool) error {
	s := r.sock
	if !s.onLoop() {
		return s.callOnLoopErr(op, func() error { return r.retryUntilDone(op, d, fn) })
	}
	err := s.lock(d)
	if err != nil {
		return s.wrapError(op, err)
	}
	defer s.unlock(d)
	if r.conn != nil && d == dirRead {
		r.conn.resumeFromIdle()
	}
	for err == nil {
		done := fn(r.exposeFD())
		s.fd.Tried(d.event(), done)
		if done {
			break
		}
		err = r.waitReady(d)
	}
	return s.wrapError(op, err)
}

func (r rawConn) waitReady(d direction) (err error) {
	if r.conn == nil || d == dirRead {
		return r.sock.wait(d)
	}
	// flush has the Writable registration of a Conn, so wait on an empty buffer in its write
	// queue.
	if !r.conn.out.stalled {
		r.conn.markStalled()
	}
	_, err = r.conn.sendBorrowed(borrowBuffer(nil))
	return err
}
