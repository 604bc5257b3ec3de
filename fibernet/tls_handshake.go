package fibernet

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"runtime"
	"sync"
	"time"

	"github.com/bartender/bartender"
	"golang.org/x/sys/unix"
)

const (
	handshakeTimeout = 10 * time.Second
	// handshakeMemory is the approximate memory use of a handshake before any input: a fiber,
	// a goroutine, and the state of crypto/tls.
	handshakeMemory = 32 << 10
	// handshakeReadSize is the maximum number of input bytes for one handshake step.
	handshakeReadSize = 16 << 10
)

type tlsRole bool

const (
	clientRole tlsRole = false
	serverRole tlsRole = true
)

// A handshake runs tls.Conn.HandshakeContext on a goroutine, which keeps the cryptography
// and the Config's callbacks off the loop. That goroutine never uses the socket. It runs
// in steps, each until it needs more input, and a fiber performs the I/O between steps.
// The two never run concurrently, so the fields need no lock.
type handshake struct {
	input, output []byte
	memory        int // in bytes; accessed only by the fiber

	resume   chan struct{} // starts a step; closed to abandon the handshake
	paused   chan struct{} // signals the end of a step; closed after the last step
	finished bool
	err      error
}

// startHandshake starts the handshake fiber, which owns the read lock until it ends.
func (c *Conn) startHandshake(role tlsRole, cfg *tls.Config) {
	t := &tlsSession{owner: c, handshake: &handshake{input: c.in.takeAll(), memory: handshakeMemory}}
	if role == serverRole {
		t.conn = tls.Server(tlsTransport{t}, cfg)
	} else {
		t.conn = tls.Client(tlsTransport{t}, cfg)
	}
	c.sock.ensureOptional().tls = t
	c.sock.flags[dirRead] |= flagLocked
	c.sock.disarmHangUp()
	c.sock.loop().Go(func() { t.runHandshakeFiber(role) }).SetNameFunc(func() string {
		return fmt.Sprint("TLS handshake with ", c.RemoteAddr())
	})
}

func (t *tlsSession) runHandshakeFiber(role tlsRole) {
	c := t.owner
	timeout := handshakeTimeout
	if idle := c.idleTimeout(); idle > 0 {
		timeout = min(timeout, idle)
	}
	err := c.sock.loop().Timeout(timeout, func() error { return t.runHandshakeSteps(role) })
	if h := t.handshake; err == nil {
		t.state, t.leftoverInput, t.handshake = tlsEstablished, h.input, nil
	} else {
		t.failHandshake(err)
	}
	c.sock.unlock(dirRead)
	c.sock.wakeWaiters(dirRead)
	c.flush()
}

// runHandshakeSteps alternates handshake steps with socket I/O until the handshake has
// finished.
func (t *tlsSession) runHandshakeSteps(role tlsRole) error {
	h := t.handshake
	// A server waits for the ClientHello before the first step, so a silent client costs no
	// goroutine.
	for needsInput := role == serverRole && len(h.input) == 0; !h.finished; needsInput = true {
		if needsInput {
			if err := t.waitForRecords(); err != nil {
				return err
			}
		}
		if err := t.rejectPlaintext(); err != nil {
			return err
		}
		_, err := bartender.Offload(t.owner.sock.loop(), t.runHandshakeStep)
		if err != nil {
			return err
		}
		t.appendRecords(h.output)
		h.output = nil
		t.owner.flush()
	}
	return h.err
}

// rejectPlaintext sends Handler.PlaintextReply and returns an error, if the first input of an
// accepted connection is text.
func (t *tlsSession) rejectPlaintext() error {
	c, h, s := t.owner, t.handshake, t.owner.server()
	if h.resume != nil || len(h.input) == 0 || s == nil || c.lifecycle.opened || s.handler.PlaintextReply == "" {
		return nil
	}
	if lowerCase := h.input[0] | 0x20; lowerCase < 'a' || lowerCase > 'z' {
		return nil
	}
	t.appendRecords([]byte(s.handler.PlaintextReply))
	c.flush()
	return errors.New("the client sent plaintext")
}

// waitForRecords receives the input for the next step. It checks the descriptor and not
// isClosed, because a handshake continues after Close if output is queued.
func (t *tlsSession) waitForRecords() error {
	c, h := t.owner, t.handshake
	for c.sock.fd.Number() >= 0 {
		b := getBuffer(handshakeReadSize)
		n, err := c.recv(b.freeSpace())
		h.input = bytes.Clone(b.data[:n])
		h.memory += 2 * n // crypto/tls buffers both the record and the message in it
		b.recycle()
		c.updateMemoryUsage()
		if err != unix.EAGAIN {
			return err
		}
		if err := c.sock.fd.Wait(bartender.Readable); err != nil {
			return err
		}
		c.sock.expectInput()
	}
	return c.sock.closedErr()
}

// stepStartMu, with runtime.Gosched, starts the steps of all handshakes one at a time,
// each when Go's scheduler has a free thread. So a burst of handshakes does not fill the
// run queues ahead of the loops. It is unlocked during the step, so a blocking callback
// delays no other handshake.
var stepStartMu sync.Mutex

// runHandshakeStep runs the handshake goroutine until it needs input or finishes. It runs
// off the loop.
func (t *tlsSession) runHandshakeStep(ctx context.Context) (none struct{}, _ error) {
	stepStartMu.Lock()
	runtime.Gosched()
	stepStartMu.Unlock()
	h := t.handshake
	if h.resume == nil {
		h.resume, h.paused = make(chan struct{}), make(chan struct{}, 1)
		go t.runHandshakeGoroutine(ctx)
	} else {
		h.resume <- struct{}{}
	}
	select {
	case <-h.paused:
	case <-ctx.Done(): // a callback may be blocked, so the handshake goroutine keeps ownership of h's fields
	}
	return none, ctx.Err()
}

func (t *tlsSession) runHandshakeGoroutine(ctx context.Context) {
	h := t.handshake
	defer func() {
		if v := recover(); v != nil {
			h.err = t.owner.logPanic(v)
		}
		h.finished = true
		close(h.paused)
	}()
	h.err = errors.New("a callback of the tls.Config called runtime.Goexit")
	h.err = t.conn.HandshakeContext(ctx)
}

// read implements tlsTransport.Read on the handshake goroutine.
func (h *handshake) read(p []byte) (int, error) {
	if len(h.input) == 0 {
		h.paused <- struct{}{}
		_, resumed := <-h.resume
		if !resumed {
			return 0, io.ErrClosedPipe
		}
	}
	return takePrefix(p, &h.input), nil
}

// waitForExit blocks until the handshake goroutine has ended. It runs off the loop.
func (h *handshake) waitForExit(context.Context) (none struct{}, _ error) {
	for range h.paused {
	}
	return none, nil
}

// failHandshake makes all reads and writes fail with err, the error of the handshake.
func (t *tlsSession) failHandshake(err error) {
	c, h := t.owner, t.handshake
	if h.resume != nil {
		close(h.resume)
		bartender.StartTask(c.sock.loop(), h.waitForExit) // so that Context.Close leaves no goroutine
	}
	t.state = tlsFailed
	if c.out.queuedBytes > 0 && c.sock.loop().Err() != nil {
		c.sock.loop().ReportLoss(c.newDataLossError(errors.New("the Context closed during the TLS handshake")))
		c.dropOutput()
	}
	c.sock.endInput(fmt.Errorf("TLS handshake: %w", err))
	c.failWrites(err)
}
