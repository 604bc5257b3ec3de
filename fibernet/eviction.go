package fibernet

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/bartender/bartender"
)

// Eviction.
//
// While a server exceeds its buffer limit, one fiber aborts connections, least recent progress
// first. A peer that is reading its output is exempt: above the limit, Queue waits and TryQueue
// fails, so that output shrinks by itself. Such peers are evicted only above 5/4 of the limit,
// and those whose writer is blocked in Queue are neither counted towards that nor evicted.
const (
	// evictionCallTimeout is how long an eviction waits for an unresponsive core.
	evictionCallTimeout = 100 * time.Millisecond
	// activeReaderTimeout is how long after it last accepted output a peer counts as reading.
	activeReaderTimeout = 2 * time.Second
	// While only exempt connections remain, usage is polled every evictionPollInterval. They are
	// scanned again after maxEvictionPolls, or once usage has grown by 1/8 of the limit.
	evictionPollInterval = 10 * time.Millisecond
	maxEvictionPolls     = 25
)

func (s *server) startEviction() {
	limiter := s.account.limiter
	alreadyEvicting := limiter.evicting.Swap(true)
	if alreadyEvicting {
		return
	}
	s.loop.GoPriority(bartender.High, func() {
		defer limiter.evicting.Store(false)
		for more := true; more && limiter.isExceeded(); {
			abortedCount, hasExemptConns := s.evictConns()
			more = abortedCount > 0 || hasExemptConns && s.waitForNextScan() == nil
		}
	}).SetName("fibernet buffer limit")
}

func (s *server) waitForNextScan() (err error) {
	limiter := s.account.limiter
	threshold := limiter.usedBytes.Load() + limiter.limitBytes.Load()/8
	for i := 0; i < maxEvictionPolls && err == nil && limiter.isExceeded() && limiter.usedBytes.Load() <= threshold; i++ {
		err = s.loop.Sleep(evictionPollInterval)
	}
	return err
}

// An evictionCandidate is a snapshot, taken on its core, of a connection that uses buffer
// memory.
type evictionCandidate struct {
	server          *server
	conn            *Conn
	byteCount       int64
	stallDuration   time.Duration
	isReading       bool // most of byteCount is output, which the peer is accepting
	isWriterBlocked bool
}

// evictConns aborts connections until usage is at most 7/8 of limitBytes, or the next one is
// exempt.
func (s *server) evictConns() (abortedCount int, hasExemptConns bool) {
	limiter := s.account.limiter
	limiter.mu.Lock()
	servers := slices.Clone(limiter.servers)
	limiter.mu.Unlock()
	var candidates []evictionCandidate
	for _, core := range servers {
		s.callOnCore(core, func() { candidates = core.appendEvictionCandidates(candidates) })
	}
	limit := limiter.limitBytes.Load()
	victims, hasExemptConns := selectVictims(candidates, limit)
	if len(victims) == 0 {
		return 0, hasExemptConns
	}
	cause := fmt.Errorf("%w: used=%d bytes, limit=%d bytes (Listener.SetBufferLimit)", ErrBufferLimit, limiter.usedBytes.Load(), limit)
	for _, core := range servers {
		s.callOnCore(core, func() {
			for _, v := range victims {
				if v.server == core {
					v.conn.abort(cause)
					abortedCount++
				}
			}
		})
	}
	if now := s.loop.Now(); abortedCount > 0 && now.Sub(s.account.lastLogTime) >= time.Second {
		s.account.lastLogTime = now
		s.loop.Logger().Warn("fibernet: aborted stalled connections to enforce the buffer limit",
			"addr", s.listener.Addr(), "count", abortedCount, "error", cause)
	}
	return abortedCount, hasExemptConns
}

// callOnCore runs fn on core's loop. It skips fn if that loop is closed or does not
// respond within evictionCallTimeout.
func (s *server) callOnCore(core *server, fn func()) {
	_ = s.loop.Timeout(evictionCallTimeout, func() error {
		return s.loop.CallOn(core.loop, func() error {
			fn()
			return nil
		})
	})
}

func (s *server) appendEvictionCandidates(candidates []evictionCandidate) []evictionCandidate {
	var conns []*Conn // a write can move a Conn to another list
	for state := range s.conns {
		conns = slices.AppendSeq(conns, s.conns[state].All)
	}
	now := s.progressTime()
	for _, c := range conns {
		c.retryStalledWrite()
		c.updateMemoryUsage()
		u := c.lifecycle.usage
		if u.blockCount == 0 {
			continue
		}
		stallDuration := time.Duration(max(int32(now-u.lastProgress), 0)) * time.Millisecond
		candidates = append(candidates, evictionCandidate{
			server: s, conn: c, byteCount: int64(u.blockCount)*minBufferSize + c.out.sharedMemory(), stallDuration: stallDuration,
			isReading:       c.pendingBytes() > c.inputMemory() && !c.isHandshaking() && stallDuration < activeReaderTimeout,
			isWriterBlocked: c.sock.optional != nil && c.sock.optional.hasBlockedQueueCall,
		})
	}
	return candidates
}

// selectVictims returns the candidates to abort, least recent progress first. It skips
// those below half the mean size, because aborting them would free little memory.
func selectVictims(candidates []evictionCandidate, limit int64) (victims []evictionCandidate, hasExemptConns bool) {
	var total, blockedBytes int64
	for _, candidate := range candidates {
		total += candidate.byteCount
		if candidate.isReading && candidate.isWriterBlocked {
			blockedBytes += candidate.byteCount
		}
	}
	if total <= limit-limit/16 {
		return nil, false // usedBytes was stale
	}
	minVictimBytes, isFarAboveLimit := total/int64(2*len(candidates)), total-blockedBytes-limit > limit/4
	if isFarAboveLimit {
		total -= blockedBytes
	}
	slices.SortStableFunc(candidates, func(a, b evictionCandidate) int {
		return cmp.Or(cmp.Compare(b.stallDuration, a.stallDuration), cmp.Compare(b.byteCount, a.byteCount))
	})
	for _, candidate := range candidates {
		switch {
		case total <= limit-limit/8:
			return victims, blockedBytes > 0
		case candidate.byteCount < minVictimBytes:
		case candidate.isReading && !isFarAboveLimit:
			return victims, true // the remaining candidates have made more recent progress
		case candidate.isReading && candidate.isWriterBlocked:
			hasExemptConns = true
		default:
			victims = append(victims, candidate)
			total -= candidate.byteCount
		}
	}
	return victims, hasExemptConns
}
