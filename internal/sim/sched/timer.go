package sched

import (
	"container/heap"
	"math"
	"time"
)

// Timers with the same deadline fire in ascending priority value, and then in the order in which
// they were set. Network timers have firstPriority, goroutines have random priorities, and the
// test has lastPriority.
const (
	firstPriority = 0
	lastPriority  = math.MaxUint64
)

// A Timer calls Fire, which must not block, at a simulated time.
type Timer struct {
	Fire func()

	deadline  time.Duration
	priority  uint64
	sequence  uint64
	heapIndex int // 1-based; zero if the Timer is not set
}

// Pending reports whether t is set.
func (t *Timer) Pending() bool { return t.heapIndex > 0 }

// SetTimer makes t fire after d. It replaces any earlier deadline of t.
func (s *Scheduler) SetTimer(t *Timer, d time.Duration) { s.setTimerWithPriority(t, d, firstPriority) }

// StopTimer cancels t, if it is pending.
func (s *Scheduler) StopTimer(t *Timer) {
	if t.Pending() {
		heap.Remove(&s.timers, t.heapIndex-1)
	}
}

func (s *Scheduler) setTimerWithRandomPriority(t *Timer, d time.Duration) {
	s.setTimerWithPriority(t, d, 1+s.Rand.Uint64N(lastPriority-1))
}

func (s *Scheduler) setTimerWithPriority(t *Timer, d time.Duration, priority uint64) {
	now := s.Now()
	t.deadline, t.priority, t.sequence = now+min(max(d, 0), math.MaxInt64-now), priority, s.nextSequence()
	if t.Pending() {
		heap.Fix(&s.timers, t.heapIndex-1)
	} else {
		heap.Push(&s.timers, t)
	}
	s.interruptSleep()
}

type timerHeap []*Timer

func (h timerHeap) Len() int { return len(h) }

func (h timerHeap) Less(i, j int) bool {
	a, b := h[i], h[j]
	switch {
	case a.deadline != b.deadline:
		return a.deadline < b.deadline
	case a.priority != b.priority:
		return a.priority < b.priority
	}
	return a.sequence < b.sequence
}

func (h timerHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].heapIndex, h[j].heapIndex = i+1, j+1
}

func (h *timerHeap) Push(x any) {
	t := x.(*Timer)
	*h = append(*h, t)
	t.heapIndex = len(*h)
}

func (h *timerHeap) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last], t.heapIndex = nil, 0
	*h = (*h)[:last]
	return t
}
