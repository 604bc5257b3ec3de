// Package notify provides the built-in actions for package monitor, which deliver notices or serve as remedies.
//
// Each action is a plain value. Its Validate method, which the monitor calls at startup, returns
// an error for invalid settings. Its Do method makes one attempt, blocks until the attempt ends or
// its context is done, and may be called from any goroutine once Validate has succeeded. The
// monitor retries failed attempts. Most actions also have a Digest method, which sends several
// notices in one message.
package notify
