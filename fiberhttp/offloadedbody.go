package fiberhttp

import (
	"context"
	"io"

	"github.com/bartender/bartender"
)

// An offloadedBody reads and closes a request body on other goroutines, while only the calling
// fiber waits.
type offloadedBody struct {
	loop      *bartender.Context
	source    io.ReadCloser
	buffer    []byte // what source reads into, because an abandoned Read outlives the caller's slice
	isReading bool   // a Read is in progress, or was abandoned
}

func (b *offloadedBody) Read(p []byte) (int, error) {
	if err := b.loop.Err(); err != nil {
		return 0, err
	}
	if len(b.buffer) < len(p) || b.isReading {
		b.buffer = make([]byte, len(p))
	}
	buffer := b.buffer[:len(p)]
	b.isReading = true
	n, err := offloadAbandonable(b.loop, func() (int, error) { return b.source.Read(buffer) })
	b.isReading = b.loop.Err() != nil
	return copy(p, buffer[:n]), err
}

// Close closes source even if the fiber is cancelled, which ends an abandoned Read.
func (b *offloadedBody) Close() error {
	_, err := offloadAbandonable(b.loop, func() (int, error) { return 0, b.source.Close() })
	return err
}

// offloadAbandonable is Offload, except that fn runs even if the fiber is cancelled, and a
// cancelled fiber does not wait for it.
func offloadAbandonable(loop *bartender.Context, fn func() (int, error)) (int, error) {
	task := bartender.StartTask(loop, func(context.Context) (int, error) { return fn() })
	defer task.Abandon()
	return task.Value()
}
