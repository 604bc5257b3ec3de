package monitor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"slices"
	"strings"
	"syscall"
	"time"
)

// Level is the severity of a result or an incident.
type Level uint8

// The levels, in ascending order.
const (
	OK Level = iota
	Warning
	Critical
)

var levelNames = []string{"ok", "warning", "critical"}

// String returns "ok", "warning" or "critical".
func (l Level) String() string { return levelNames[min(l, Critical)] }

// MarshalText returns the level's name.
func (l Level) MarshalText() ([]byte, error) { return []byte(l.String()), nil }

// UnmarshalText parses a level's name, ignoring case.
func (l *Level) UnmarshalText(text []byte) error {
	i := slices.Index(levelNames, strings.ToLower(string(text)))
	if i < 0 {
		return fmt.Errorf("%q is not ok, warning or critical", text)
	}
	*l = Level(i)
	return nil
}

// Result is the outcome of one run of a probe.
type Result struct {
	Level Level
	Cause string // a one-line reason; it may be set for OK too

	// Advisory means that the service still works, as with a certificate
	// that is about to expire. Such a failure raises an alarm, but it suppresses
	// no other check's alarms, runs no remedy and is not downtime.
	Advisory bool

	// Inconclusive means that this process lacked the resources to run the
	// probe, so the result does not describe the service. The check is run again.
	Inconclusive bool
}

// Resultf returns a Result with a cause formatted as by [fmt.Sprintf].
func (l Level) Resultf(format string, args ...any) Result {
	return Result{Level: l, Cause: fmt.Sprintf(format, args...)}
}

// Failed returns a Critical result with err as its cause. The result is
// inconclusive if err says that this process ran out of descriptors, memory or
// processes.
func Failed(err error) Result {
	return Result{Level: Critical, Cause: err.Error(), Inconclusive: isResourceExhaustion(err)}
}

func isResourceExhaustion(err error) bool {
	errno, _ := errors.AsType[syscall.Errno](err)
	switch errno {
	case syscall.EMFILE, syscall.ENFILE, syscall.ENOBUFS, syscall.ENOMEM:
		return true
	case syscall.EAGAIN: // From a socket, this means that the server's backlog is full.
		pathErr, ok := errors.AsType[*fs.PathError](err)
		return ok && pathErr.Op == "fork/exec"
	}
	// The resolver keeps only the text of a system call's error.
	dnsErr, ok := errors.AsType[*net.DNSError](err)
	return ok && strings.Contains(dnsErr.Err, syscall.EMFILE.Error())
}

// A Probe tests one service or resource. Check runs on its own goroutine, never
// concurrently for one check, and should return when ctx ends. A panic counts as
// Critical. If the Probe also has a method Validate() error, an error from it
// makes the configuration invalid.
type Probe interface {
	Check(ctx context.Context) Result
}

// Func adapts a function to a Probe: nil is OK, an error marked by [Warn] is
// Warning, and any other is Critical.
type Func func(ctx context.Context) error

// Check calls f.
func (f Func) Check(ctx context.Context) Result {
	err := f(ctx)
	switch {
	case err == nil:
		return Result{}
	case errors.As(err, new(warningError)):
		return Result{Level: Warning, Cause: err.Error()}
	default:
		return Failed(err)
	}
}

// Warn marks err so that a [Func] that returns it gives Warning. Warn(nil) is nil.
func Warn(err error) error {
	if err == nil {
		return nil
	}
	return warningError{err}
}

type warningError struct{ error }

func (w warningError) Unwrap() error { return w.error }

// Check is a probe with its schedule and its thresholds. Only Name
// and Probe are required.
type Check struct {
	Name  string
	Probe Probe

	Group       string // groups checks on pages, and lets destinations and windows select them together
	Description string // its purpose, or what to do when it fails; shown on pages and in notices

	Every   time.Duration // the period; 30 s, or a quarter of Heartbeat.Within or Traffic.Window if less
	Timeout time.Duration // a run that takes longer is Critical; Every, clamped to between 1 s and 10 s
	Slow    time.Duration // an OK run that takes longer is Warning; no limit
	Retry   time.Duration // the period while a failure or a recovery is being confirmed, if shorter; 30 s

	// RaiseAfter consecutive failures open an incident, and ClearAfter consecutive
	// successes close it. They default to 3 and 2, or to 1 for Heartbeat,
	// Exceptions and Traffic, which already evaluate a time window. A check
	// that fails often but not consecutively opens an incident too, and one that
	// flaps keeps its incident until it has passed 20 consecutive runs, or has
	// not failed for 20 periods or for an hour.
	RaiseAfter, ClearAfter int

	Remind    time.Duration // the interval at which an unacknowledged alarm is repeated; never
	DependsOn []string      // the checks whose outage suppresses this one's alarms
	Remedy    *Remedy
}

// Remedy is an attempt to repair a Critical check. It runs only on a result
// that began after the last attempt ended, and never while the incident is
// acknowledged or its alarms are suppressed.
type Remedy struct {
	Action   Action
	Cooldown time.Duration // the minimum time between attempts, across incidents; 5 min
	Attempts int           // the maximum number of attempts in one incident; 3
	Timeout  time.Duration // for one attempt; 1 min
}

func (c *Check) isPassive() bool {
	_, ok := c.Probe.(passiveProbe)
	return ok
}
