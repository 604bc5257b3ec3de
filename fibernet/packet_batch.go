package fibernet

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"unsafe"

	"github.com/bartender/bartender/internal/sys"
	"golang.org/x/sys/unix"
)

// A Datagram is one message and its sender, for PacketConn.ReadBatch.
type Datagram struct {
	Data []byte
	Addr netip.AddrPort
}

// ReadBatch waits for a datagram, stores the available ones in batch, and returns their
// number: up to 64 with one system call on Linux, and one on other systems. Each Data is
// resliced to the length of its datagram, which is truncated to cap(Data). It allocates
// nothing. Can wait.
func (p *PacketConn) ReadBatch(batch []Datagram) (n int, err error) {
	s := &p.sock
	if !s.onLoop() {
		return callOnLoop(s, "read", func() (int, error) { return p.ReadBatch(batch) })
	}
	if slices.ContainsFunc(batch, func(d Datagram) bool { return cap(d.Data) == 0 }) {
		return 0, s.wrapError("read", errors.New("a Datagram's Data has no capacity"))
	}
	if err := s.lock(dirRead); err != nil {
		return 0, s.wrapError("read", err)
	}
	defer s.unlock(dirRead)
	// The pointer conversion compiles only while the two struct types are identical.
	sysBatch := unsafe.Slice((*sys.Datagram)(unsafe.SliceData(batch)), len(batch))
	for retry := len(batch) > 0; retry; {
		n, err = s.local.kernel.RecvBatch(s.fd.Number(), sysBatch)
		if n > 0 && !batch[0].Addr.IsValid() {
			n, err = 0, unix.EAGAIN // as in ReadFromAddrPort
		}
		retry, err = s.waitIfAgain(dirRead, s.recordSyscall(dirRead, "recvmmsg", err))
	}
	return n, s.wrapError("read", err)
}

// A packetQueue contains copies of the unsent datagrams, at most one batch.
type packetQueue struct {
	batch         []sys.Datagram
	payloads      []byte // the backing array of each Data in batch
	sendScheduled bool   // onTurnEnd is scheduled, or the fiber that it started is running
	onTurnEnd     func() // the method value sendAtTurnEnd, allocated once
	firstErr      error  // the first send error since Flush last returned one
}

func (q *packetQueue) isFull() bool {
	return len(q.batch) >= sys.MaxBatch || len(q.payloads) >= maxBatchBytes
}

func (q *packetQueue) push(b []byte, to netip.AddrPort) {
	start := len(q.payloads)
	q.payloads = append(q.payloads, b...)
	q.batch = append(q.batch, sys.Datagram{Data: q.payloads[start:], Addr: to})
}

func (q *packetQueue) pop(n int) {
	q.batch = slices.Delete(q.batch, 0, n)
	if len(q.batch) == 0 {
		q.payloads = q.payloads[:0]
	}
}

// QueueTo is like WriteToAddrPort, but copies b and sends it by the end of the turn,
// together with the other queued datagrams. On Linux that takes one system call for 64
// datagrams, and consecutive datagrams with the same size and address cost little more
// than one.
//
// It waits only while both the queue and the send buffer are full, and queues nothing if
// it fails. If the kernel later rejects a queued datagram, the others are still sent. The
// first such error is logged, and Flush or Close returns it. Can wait.
func (p *PacketConn) QueueTo(b []byte, to netip.AddrPort) error {
	if !p.sock.onLoop() {
		copied := slices.Clone(b) // so that b does not escape to the heap for callers on the loop
		return p.sock.callOnLoopErr("write", func() error { return p.QueueTo(copied, to) })
	}
	err := p.checkDestination(to)
	if err == nil {
		err = p.enqueue(b, to)
	}
	if err != nil {
		return p.wrapWriteError(net.UDPAddrFromAddrPort(to), err)
	}
	return nil
}

// Queue is QueueTo for the peer of a connected socket. Can wait.
func (p *PacketConn) Queue(b []byte) error {
	if !p.sock.onLoop() {
		copied := slices.Clone(b)
		return p.sock.callOnLoopErr("write", func() error { return p.Queue(copied) })
	}
	if p.RemoteAddr() == nil {
		return p.sock.wrapError("write", errMissingAddress)
	}
	return p.sock.wrapError("write", p.enqueue(b, netip.AddrPort{}))
}

func (p *PacketConn) enqueue(b []byte, to netip.AddrPort) error {
	const maxPayloadSize = 1<<16 - 1 - 8 // the limit of the UDP length field, minus the header
	if len(b) > maxPayloadSize {
		return unix.EMSGSIZE
	}
	err := p.sock.beginCall(dirWrite)
	if err == nil && p.queue.isFull() {
		err = p.flushQueue()
	}
	if err != nil {
		return err
	}
	q := &p.queue
	q.push(b, to)
	if !q.sendScheduled {
		q.sendScheduled = true
		p.sock.loop().AtTurnEnd(q.onTurnEnd)
	}
	return nil
}

// Flush returns once the kernel has accepted or rejected every queued datagram. It returns
// the first rejection that it has not returned before. ECONNREFUSED may go unreported,
// because Linux discards that error in the middle of a batch. Can wait.
func (p *PacketConn) Flush() error {
	if !p.sock.onLoop() {
		return p.sock.callOnLoopErr("write", p.Flush)
	}
	if err := p.flushQueue(); err != nil {
		return p.sock.wrapError("write", err)
	}
	err := p.queue.firstErr
	p.queue.firstErr = nil
	return err
}

// flushQueue waits until the queue is empty.
func (p *PacketConn) flushQueue() error {
	if err := p.sock.lock(dirWrite); err != nil {
		return err
	}
	defer p.sock.unlock(dirWrite)
	return p.flushQueueLocked()
}

func (p *PacketConn) flushQueueLocked() (err error) {
	for retry := true; retry; {
		retry, err = p.sock.waitIfAgain(dirWrite, p.sendQueued())
	}
	return err
}

// sendQueued sends datagrams until the queue is empty. It returns EAGAIN if the send
// buffer fills first.
func (p *PacketConn) sendQueued() error {
	s, q := &p.sock, &p.queue
	for len(q.batch) > 0 {
		n, err := s.local.kernel.SendBatch(s.fd.Number(), p.family, q.batch)
		err = s.recordSyscall(dirWrite, "sendmmsg", err)
		if err == unix.EAGAIN {
			return err
		}
		if err != nil {
			p.recordSendError(q.batch[0].Addr, err)
			if !errors.Is(err, unix.ECONNREFUSED) { // ECONNREFUSED concerns an earlier datagram, so retry this one
				n = 1
			}
		}
		q.pop(n)
	}
	return nil
}

func (p *PacketConn) recordSendError(to netip.AddrPort, err error) {
	if p.queue.firstErr != nil {
		return
	}
	peer := p.RemoteAddr()
	if to.IsValid() {
		peer = net.UDPAddrFromAddrPort(to)
	}
	p.queue.firstErr = p.wrapWriteError(peer, err)
	p.sock.loop().Logger().Info("fibernet: sending a queued datagram failed", "error", p.queue.firstErr)
}

// sendAtTurnEnd sends the queue. If the send buffer fills, it starts a fiber that keeps
// sending until the write deadline. After the deadline, the next write call sends the
// remainder.
func (p *PacketConn) sendAtTurnEnd() {
	if p.sendQueued() == nil {
		p.queue.sendScheduled = false
		return
	}
	p.sock.loop().Go(func() {
		_ = p.flushQueue() // Close reports any unsent datagrams
		p.queue.sendScheduled = false
	})
}

// closeQueue sends the queue without waiting, and returns an error if any datagram was
// lost.
func (p *PacketConn) closeQueue() error {
	q := &p.queue
	full := p.sendQueued() != nil
	lossErr := q.firstErr
	if full {
		lossErr = fmt.Errorf("dropped %d queued datagrams: the send buffer is full", len(q.batch))
	}
	q.batch, q.payloads, q.firstErr = nil, nil, nil
	return lossErr
}
