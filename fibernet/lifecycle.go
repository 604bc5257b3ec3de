package fibernet

import (
	"math"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/list"
	"golang.org/x/sys/unix"
)

// A connState is the state of a Conn in its server.
//
//	stateUnmanaged ──► stateActive ◄──► stateIdle or stateIdleWithOwnAlarm
//	                        └──► stateFlushing ──► stateLingering ──► stateUnmanaged
type connState uint8

const (
	stateUnmanaged        connState = iota // not yet, or no longer, managed by a server
	stateActive                            // a worker runs its handler
	stateFlushing                          // the handler has ended, and output is still queued
	stateLingering                         // the queue is empty, and the descriptor is still open
	stateIdle                              // waits for input with no fiber; sweepIdleConns applies Handler.IdleTimeout
	stateIdleWithOwnAlarm                  // the same, but its idleTimer applies any idle timeout
	connStateCount
)

// notIdle is the value of idleSince for a connection that has not waited since its last
// input.
const notIdle = 0

// idleEpoch is the origin of idleSince. It precedes every value of Context.Now, so no time
// equals notIdle.
var idleEpoch = time.Now().Add(-100 * 365 * 24 * time.Hour)

// lifecycle is the per-Conn state of the server, the idle timeout and the buffer limit.
type lifecycle struct {
	link      list.Link[*Conn] // in server.conns[state]
	idleSince time.Duration    // relative to idleEpoch
	usage     memoryUsage
	state     connState
	opened    bool // Handler.Open has been called or is not needed, so Handler.Close is due
}

// server returns nil unless c is being served.
func (c *Conn) server() *server {
	if c.lifecycle.state == stateUnmanaged {
		return nil
	}
	return c.sock.local.server
}

// remainingIdleTime returns how much longer c may wait for input, and sets idleSince if it
// is notIdle. c must have an idle timeout.
func (c *Conn) remainingIdleTime() time.Duration {
	now := c.sock.loop().Now().Sub(idleEpoch)
	if c.lifecycle.idleSince == notIdle {
		c.lifecycle.idleSince = now
	}
	return c.idleTimeout() - (now - c.lifecycle.idleSince)
}

// enterIdle makes c wait without a worker until input arrives or a timeout expires. It
// returns an error if c must be closed instead.
func (c *Conn) enterIdle() error {
	s := c.server()
	// sweepIdleConns requires conns[stateIdle] to be sorted by idleSince, so only a connection
	// whose idle period starts now may be appended.
	useServerSweep := c.sock.limits().idleTimeout == inheritIdleTimeout && c.lifecycle.idleSince == notIdle
	remaining := time.Duration(math.MaxInt64)
	if c.idleTimeout() > 0 {
		remaining = c.remainingIdleTime()
	}
	if remaining <= 0 || c.sock.isPastDeadline(dirRead) {
		return c.sock.wrapError("read", bartender.ErrTimeout)
	}
	if c.out.stalled && c.sock.isPastDeadline(dirWrite) {
		return c.sock.wrapError("write", bartender.ErrTimeout)
	}
	if err := c.sock.fd.Notify(bartender.Readable); err != nil {
		return err
	}
	if useServerSweep {
		s.setConnState(c, stateIdle)
		s.scheduleSweep(remaining)
	} else {
		c.sock.ensureOptional()
		s.setConnState(c, stateIdleWithOwnAlarm)
	}
	c.updateIdleAlarm()
	c.updateMemoryUsage()
	return nil
}

// An idleTimer resumes an idle connection at a deadline or at its own idle timeout.
type idleTimer struct {
	alarm   bartender.Alarm
	onAlarm func() // the method value resumeFromIdle, allocated once
}

func (c *Conn) stopIdleAlarm() {
	if x := c.sock.optional; x != nil && x.idleTimer != nil {
		c.sock.loop().DeleteAlarm(x.idleTimer.alarm)
	}
}

// updateIdleAlarm sets the alarm to the earliest of an idle connection's deadlines and its
// own idle timeout. Handler.IdleTimeout needs no alarm, because sweepIdleConns covers all
// connections.
func (c *Conn) updateIdleAlarm() {
	x := c.sock.optional
	if x == nil || c.lifecycle.state < stateIdle {
		return
	}
	loop := c.sock.loop()
	c.stopIdleAlarm()
	earliest := c.sock.deadline(dirRead)
	lowerDeadline := func(t time.Time) {
		if earliest.IsZero() || t.Before(earliest) {
			earliest = t
		}
	}
	if t := c.sock.deadline(dirWrite); !t.IsZero() && (c.out.stalled || !c.sock.isPastDeadline(dirWrite)) {
		lowerDeadline(t)
	}
	if c.lifecycle.state == stateIdleWithOwnAlarm && c.idleTimeout() > 0 {
		lowerDeadline(loop.Now().Add(c.remainingIdleTime()))
	}
	if earliest.IsZero() {
		return
	}
	if x.idleTimer == nil {
		x.idleTimer = &idleTimer{onAlarm: c.resumeFromIdle}
	}
	x.idleTimer.alarm = loop.Alarm(earliest, x.idleTimer.onAlarm)
}

// resumeFromIdle assigns a worker to c if c is idle.
func (c *Conn) resumeFromIdle() {
	if c.lifecycle.state >= stateIdle {
		c.sock.local.server.assignWorker(c)
	}
}

// Draining reports whether c's server is shutting down.
func (c *Conn) Draining() bool {
	if !c.sock.onLoop() {
		var draining bool
		c.sock.mustDoOnLoop(func() { draining = c.Draining() })
		return draining
	}
	s := c.server()
	return s != nil && s.state != serverRunning
}

// AwaitRequest returns nil once at least one byte of input is buffered. If the server is
// shutting down and no input has arrived, it returns ErrShutdown. A handler of Serve calls
// it between requests, so that an idle client does not delay the shutdown. It counts as a
// read, and returns the same errors. Can wait.
func (c *Conn) AwaitRequest() (err error) {
	if !c.sock.onLoop() {
		return c.sock.callOnLoopErr("read", c.AwaitRequest)
	}
	if err := c.beginRead(); err != nil {
		return c.sock.wrapError("read", err)
	}
	defer c.sock.unlock(dirRead)
	for err == nil && c.in.len() == 0 {
		if err = c.tryNextRequest(); err == unix.EAGAIN {
			err = c.waitRead()
		}
	}
	return c.sock.wrapError("read", err)
}

// tryNextRequest is tryFill for a connection that is between requests.
func (c *Conn) tryNextRequest() error {
	if !c.Draining() {
		return c.tryFill()
	}
	c.sock.expectInput() // force a system call before reporting ErrShutdown
	err := c.tryFill()
	if err == unix.EAGAIN {
		return ErrShutdown
	}
	return err
}

// SwitchProtocol makes c's server call onRequest and onClose for c, in place of Handler.Request
// and Handler.Close, and like them in a fiber. A nil function selects the Handler's. It is for
// protocol packages.
func (c *Conn) SwitchProtocol(onRequest func(*Conn) error, onClose func(*Conn, error)) {
	c.sock.mustDoOnLoop(func() {
		x := c.sock.ensureOptional()
		x.onRequest, x.onClose = onRequest, onClose
	})
}

// OnShutdown registers fn to run in a new fiber when c's server begins to shut down, or
// soon if it already has. fn can send a final message and close c, which ends the
// handler's read. fn replaces any earlier function, and nil removes it. The server leaves
// c open until fn has returned or the grace period has expired. At that expiry fn is
// cancelled, and has one turn in which to call TryQueue. fn is not called once c is closed.
func (c *Conn) OnShutdown(fn func()) {
	c.sock.mustDoOnLoop(func() {
		c.sock.ensureOptional().onShutdown = fn
		if c.Draining() {
			c.startShutdownFiber()
		}
	})
}

func (c *Conn) startShutdownFiber() {
	x := c.sock.optional
	if x == nil || x.onShutdown == nil || c.sock.isClosed() {
		return
	}
	fn := x.onShutdown
	x.onShutdown = nil
	x.shutdownFiber = c.server().spawn(func() { c.callContained(fn) }).ContainGoexit()
}

// shutdownFiber returns the fiber that runs the function of OnShutdown, or nil.
func (c *Conn) shutdownFiber() *bartender.Fiber {
	if c.sock.optional == nil {
		return nil
	}
	return c.sock.optional.shutdownFiber
}
