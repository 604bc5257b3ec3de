package bartender

import (
	"fmt"

	"github.com/bartender/bartender/internal/list"
)

// maxIdleChanCapacity is the largest buffer capacity that an empty Chan retains.
const maxIdleChanCapacity = 256

// A Chan passes values between the fibers and callbacks of one Context, in
// order. A send or receive that returns an error has moved nothing.
type Chan[T any] struct {
	c              *Context
	capacity       int
	closed         bool
	buffer         list.Ring[T]
	senders        list.List[*transfer[T]]
	receivers      list.List[*transfer[T]]
	cachedTransfer *transfer[T] // unused while its co is nil
}

// A transfer is one send or receive that a fiber waits for. Whoever completes
// it moves the value and wakes the fiber in one step, so a cancellation comes
// either before both or after both.
type transfer[T any] struct {
	link  list.Link[*transfer[T]]
	co    *coroutine
	value T
	done  bool
}

// An anyTransfer is a *transfer[T] for any T.
type anyTransfer interface{ isTransfer() }

func (*transfer[T]) isTransfer() {}

// NewChan returns a channel that holds up to capacity values; with zero, each
// send waits for a receive. The buffer grows on demand. Any goroutine.
func NewChan[T any](c *Context, capacity int) *Chan[T] {
	if capacity < 0 {
		panic(fmt.Errorf("bartender: negative Chan capacity %d", capacity))
	}
	return &Chan[T]{c: c, capacity: capacity}
}

// Send returns nil once v is in the buffer or with a receiver, or ErrClosed if
// the channel is closed first. Can wait.
func (ch *Chan[T]) Send(v T) error { return ch.send(v, inChanSend) }

func (ch *Chan[T]) send(v T, reason waitReason) error {
	co, err := ch.c.beginWaitingCall()
	if err != nil {
		return err
	}
	ok, err := ch.trySend(v)
	if ok || err != nil {
		return err
	}
	t := ch.enqueueWaiter(&ch.senders, co, v)
	err = co.park(parked, reason)
	ch.dequeueWaiter(&ch.senders, t)
	return err
}

// Recv returns the next value, or ErrClosed once the channel is closed and
// empty. Can wait.
func (ch *Chan[T]) Recv() (v T, err error) {
	co, err := ch.c.beginWaitingCall()
	if err != nil {
		return v, err
	}
	v, ok, err := ch.tryRecv()
	if ok || err != nil {
		return v, err
	}
	t := ch.enqueueWaiter(&ch.receivers, co, v)
	err = co.park(parked, inChanRecv)
	return ch.dequeueWaiter(&ch.receivers, t), err
}

// TrySend is Send if that need not wait, and reports whether v was sent.
func (ch *Chan[T]) TrySend(v T) (ok bool, err error) {
	lock, err := ch.c.lock()
	if err != nil {
		return false, err
	}
	defer lock.unlock()
	return ch.trySend(v)
}

// TryRecv is Recv if that need not wait, and reports whether it got a value.
func (ch *Chan[T]) TryRecv() (v T, ok bool, err error) {
	lock, err := ch.c.lock()
	if err != nil {
		return v, false, err
	}
	defer lock.unlock()
	return ch.tryRecv()
}

// Len returns the number of values in the buffer.
func (ch *Chan[T]) Len() int {
	defer ch.c.mustLock().unlock()
	return ch.buffer.Len()
}

// Close fails waiting and later sends with ErrClosed. Receivers get what is in
// the buffer, and then ErrClosed. Closing again does nothing.
func (ch *Chan[T]) Close() {
	defer ch.c.mustLock().unlock()
	ch.closed = true
	for ch.senders.Front() != nil || ch.receivers.Front() != nil {
		completeTransfer(&ch.senders, ErrClosed)
		completeTransfer(&ch.receivers, ErrClosed)
	}
}

func (ch *Chan[T]) trySend(v T) (bool, error) {
	if ch.closed {
		return false, ErrClosed
	}
	t := completeTransfer(&ch.receivers, nil)
	if t != nil {
		t.value = v
		return true, nil
	}
	if ch.buffer.Len() == ch.capacity {
		return false, nil
	}
	ch.buffer.Push(v)
	return true, nil
}

func (ch *Chan[T]) tryRecv() (v T, ok bool, err error) {
	t := completeTransfer(&ch.senders, nil)
	switch {
	case ch.buffer.Len() > 0:
		v = ch.buffer.Pop()
		if t != nil {
			ch.buffer.Push(t.value)
		}
		ch.buffer.Trim()
		ch.buffer.TrimIfEmpty(maxIdleChanCapacity)
		return v, true, nil
	case t != nil:
		return t.value, true, nil
	case ch.closed:
		return v, false, ErrClosed
	}
	return v, false, nil
}

// firstPendingTransfer returns the first transfer in q whose fiber has not been woken.
func firstPendingTransfer[T any](q *list.List[*transfer[T]]) *transfer[T] {
	for n := q.Front(); n != nil; n = q.Front() {
		if n.Value.co.wait.isParked() {
			return n.Value
		}
		q.Remove(n)
	}
	return nil
}

// completeTransfer ends the wait of the first transfer in q with err, and returns it.
func completeTransfer[T any](q *list.List[*transfer[T]], err error) *transfer[T] {
	t := firstPendingTransfer(q)
	if t != nil {
		q.Remove(&t.link)
		t.done = t.co.wake(err)
	}
	return t
}

func (t *transfer[T]) addToQueue(q *list.List[*transfer[T]], co *coroutine) {
	t.link.Value, t.co, t.done = t, co, false
	q.Push(&t.link)
}

// enqueueWaiter adds a transfer for co to q. dequeueWaiter returns its value after the wait.
//
// To avoid allocation, each coroutine caches one transfer. The Chan caches one
// more, for a fiber that waits on channels of several element types.
func (ch *Chan[T]) enqueueWaiter(q *list.List[*transfer[T]], co *coroutine, v T) *transfer[T] {
	t, sameType := co.cachedTransfer.(*transfer[T])
	switch {
	case sameType:
	case ch.cachedTransfer != nil && ch.cachedTransfer.co == nil:
		t = ch.cachedTransfer
	default:
		t = new(transfer[T])
		ch.cacheTransfer(co, t)
	}
	t.value = v
	t.addToQueue(q, co)
	return t
}

func (ch *Chan[T]) cacheTransfer(co *coroutine, t *transfer[T]) {
	if co.cachedTransfer != nil && ch.cachedTransfer == nil {
		ch.cachedTransfer = t
	} else {
		co.cachedTransfer = t
	}
}

func (ch *Chan[T]) dequeueWaiter(q *list.List[*transfer[T]], t *transfer[T]) (v T) {
	q.Remove(&t.link)
	v, t.value = t.value, v
	t.co = nil
	return v
}

// A Semaphore limits how many fibers are inside Do at once. With a limit of
// one it is a mutex that may be held across waits.
type Semaphore struct{ permits *Chan[struct{}] }

// NewSemaphore returns a Semaphore for n fibers. It panics unless n is
// positive. Any goroutine.
func NewSemaphore(c *Context, n int) *Semaphore {
	if n < 1 {
		panic(fmt.Errorf("bartender: Semaphore limit must be positive, got %d", n))
	}
	return &Semaphore{NewChan[struct{}](c, n)}
}

// Do waits for a permit, in first-in, first-out order, and holds it while fn runs.
// It is not re-entrant. Can wait.
func (s *Semaphore) Do(fn func() error) error {
	if fn == nil {
		return errNilFunc
	}
	if err := s.permits.send(struct{}{}, inSemaphore); err != nil {
		return err
	}
	defer s.permits.tryRecv()
	return fn()
}
