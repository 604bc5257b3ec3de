package sys

import (
	"sync"
	"syscall"
	"unsafe"

	"github.com/bartender/bartender/internal/race"
	"golang.org/x/sys/unix"
)

// maxGSOBytes is the maximum size of a message for UDP generic segmentation offload (GSO). It
// equals the maximum UDP payload over IPv4.
const maxGSOBytes = 65507

// An mmsgHeader is a struct mmsghdr.
type mmsgHeader struct {
	header unix.Msghdr
	size   uint32
}

// A segmentOption is a UDP_SEGMENT control message, which makes the kernel split a message
// into datagrams of segmentSize bytes.
type segmentOption struct {
	header      unix.Cmsghdr
	segmentSize uint16
}

// batchBuffers contains the arguments of sendmmsg and recvmmsg. It is pooled because it is too
// large for a fiber's stack.
type batchBuffers struct {
	messages [MaxBatch]mmsgHeader
	vectors  [MaxBatch]unix.Iovec
	addrs    [MaxBatch]rawSockaddr
	options  [MaxBatch]segmentOption
}

var batchBufferPool = sync.Pool{New: func() any { return new(batchBuffers) }}

func (r *batchBuffers) release(usedCount int) {
	clear(r.vectors[:usedCount])
	batchBufferPool.Put(r)
}

// initMessageHeader points the header of r.messages[index] at vectorCount vectors, starting at
// firstVector, and returns that header.
func (r *batchBuffers) initMessageHeader(index, firstVector, vectorCount int) *unix.Msghdr {
	header := &r.messages[index].header
	*header = unix.Msghdr{
		Name: (*byte)(unsafe.Pointer(&r.addrs[index])), Namelen: unix.SizeofSockaddrInet6,
		Iov: &r.vectors[firstVector],
	}
	header.SetIovlen(vectorCount)
	return header
}

func (r *batchBuffers) invokeSyscall(trap uintptr, fd, messageCount, flags int) (int, error) {
	return convertSyscallResult(syscall.RawSyscall6(trap, uintptr(fd), uintptr(unsafe.Pointer(&r.messages)), uintptr(messageCount), uintptr(flags), 0, 0))
}

func newIovec(p []byte) unix.Iovec {
	v := unix.Iovec{Base: unsafe.SliceData(p)}
	v.SetLen(len(p))
	return v
}

// RecvBatch implements Kernel.
func (*System) RecvBatch(fd int, batch []Datagram) (int, error) {
	batch = batch[:min(len(batch), MaxBatch)]
	r := batchBufferPool.Get().(*batchBuffers)
	defer r.release(len(batch))
	for i, d := range batch {
		r.vectors[i] = newIovec(d.Data[:cap(d.Data)])
		r.addrs[i].family = unix.AF_UNSPEC
		r.initMessageHeader(i, i, 1)
	}
	n, err := r.invokeSyscall(unix.SYS_RECVMMSG, fd, len(batch), unix.MSG_DONTWAIT)
	for i, d := range batch[:n] {
		batch[i] = Datagram{d.Data[:r.messages[i].size], r.addrs[i].addrPort()}
		race.AnnotateReceive(fd, batch[i].Data)
	}
	return n, err
}

// SendBatch implements Kernel.
func (*System) SendBatch(fd, family int, batch []Datagram) (int, error) {
	batch = batch[:min(len(batch), MaxBatch)]
	useGSO := supportsGSO()
	n, err := sendMessages(fd, family, batch, useGSO)
	if useGSO && (err == unix.EINVAL || err == unix.EMSGSIZE || err == unix.EIO) {
		// The route does not support GSO, or not with this segment size.
		return sendMessages(fd, family, batch, false)
	}
	return n, err
}

// sendMessages sends batch and returns the number of datagrams sent. If useGSO is true,
// consecutive datagrams of equal size and address are sent as one message, which traverses
// most of the network stack only once.
func sendMessages(fd, family int, batch []Datagram, useGSO bool) (sent int, err error) {
	r := batchBufferPool.Get().(*batchBuffers)
	defer r.release(len(batch))
	for i, d := range batch {
		r.vectors[i] = newIovec(d.Data)
		race.AnnotateSend(d.Data)
	}
	messageCount := 0
	for i := 0; i < len(batch); messageCount++ {
		segmentCount := 1
		if useGSO {
			segmentCount = countGSOSegments(batch[i:])
		}
		header := r.initMessageHeader(messageCount, i, segmentCount)
		if batch[i].Addr.IsValid() {
			r.addrs[messageCount] = newRawSockaddr(batch[i].Addr, family)
		} else {
			header.Name, header.Namelen = nil, 0
		}
		if segmentCount > 1 {
			r.options[messageCount].attachToHeader(header, len(batch[i].Data))
		}
		i += segmentCount
	}
	n, err := r.invokeSyscall(unix.SYS_SENDMMSG, fd, messageCount, sendFlags())
	for _, m := range r.messages[:n] {
		sent += int(m.header.Iovlen)
	}
	return sent, err
}

// countGSOSegments returns the number of leading datagrams in batch that have the same address
// and size, and that total at most maxGSOBytes. The minimum is 1.
func countGSOSegments(batch []Datagram) int {
	first, n := batch[0], 1
	size := len(first.Data)
	for size > 0 && n < len(batch) && (n+1)*size <= maxGSOBytes && len(batch[n].Data) == size && batch[n].Addr == first.Addr {
		n++
	}
	return n
}

func (o *segmentOption) attachToHeader(header *unix.Msghdr, size int) {
	*o = segmentOption{unix.Cmsghdr{Level: unix.SOL_UDP, Type: unix.UDP_SEGMENT}, uint16(size)}
	o.header.SetLen(unix.CmsgLen(2))
	header.Control = (*byte)(unsafe.Pointer(o))
	header.SetControllen(unix.CmsgSpace(2))
}

// supportsGSO reports whether the kernel supports UDP_SEGMENT. Linux before 4.18 ignores the
// control message, and would send all segments as one datagram.
var supportsGSO = sync.OnceValue(func() bool {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	_, err = unix.GetsockoptInt(fd, unix.SOL_UDP, unix.UDP_SEGMENT)
	return err == nil && !OnGVisor
})
