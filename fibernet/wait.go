package fibernet

import (
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/list"
	"golang.org/x/sys/unix"
)

// A direction is reading (or accepting) or writing.
type direction uint8

const (
	dirRead direction = iota
	dirWrite
)

func (d direction) event() bartender.Event { return bartender.Readable << d }

// callFlags records every condition of a socket that can delay or fail a call in one
// direction before its system call. Fast paths test only that no flag is set.
type callFlags uint8

const (
	// flagLocked means that a call is in progress. Such calls run one at a time, and
	// only the owner of the lock waits for the descriptor.
	flagLocked   callFlags = 1 << iota
	flagPolling            // the owner of the lock is in FD.Wait
	flagDeadline           // waitQueue.deadline is set
	flagClosed             // closed for callers; the descriptor may still linger
)

func (s *socket) isLocked(d direction) bool  { return s.flags[d]&flagLocked != 0 }
func (s *socket) isPolling(d direction) bool { return s.flags[d]&flagPolling != 0 }
func (s *socket) isClosed() bool             { return s.flags[dirRead]&flagClosed != 0 }

// A waitQueue has the deadline and the blocked callers of one direction.
type waitQueue struct {
	deadline    time.Time
	alarm       bartender.Alarm // fires at deadline; set while waiterCount > 0
	onDeadline  func()          // the function of alarm, allocated once
	waiterCount int             // callers in lockCond, stateWaiters or FD.Wait
	lockCond    *bartender.Cond // signaled by unlock; nil until the lock is first contended
	// stateWaiters are the callers of waitForStateChange. This is not a Cond, because
	// outputQueue.popSent must wake one specific writer through its Waker.
	stateWaiters list.List[bartender.Waker]
}

// waitQueue returns nil if the socket's wait queues are not allocated yet.
func (s *socket) waitQueue(d direction) *waitQueue {
	if s.optional == nil || s.optional.waitQueues == nil {
		return nil
	}
	return &s.optional.waitQueues[d]
}

func (s *socket) ensureWaitQueue(d direction) *waitQueue {
	if s.waitQueue(d) == nil {
		s.ensureOptional().waitQueues = new([2]waitQueue)
	}
	return s.waitQueue(d)
}

// beginCall starts a call that can wait: it runs a checkpoint, and then checkUsable.
func (s *socket) beginCall(d direction) error {
	if err := s.fd.Checkpoint(); err != nil {
		return err
	}
	return s.checkUsable(d)
}

// canUseFastPath reports whether beginCall and lock would return nil at once. It counts
// the call against the fiber's budget, as they do, and unlike them it is inlined.
func (s *socket) canUseFastPath(d direction) bool { return s.flags[d] == 0 && s.fd.SkipCheckpoint() }

// checkUsable returns the error of a call in direction d if s is closed or the deadline has passed.
func (s *socket) checkUsable(d direction) error {
	if s.flags[d]&(flagClosed|flagDeadline) == 0 {
		return nil
	}
	return s.checkUsableSlow(d)
}

func (s *socket) checkUsableSlow(d direction) error {
	switch {
	case s.isClosed():
		return s.closedErr()
	case s.isPastDeadline(d):
		return bartender.ErrTimeout
	}
	return nil
}

func (s *socket) deadline(d direction) time.Time {
	if q := s.waitQueue(d); q != nil {
		return q.deadline
	}
	return time.Time{}
}

func (s *socket) isPastDeadline(d direction) bool {
	return s.flags[d]&flagDeadline != 0 && !s.loop().Now().Before(s.deadline(d))
}

// lock is beginCall for calls that run one at a time in direction d. If it returns nil,
// the caller must call unlock.
func (s *socket) lock(d direction) error {
	err := s.beginCall(d)
	for err == nil && s.isLocked(d) {
		err = s.waitForUnlock(d)
	}
	if err == nil {
		s.flags[d] |= flagLocked
	}
	return err
}

func (s *socket) waitForUnlock(d direction) error {
	q := s.ensureWaitQueue(d)
	if q.lockCond == nil {
		q.lockCond = bartender.NewCond(s.loop())
	}
	return s.park(d, q.lockCond.Wait)
}

func (s *socket) unlock(d direction) {
	s.flags[d] &^= flagLocked
	if s.optional != nil {
		s.wakeNextLockWaiter(d)
	}
}

// wakeNextLockWaiter wakes the first caller that is still waiting for the lock.
func (s *socket) wakeNextLockWaiter(d direction) {
	if q := s.waitQueue(d); q != nil && q.lockCond != nil {
		q.lockCond.Signal()
	}
	if d == dirRead {
		s.armHangUp()
	}
}

// waitIfAgain drives the retry loop around a non-blocking system call that returned err.
// If err is EAGAIN it calls wait, and reports whether to retry. Otherwise it returns err.
func (s *socket) waitIfAgain(d direction, err error) (retry bool, _ error) {
	if err != unix.EAGAIN {
		return false, err
	}
	err = s.wait(d)
	return err == nil, err
}

// wait blocks until the descriptor may be ready in direction d. The caller has the lock
// for d, has just got EAGAIN, and retries its system call after nil.
func (s *socket) wait(d direction) error {
	if err := s.checkUsable(d); err != nil {
		return err // checked after the system call, so that its result takes precedence over the deadline
	}
	if s.optional != nil && d == dirRead {
		s.disarmHangUp()
	}
	queue := s.addWaiter(d)
	s.flags[d] |= flagPolling
	err := s.fd.Wait(d.event())
	s.flags[d] &^= flagPolling
	s.removeWaiter(queue)
	if d == dirRead {
		if err == bartender.ErrNotInFiber && s.inputState == inputLikelyEmpty {
			err = nil // a callback cannot wait, but can retry to confirm EAGAIN
		}
		s.expectInput()
	}
	if s.isClosed() {
		return s.closedErr()
	}
	return err
}

// waitForStateChange blocks until wakeWaiters is called or the fiber's Waker is used.
// After nil the caller rechecks its condition.
func (s *socket) waitForStateChange(d direction) error {
	waiters := &s.ensureWaitQueue(d).stateWaiters
	link := &list.Link[bartender.Waker]{Value: s.loop().Waker()}
	waiters.Push(link)
	err := s.park(d, s.loop().Park)
	waiters.Remove(link)
	return err
}

// park calls wait with the alarm for the deadline of direction d set.
func (s *socket) park(d direction, wait func() error) error {
	if err := s.checkUsable(d); err != nil {
		return err
	}
	queue := s.addWaiter(d)
	err := wait()
	s.removeWaiter(queue)
	if s.isClosed() {
		return s.closedErr()
	}
	return err
}

// sleep is waitForStateChange that returns nil after d at the latest.
func (s *socket) sleep(dir direction, d time.Duration) error {
	alarm := s.loop().After(d, func() { s.wakeWaiters(dir) })
	defer s.loop().DeleteAlarm(alarm)
	return s.waitForStateChange(dir)
}

// addWaiter increments waiterCount, and returns nil if the wait queues are not allocated.
// If a deadline is set later, setDeadline wakes the waiter, which then calls addWaiter
// again.
func (s *socket) addWaiter(d direction) *waitQueue {
	q := s.waitQueue(d)
	if q == nil {
		return nil
	}
	q.waiterCount++
	if q.waiterCount == 1 {
		s.setDeadlineAlarm(d)
	}
	return q
}

func (s *socket) removeWaiter(q *waitQueue) {
	if q == nil {
		return
	}
	q.waiterCount--
	if q.waiterCount == 0 && !q.deadline.IsZero() {
		s.loop().DeleteAlarm(q.alarm)
	}
}

func (s *socket) setDeadlineAlarm(d direction) {
	q := s.waitQueue(d)
	if q.deadline.IsZero() {
		return
	}
	if q.onDeadline == nil {
		q.onDeadline = func() { s.wakeWaiters(d) }
	}
	q.alarm = s.loop().Alarm(q.deadline, q.onDeadline)
}

// setDeadlines sets the deadline of the directions from first to last. Call it on the
// loop.
func (s *socket) setDeadlines(t time.Time, first, last direction) error {
	if s.isClosed() {
		return s.closedErr()
	}
	for d := first; d <= last; d++ {
		if s.waitQueue(d) != nil || !t.IsZero() {
			s.setDeadline(d, t)
		}
	}
	return nil
}

func (s *socket) setDeadline(d direction, t time.Time) {
	q := s.ensureWaitQueue(d)
	q.deadline = t
	s.flags[d] &^= flagDeadline
	if !t.IsZero() {
		s.flags[d] |= flagDeadline
	}
	if q.waiterCount > 0 {
		s.loop().DeleteAlarm(q.alarm)
		s.setDeadlineAlarm(d)
	}
	s.interruptPoll(d)
}

// wakeWaiters wakes every blocked caller in direction d, to recheck its condition.
func (s *socket) wakeWaiters(d direction) {
	s.interruptPoll(d)
	q := s.waitQueue(d)
	if q == nil {
		return
	}
	if q.lockCond != nil {
		q.lockCond.Broadcast()
	}
	for link := q.stateWaiters.Front(); link != nil; link = q.stateWaiters.Front() {
		q.stateWaiters.Remove(link)
		link.Value.Wake()
	}
}

func (s *socket) interruptPoll(d direction) {
	if s.isPolling(d) {
		s.fd.Interrupt(d.event())
	}
}
