package bartender

import (
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"time"

	"github.com/bartender/bartender/internal/bubble"
	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/list"
	"github.com/bartender/bartender/internal/sys"
)

// An Option changes how New sets a Context up.
type Option func(*settings)

type settings = config.Config

func applyOptions(opts []Option) (settings, error) {
	s := settings{
		Backend:    string(Backends()[0]),
		Grace:      5 * time.Second,
		StallLimit: 3 * time.Second,
		Kernel:     new(sys.System),
		FileSystem: sys.OSFileSystem{},
		OpenFiles:  new(list.List[func() error]),

		InBubble: bubble.IsInside(),
	}
	for _, opt := range opts {
		if opt == nil {
			return s, errors.New("bartender: nil Option")
		}
		opt(&s)
	}
	return s, nil
}

// A Backend is a way of asking the kernel which descriptors are ready.
type Backend string

// The backends.
const (
	Epoll  Backend = "epoll"  // Linux
	Kqueue Backend = "kqueue" // macOS and the BSDs
	Select Backend = "select" // everywhere; a turn costs more with each descriptor
)

// Backends returns the backends that this system has, the default first.
func Backends() []Backend {
	if runtime.GOOS == "linux" {
		return []Backend{Epoll, Select}
	}
	return []Backend{Kqueue, Select}
}

// backends has a function for each poll_*.go file that is built for this system.
var backends = map[Backend]func(sys.Kernel) (sys.Poller, error){Kqueue: openKqueue, Select: openSelect}

func openPoller(s settings) (sys.Poller, error) {
	if s.Poller != nil {
		return s.Poller, nil
	}
	if open := backends[Backend(s.Backend)]; open != nil {
		if s.InBubble {
			return bubble.NewPoller(), nil
		}
		poller, err := open(s.Kernel)
		if err != errors.ErrUnsupported {
			return poller, err
		}
	}
	return nil, fmt.Errorf("bartender: no backend %q on this system, which has %q", s.Backend, Backends())
}

// WithBackend chooses how descriptors are polled. The default is Backends()[0].
func WithBackend(b Backend) Option { return func(s *settings) { s.Backend = string(b) } }

// WithGrace sets how long closing may take to drain. The default is 5 s.
func WithGrace(d time.Duration) Option { return func(s *settings) { s.Grace = max(d, 0) } }

// WithBusyPoll makes a loop that has run out of work poll for d before it sleeps.
// A request that comes within d then need not wait for the thread to be woken. That
// costs a whole core while requests come so often, and nothing while the loop is
// idle. The default is zero.
func WithBusyPoll(d time.Duration) Option { return func(s *settings) { s.BusyPoll = d } }

// WithLogger sets where reports go. The default is slog.Default(). Stall
// reports come from another goroutine, so l must not need the loop.
func WithLogger(l *slog.Logger) Option { return func(s *settings) { s.Logger = l } }

// WithStallReport sets how long one turn may last before the log shows where
// the loop is blocked. The default is 3 s. The log also names a fiber that makes
// three turns in a minute last 100 ms or more. Zero turns both reports off.
func WithStallReport(d time.Duration) Option { return func(s *settings) { s.StallLimit = d } }

// WithVirtualTime gives the Context a clock for tests. It starts at
// 2000-01-01 00:00 UTC, stands still while anything is ready, and then jumps
// to the next alarm. While a task, a hold or a wait on a descriptor exists,
// each jump first needs a real interval of length quiet without activity.
func WithVirtualTime(quiet time.Duration) Option {
	return func(s *settings) { s.Virtual, s.Quiet = true, quiet }
}

// Logger returns the Context's logger. Any goroutine.
func (c *Context) Logger() *slog.Logger {
	if c.config.Logger == nil {
		return slog.Default()
	}
	return c.config.Logger
}

// Grace returns how long closing may take to drain. Any goroutine.
func (c *Context) Grace() time.Duration { return c.config.Grace }
