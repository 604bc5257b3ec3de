package network

import (
	"bytes"
	"net/netip"
	"syscall"
	"time"

	"github.com/bartender/bartender/internal/list"
	"github.com/bartender/bartender/internal/sim/sched"
	"github.com/bartender/bartender/internal/sim/trace"
	"github.com/bartender/bartender/internal/sys"
)

const (
	defaultBufferSize = 256 << 10
	maxSegmentSize    = 64 << 10
	// A segment is truncated to a random length with probability 1/splitOdds.
	splitOdds = 4
)

// A streamState is the TCP state of a stream.
//
//	synSent ───── SYN-ACK ──► established ── both FINs, a reset or a timeout ──► closed
//	synReceived ─ ACK ──────► established
type streamState uint8

const (
	synSent streamState = iota
	synReceived
	established
	closed
)

// A stream is one end of a TCP connection, or of a Unix one.
//
// Sequence numbers count the bytes of one direction from zero, and the FIN consumes one.
// Segments are delivered in order, and are lost only in a partition, so an established stream
// needs no timer while its link has no fault.
type stream struct {
	listNode              list.Link[*stream] // in Host.streams
	link                  *Link
	localAddr, remoteAddr netip.AddrPort
	peerUnixPath          string
	name                  string
	peer                  *stream // nil until the server has received the SYN
	socket                *socket // nil before the accept and after the close
	listener              *socket // until the accept
	state                 streamState
	isUnix                bool
	orphaned              bool          // its socket has been closed
	pendingError          syscall.Errno // returned once, by the next call
	socketSettings

	sendBuffer        []byte // starts at ackedSeq; append-only, since segments in flight alias it
	ackedSeq, sentSeq int64
	writtenSeq        int64
	windowEnd         int64 // the peer accepts no data beyond this sequence number
	finWritten        bool
	lastArrivalTime   time.Duration

	receiveBuffer       bytes.Buffer
	receivedSeq         int64
	advertisedWindowEnd int64
	finReceived         bool

	retransmitTimer  sched.Timer
	lastProgressTime time.Duration

	// These are for the trace.
	flowID                      int // of the output
	readByteCount               int64
	inputDecoder, outputDecoder trace.WebSocketDecoder
}

// socketSettings are the socket options that the simulation implements.
type socketSettings struct {
	sendBufferSize, receiveBufferSize int
	keepAlive, resetOnClose           bool
}

type segment struct {
	seq            int64
	data           []byte
	fin            bool
	ackRequested   bool // set on a SYN-ACK, and on the probe that follows a retransmission
	ack, windowEnd int64
}

func (h *Host) newStream(to *Host, localAddr, remoteAddr netip.AddrPort, settings socketSettings) *stream {
	c := &stream{link: h.LinkTo(to), localAddr: localAddr, remoteAddr: remoteAddr, socketSettings: settings, flowID: h.network.allocateFlowID()}
	c.name = h.network.formatAddr(localAddr) + "-" + h.network.formatAddr(remoteAddr)
	c.listNode.Value, c.retransmitTimer.Fire = c, c.retransmit
	h.streams.Push(&c.listNode)
	return c
}

func (c *stream) host() *Host { return c.link.from }

func (c *stream) scheduler() *sched.Scheduler { return c.link.from.network.scheduler }

func (c *stream) notifyPollers() {
	if c.socket != nil {
		c.socket.notifyPollers()
	}
}

// sendInOrder sends a packet that arrives no earlier than the previous packets of c.
func (c *stream) sendInOrder(deliver func()) {
	now := c.scheduler().Now()
	if c.link.to != c.host() {
		c.lastArrivalTime = max(c.lastArrivalTime, now+c.link.randomLatency())
	}
	c.link.sendAfter(c.lastArrivalTime-now, deliver)
}

func (c *stream) sendSegment(seg segment) {
	c.advertisedWindowEnd = c.receiveWindowEnd()
	seg.ack, seg.windowEnd = c.receivedSeq, c.advertisedWindowEnd
	c.sendInOrder(func() { c.peer.receiveSegment(seg) })
}

// receiveWindowEnd returns the sequence number up to which c accepts data. It is never less than
// the value last advertised.
func (c *stream) receiveWindowEnd() int64 {
	if c.isUnix {
		return 1 << 62 // the writer checks the peer's buffer directly; see queuedBytes
	}
	return max(c.advertisedWindowEnd, c.receivedSeq+int64(c.receiveBufferSize-c.receiveBuffer.Len()))
}

func (c *stream) sendReset() {
	c.sendInOrder(func() {
		if c.peer != nil {
			c.peer.receiveReset()
		}
	})
}

// sendPendingData sends the unsent output that fits in the peer's window.
func (c *stream) sendPendingData() {
	for c.state == established && c.sentSeq < c.writtenSeq {
		unsent := c.sendBuffer[c.sentSeq-c.ackedSeq:]
		if len(unsent) == 0 {
			c.sendSegment(segment{seq: c.sentSeq, fin: true})
			c.sentSeq++
			return
		}
		size := int(min(int64(len(unsent)), c.windowEnd-c.sentSeq, maxSegmentSize))
		if size <= 0 {
			return
		}
		if s := c.scheduler(); c.link.to != c.host() && s.OneIn(splitOdds) {
			size = 1 + s.Rand.IntN(size)
		}
		c.sendSegment(segment{seq: c.sentSeq, data: unsent[:size]})
		c.sentSeq += int64(size)
	}
}

func (c *stream) receiveSegment(seg segment) {
	needsAck := len(seg.data) > 0 || seg.fin || seg.ackRequested
	switch c.state {
	case closed:
		if needsAck && c.isShutdownComplete() {
			c.sendSegment(segment{}) // the shutdown was clean, and only the last ACK was lost
		} else if needsAck {
			c.sendReset()
		}
		return
	case synSent:
		needsAck = true
		c.markEstablished()
	case synReceived:
		c.markEstablished()
		c.listener.enqueueForAccept(c)
	}
	c.processAck(seg)
	if endSeq := seg.seq + int64(len(seg.data)); seg.seq <= c.receivedSeq && endSeq > c.receivedSeq {
		if c.orphaned {
			c.abort()
			return
		}
		c.receiveBuffer.Write(seg.data[c.receivedSeq-seg.seq:])
		c.receivedSeq = endSeq
	}
	if seg.fin && seg.seq == c.receivedSeq {
		c.finReceived = true
		c.receivedSeq++
	}
	if needsAck {
		c.sendSegment(segment{})
	}
	c.sendPendingData()
	if c.isShutdownComplete() {
		c.terminate(0)
	}
	c.notifyPollers()
}

// isShutdownComplete reports whether c has received a FIN, and its own FIN has been acknowledged.
func (c *stream) isShutdownComplete() bool {
	return c.finReceived && c.finWritten && c.ackedSeq == c.writtenSeq
}

func (c *stream) processAck(seg segment) {
	if seg.ack > c.ackedSeq || c.sentSeq == c.ackedSeq {
		c.lastProgressTime = c.scheduler().Now()
	}
	if seg.ack > c.ackedSeq {
		c.sendBuffer = c.sendBuffer[min(seg.ack-c.ackedSeq, int64(len(c.sendBuffer))):]
		c.ackedSeq, c.sentSeq = seg.ack, max(c.sentSeq, seg.ack)
	}
	c.windowEnd = max(c.windowEnd, seg.windowEnd)
}

func (c *stream) receiveReset() {
	switch {
	case c.state == closed:
	case c.state == synSent:
		c.terminate(syscall.ECONNREFUSED)
	case c.finReceived && !c.finWritten && !c.isUnix:
		c.terminate(syscall.EPIPE)
	default:
		c.terminate(syscall.ECONNRESET)
	}
}

// abort terminates c and sends a reset to its peer.
func (c *stream) abort() {
	if c.state != closed {
		c.host().recordEvent("resets", c.name)
		c.sendReset()
		c.terminate(0)
	}
}

func (c *stream) terminate(err syscall.Errno) {
	h := c.host()
	if err != 0 {
		h.recordEvent("loses", c.name+": "+errorNames[err])
	}
	if c.state == synReceived {
		c.listener.halfOpenCount--
	}
	c.state, c.pendingError, c.sendBuffer = closed, err, nil
	h.streams.Remove(&c.listNode)
	delete(h.outgoingPorts, c.localAddr.Port())
	c.scheduler().StopTimer(&c.retransmitTimer)
	c.notifyPollers()
}

// errorNames replace the errno texts, so that the trace is the same on every OS.
var errorNames = map[syscall.Errno]string{
	syscall.ECONNREFUSED: "refused", syscall.ECONNRESET: "reset", syscall.EPIPE: "reset", syscall.ETIMEDOUT: "timed out",
}

// takePendingError returns c.pendingError and clears it.
func (c *stream) takePendingError() syscall.Errno {
	err := c.pendingError
	c.pendingError = 0
	return err
}

func (c *stream) read(p []byte) (int, error) {
	if c.receiveBuffer.Len() == 0 {
		switch {
		case c.finReceived && !c.isUnix:
			return 0, nil
		case c.pendingError != 0:
			return 0, c.takePendingError()
		case c.finReceived || c.state == closed:
			return 0, nil
		}
		return 0, syscall.EAGAIN
	}
	n, _ := c.receiveBuffer.Read(p)
	c.readByteCount += int64(n)
	transfer := trace.Transfer{FlowID: c.peer.flowID, End: c.readByteCount, Received: true}
	c.host().recordTransfer("reads", c.name, transfer, p[:n], c.inputDecoder.Decode(p[:n]))
	if c.isUnix {
		c.peer.notifyPollers()
	} else if c.state == established && c.needsWindowUpdate() {
		c.sendSegment(segment{})
	}
	return n, nil
}

// needsWindowUpdate reports whether the receive window has at least doubled since it was
// advertised, and has grown by at least an eighth of receiveBufferSize.
func (c *stream) needsWindowUpdate() bool {
	growth := c.receiveWindowEnd() - c.advertisedWindowEnd
	return growth >= max(c.advertisedWindowEnd-c.receivedSeq, int64(c.receiveBufferSize/8))
}

// queuedBytes returns the number of bytes in the send buffer.
func (c *stream) queuedBytes() int {
	if c.isUnix {
		return c.peer.receiveBuffer.Len()
	}
	return len(c.sendBuffer)
}

func (c *stream) write(parts ...[]byte) (int, error) {
	switch {
	case c.pendingError != 0 && !c.isUnix:
		return 0, c.takePendingError()
	case c.state == closed || c.finWritten || c.isUnix && c.peer.orphaned:
		return 0, syscall.EPIPE
	case c.state == synSent || c.queuedBytes() >= c.sendBufferSize:
		return 0, syscall.EAGAIN
	}
	oldLength, freeSpace := len(c.sendBuffer), c.sendBufferSize-c.queuedBytes()
	for _, part := range parts {
		part = part[:min(len(part), freeSpace)]
		c.sendBuffer = append(c.sendBuffer, part...)
		freeSpace -= len(part)
	}
	accepted := c.sendBuffer[oldLength:]
	transfer := trace.Transfer{FlowID: c.flowID, End: c.writtenSeq + int64(len(accepted)), Peer: c.link.to.Name}
	c.host().recordTransfer("writes", c.name, transfer, accepted, c.outputDecoder.Decode(accepted))
	c.commitOutput(int64(len(accepted)))
	return len(accepted), nil
}

// commitOutput advances c.writtenSeq by n, for data or a FIN, and sends what it can.
func (c *stream) commitOutput(n int64) {
	wasIdle := c.ackedSeq == c.writtenSeq
	c.writtenSeq += n
	if wasIdle && c.retransmitTimer.Pending() {
		c.scheduler().SetTimer(&c.retransmitTimer, initialRetransmitTimeout)
	}
	c.sendPendingData()
}

func (c *stream) closeWrite() {
	if !c.finWritten {
		c.finWritten = true
		c.commitOutput(1)
		c.notifyPollers()
	}
}

// close detaches c from its closed socket. The stream remains until its output is delivered.
func (c *stream) close() {
	c.socket, c.orphaned = nil, true
	if c.receiveBuffer.Len() > 0 || c.resetOnClose && !c.isUnix || c.state == synSent {
		c.abort()
	} else if c.state == established {
		c.closeWrite()
	}
	if c.isUnix {
		c.peer.notifyPollers()
	}
	if c.isUnix && c.receiveBuffer.Len() > 0 && c.peer.state == closed {
		c.peer.pendingError = syscall.ECONNRESET // even if both ends have half-closed
	}
}

func (c *stream) readiness() (ready sys.Events) {
	if c.receiveBuffer.Len() > 0 || c.finReceived || c.state == closed {
		ready |= sys.Readable
	}
	// As on Linux, a third of the buffer must be free.
	if c.state == closed || c.finWritten || c.state == established && c.queuedBytes() <= c.sendBufferSize/3*2 {
		ready |= sys.Writable
	}
	return ready
}
