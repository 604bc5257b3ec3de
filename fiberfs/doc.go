// Package fiberfs gives fibers files. Its functions and its [File] work as those of package os
// do and return the same errors, but only the calling fiber waits for the disk. In a World of
// package sim they use the host's simulated disk. A call that can wait needs a fiber of the
// Context, unless its comment says that it works in a callback.
//
// # Durability
//
// [File.Queue] followed by [File.Sync] appends a durable record, and the calls of concurrent
// fibers share one write and one fsync. [ReplaceFile] replaces a whole file atomically. [Rename]
// and [Remove] are durable after [SyncDir].
//
// Except for Queue, a call uses the caller's slice on another goroutine until it returns. Other
// fibers run meanwhile, and must not modify that slice.
//
// # Cancellation
//
// A call in a cancelled fiber fails with an error that matches bartender.ErrCanceled, and has no
// effect. So does a call that is cancelled while it waits for earlier operations on its File. A
// system call cannot be interrupted: once it has begun, the call waits and returns its result,
// so no goroutine uses the caller's slice afterwards. Queue, Flush and Sync return as soon as
// they are cancelled, and the queued data is still written. Close ignores cancellation.
//
// The package is for regular files and directories. For a pipe or a terminal, use
// bartender.Context.Read and Write.
package fiberfs
