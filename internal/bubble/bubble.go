// Package bubble lets a Context run inside a testing/synctest bubble. The bubble's clock
// advances only while its goroutines block on the bubble's channels and timers, so the alarms
// of a loop that blocked in the kernel would never expire.
package bubble

import (
	"errors"
	"time"

	"github.com/bartender/bartender/internal/sys"
)

// maxIdleDuration is how long a poller waits without a wake-up or an alarm before Wait returns
// errIdleTimeout. Without a limit, the bubble would advance its clock forever.
const maxIdleDuration = 20 * 365 * 24 * time.Hour

// ErrCreatedOutsideBubble is the error for running a Context in a bubble other than the one in
// which it was created.
var ErrCreatedOutsideBubble = errors.New("bartender: a Context that runs inside testing/synctest must be created in the same bubble; see also package sim")

var (
	errRealDescriptor = errors.New("a real file descriptor cannot be polled inside testing/synctest; package sim has a simulated network")
	errIdleTimeout    = errors.New("bartender: no wake-up or alarm in 20 years of testing/synctest time; package sim reports what each blocked fiber waits for")
)

// IsInside reports whether the caller is in a bubble, where time.Now has no
// monotonic reading.
func IsInside() bool {
	now := time.Now()
	return now == now.Round(0)
}

// A poller is a sys.Poller that waits on the bubble's clock and supports no descriptors.
type poller struct {
	wakeups      chan struct{}
	idleDuration time.Duration // time spent in Wait since the last wake-up or alarm
}

// NewPoller returns a Poller for the caller's bubble.
func NewPoller() sys.Poller { return &poller{wakeups: make(chan struct{}, 1)} }

func (p *poller) Set(int, sys.Events, sys.Events) error { return errRealDescriptor }

func (p *poller) Wait(timeout time.Duration, events []sys.Readiness) ([]sys.Readiness, error) {
	if timeout < sys.MaxPollTimeout {
		p.idleDuration = 0
	}
	if p.idleDuration >= maxIdleDuration {
		return events, errIdleTimeout
	}
	if timeout == 0 {
		return events, nil
	}
	select {
	case <-p.wakeups:
		p.idleDuration = 0
	case <-time.After(timeout):
		p.idleDuration += timeout
	}
	return events, nil
}

func (p *poller) Wake() {
	select {
	case p.wakeups <- struct{}{}:
	default:
	}
}

func (p *poller) Descriptor() int { return -1 }
func (p *poller) Uses(int) bool   { return false }
func (p *poller) Close()          {}
