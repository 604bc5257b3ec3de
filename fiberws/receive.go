package fiberws

import (
	"errors"
	"io"

	"github.com/gobwas/ws"
	"github.com/bartender/bartender"
)

// A frameHeader is the header of the next frame, which has been peeked but not consumed.
type frameHeader struct {
	ws.Header
	size int
}

// receiveNextFrame consumes one frame. It returns the message if the frame completes one, and
// otherwise the zero Type. A cancelled wait consumes nothing; after any other error c is
// closed.
func (c *Conn) receiveNextFrame() (Type, []byte, error) {
	h, err := c.peekHeader()
	if err != nil {
		return 0, nil, err
	}
	return c.receiveFrame(h)
}

// peekHeader waits for the next header, and checks it.
func (c *Conn) peekHeader() (frameHeader, error) {
	p, err := c.netConn.Peek(min(max(c.netConn.Buffered(), ws.MinHeaderSize), ws.MaxHeaderSize))
	if err == nil && len(p) < computeHeaderSize(p) {
		p, err = c.netConn.Peek(computeHeaderSize(p))
	}
	if err != nil {
		return frameHeader{}, c.handleReadError(err)
	}
	size := computeHeaderSize(p)
	h := frameHeader{parseHeader(p[:size]), size}
	return h, c.checkHeader(h.Header)
}

func (c *Conn) checkHeader(h ws.Header) error {
	state, remainingBytes := ws.StateServerSide, c.maxMessageBytes
	if c.isClient {
		state = ws.StateClientSide
	}
	isDeflated := h.OpCode == ws.OpContinuation && c.assembly.isDeflated
	if c.windowBits != 0 && h.Rsv == ws.Rsv(true, false, false) && (h.OpCode == ws.OpText || h.OpCode == ws.OpBinary) {
		state, isDeflated = state.Set(ws.StateExtended), true
	}
	if isDeflated {
		remainingBytes = computeMaxDeflatedSize(remainingBytes)
	}
	if c.assembly.messageType != 0 {
		state = state.Set(ws.StateFragmented)
		remainingBytes -= c.messageBuf.Len()
	}
	err := ws.CheckHeader(h, state)
	switch {
	case err != nil:
		return c.closeWithProtocolError(CloseProtocolError, err)
	case h.Length < 0:
		return c.closeWithProtocolError(CloseProtocolError, ws.ErrHeaderLengthMSB)
	case h.OpCode.IsData() && h.Length > int64(remainingBytes):
		return c.closeWithTooLong()
	}
	return nil
}

// receiveFrame is receiveNextFrame for the peeked header h.
func (c *Conn) receiveFrame(h frameHeader) (Type, []byte, error) {
	frame, err := c.netConn.ReadN(h.size + int(h.Length))
	if err != nil {
		return 0, nil, c.handleReadError(err)
	}
	c.liveness.receivedFrame = true
	payload := frame[h.size:]
	if h.Masked {
		ws.Cipher(payload, h.Mask, 0)
	}
	switch h.OpCode {
	case ws.OpPing:
		if c.state == stateOpen {
			c.handlePing(payload)
		}
		return 0, nil, nil
	case ws.OpPong:
		c.handlePong(payload)
		return 0, nil, nil
	case ws.OpClose:
		return 0, nil, c.handleCloseFrame(payload)
	}
	return c.receiveData(h.Header, payload)
}

func (c *Conn) receiveData(h ws.Header, payload []byte) (Type, []byte, error) {
	m := &c.assembly
	if h.OpCode != ws.OpContinuation {
		c.messageBuf, *m = nil, messageAssembly{messageType: Type(h.OpCode), isDeflated: h.Rsv != 0}
	}
	validatedBytes := 0
	if c.messageBuf != nil && !m.isDeflated {
		validatedBytes = c.messageBuf.Len() - int(m.partialRuneBytes)
	}
	// Read returns a copy, so that the control reader can refill the input buffer while the
	// caller uses the message.
	if !h.Fin || c.messageBuf != nil || c.pull != nil || m.isDeflated {
		payload = c.appendToMessage(payload)
	}
	if m.isDeflated && h.Fin {
		var err error
		if payload, err = c.inflateAssembly(); err != nil {
			return 0, nil, err
		}
	}
	if m.messageType == Text && !m.isDeflated {
		validLength, ok := validateUTF8Prefix(payload[validatedBytes:])
		m.partialRuneBytes = uint8(len(payload) - validatedBytes - validLength)
		if !ok || h.Fin && m.partialRuneBytes > 0 {
			return 0, nil, c.closeWithProtocolError(CloseInvalidData, errInvalidText)
		}
	}
	if !h.Fin {
		return 0, nil, nil
	}
	t := m.messageType
	m.messageType = 0
	if c.state != stateOpen {
		c.releaseMessage()
		return 0, nil, nil
	}
	return t, payload, nil
}

// handleReadError closes c, unless err is a cancellation or ErrNotInFiber.
func (c *Conn) handleReadError(err error) error {
	if errors.Is(err, bartender.ErrCanceled) || errors.Is(err, bartender.ErrNotInFiber) {
		return err
	}
	return c.disconnect(convertEOF(err))
}

// convertEOF returns a *CloseError with CloseAbnormal if err is the end of input, and otherwise
// err.
func convertEOF(err error) error {
	if err == io.EOF || err == io.ErrUnexpectedEOF {
		return &CloseError{Code: CloseAbnormal}
	}
	return err
}
