// Package config has the settings of a Context. They are here, and not beside
// the public options, so that the module's own packages can make an option that
// replaces the operating system.
package config

import (
	"log/slog"
	"sync"
	"time"

	"github.com/bartender/bartender/internal/clock"
	"github.com/bartender/bartender/internal/list"
	"github.com/bartender/bartender/internal/sys"
)

// A Config is what options change.
type Config struct {
	Backend    string
	Grace      time.Duration
	StallLimit time.Duration
	BusyPoll   time.Duration
	Logger     *slog.Logger // nil means slog.Default()
	Virtual    bool
	Quiet      time.Duration

	// Kernel makes every system call but the poller's.
	Kernel sys.Kernel
	// FileSystem makes the system calls of package fiberfs.
	FileSystem sys.FileSystem
	// OpenFiles has a function for each open file of package fiberfs. The Context calls those
	// that remain when it has closed, and reports their errors. Only the loop accesses it.
	OpenFiles *list.List[func() error]
	// Poller, if not nil, is used instead of the Backend's.
	Poller sys.Poller
	// Launch, if not nil, is given each task to start, in place of a go statement.
	// mayStart is false if the simulated process has died.
	Launch func(task func(mayStart bool))
	// ReserveOrder is set along with Launch, and makes the order of goroutines reproducible.
	// It is called before a goroutine blocks on an event that Go schedules. The goroutine
	// calls wait when it wakes, which returns once no other goroutine of the simulation runs.
	ReserveOrder func() (wait func())
	// Crashed, if not nil, reports whether a simulation has ended the process. It then
	// fires no alarm. Close waits for every running task, since an abandoned fiber would leak.
	Crashed func() bool
	// Skew, if not nil, is the clock of the simulated host.
	Skew *clock.Skew
	// Simulator is nil outside a simulation.
	Simulator Simulator
	// DoAtomically is set by bartender.New if Simulator is not nil. It is Context.Do, except that
	// the caller does not wait for the simulator to schedule it, and so may hold a mutex.
	DoAtomically func(fn func() error) error
	// Seed decides the choices of Select.
	Seed uint64
	// InBubble says that the Context was made inside testing/synctest.
	InBubble bool
}

// A Simulator schedules the loop of one Context.
type Simulator interface {
	// SetRunning is called at the beginning and at the end of each run.
	SetRunning(running bool)
	// IsYieldCandidate selects, at random, the calls for which ShouldYield is called.
	IsYieldCandidate() bool
	// ShouldYield reports whether the running fiber must yield, as if its turn had lasted for
	// a whole time slice. The loop's next alarm is due after untilAlarm.
	ShouldYield(untilAlarm time.Duration) bool
	// RunBetweenTurns waits until the loop is blocked in its poller, and calls fn before it
	// resumes. If no run is in progress, it reports false and does not call fn.
	RunBetweenTurns(fn func()) (ran bool)
}

// A Ref is embedded in bartender.Context. It has no exported member, so only a
// package that can import this one can read the Config.
type Ref struct {
	config        *Config
	wrongLoopOnce *sync.Once
}

// NewRef returns a Ref to c.
func NewRef(c *Config) Ref { return Ref{c, new(sync.Once)} }

func (r Ref) getConfig() *Config { return r.config }

func (r Ref) getWrongLoopOnce() *sync.Once { return r.wrongLoopOnce }

// WrongLoopOnce returns the Once that limits a *bartender.Context to one log record about calls
// from another loop.
func WrongLoopOnce(c interface{ getWrongLoopOnce() *sync.Once }) *sync.Once {
	return c.getWrongLoopOnce()
}

// Of returns the Config of a *bartender.Context, which must not be modified.
// Any goroutine may call it.
func Of(c interface{ getConfig() *Config }) *Config { return c.getConfig() }
