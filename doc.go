// Package bartender is an event loop for sequential code with no locks, after
// Masatoshi Seki's Ruby library of that name.
//
// A [Context] runs callbacks for descriptors ([Context.Watch]) and times
// ([Context.After]), and fibers ([Context.Go]): functions that read from top
// to bottom, run one at a time, and yield to each other only where they
// wait. Whatever runs on one Context may share state freely.
//
// # Where a call may be made
//
// "On the loop" means in a callback or a fiber of the Context. A method's
// comment says which of three kinds it is:
//
//   - "Can wait": call it in a fiber. Only these calls let other fibers run.
//     Elsewhere they fail with [ErrNotInFiber] or [ErrWrongGoroutine].
//   - "Any goroutine": call it from anywhere.
//   - The rest: call them on the loop, or from any goroutine while the loop is
//     not running. Otherwise they fail with [ErrWrongGoroutine], or panic with
//     it if they return no error.
//
// Nothing on the loop may block in another way: no mutex that a fiber holds
// across a wait, no Go channel, no http.Client. Hand such work to [Offload].
//
// # What every program uses
//
//   - Running: [Run], or [New], [Context.Run] and [Context.Close].
//   - Fibers: [Context.Go], [Context.Group], [Context.Sleep], [Context.Timeout], [Context.Shield].
//   - Between fibers: [Chan], [Context.Select], [Cond], [Semaphore].
//   - Callbacks: [Context.After], [Context.Every], [Context.Watch].
//   - Descriptors: [Context.Read], [Context.Write], [Context.WaitIO]. Package fibernet has sockets.
//   - Other goroutines: [Offload], [OffloadContext], [StartTask], [Context.Post],
//     [Context.Call], [Context.CallOn].
//
// # For protocol authors
//
// Applications rarely need these. They are for packages such as fibernet:
//
//   - Descriptors that stay registered: [Context.Own], [FD], [Owner], [Context.ReportLoss].
//   - New kinds of wait: [Context.Waker], [Context.Park], [Context.Checkpoint].
//   - Batched output: [Context.AtTurnEnd].
//   - Handler fibers: [Context.Spawner], [Fiber.Rerun], [Fiber.ContainGoexit], [Context.EndCtx], [CancelScope].
//
// # Cancellation
//
// Once a fiber is cancelled, or a [Context.Timeout] around it has expired,
// every call that can wait fails at once with [ErrCanceled], except under
// [Context.Shield]. A wait ends once, for its first cause, and a result that
// has arrived is never lost to a cancellation. [Context.Ctx] shows the same to
// libraries, as a [context.Context].
//
// # Locked threads
//
// A fiber may lock its thread, or wait inside a cgo callback, on amd64 and arm64.
// Run also works under [runtime.LockOSThread], and fibers then run on that thread.
// In such a run, and with the build tag bartender_portable, a wait under a further
// lock fails with [errors.ErrUnsupported]. On other processors a lock cannot be
// detected, and the runtime ends the process at a wait under one.
//
// # Portability
//
// Linux, macOS and the BSDs are supported, and Windows is not. Every backend
// is level-triggered and keeps the same contract. Readiness is a hint: the
// system call that follows may still fail with EAGAIN.
package bartender
