package bartender

import (
	"errors"
	"fmt"

	"github.com/bartender/bartender/internal/list"
)

// A Case is one send or receive for Select. It may be used again, by
// one Select at a time, and then costs no allocation. A nil Case, which is
// what a nil Chan gives, is never chosen.
type Case interface {
	// isReady reports whether perform would succeed or fail without waiting.
	isReady(c *Context) (bool, error)
	perform() error
	// enqueue adds the transfer to its channel's queue. dequeue removes it, and
	// reports whether it completed the wait.
	enqueue(co *coroutine)
	dequeue(cause error) bool
}

type chanCase[T any] struct {
	transfer[T]
	ch       *Chan[T]
	sending  bool
	valuePtr *T // the source of a send, or the destination of a receive
}

// SendCase returns a Case that sends what *v holds when Select is called.
func (ch *Chan[T]) SendCase(v *T) Case {
	if v == nil {
		panic(errors.New("bartender: SendCase of a nil pointer"))
	}
	return ch.newCase(true, v)
}

// RecvCase returns a Case that receives into *v, or discards if v is nil.
func (ch *Chan[T]) RecvCase(v *T) Case {
	if v == nil {
		v = new(T)
	}
	return ch.newCase(false, v)
}

func (ch *Chan[T]) newCase(sending bool, valuePtr *T) Case {
	if ch == nil {
		return nil
	}
	return &chanCase[T]{ch: ch, sending: sending, valuePtr: valuePtr}
}

// Select performs exactly one of the cases and returns its index, with
// ErrClosed if that case's channel is closed. Of several that are ready, each
// is as likely to be chosen. If the wait fails, the index is -1. Can wait.
func (c *Context) Select(cases ...Case) (int, error) {
	co, err := c.beginWaitingCall()
	if err != nil {
		return -1, err
	}
	chosen, err := c.TrySelect(cases...)
	if chosen >= 0 || err != nil {
		return chosen, err
	}
	for _, cs := range cases {
		if cs != nil {
			cs.enqueue(co)
		}
	}
	err = co.park(parked, inSelect)
	for i, cs := range cases {
		if cs == nil {
			continue
		}
		completed := cs.dequeue(err)
		if completed {
			chosen = i
		}
	}
	return chosen, err
}

// TrySelect is Select if that need not wait. Otherwise it returns -1 and nil.
func (c *Context) TrySelect(cases ...Case) (chosen int, err error) {
	lock, err := c.lock()
	if err != nil {
		return -1, err
	}
	defer lock.unlock()
	chosen = -1
	var readyCount uint64
	for i, cs := range cases {
		if cs == nil {
			continue
		}
		isReady, err := cs.isReady(c)
		if err != nil {
			return -1, fmt.Errorf("bartender: case %d: %w", i, err)
		}
		if !isReady {
			continue
		}
		readyCount++
		if readyCount == 1 || c.selectRand.Uint64()%readyCount == 0 {
			chosen = i
		}
	}
	if chosen >= 0 {
		err = cases[chosen].perform()
	}
	return chosen, err
}

func (cs *chanCase[T]) isReady(c *Context) (bool, error) {
	switch ch := cs.ch; {
	case ch.c != c:
		return false, errors.New("its Chan belongs to another Context")
	case cs.co != nil:
		return false, ErrBusy
	case cs.sending:
		return ch.closed || ch.buffer.Len() < ch.capacity || firstPendingTransfer(&ch.receivers) != nil, nil
	default:
		return ch.closed || ch.buffer.Len() > 0 || firstPendingTransfer(&ch.senders) != nil, nil
	}
}

func (cs *chanCase[T]) perform() (err error) {
	if cs.sending {
		_, err = cs.ch.trySend(*cs.valuePtr)
		return err
	}
	v, ok, err := cs.ch.tryRecv()
	if ok {
		*cs.valuePtr = v
	}
	return err
}

func (cs *chanCase[T]) queue() *list.List[*transfer[T]] {
	if cs.sending {
		return &cs.ch.senders
	}
	return &cs.ch.receivers
}

func (cs *chanCase[T]) enqueue(co *coroutine) {
	if cs.co == nil { // the same Case may be listed twice
		cs.value = *cs.valuePtr
		cs.addToQueue(cs.queue(), co)
	}
}

func (cs *chanCase[T]) dequeue(cause error) bool {
	cs.queue().Remove(&cs.link)
	done := cs.done
	if done && cause == nil && !cs.sending {
		*cs.valuePtr = cs.value
	}
	cs.transfer = transfer[T]{}
	return done
}
