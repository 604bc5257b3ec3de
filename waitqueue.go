package bartender

import "github.com/bartender/bartender/internal/list"

// A waitQueue is a first-in, first-out list of parked fibers.
type waitQueue struct{ waiters list.List[*coroutine] }

func (q *waitQueue) isEmpty() bool { return q.waiters.Front() == nil }

// wait parks co in q, and returns the cause that woke it.
func (q *waitQueue) wait(co *coroutine, state waitState, reason waitReason) error {
	q.waiters.Push(&co.waitLink)
	err := co.park(state, reason)
	q.waiters.Remove(&co.waitLink)
	return err
}

// wakeOne wakes the first fiber that no other cause has woken.
func (q *waitQueue) wakeOne() {
	for woke := false; !woke && !q.isEmpty(); {
		first := q.waiters.Front()
		q.waiters.Remove(first)
		woke = first.Value.wake(nil)
	}
}

func (q *waitQueue) wakeAll() {
	for !q.isEmpty() {
		q.wakeOne()
	}
}

// A completion is the end of a fiber or a task, which fibers can wait for.
type completion struct {
	waiters waitQueue
	done    bool
}

// wait returns nil once e is done. If it is done already, it works outside a fiber too.
func (e *completion) wait(c *Context, reason waitReason) error {
	lock, err := c.lock()
	if err != nil {
		return err
	}
	defer lock.unlock()
	if e.done && c.sched.running.fiber == nil {
		return nil
	}
	co, err := c.beginWaitingCall()
	if err != nil || e.done {
		return err
	}
	if e == &co.fiber.completion {
		return errSelfWait
	}
	return e.waiters.wait(co, parked, reason)
}

func (e *completion) complete() {
	e.done = true
	e.waiters.wakeAll()
}
