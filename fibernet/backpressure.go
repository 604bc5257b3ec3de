package fibernet

// Backpressure.
//
// TryQueue fails at the high-water mark. A writer that can wait is stopped at its allowance,
// which falls from that mark to minAllowance as the server's other connections use more of the
// buffer limit. So slow readers make their writers wait long before the limit would evict them.
const (
	minAllowance = 16 << 10
	// maxUncheckedSize is the size of the largest message that TryQueue accepts above the buffer
	// limit while the peer keeps up. The kernel usually accepts it within the turn.
	maxUncheckedSize = 128 << 10
)

// A pressureRange is the usage, in 64ths of the buffer limit, over which an allowance falls.
type pressureRange struct{ start, end int64 }

var (
	earlyPressure = pressureRange{1, 2}
	// latePressure is for the small writes of IsCongested, which are expected not to wait.
	latePressure = pressureRange{32, 56}
)

// allowance returns how many bytes a writer that can wait may leave queued.
func (c *Conn) allowance(r pressureRange) int {
	highWater, s := c.sock.limits().highWater, c.server()
	if s == nil || highWater <= minAllowance {
		return highWater
	}
	// A buffer's capacity is up to twice its length, so this excludes c's own output.
	used := s.account.limiter.usedBytes.Load() - 2*int64(c.out.queuedBytes)
	unit := s.account.limiter.limitBytes.Load() / 64
	switch start, end := r.start*unit, r.end*unit; {
	case used <= start:
		return highWater
	case used >= end:
		return minAllowance
	default:
		return max(int(float64(highWater)*(float64(end-used)/float64(end-start))), minAllowance)
	}
}

// IsCongested reports whether a writer that can wait should call Write or Flush, rather than
// queue n more bytes, because c's server is short of buffer memory. For n below 16 KiB that
// requires over half of the buffer limit to be in use, and a peer that is not keeping up. It
// never waits. Call it on the loop. It is for protocol packages that use TryQueue.
func (c *Conn) IsCongested(n int) bool {
	return c.out.queuedBytes+n > minAllowance && c.exceedsAllowance(n)
}

func (c *Conn) exceedsAllowance(n int) bool {
	pressure := earlyPressure
	if n < minAllowance {
		pressure = latePressure
	}
	allowance := c.allowance(pressure)
	if allowance == c.sock.limits().highWater || c.out.queuedBytes+n <= allowance {
		return false
	}
	c.flush()
	return c.out.queuedBytes+n > allowance
}

func (c *Conn) aboveHighWater() bool { return c.out.queuedBytes > c.sock.limits().highWater }

// mayExceedAllowance is a quick test that is true whenever Queue has to wait.
func (c *Conn) mayExceedAllowance() bool {
	return c.out.queuedBytes > min(c.sock.limits().highWater, minAllowance)
}

// waitForAllowance waits for the queue to shrink if it exceeds the allowance.
func (c *Conn) waitForAllowance() (err error) {
	if c.out.queuedBytes <= c.allowance(earlyPressure) {
		return nil
	}
	c.flush()
	for err == nil && !c.canResumeWriters() {
		c.sock.ensureOptional().hasBlockedQueueCall = true
		err = c.sock.waitForStateChange(dirWrite)
	}
	if err == nil {
		err = c.sock.firstError(dirWrite)
	}
	return err
}

// canResumeWriters reports whether a blocked Queue call may return. With a reduced allowance
// most of the queue must have been sent, so that the next message does not double its buffer.
func (c *Conn) canResumeWriters() bool {
	threshold := c.allowance(earlyPressure)
	if threshold < c.sock.limits().highWater {
		threshold /= 4
	}
	return c.out.queuedBytes <= threshold
}

func (c *Conn) wakeBlockedQueueCalls() {
	if x := c.sock.optional; x != nil && x.hasBlockedQueueCall && c.canResumeWriters() {
		x.hasBlockedQueueCall = false
		c.sock.wakeWaiters(dirWrite)
	}
}

// mayBeFull is a quick test that is true whenever isFull is.
func (c *Conn) mayBeFull(n int) bool {
	return c.out.stalled || c.out.queuedBytes+n > min(c.sock.limits().highWater, maxUncheckedSize)
}

// isFull reports whether TryQueue must reject a message of n bytes. A message that fits in the
// smallest buffer, such as a protocol's close frame, is exempt from the buffer limit.
func (c *Conn) isFull(n int) bool {
	if c.wouldExceedHighWater(n) {
		c.flush() // the queue may be full only because the end-of-turn flush has not run yet
		if c.wouldExceedHighWater(n) {
			return true
		}
	}
	s := c.server()
	return s != nil && n > minBufferSize && (c.out.stalled || n > maxUncheckedSize) && s.account.limiter.isExceeded()
}

// wouldExceedHighWater reports whether n more bytes would raise the queue above its high-water
// mark. One message that is larger than the mark is not counted.
func (c *Conn) wouldExceedHighWater(n int) bool {
	highWater := c.sock.limits().highWater
	if n > highWater {
		return c.aboveHighWater()
	}
	excess := c.out.queuedBytes + n - highWater
	if excess <= 0 {
		return false
	}
	precedingBytes := 0
	for b := range c.out.buffers.All {
		if b.oversize && b.len() >= excess {
			return false
		}
		if !b.borrowed {
			precedingBytes += b.len()
		}
		if precedingBytes > highWater {
			break
		}
	}
	return true
}

// SetHighWater sets how many bytes may be queued before Queue waits and TryQueue returns
// ErrFull, 1 MiB by default. It panics unless n is positive.
func (c *Conn) SetHighWater(n int) {
	panicIfNotPositive("SetHighWater", n)
	c.sock.mustDoOnLoop(func() {
		c.sock.ensureOptional().highWater = n
		c.wakeBlockedQueueCalls()
	})
}
