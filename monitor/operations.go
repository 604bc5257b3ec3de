package monitor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/bartender/bartender"
)

// ErrNoCheck means that a name or a pattern matched no check.
var ErrNoCheck = errors.New("no such check")

// Note records who acknowledged or silenced something, and why.
type Note struct {
	By      string `json:"by,omitempty"`
	Comment string `json:"comment,omitempty"`
}

// String returns "by ann (disk ordered)", omitting the parts that are empty.
func (n Note) String() string {
	var s string
	if n.By != "" {
		s = "by " + n.By
	}
	if n.Comment != "" {
		s += " (" + n.Comment + ")"
	}
	return strings.TrimSpace(s)
}

func cloneNote(n *Note) *Note {
	if n == nil {
		return nil
	}
	return new(*n)
}

// Silence suppresses a check's alarms, reminders and remedies until a given time.
type Silence struct {
	Until time.Time `json:"until"`
	Note
}

// callOnLoop runs fn as a Realtime event, and blocks until it returns, ctx ends or m closes.
func callOnLoop[T any](ctx context.Context, m *Monitor, fn func() (T, error)) (T, error) {
	var value, zero T
	errChan := make(chan error, 1)
	err := m.env.events.Emit(eventRequest, func() {
		err := errors.New("the request panicked")
		defer func() { errChan <- err }()
		err = ctx.Err()
		if err == nil {
			value, err = fn()
		}
	})
	if err != nil {
		return zero, err
	}
	select {
	case err := <-errChan:
		return value, err
	case <-ctx.Done():
		return zero, ctx.Err()
	case <-m.done:
		return zero, bartender.ErrClosed
	}
}

// Status returns the current state. It does not wait for any check.
func (m *Monitor) Status(ctx context.Context, q Query) (Status, error) {
	return callOnLoop(ctx, m, func() (Status, error) { return m.buildStatus(q), nil })
}

// Recheck runs the named check now, after any run in progress, and waits for
// the result, which counts as any other does.
func (m *Monitor) Recheck(ctx context.Context, name string) (CheckStatus, error) {
	return callOnLoop(ctx, m, func() (CheckStatus, error) {
		c := m.env.checksByName[name]
		if c != nil {
			if err := m.scheduler.ensureRunAfter(c, m.env.runCount); err != nil {
				return CheckStatus{}, err
			}
		}
		if c == nil || c.removed {
			return CheckStatus{}, fmt.Errorf("%w: %q", ErrNoCheck, name)
		}
		if !c.inconclusiveSince.IsZero() {
			return CheckStatus{}, errors.New(m.scheduler.newNotCheckedResult(m.scheduler.lastInconclusiveCause).Cause)
		}
		return m.buildCheckStatus(c, findRootCauses(m.env.checks)), nil
	})
}

// Ack acknowledges the open incidents of the checks that match pattern: a
// name, or a prefix that ends in *. That stops their reminders and remedies
// until they escalate or close. Ack waits until it is saved, and returns the
// number of incidents; zero is an error.
func (m *Monitor) Ack(ctx context.Context, pattern string, note Note) (int, error) {
	n, err := m.updateMatchingChecks(ctx, "acknowledged", pattern, note, func(c *checkState, note Note) bool {
		if i := c.Incident; i != nil {
			i.Ack, i.AckedSeverity = &note, i.severity()
			i.addEvent(m.env.c.Now(), "acknowledged", note.String())
		}
		return c.Incident != nil
	})
	if n == 0 && err == nil {
		err = fmt.Errorf("%q has no open incident", pattern)
	}
	return n, err
}

// Silence suppresses the alarms, reminders and remedies of the checks that match
// pattern for d; zero ends a silence. It waits until that is saved, and
// returns how many checks matched.
func (m *Monitor) Silence(ctx context.Context, pattern string, d time.Duration, note Note) (int, error) {
	if d < 0 {
		return 0, fmt.Errorf("cannot silence for %v", d)
	}
	return m.updateMatchingChecks(ctx, "silenced for "+d.String(), pattern, note, func(c *checkState, note Note) bool {
		now := m.env.c.Now()
		if c.Incident != nil && d > 0 {
			c.Incident.addEvent(now, "silenced", strings.TrimSpace("for "+Age(d)+" "+note.String()))
		} else if c.Incident != nil && c.isSilenced(now) {
			c.Incident.addEvent(now, "silence lifted", note.String())
		}
		c.Silence, c.silenceSeenTime = nil, now
		if d > 0 {
			c.Silence = &Silence{now.Add(d), note}
		}
		return true
	})
}

// updateMatchingChecks calls update for each check that matches pattern, and waits for the
// save. It returns the number of calls that returned true. description is for messages.
func (m *Monitor) updateMatchingChecks(ctx context.Context, description, pattern string, note Note, update func(*checkState, Note) bool) (int, error) {
	note = Note{m.env.config().sanitize(note.By), m.env.config().sanitize(note.Comment)}
	return callOnLoop(ctx, m, func() (n int, _ error) {
		matched := false
		prefix, hasWildcard := strings.CutSuffix(pattern, "*")
		for _, c := range m.env.checks {
			if c.Name == pattern || hasWildcard && strings.HasPrefix(c.Name, prefix) {
				matched = true
				changed := update(c, note)
				if changed {
					n++
				}
			}
		}
		if !matched {
			return 0, fmt.Errorf("%w: %q", ErrNoCheck, pattern)
		}
		if n == 0 {
			return 0, nil
		}
		m.env.log.Info(description, "checks", pattern, "by", note.By, "comment", note.Comment)
		attempted := m.env.saver.WaitForSave(m.env.saver.MarkDirty(), m.env.c.Now())
		if !attempted || m.env.saver.Err() != nil {
			return n, errors.New(description + ", but not saved: the change will be lost on a restart")
		}
		return n, nil
	})
}

// Reload replaces the configuration. Checks and destinations keep their state
// by name, and the incident of a removed check is closed with a Recovery
// that is marked Removed. State cannot change, and Logger is ignored. A
// configuration that is refused changes nothing, except as RefuseReload does.
func (m *Monitor) Reload(ctx context.Context, cfg Config) error {
	config, err := cfg.compile()
	if err == nil && config.State != m.env.config().State {
		err = &ConfigError{"state", errors.New("changing it takes a restart")}
	}
	if err != nil {
		m.RefuseReload(err)
		return err
	}
	_, err = callOnLoop(ctx, m, func() (struct{}, error) {
		m.applyConfig(config)
		m.reloadFault.Store(nil)
		return struct{}{}, nil
	})
	return err
}

// RefuseReload adds a fault, until a Reload succeeds, which says that a new
// configuration was refused because of err. It is for a caller that failed
// before it could call Reload, as when a file does not parse. It never blocks.
func (m *Monitor) RefuseReload(err error) {
	m.reloadFault.Store(new(m.env.config().sanitize("the last reload was refused, and the old configuration stays: " + err.Error())))
}

// SetFault lists err among the faults, until the next call; nil lists none. It is for a
// problem of the program that runs m, such as a socket that it cannot create. It never blocks.
func (m *Monitor) SetFault(err error) {
	if err == nil {
		m.callerFault.Store(nil)
		return
	}
	m.callerFault.Store(new(err.Error()))
}

// Once validates cfg and runs each check once, up to 100 concurrently. It opens no
// state file, sends no notice and runs no remedy, and a result counts without
// RaiseAfter. Heartbeat, Exceptions and Traffic, which have no data
// yet, are left pending, as are checks that ctx interrupts. Once blocks until
// all have ended.
func Once(ctx context.Context, cfg Config) (Status, error) {
	var status Status
	err := runUnscheduled(ctx, cfg, func(m *Monitor) error {
		err := m.env.c.Group(func(g *bartender.Group) error {
			g.SetLimit(100)
			for i := range m.env.config().Checks {
				spec := &m.env.config().Checks[i]
				c := &checkState{Check: spec, kind: getKindName(spec.Probe), index: i}
				m.env.checks = append(m.env.checks, c)
				if !c.isPassive() {
					g.Go(func() error { return m.scheduler.runCheckOnce(c) })
				}
			}
			return nil
		})
		status = m.buildStatus(Query{})
		return err
	})
	return status, err
}

// runCheckOnce runs c, with up to 3 retries while the result is inconclusive. A
// failure opens an incident without thresholds, notices or a remedy. Can wait.
func (s *scheduler) runCheckOnce(c *checkState) error {
	result, duration := s.probes.runProbe(c, false)
	for range 3 {
		if !result.Inconclusive {
			break
		}
		if err := s.c.Sleep(inconclusiveRetryDelay); err != nil {
			return err
		}
		result, duration = s.probes.runProbe(c, false)
	}
	if err := s.c.Err(); err != nil {
		return err
	}
	if result.Inconclusive {
		result = s.newNotCheckedResult(result.Cause)
	}
	now := s.c.Now()
	c.recordResult(result, duration, now)
	if result.Level != OK {
		c.Incident = newIncident(now, result.Cause, now)
		c.Incident.Cause = result.Cause
		c.Incident.setSeverity(result.severity(), now, now)
	}
	return nil
}

// runUnscheduled runs fn in a fiber of a Monitor that has no periodic runs, state file or delivery queues.
func runUnscheduled(ctx context.Context, cfg Config, fn func(*Monitor) error) error {
	cfg.State = ""
	m, err := newMonitor(cfg)
	if err != nil {
		return err
	}
	return bartender.Run(ctx, func(c *bartender.Context) error {
		m.initComponents(c)
		return fn(m)
	}, bartender.WithLogger(m.env.log), bartender.WithGrace(shutdownTimeout))
}

// SendTest validates cfg and sends a notice of the kind Test to each named
// destination, or with no names to all. It makes one attempt, does not open
// the state file, and blocks until it has the outcome for each.
func SendTest(ctx context.Context, cfg Config, names ...string) (results []DestinationStatus, err error) {
	err = runUnscheduled(ctx, cfg, func(m *Monitor) error {
		destinations := m.env.config().Notify
		for _, name := range names {
			if !slices.ContainsFunc(destinations, func(d Destination) bool { return d.Name == name }) {
				return fmt.Errorf("no destination is named %q", name)
			}
		}
		if len(destinations) == 0 {
			return errors.New("there are no destinations")
		}
		for _, d := range destinations {
			if len(names) == 0 || slices.Contains(names, d.Name) {
				results = append(results, sendTestNotice(m.env, d))
			}
		}
		return m.env.c.Err()
	})
	return results, err
}

func sendTestNotice(env *environment, d Destination) DestinationStatus {
	id, now := newIncidentID(), env.c.Now()
	n := Notice{ID: id + "-test", Incident: id, Kind: Test, Instance: env.config().Instance, Check: "test", Level: Warning,
		Cause: "This is a test of the destination " + d.Name + ". Nothing is wrong.", Began: now, Opened: now, Time: now}
	outcome := new(invoker).invokeAction(env, d.Timeout, func(ctx context.Context) error { return d.Action.Do(ctx, n) })
	if outcome.IsPartial() {
		return DestinationStatus{Name: d.Name, Delivered: 1, Failures: 1, Error: "sent, but not to everyone: " + outcome.Error}
	}
	if outcome.Error != "" {
		return DestinationStatus{Name: d.Name, Failures: 1, Error: outcome.Error}
	}
	return DestinationStatus{Name: d.Name, Delivered: 1}
}
