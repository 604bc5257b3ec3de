package sim

import (
	"context"
	"log/slog"
	"strings"

	"github.com/bartender/bartender/internal/sim/trace"
)

// newLogger returns a logger that writes to the trace.
func (p *process) newLogger() *slog.Logger {
	dropTime := func(groups []string, a slog.Attr) slog.Attr {
		if a.Key == slog.TimeKey && len(groups) == 0 {
			return slog.Attr{}
		}
		return a
	}
	return slog.New(panicLogHandler{slog.NewTextHandler(traceWriter{p}, &slog.HandlerOptions{ReplaceAttr: dropTime}), p})
}

// A panicLogHandler fails the test when a server logs a panic that it has recovered.
type panicLogHandler struct {
	slog.Handler
	process *process
}

func (h panicLogHandler) Handle(ctx context.Context, r slog.Record) error {
	var value, stack string
	for a := range r.Attrs {
		switch a.Key {
		case "panic":
			value = a.Value.String()
		case "stack":
			stack = a.Value.String()
		}
	}
	if value == "" || stack == "" || h.process.isKilled() {
		return h.Handler.Handle(ctx, r)
	}
	w := h.process.host.world
	w.t.Errorf("sim: host %s panicked: %s\n\n%s", h.process.host.Name(), value, stack)
	w.scheduler.Lock()
	defer w.scheduler.Unlock()
	w.abortTest(h.process.host)
	return nil
}

// A traceWriter adds each record that a live process logs to the trace.
type traceWriter struct{ *process }

func (t traceWriter) Write(record []byte) (int, error) {
	w := t.host.world
	w.scheduler.Lock()
	defer w.scheduler.Unlock()
	if !t.exited {
		w.recordDetail(t.host.Name(), trace.VerbLogs, strings.TrimSpace(string(record)))
	}
	return len(record), nil
}
