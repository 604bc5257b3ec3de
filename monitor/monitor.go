package monitor

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/events"
	"github.com/bartender/bartender/monitor/internal/fdpool"
	"github.com/bartender/bartender/monitor/internal/storage"
	"github.com/bartender/bartender/monitor/internal/wait"
	"github.com/bartender/bartender/monitor/internal/web"
)

// The event types of environment.events.
const (
	eventRunCheck     = "check"        // Timer; Data is a *checkState
	eventHousekeeping = "housekeeping" // Timer
	eventSignal       = "signal"       // Exception; Data is a func()
	eventRequest      = "request"      // Realtime; Data is a func()
)

const (
	housekeepingInterval = time.Minute
	shutdownTimeout      = 3 * time.Second // for remedies and deliveries, and again for probes that ignore cancellation
)

// Monitor runs checks and acts on their results. Its methods may be called
// from any goroutine. Those that take a context block it until the loop
// answers, so a fiber calls them through [bartender.Offload].
type Monitor struct {
	env             *environment
	files           *storage.Files[persistentState] // nil without Config.State
	history         *storage.HistoryFile            // nil without Config.State
	handler         http.Handler
	descriptorLimit int
	reloadFault     atomic.Pointer[string] // why the last reload was refused; nil if it succeeded
	callerFault     atomic.Pointer[string] // the argument of SetFault
	cancel          context.CancelFunc
	done            chan struct{} // closed when the loop has ended and files is closed
	closeErr        error         // set before done is closed

	// The rest is owned by the loop. Data flows one way: scheduler passes results to
	// tracker, and then incidents to notifier, which passes notices to its delivery queues.
	initialState persistentState // read by newMonitor, and cleared by serve
	scheduler    *scheduler
	tracker      *incidentTracker
	notifier     *notifier
	recorder     *storage.Recorder[incidentRecord]
}

// environment is the state that the components of one Monitor share.
type environment struct {
	// Any goroutine may use these, once the loop is running.
	c             *bartender.Context
	log           *slog.Logger
	events        *events.Queue
	currentConfig atomic.Pointer[compiledConfig]
	inFlightCount atomic.Int64 // the signal events and remedies that Close waits for

	// The loop owns these.
	checks        []*checkState // in the order of Config.Checks
	checksByName  map[string]*checkState
	runCount      uint64 // runs started so far; a run's sequence number orders it relative to other events
	saver         *storage.Saver
	drainProgress *bartender.Cond // broadcast when work that Monitor.drain waits for may have ended
}

func (e *environment) config() *compiledConfig { return e.currentConfig.Load() }

// endInFlight decrements e.inFlightCount. It must be called on the loop.
func (e *environment) endInFlight() {
	e.inFlightCount.Add(-1)
	e.drainProgress.Broadcast()
}

// newErrorLogger returns a function that logs message with a sanitized error.
func (e *environment) newErrorLogger(message string) func(error) {
	return func(err error) { e.log.Error(message, "error", e.config().sanitize(err.Error())) }
}

// Start validates cfg, opens the state file and starts checking, on a new
// goroutine. It fails with [ErrLocked] if the file is in use. A file that cannot be
// created or written is not an error: it is listed in Status.Faults, and retried each minute.
func Start(cfg Config) (*Monitor, error) {
	m, err := newMonitor(cfg)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	m.cancel = cancel
	ready := make(chan struct{})
	go m.runLoop(ctx, func() {
		close(ready)
		m.env.c.Park() // until Close
	})
	select {
	case <-ready:
		return m, nil
	case <-m.done:
		return nil, m.Close()
	}
}

// Close stops checking, waits up to three seconds for running remedies and queued
// notices, saves the state and unlocks its file. It may be called more than once.
func (m *Monitor) Close() error {
	m.cancel()
	<-m.done
	return m.closeErr
}

// newMonitor validates cfg and opens its files. It does not start the loop.
func newMonitor(cfg Config) (*Monitor, error) {
	config, err := cfg.compile()
	if err != nil {
		return nil, err
	}
	env := &environment{log: config.Logger, checksByName: map[string]*checkState{}}
	env.currentConfig.Store(config)
	m := &Monitor{env: env, done: make(chan struct{}), descriptorLimit: fdpool.ProcessLimit()}
	m.handler = web.NewHandler(webBackend{m})
	if config.State == "" {
		return m, nil
	}
	m.files, m.initialState, err = storage.Open(config.State, decodeState, func(fault string) { env.log.Error(env.config().sanitize(fault)) })
	if err != nil {
		return nil, fmt.Errorf("state file %s: %w", config.State, err)
	}
	m.history = m.files.History
	return m, nil
}

// runLoop runs the loop until main returns, and then closes the files.
func (m *Monitor) runLoop(ctx context.Context, main func(), options ...bartender.Option) {
	defer close(m.done)
	m.closeErr = bartender.Run(ctx, func(c *bartender.Context) error {
		return m.serve(c, main)
	}, append(options, bartender.WithLogger(m.env.log), bartender.WithGrace(shutdownTimeout))...)
	m.closeFiles()
}

// initComponents creates and connects m's components on c.
func (m *Monitor) initComponents(c *bartender.Context) {
	env := m.env
	env.c, env.drainProgress = c, bartender.NewCond(c)
	env.saver = storage.StartSaver(c, m.files, m.snapshotState, env.newErrorLogger("cannot save the state"))
	m.recorder = storage.StartRecorder[incidentRecord](c, storage.RecorderOptions{
		History: m.history, Saver: env.saver, OnError: env.newErrorLogger("cannot write the history"),
		OnGap: func(from, to time.Time) {
			m.tracker.excludeFromDowntime(from, to)
			m.scheduler.recordUnwatchedTime(from, to)
		},
	})
	m.notifier = &notifier{environment: env}
	m.tracker = &incidentTracker{environment: env, notifier: m.notifier, recorder: m.recorder}
	m.scheduler = &scheduler{environment: env, tracker: m.tracker, notifier: m.notifier,
		probes: newProbeRunner(env, m.descriptorLimit), remedies: newRemedyRunner(env, m.notifier, m.descriptorLimit)}
}

// serve runs m on c until main returns, and then drains it.
func (m *Monitor) serve(c *bartender.Context, main func()) error {
	m.initComponents(c)
	// The descriptor pools limit concurrent runs. A limit here would be exhausted by the runs that wait for a pool.
	queue := events.New(c, events.WithLimits(events.Timer, 2*maxChecks, 2*maxChecks))
	queue.Bind(eventRunCheck, events.Timer, func(e events.Event) error {
		m.scheduler.runQueued(e.Data.(*checkState))
		return nil
	})
	queue.Bind(eventHousekeeping, events.Timer, m.runHousekeeping)
	callEventFunc := func(e events.Event) error {
		e.Data.(func())()
		return nil
	}
	queue.Bind(eventSignal, events.Exception, callEventFunc)
	queue.Bind(eventRequest, events.Realtime, callEventFunc)
	defer queue.Every(housekeepingInterval, eventHousekeeping)()
	m.env.events = queue

	m.restoreState(m.initialState)
	m.initialState = persistentState{}
	m.recorder.BeginCoverage()
	m.applyConfig(m.env.config())
	m.correctTimes()
	main()
	return c.Shield(m.drain)
}

// applyConfig activates config. Checks and delivery queues keep their state by name.
func (m *Monitor) applyConfig(config *compiledConfig) {
	m.env.currentConfig.Store(config)
	m.notifier.configureOutboxes(config.Notify)
	for _, removed := range m.scheduler.configureChecks(config.Checks) {
		if removed.Incident != nil {
			m.tracker.closeIncident(removed, true)
		}
	}
	addedTimes := make(map[string]int64, len(m.env.checks))
	for _, c := range m.env.checks {
		addedTimes[c.Name] = c.addedTime.Unix()
	}
	m.env.saver.MarkDirty()
	m.recorder.SetChecks(addedTimes)
	m.env.drainProgress.Broadcast() // A destination that drain waits for may have been removed.
}

// runHousekeeping does the periodic work that cannot wait for the next result of a check with a long period.
func (m *Monitor) runHousekeeping(events.Event) error {
	m.recorder.ExtendCoverage()
	m.correctTimes()
	m.scheduler.reviewSuppressions()
	for _, o := range m.notifier.outboxes {
		o.queue.RequestRefresh()
	}
	m.env.saver.MarkDirty() // This saves the coverage, and retries a failed save.
	m.recorder.RequestFlush()
	return nil
}

// drain stops scheduling runs, and waits up to shutdownTimeout for signal events,
// remedies, and the delivery queues whose last attempt succeeded.
func (m *Monitor) drain() error {
	m.scheduler.stop()
	for _, o := range m.notifier.outboxes {
		o.queue.BeginDrain()
	}
	wait.UntilOrTimeout(m.env.c, m.env.drainProgress, shutdownTimeout, func() bool {
		return m.env.inFlightCount.Load() == 0 && !m.notifier.isSending()
	})
	return nil
}

// closeFiles writes and closes the state file and the history, after the loop has ended.
func (m *Monitor) closeFiles() {
	if m.files == nil {
		return
	}
	if m.env.c == nil {
		m.files.Close(func() error { return nil }) // The loop did not start, so the state is unchanged.
		return
	}
	if err := m.files.Save(m.snapshotState()); err != nil {
		m.closeErr = errors.Join(m.closeErr, fmt.Errorf("cannot save the state: %w", err))
	}
	if err := m.files.Close(m.recorder.FlushBlocking); err != nil {
		m.closeErr = errors.Join(m.closeErr, fmt.Errorf("cannot write the history: %w", err))
	}
}
