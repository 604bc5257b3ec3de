package bartender

import (
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/bartender/bartender/internal/sys"
)

// An fdTable maps descriptor numbers to their waiters. It is the only user of the
// poller's registrations and events.
type fdTable struct {
	kernel     sys.Kernel
	poller     sys.Poller // nil after close
	byNumber   []*FD
	unpollable []*FD // reported as ready in every turn; unclaimed ones are removed lazily

	events         []sys.Readiness // of the latest poll
	deliveredCount int             // index of the next event to deliver
	pollSequence   uint16          // incremented for each batch of events

	claimCount      int // (event, descriptor) pairs that are waited for
	registeredCount int // descriptors in the poller
	ownedCount      int
}

// errReservedFD occurs if the caller has closed a descriptor and the poller has reused its number.
var errReservedFD = fmt.Errorf("file descriptor is reserved by the poller: %w", syscall.EBADF)

func wrapFDError(fd int, err error) error { return fmt.Errorf("bartender: fd %d: %w", fd, err) }

// lookup returns the FD of a number that is in use, or nil.
func (d *fdTable) lookup(fd int) *FD {
	if uint(fd) >= uint(len(d.byNumber)) {
		return nil
	}
	h := d.byNumber[fd]
	if h == nil || h.owner == nil && h.borrowCount == 0 && h.claimed == 0 {
		return nil
	}
	return h
}

// borrow returns the FD for a number, which refers to the same file until endBorrow.
func (d *fdTable) borrow(c *Context, fd int) (*FD, error) {
	if d.poller == nil {
		return nil, ErrClosed
	}
	h := d.lookup(fd)
	if h == nil {
		if err := d.growFor(fd); err != nil {
			return nil, wrapFDError(fd, err)
		}
		if d.byNumber[fd] == nil {
			d.byNumber[fd] = &FD{c: c, fd: int32(fd)}
		}
		h = d.byNumber[fd]
	}
	h.borrowCount++
	return h, nil
}

func (h *FD) endBorrow() { h.borrowCount-- }

func (d *fdTable) growFor(fd int) error {
	if d.poller.Uses(fd) {
		return errReservedFD
	}
	if uint(fd) < uint(len(d.byNumber)) {
		return nil
	}
	if err := d.kernel.Check(fd); err != nil {
		return err
	}
	d.byNumber = slices.Grow(d.byNumber, fd+1-len(d.byNumber))
	d.byNumber = d.byNumber[:cap(d.byNumber)]
	return nil
}

// claim reserves ev for one waiter, watch or Notify, and registers it with the
// poller. A oneShot registration is disabled by its first event.
func (d *fdTable) claim(h *FD, ev Event, oneShot bool) error {
	var err error
	switch {
	case h.claimed&ev != 0:
		err = h.newBusyError(ev)
	case h.spuriousWakeupCount >= spuriousWakeupThreshold:
		d.registerAfterBackoff(h, ev)
	case h.registered&ev == 0:
		err = d.register(h, ev, oneShot && h.registered == 0)
	}
	if err != nil {
		return err
	}
	h.claimed |= ev
	h.signaled &^= ev
	h.claimSequence = d.pollSequence
	d.claimCount++
	return nil
}

// unclaim ends a claim. An owned descriptor stays in the poller, because its
// next wait usually comes before its next event. A borrowed one is unregistered,
// since its owner may now close it.
func (d *fdTable) unclaim(h *FD, ev Event) {
	h.claimed &^= ev
	h.waiters[ev.index()] = nil
	if h.watches != nil {
		h.watches[ev.index()] = nil
	}
	d.claimCount--
	if h.owner == nil {
		d.unregister(h, ev)
	}
}

// register adds ev to the poller, or adds h to d.unpollable if the poller rejects it.
func (d *fdTable) register(h *FD, ev Event, once bool) error {
	interest := sys.Events(h.registered | ev)
	if once {
		interest |= sys.OneShot
	}
	err := d.poller.Set(int(h.fd), sys.Events(h.registered), interest)
	switch {
	case err == nil:
		d.setRegistered(h, h.registered|ev)
	case errors.Is(err, sys.ErrUnpollable):
		d.unregister(h, ev)
		d.addUnpollable(h)
	default:
		return wrapFDError(int(h.fd), err)
	}
	return nil
}

// registerAfterBackoff unregisters ev for 1 to 16 ms. Otherwise a readiness condition
// that the waiter's system call does not clear would make the loop spin.
func (d *fdTable) registerAfterBackoff(h *FD, ev Event) {
	d.unregister(h, ev)
	if h.state == alwaysReady {
		h.state = pollable
	}
	backoff := time.Millisecond << (h.spuriousWakeupCount - spuriousWakeupThreshold)
	h.c.After(backoff, func() {
		if h.claimed&ev == 0 {
			return
		}
		if err := d.register(h, ev, false); err != nil {
			d.addUnpollable(h) // the waiter's next system call reports the error
		}
	})
}

func (d *fdTable) unregister(h *FD, ev Event) {
	if h.registered&ev == 0 {
		return
	}
	interest := h.registered &^ ev
	_ = d.poller.Set(int(h.fd), sys.Events(h.registered), sys.Events(interest)) // fails only if the descriptor was closed externally
	d.setRegistered(h, interest)
}

func (d *fdTable) setRegistered(h *FD, interest Event) {
	if h.registered == 0 {
		d.registeredCount++
	}
	if interest == 0 {
		d.registeredCount--
	}
	h.registered = interest
}

func (d *fdTable) addUnpollable(h *FD) {
	if h.state == pollable {
		h.state = alwaysReady
		d.unpollable = append(d.unpollable, h)
	}
}

// pruneUnpollable drops the descriptors that have no claim left outside the poller.
func (d *fdTable) pruneUnpollable() {
	d.unpollable = slices.DeleteFunc(d.unpollable, func(h *FD) bool {
		if h.state == alwaysReady && h.claimed&^h.registered == 0 {
			h.state = pollable
		}
		return h.state != alwaysReady
	})
}

// remove ends every claim on h and takes it out of the poller and the table.
// It must precede close, which leaves the registration if a duplicate is open.
func (d *fdTable) remove(h *FD) {
	for _, ev := range [...]Event{Readable, Writable} {
		h.wakeWaiter(ev, ErrClosed)
		if h.claimed&ev != 0 {
			d.unclaim(h, ev)
		}
	}
	d.unregister(h, Readable|Writable)
	if h.owner != nil {
		d.ownedCount--
	}
	h.state = removed
	d.byNumber[h.fd] = nil
}

// removeNumber is remove for a number that may not be in use, but must be open.
func (d *fdTable) removeNumber(fd int) error {
	if h := d.lookup(fd); h != nil {
		d.remove(h)
		return nil
	}
	if d.poller != nil && d.poller.Uses(fd) {
		return errReservedFD
	}
	return d.kernel.Check(fd)
}

func (d *fdTable) watch(h *FD, ev Event, fn func()) (err error) {
	if h.watchFunc(ev) == nil {
		err = d.claim(h, ev, false)
	} else {
		h.claimSequence = d.pollSequence // the number may refer to another file by now
		err = d.register(h, ev, false)
	}
	if err != nil {
		return err
	}
	if h.watches == nil {
		h.watches = new([2]func())
	}
	h.watches[ev.index()] = fn
	return nil
}

func (d *fdTable) unwatch(h *FD, ev Event) {
	if h != nil && h.watchFunc(ev) != nil {
		d.unclaim(h, ev)
	}
}

func (d *fdTable) unwatchAll() {
	for _, h := range d.byNumber {
		d.unwatch(h, Readable)
		d.unwatch(h, Writable)
	}
}

// allOwned yields the owned descriptors. The loop's body may open and close some.
func (d *fdTable) allOwned(yield func(*FD) bool) {
	for fd := range d.byNumber {
		if h := d.byNumber[fd]; h != nil && h.owner != nil && !yield(h) {
			return
		}
	}
}

func (d *fdTable) close() {
	for h := range d.allOwned {
		_ = h.Close()
	}
	d.poller.Close()
	d.poller = nil
}

// hasReadyEvents reports whether dispatch would have something to do without a poll.
func (d *fdTable) hasReadyEvents() bool {
	if len(d.unpollable) > 0 {
		d.pruneUnpollable()
	}
	return len(d.unpollable) > 0 || d.hasUndelivered()
}

func (d *fdTable) hasUndelivered() bool { return d.deliveredCount < len(d.events) }

// poll collects the next batch of events, and waits up to timeout for one.
func (d *fdTable) poll(timeout time.Duration) (err error) {
	d.beginBatch()
	d.events, err = d.poller.Wait(timeout, d.events)
	for _, e := range d.events {
		if e.Events&sys.OneShot != 0 {
			d.setRegistered(d.byNumber[e.FD], 0)
		}
	}
	return err
}

// beginBatch begins a batch that has only the descriptors that are always ready.
func (d *fdTable) beginBatch() {
	d.events, d.deliveredCount = d.events[:0], 0
	d.pollSequence++
	for _, h := range d.unpollable {
		d.events = append(d.events, sys.Readiness{FD: h.fd, Events: sys.Events(h.claimed &^ h.registered)})
	}
}

// dispatch delivers the batch. If a callback panics, the next turn delivers the rest.
func (d *fdTable) dispatch() {
	for ; d.hasUndelivered(); d.deliveredCount++ {
		e := &d.events[d.deliveredCount]
		for _, ev := range [...]sys.Events{sys.Readable, sys.Writable} {
			if e.Events&ev != 0 {
				e.Events &^= ev
				d.deliver(int(e.FD), Event(ev))
			}
		}
	}
}

// deliver looks fd up for each event, since any callback may have closed it and opened
// another file with its number.
func (d *fdTable) deliver(fd int, ev Event) {
	h := d.byNumber[fd]
	switch {
	case h == nil:
	case h.claimed&ev == 0:
		d.handleUnclaimedEvent(h, ev)
	case h.waiters[ev.index()] != nil:
		h.signaled |= ev
		h.wakeWaiter(ev, nil)
	case h.claimSequence == d.pollSequence && !d.kernel.Ready(fd, sys.Events(ev)):
		// The event predates the claim, and the descriptor is no longer ready.
	case h.watchFunc(ev) != nil:
		h.watchFunc(ev)()
	default:
		d.unclaim(h, ev)
		h.signaled |= ev
		h.owner.Ready(ev)
	}
}

// handleUnclaimedEvent unregisters ev, unless a claim is likely soon, which would
// then need a second system call to register it again.
func (d *fdTable) handleUnclaimedEvent(h *FD, ev Event) {
	switch {
	case h.signaled&ev != 0 && h.c.sched.hasBacklog: // its fiber is ready and has not run yet
	case h.c.mailbox.hasWork() && h.spuriousWakeupCount < spuriousWakeupThreshold-1: // a pending message may claim it
		h.spuriousWakeupCount++
	default:
		d.unregister(h, ev)
	}
}
