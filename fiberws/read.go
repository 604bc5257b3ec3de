package fiberws

import (
	"context"
	"fmt"
	"time"

	"github.com/bartender/bartender"
)

// controlReaderDelay is how long input can remain unread before the control reader starts.
const controlReaderDelay = 100 * time.Millisecond

// pullState is the state of a Conn whose messages are received with Read. While no fiber is in
// Read, a control reader fiber handles ping and close frames. It stops at the first data
// frame, which it leaves for Read, and then searches ahead for any pong that Ping awaits.
type pullState struct {
	readInProgress bool             // a fiber is in Read
	alarm          bartender.Alarm  // calls startControlReader; zero unless it is set
	controlReader  *bartender.Fiber // nil unless it is running
}

var (
	errReadInProgress = fmt.Errorf("fiberws: another fiber is in Read: %w", bartender.ErrBusy)
	errReadAfterOpen  = fmt.Errorf("fiberws: once Open has returned, messages go to Handler.Message: %w", bartender.ErrBusy)
)

// Read returns the next message. The slice is valid until the next Read or the return of
// Handler.Open. On a server, only Open may call it. One fiber may read at a time.
//
// If the wait is cancelled or times out, nothing is lost and c stays usable. Any
// other error is that of Err. After Close, Read waits for the closing handshake.
// Can wait.
func (c *Conn) Read() (Type, []byte, error) {
	if !c.loop.OnLoop() {
		return c.readFromGoroutine()
	}
	pull := c.pull
	switch {
	case pull == nil && c.state == stateOpen:
		return 0, nil, errReadAfterOpen
	case pull == nil || c.state == stateClosed:
		return 0, nil, c.err
	case pull.readInProgress:
		return 0, nil, errReadInProgress
	}
	pull.readInProgress = true
	defer c.endRead(pull)
	if err := pull.stopControlReader(); err != nil {
		return 0, nil, err
	}
	c.releaseMessage()
	c.liveness.readPaused = false
	for {
		t, p, err := c.receiveNextFrame()
		if t != 0 || err != nil {
			return t, p, err
		}
	}
}

func (c *Conn) readFromGoroutine() (t Type, p []byte, err error) {
	err = c.loop.Call(context.Background(), func() (err error) {
		t, p, err = c.Read()
		return err
	})
	return t, p, err
}

func (c *Conn) endRead(pull *pullState) {
	pull.readInProgress = false
	c.liveness.readPaused = c.pull != nil
	if c.activePings() != nil && c.state == stateOpen {
		c.startControlReader()
	} else {
		c.scheduleControlReader()
	}
}

// scheduleControlReader starts the control reader after controlReaderDelay, so that a loop
// around Read does not start a fiber for each message.
func (c *Conn) scheduleControlReader() {
	if pull := c.pull; pull != nil && pull.alarm == (bartender.Alarm{}) && c.state != stateClosed {
		pull.alarm = c.loop.After(controlReaderDelay, c.startControlReader)
	}
}

func (c *Conn) startControlReader() {
	pull := c.pull
	if pull == nil {
		return
	}
	pull.clearAlarm(c.loop)
	if pull.readInProgress || pull.controlReader != nil {
		return
	}
	pull.controlReader = c.loop.Go(func() {
		c.liveness.readPaused = false
		c.readControlFrames()
		c.liveness.readPaused = true
		if c.state == stateOpen {
			c.scanForPongs()
			if c.state == stateClosing { // Close ended the scan
				c.readControlFrames()
			}
		}
		pull.controlReader = nil
	}).SetName("fiberws control reader")
}

// readControlFrames is the body of the control reader. It leaves errors for Read and Send to
// report.
func (c *Conn) readControlFrames() {
	for {
		h, err := c.peekHeader()
		if err != nil || h.OpCode.IsData() && c.state == stateOpen {
			return
		}
		if _, _, err := c.receiveFrame(h); err != nil {
			return
		}
	}
}

func (p *pullState) clearAlarm(loop *bartender.Context) {
	loop.DeleteAlarm(p.alarm)
	p.alarm = bartender.Alarm{}
}

func (p *pullState) stopControlReader() error {
	if p.controlReader == nil {
		return nil
	}
	p.controlReader.Cancel()
	return p.controlReader.Wait()
}

// endPullMode stops the control reader, so that serveFrame receives all further input.
func (c *Conn) endPullMode() {
	pull := c.pull
	c.pull = nil
	pull.clearAlarm(c.loop)
	_ = c.loop.Shield(pull.stopControlReader) // fails only after the grace period of Context.Close
	c.liveness.readPaused = false
	if pull.readInProgress && c.onMessage != nil {
		c.closeWithHandlerError(errReadAfterOpen)
	}
	if c.assembly.messageType == 0 {
		c.discardMessage()
		c.netConn.SetHeld(0)
	}
}
