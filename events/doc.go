// Package events is a priority queue of typed events, whose tasks run in fibers.
//
// [Queue.Bind] sets an event type's priority and tasks, and [Queue.Emit] queues an event from any
// goroutine. Events start in order of priority, and in FIFO order within one priority. Each event
// runs in its own fiber, so a task may sleep, do I/O or call Offload: other events run meanwhile,
// and it resumes at its event's priority. Tasks share the loop and need no locks.
//
// Each priority has its own limits, so overload at one priority never rejects or delays an event
// of a higher one. An event that Emit accepted is never dropped.
package events
