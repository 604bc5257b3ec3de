// Package monitor monitors services and the application that embeds it: it runs
// checks, opens and closes incidents, sends notices, runs remedies and stores a
// history.
//
// [Start] runs a [Monitor] on its own loop, so it keeps working when the
// application is blocked. Scheduled checks are Timer events of package events,
// reported exceptions and heartbeats are Exception events, and an operator's
// requests are Realtime events. Probes and actions run on goroutines, under a
// deadline that the loop enforces, and may block.
//
// Package probe has the built-in probes and package notify the built-in
// actions. The command barwatch runs a Monitor from a YAML file. The manual
// for both begins at docs/monitor.md.
package monitor
