package notify

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"strings"

	"github.com/bartender/bartender/monitor"
	"github.com/bartender/bartender/monitor/internal/command"
)

// Command is a program and its arguments, run without a shell or any substitution. The program
// receives the notice as JSON on standard input, and in the environment variables BARWATCH_ID,
// _INCIDENT, _KIND, _INSTANCE, _CHECK, _LEVEL, _CAUSE, _TITLE and _GROUP. Exit status 0 is
// success.
type Command []string

// Validate checks that the program exists.
func (c Command) Validate() error { return command.Validate(c) }

// Do runs the program. When ctx ends, its process group is killed.
func (c Command) Do(ctx context.Context, n monitor.Notice) error {
	return c.Digest(ctx, []monitor.Notice{n})
}

// ForPeople returns false.
func (Command) ForPeople() bool { return false }

// Digest runs the program once, with one line of JSON for each notice. The environment variables
// describe notices[0], except BARWATCH_TITLE, which summarizes all notices.
func (c Command) Digest(ctx context.Context, notices []monitor.Notice) error {
	var input strings.Builder
	for _, n := range notices {
		if err := json.NewEncoder(&input).Encode(n); err != nil {
			return err
		}
	}
	n := notices[0]
	stdout, stderr, err := command.Run(ctx, c, []string{
		"BARWATCH_ID=" + n.ID, "BARWATCH_INCIDENT=" + n.Incident, "BARWATCH_KIND=" + string(n.Kind),
		"BARWATCH_INSTANCE=" + n.Instance, "BARWATCH_CHECK=" + n.Check, "BARWATCH_LEVEL=" + n.Level.String(),
		"BARWATCH_CAUSE=" + n.Cause, "BARWATCH_TITLE=" + formatTitle(notices), "BARWATCH_GROUP=" + n.Group,
	}, input.String())
	if output := cmp.Or(stderr, stdout); err != nil && output != "" {
		return fmt.Errorf("%w: %s", err, output)
	}
	return err
}

// Log writes each notice as a log record: Critical as an error, Warning as a
// warning, and a recovery as information.
type Log struct {
	Logger *slog.Logger `yaml:"-"` // default slog.Default()
}

// Do logs n, and never fails.
func (l Log) Do(ctx context.Context, n monitor.Notice) error {
	level := map[monitor.Level]slog.Level{monitor.Warning: slog.LevelWarn, monitor.Critical: slog.LevelError}[n.Level]
	cmp.Or(l.Logger, slog.Default()).Log(ctx, level, n.Title(), "kind", n.Kind, "incident", n.Incident, "cause", n.Cause)
	return nil
}
