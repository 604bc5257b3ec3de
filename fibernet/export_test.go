package fibernet

// FD returns the descriptor. Unlike SyscallConn, it does not mark the socket as shared.
func (c *Conn) FD() int { return c.sock.fd.Number() }

// FD returns the descriptor, like Conn.FD.
func (l *Listener) FD() int { return l.sock.fd.Number() }

// UsedBufferBytes returns what counts against the buffer limit of l, which has one core.
func (l *Listener) UsedBufferBytes() int {
	return int(l.limiter.usedBytes.Load() + l.server.account.unpublishedBytes)
}
