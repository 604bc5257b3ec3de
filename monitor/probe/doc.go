// Package probe provides the built-in probes for package monitor.
//
// Each probe is a plain value. Its Validate method, which the monitor calls at startup, returns an
// error for invalid settings and for features that this platform does not support. Its Check
// method blocks, may be called from any goroutine once Validate has succeeded, and aborts a
// network request or a subprocess when its context is done.
package probe
