package bartender

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

// A shutdownStage is the progress of Close. The stages occur in this order.
type shutdownStage uint8

const (
	stageOpen      shutdownStage = iota
	stageUnwinding               // fibers and tasks are cancelled, and the loop runs until they end
	stageDraining                // the owners of descriptors finish writing
	stageForced                  // the grace period has expired, and Shield no longer blocks cancellation
	stageClosed                  // everything is released
)

// In stageForced, fibers have maxForcedTurns to unwind, and tasks have
// forcedTaskTimeout to return.
const (
	maxForcedTurns    = 1000
	forcedTaskTimeout = 250 * time.Millisecond
)

// shutdownExemption specifies which work Close does not cancel while a Shield is open.
// Cleanup inside a Shield may need any service of the Context.
type shutdownExemption uint8

const (
	exemptNone shutdownExemption = iota
	// exemptCleanup covers posts, watches, and fibers and tasks started inside a Shield.
	exemptCleanup
	// exemptCalls also covers every Call. It applies while a task or a CallOn runs for
	// a Shield, because a Call cannot be attributed to its originator.
	exemptCalls
)

// shutdownState is the state of Close.
type shutdownState struct {
	stage             shutdownStage
	shieldCount       int               // open Shields in all fibers
	externalWorkCount int               // running tasks and CallOns that were started inside a Shield
	maxGranted        shutdownExemption // the highest exemption granted since the last cancelWork
	graceExpired      bool
	pollErr           error       // the first error of the poller
	timeoutErr        error       // lists the work that had not ended when the grace period expired
	lossErrs          []error     // from ReportLoss
	panicked          *PanicError // the first panic while closing
}

func (state *shutdownState) hasBegun() bool { return state.stage != stageOpen }

func (state *shutdownState) currentExemption() shutdownExemption {
	switch {
	case state.shieldCount == 0 || state.stage >= stageForced:
		return exemptNone
	case state.externalWorkCount == 0:
		return exemptCleanup
	}
	return exemptCalls
}

// admitWork reports whether new work that requires exemption may run, and records
// it in maxGranted. Once Close has begun, work with exemptNone may not.
func (state *shutdownState) admitWork(exemption shutdownExemption) bool {
	if !state.hasBegun() {
		return true
	}
	if !state.isExempt(exemption) {
		return false
	}
	state.maxGranted = max(state.maxGranted, exemption)
	return true
}

func (state *shutdownState) isExempt(exemption shutdownExemption) bool {
	return exemption != exemptNone && state.currentExemption() >= exemption
}

// requiredExemption returns the exemption that work started by co requires during Close.
func (co *coroutine) requiredExemption() shutdownExemption {
	switch {
	case co.fiber == nil || co.canceled:
		return exemptNone
	case co.shieldCount > 0:
		return exemptCleanup
	}
	return co.fiber.requiredExemption
}

// countExternalWork adds change to externalWorkCount if exemption is exemptCleanup.
func (state *shutdownState) countExternalWork(exemption shutdownExemption, change int) {
	if exemption == exemptCleanup {
		state.externalWorkCount += change
	}
}

// Close ends the Context. It removes every watch, fails pending calls, cancels
// every fiber and task, and runs the loop until they have ended and queued
// writes have drained; alarms that fall due meanwhile still fire. Then it
// closes every owned descriptor, and the files of package fiberfs.
//
// A Shield is effective until the grace period expires. While one is open, the fibers and
// tasks that were started inside a Shield go on, and so do watches and posts, and
// calls while such a task or an Offload is running. After that Close cancels
// shielded code too, waits at most 250 ms more for tasks, and returns an error that says
// what was dropped or had not ended. Closing again returns nil.
//
// On the loop, Close only begins this and returns nil; Run finishes it and
// returns the error. From another goroutine, Stop the run first.
func (c *Context) Close() error {
	if c.OnLoop() {
		c.beginClose()
		return nil
	}
	err := c.runAsOwner(func() error {
		c.beginClose()
		return nil
	})
	if err == ErrClosed {
		return nil
	}
	return err
}

// ReportLoss reports output that an owner had to drop when no caller was left
// to return an error to. It becomes part of the error of a Close in progress,
// and is otherwise logged.
func (c *Context) ReportLoss(loss error) {
	defer c.mustLock().unlock()
	if c.shutdown.hasBegun() {
		c.shutdown.lossErrs = append(c.shutdown.lossErrs, loss)
	} else {
		c.Logger().Warn("bartender: output was dropped", "error", loss)
	}
}

func (c *Context) beginClose() {
	if c.shutdown.hasBegun() {
		return
	}
	c.shutdown.stage = stageUnwinding
	c.After(c.Grace(), func() { c.shutdown.graceExpired = true })
	c.sched.loop.scope.endCtx()
	c.cancelWork()
}

// cancelWork cancels the work that the current exemption does not cover.
func (c *Context) cancelWork() {
	state := &c.shutdown
	state.maxGranted = state.currentExemption()
	c.mailbox.setRejectPosts(state.maxGranted == exemptNone)
	if state.maxGranted == exemptNone {
		c.fds.unwatchAll()
	}
	for _, f := range c.sched.allFibers() {
		if f.group() == nil && !state.isExempt(f.requiredExemption) {
			f.Cancel()
		}
	}
	for t := range c.tasks.All {
		if !t.offloaded && !state.isExempt(t.requiredExemption) {
			t.ctx.Cancel(context.Canceled)
		}
	}
}

// finishClose takes the Context through the remaining stages.
func (c *Context) finishClose() error {
	state := &c.shutdown
	c.runShutdownStages()
	if state.panicked != nil {
		panic(state.panicked)
	}
	return joinErrors(state.pollErr, state.timeoutErr, errors.Join(state.lossErrs...))
}

func (c *Context) runShutdownStages() {
	state := &c.shutdown
	defer func() {
		if state.stage != stageClosed {
			c.runShutdownStages() // runtime.Goexit is ending this goroutine; the other fibers must still unwind
		}
	}()
	if state.stage == stageUnwinding {
		c.runTurnsWhile(c.hasUnfinishedWork)
		state.stage = stageDraining
		c.releaseOwners(false)
	}
	if state.stage == stageDraining {
		c.runTurnsWhile(func() bool { return c.hasUnfinishedWork() || c.fds.ownedCount > 0 })
		if c.sched.ready.len > 0 {
			c.runShutdownTurn(0) // with a grace period of zero, no turn has run yet
		}
		c.forceShutdown()
	}
	c.waitForForcedWork()
	c.releaseResources()
}

func (c *Context) hasUnfinishedWork() bool {
	return c.sched.fiberCount > 0 || c.tasks.Front() != nil || c.turnEndFuncs.Len() > 0 || c.mailbox.hasMessages()
}

func (c *Context) runTurnsWhile(more func() bool) {
	for c.shutdown.pollErr == nil && !c.shutdown.graceExpired && more() {
		c.runShutdownTurn(forever)
	}
}

func (c *Context) runShutdownTurn(maxWait time.Duration) {
	defer c.recoverShutdownPanic()
	state := &c.shutdown
	if state.maxGranted > state.currentExemption() {
		c.cancelWork()
	}
	if c.hasCrashed() {
		c.alarms.Clear()
	}
	err := c.turn(maxWait)
	if state.pollErr == nil {
		state.pollErr = err
	}
}

// recoverShutdownPanic is deferred around user code while closing, so that a panic in
// one clean-up does not prevent the others. The first comes out at the end.
func (c *Context) recoverShutdownPanic() {
	v := recover()
	switch {
	case v == nil:
	case c.shutdown.panicked == nil:
		c.shutdown.panicked = newPanicError(v)
	default:
		c.logPanic("bartender: another panic while closing", newPanicError(v))
	}
}

// forceShutdown records the unfinished work in timeoutErr, and cancels shielded code.
func (c *Context) forceShutdown() {
	if tasks := len(slices.Collect(c.tasks.All)); c.sched.fiberCount > 0 || tasks > 0 {
		c.shutdown.timeoutErr = fmt.Errorf("bartender: %d fibers and %d tasks had not ended after a grace of %v: %w%s",
			c.sched.fiberCount, tasks, c.Grace(), ErrTimeout, c.formatFibers())
	}
	c.shutdown.stage = stageForced
	c.cancelWork()
	for _, f := range c.sched.allFibers() {
		if f.co != nil {
			f.co.updateCanceled()
		}
	}
	c.releaseOwners(true)
}

// waitForForcedWork runs turns while fibers are ready, or tasks are within forcedTaskTimeout.
func (c *Context) waitForForcedWork() {
	start := time.Now()
	for range maxForcedTurns {
		var wait time.Duration
		if c.tasks.Front() != nil {
			wait = max(forcedTaskTimeout-time.Since(start), 0)
			if c.hasCrashed() {
				wait = forever
			}
		}
		if wait == 0 && !c.hasReadyWork() {
			return
		}
		c.runShutdownTurn(wait)
	}
}

func (c *Context) releaseOwners(now bool) {
	release := func(owner Owner) {
		defer c.recoverShutdownPanic()
		owner.Release(now)
	}
	for h := range c.fds.allOwned {
		release(h.owner)
	}
}

func (c *Context) releaseResources() {
	c.shutdown.stage = stageClosed
	for _, msg := range c.mailbox.close() {
		if cl, ok := msg.(*call); ok {
			cl.failWithErrClosed()
		}
	}
	for _, f := range c.sched.allFibers() {
		if cl, ok := f.body.(*call); ok {
			cl.failWithErrClosed()
		}
	}
	for closeFile := range c.config.OpenFiles.All {
		c.shutdown.lossErrs = append(c.shutdown.lossErrs, closeFile())
	}
	c.fds.close()
	c.alarms.Clear()
	c.slice.Stop()
	c.yielder.Close()
	c.metrics.watchdog.Stop()
}
