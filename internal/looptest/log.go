package looptest

import (
	"log/slog"

	"github.com/bartender/bartender"
)

// A Log buffers up to 1,024 records that a Context logs, one string per record.
type Log chan string

// NewLog returns a Log and the option that makes a Context write to it.
func NewLog() (Log, bartender.Option) {
	log := make(Log, 1024)
	return log, bartender.WithLogger(slog.New(slog.NewTextHandler(log, nil)))
}

// Write adds one record. It never blocks.
func (l Log) Write(record []byte) (int, error) {
	select {
	case l <- string(record):
	default:
	}
	return len(record), nil
}
