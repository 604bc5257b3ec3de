package fibernet

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	defaultBufferLimit = 1 << 30
	// A core adds its unpublishedBytes to the shared total once they exceed
	// limitBytes/publishThresholdDivisor.
	publishThresholdDivisor = 4096
)

// A memoryLimiter limits the total buffer memory of a server's connections, on all its
// cores.
type memoryLimiter struct {
	limitBytes atomic.Int64
	usedBytes  atomic.Int64
	evicting   atomic.Bool

	mu      sync.Mutex
	servers []*server // one for each core
}

// A memoryAccount is the per-core state of a memoryLimiter.
type memoryAccount struct {
	limiter          *memoryLimiter
	unpublishedBytes int64
	lastLogTime      time.Time
	copies           map[copyKey]*sharedBlock // the queued messages that exceed a high-water mark
}

// memoryUsage is what a memoryAccount has recorded for one connection.
type memoryUsage struct {
	blockCount   uint32 // in units of minBufferSize, as of the last updateMemoryUsage
	lastProgress uint32 // a value of server.progressTime
}

func newMemoryLimiter() *memoryLimiter {
	limiter := new(memoryLimiter)
	limiter.limitBytes.Store(defaultBufferLimit)
	return limiter
}

func (limiter *memoryLimiter) isExceeded() bool {
	return limiter.usedBytes.Load() > limiter.limitBytes.Load()
}

// progressTime returns the time in milliseconds. Only differences are used, so it may wrap.
func (s *server) progressTime() uint32 { return uint32(s.loop.Now().Sub(idleEpoch).Milliseconds()) }

func (limiter *memoryLimiter) addServer(s *server) {
	limiter.mu.Lock()
	defer limiter.mu.Unlock()
	limiter.servers = append(limiter.servers, s)
	s.account.limiter = limiter
}

// SetBufferLimit sets the total memory, in bytes, that the connections of Serve or
// ServeRequests may use for input, queued output and TLS handshakes. The default is 1 GiB.
// Under ServeCores one limit covers all cores. Once 1/64 of it is in use, Queue waits
// before the high-water mark. When it is exceeded, TryQueue returns ErrFull, and the
// connections with large buffers that have gone longest without progress are aborted with
// ErrBufferLimit, which is logged. It panics unless n is positive.
func (l *Listener) SetBufferLimit(n int) {
	panicIfNotPositive("SetBufferLimit", n)
	l.limiter.limitBytes.Store(int64(n))
}

// SetHeld counts n bytes of c's input that the caller stores outside c, such as the
// fragments of an incomplete message, against the server's buffer limit. n replaces the
// previous value, and counts until c is closed. It is for protocol packages.
func (c *Conn) SetHeld(n int) {
	if !c.sock.onLoop() {
		c.sock.mustDoOnLoop(func() { c.SetHeld(n) })
		return
	}
	c.sock.ensureOptional().externalBytes = max(n, 0)
	c.updateMemoryUsage()
}

func (c *Conn) inputMemory() int {
	if x := c.sock.optional; x != nil && !c.sock.isClosed() {
		return c.in.buf.capacity() + x.externalBytes
	}
	return c.in.buf.capacity()
}

// totalMemory returns the size in bytes of c's input, output and TLS buffers.
func (c *Conn) totalMemory() int {
	n := c.inputMemory() + c.out.memory()
	if t := c.tls(); t != nil && c.sock.fd.Number() >= 0 {
		n += t.memory()
	}
	return n
}

// updateMemoryUsage records totalMemory in the server's memoryAccount. It is called
// wherever c may retain its buffers for long: before a wait, on becoming idle, and after a
// flush.
func (c *Conn) updateMemoryUsage() {
	s, u := c.server(), &c.lifecycle.usage
	if s == nil {
		return
	}
	blocks := uint32((c.totalMemory() + minBufferSize - 1) / minBufferSize)
	if blocks == u.blockCount {
		return
	}
	if u.blockCount == 0 {
		u.lastProgress = s.progressTime()
	}
	deltaBytes := (int64(blocks) - int64(u.blockCount)) * minBufferSize
	u.blockCount = blocks
	s.addMemoryUsage(deltaBytes)
}

// recordProgress records that bytes were transferred in direction d.
func (c *Conn) recordProgress(d direction) {
	if c.lifecycle.usage.blockCount > 0 || c.sock.optional != nil {
		c.updateProgressTimes(d)
	}
}

func (c *Conn) updateProgressTimes(d direction) {
	if timer := c.activeProgressTimer(); timer != nil && d == dirWrite {
		timer.lastProgress = c.sock.loop().Now()
	}
	// Only progress in the direction with more buffered bytes counts. Otherwise a peer that
	// never reads could avoid eviction by sending a byte periodically.
	bufferedBytes := [...]int{dirRead: c.inputMemory(), dirWrite: max(c.out.memory(), c.out.queuedBytes)}
	if s := c.server(); s != nil && c.lifecycle.usage.blockCount > 0 && bufferedBytes[d] >= bufferedBytes[1-d] {
		c.lifecycle.usage.lastProgress = s.progressTime()
	}
}

func (s *server) addMemoryUsage(deltaBytes int64) {
	a := &s.account
	limiter := a.limiter
	a.unpublishedBytes += deltaBytes
	if max(a.unpublishedBytes, -a.unpublishedBytes) > limiter.limitBytes.Load()/publishThresholdDivisor {
		s.publishMemoryUsage(a.unpublishedBytes)
		a.unpublishedBytes = 0
	}
}

// publishMemoryUsage adds deltaBytes to the total of all cores.
func (s *server) publishMemoryUsage(deltaBytes int64) {
	limiter := s.account.limiter
	used := limiter.usedBytes.Add(deltaBytes)
	if deltaBytes > 0 && used > limiter.limitBytes.Load() && !limiter.evicting.Load() {
		s.startEviction()
	}
}
