// Package list provides two FIFO queues: an intrusive linked list and a ring buffer. Neither
// allocates in steady state.
package list

// A Link is a node of at most one List. It is usually a field of the value that it refers to.
type Link[T any] struct {
	prev, next *Link[T]
	Value      T
}

// Linked reports whether n is in a List.
func (n *Link[T]) Linked() bool { return n.next != nil }

// A List is a FIFO queue from which any element can be removed in constant time. The zero List
// is empty.
type List[T any] struct{ head *Link[T] }

// Front returns the first element, or nil if l is empty.
func (l *List[T]) Front() *Link[T] { return l.head }

// Back returns the last element, or nil if l is empty.
func (l *List[T]) Back() *Link[T] {
	if l.head == nil {
		return nil
	}
	return l.head.prev
}

// Push appends n, which must be in no List.
func (l *List[T]) Push(n *Link[T]) {
	if l.head == nil {
		l.head, n.prev, n.next = n, n, n
		return
	}
	n.prev, n.next = l.head.prev, l.head
	n.prev.next, n.next.prev = n, n
}

// PushFront prepends n, which must be in no List.
func (l *List[T]) PushFront(n *Link[T]) {
	l.Push(n)
	l.head = n
}

// Remove unlinks n from l. It does nothing if n is in no List.
func (l *List[T]) Remove(n *Link[T]) {
	switch {
	case n.next == nil:
		return
	case n.next == n:
		l.head = nil
	default:
		n.prev.next, n.next.prev = n.next, n.prev
		if l.head == n {
			l.head = n.next
		}
	}
	n.prev, n.next = nil, nil
}

// All yields the values from front to back. The loop body may remove the current element, and
// no other.
func (l *List[T]) All(yield func(T) bool) {
	if l.head == nil {
		return
	}
	for n, last := l.head, l.head.prev; ; {
		next := n.next
		if !yield(n.Value) || n == last {
			return
		}
		n = next
	}
}
