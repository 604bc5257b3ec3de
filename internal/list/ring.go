package list

import "math/bits"

// A Ring is a first-in, first-out queue of values that grows as needed. The
// zero Ring is empty.
type Ring[T any] struct {
	items        []T // the length is a power of two
	head, length int
}

// Len returns the number of values.
func (r *Ring[T]) Len() int { return r.length }

// Push appends v.
func (r *Ring[T]) Push(v T) {
	if r.length == len(r.items) {
		r.resize()
	}
	r.items[(r.head+r.length)&(len(r.items)-1)] = v
	r.length++
}

// resize copies the values to the smallest array with capacity for one more.
func (r *Ring[T]) resize() {
	items := make([]T, 1<<bits.Len(uint(r.length)))
	beforeWrap := copy(items[:r.length], r.items[r.head:])
	copy(items[beforeWrap:r.length], r.items)
	r.items, r.head = items, 0
}

// IsSparse reports whether a buffer of the given capacity that contains n values should be
// reallocated: capacity is above 16,384, and less than an eighth of it is used.
func IsSparse(n, capacity int) bool { return capacity > 1<<14 && n < capacity/8 }

// Shrink returns a copy of s with minimal capacity. Unlike slices.Clone, it does not retain
// the backing array if s is empty.
func Shrink[T any](s []T) []T { return append([]T(nil), s...) }

// IsSparse reports whether Trim would free memory.
func (r *Ring[T]) IsSparse() bool { return IsSparse(r.length, len(r.items)) }

// Trim releases unused capacity if r is sparse.
func (r *Ring[T]) Trim() {
	if r.IsSparse() {
		r.resize()
	}
}

// TrimIfEmpty releases the backing array if r is empty and its capacity exceeds maxCapacity.
func (r *Ring[T]) TrimIfEmpty(maxCapacity int) {
	if r.length == 0 && len(r.items) > maxCapacity {
		*r = Ring[T]{}
	}
}

// At returns a pointer to the value at index i, where index 0 is the oldest.
func (r *Ring[T]) At(i int) *T { return &r.items[(r.head+i)&(len(r.items)-1)] }

// RemoveLast removes the newest value. The Ring must not be empty.
func (r *Ring[T]) RemoveLast() {
	var zero T
	r.length--
	*r.At(r.length) = zero
}

// Pop removes and returns the oldest value. The Ring must not be empty.
func (r *Ring[T]) Pop() T {
	var zero T
	v := r.items[r.head]
	r.items[r.head] = zero
	r.head = (r.head + 1) & (len(r.items) - 1)
	r.length--
	return v
}
