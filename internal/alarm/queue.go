package alarm

import (
	"math/bits"
	"slices"
	"time"

	"github.com/bartender/bartender/internal/list"
)

type entry struct {
	when time.Duration
	ID
}

// precedes returns 1 if a fires before b, and 0 otherwise. It is branch-free, because the
// processor cannot predict which child of a heap node is the earliest.
func (a *entry) precedes(b *entry) int {
	_, borrow := bits.Sub64(a.serial, b.serial, 0)
	_, borrow = bits.Sub64(uint64(a.when)^1<<63, uint64(b.when)^1<<63, borrow)
	return int(borrow)
}

// A queue is a priority queue of entries, earliest first.
//
// Most alarms are sleeps or timeouts of equal duration, which are added in expiry order. Those
// are appended to a sorted ring in constant time. The others are stored in a 4-ary heap.
type queue struct {
	sorted list.Ring[entry]
	heap   []entry
}

func (q *queue) len() int { return q.sorted.Len() + len(q.heap) }

func (q *queue) push(e entry) {
	n := q.sorted.Len()
	if n == 0 || e.precedes(q.sorted.At(n-1)) == 0 {
		q.sorted.Push(e)
		return
	}
	if n == 1 || e.precedes(q.sorted.At(n-2)) == 0 {
		// Only the last entry of the ring is later than e. Move that entry to the heap instead
		// of e; otherwise one distant alarm would force all subsequent alarms into the heap.
		last := q.sorted.At(n - 1)
		e, *last = *last, e
	}
	q.pushHeap(e)
}

// peekEarliest returns the earliest entry, or nil, and whether it is in the ring.
func (q *queue) peekEarliest() (e *entry, inRing bool) {
	switch {
	case q.sorted.Len() > 0 && (len(q.heap) == 0 || q.sorted.At(0).precedes(&q.heap[0]) == 1):
		return q.sorted.At(0), true
	case len(q.heap) > 0:
		return &q.heap[0], false
	}
	return nil, false
}

func (q *queue) removeEarliest(inRing bool) {
	if inRing {
		q.sorted.Pop()
	} else {
		q.popHeap()
	}
}

// removeIfAtEnd removes the entry of id if it is last in the heap's array, or first or last in
// the ring. It reports whether it removed the entry.
func (q *queue) removeIfAtEnd(id ID) bool {
	heapLen, ringLen := len(q.heap), q.sorted.Len()
	switch {
	case heapLen > 0 && q.heap[heapLen-1].serial == id.serial:
		q.heap = q.heap[:heapLen-1]
	case ringLen > 0 && q.sorted.At(ringLen-1).serial == id.serial:
		q.sorted.RemoveLast()
	case ringLen > 0 && q.sorted.At(0).serial == id.serial:
		q.sorted.Pop()
	default:
		return false
	}
	return true
}

// retainEntries removes every entry for which shouldRetain returns false.
func (q *queue) retainEntries(shouldRetain func(ID) bool) {
	retained := slices.DeleteFunc(q.heap, func(e entry) bool { return !shouldRetain(e.ID) })
	q.heap = retained[:0]
	for _, e := range retained {
		q.pushHeap(e)
	}
	for range q.sorted.Len() {
		e := q.sorted.Pop()
		if shouldRetain(e.ID) {
			q.sorted.Push(e)
		}
	}
}

func (q *queue) isSparse() bool {
	return q.sorted.IsSparse() || list.IsSparse(len(q.heap), cap(q.heap))
}

func (q *queue) trimCapacity() {
	q.sorted.Trim()
	q.heap = list.Shrink(q.heap)
}

func (q *queue) pushHeap(e entry) {
	q.heap = append(q.heap, e)
	q.siftUp(len(q.heap)-1, e)
}

// siftUp stores e at the vacant index i, or at the ancestor of i that restores heap order.
func (q *queue) siftUp(i int, e entry) {
	for i > 0 {
		parent := (i - 1) / 4
		if e.precedes(&q.heap[parent]) == 0 {
			break
		}
		q.heap[i] = q.heap[parent]
		i = parent
	}
	q.heap[i] = e
}

// popHeap removes the heap's earliest entry. It moves the vacant index down to a leaf, where
// the last entry most likely belongs, and then sifts that entry up.
func (q *queue) popHeap() {
	n := len(q.heap) - 1
	last, heap := q.heap[n], q.heap[:n]
	q.heap = heap
	if n == 0 {
		return
	}
	vacantIndex := 0
	for firstChild := 1; firstChild < n; firstChild = 4*vacantIndex + 1 {
		minChild := firstChild
		if firstChild+4 <= n {
			// Select the earliest of the four children without branching.
			children := (*[4]entry)(heap[firstChild:])
			left := children[1].precedes(&children[0])
			right := 2 + children[3].precedes(&children[2])
			minChild += left + (right-left)&-children[right&3].precedes(&children[left&3])
		} else {
			for i := firstChild + 1; i < n; i++ {
				if heap[i].precedes(&heap[minChild]) == 1 {
					minChild = i
				}
			}
		}
		heap[vacantIndex] = heap[minChild]
		vacantIndex = minChild
	}
	q.siftUp(vacantIndex, last)
}
