package fiberws_test

import (
	"bytes"
	"context"
	"io"
	"net"
	"slices"
	"testing"
	"unicode/utf8"

	"github.com/gobwas/ws"
	"github.com/bartender/bartender"
	"github.com/stretchr/testify/require"
)

// FuzzFramesMatchReferenceModel sends arbitrary bytes, in writes of arbitrary size, to an
// echoing Conn in each role.
func FuzzFramesMatchReferenceModel(f *testing.F) {
	for role := range roles {
		p := &rawPeer{isClient: roles[role].name != "Dial"}
		for _, seed := range []frames{
			{textFrame("hello"), binaryFrame("\xff"), closeFrame(1000, "bye")},
			{firstFragment("\xce"), pingFrame("p"), middleFragment("\xba\xf0\x9f"), pongFrame(""), lastFragment("\x99\x82")},
			{firstFragment("\xf4"), middleFragment("\x90")},
			{textFrame(largePayload[:200]), lastFragment("stray")},
			{newFrame(ws.OpClose, true, "")},
		} {
			f.Add(p.encodeFrames(seed...), uint8(role), uint8(len(seed)))
		}
	}
	shareListener(f)
	f.Fuzz(func(t *testing.T, wire []byte, role, writeSize uint8) {
		if len(wire) > 4<<10 {
			t.Skip("the model takes quadratic time")
		}
		require.NoError(t, bartender.Run(context.Background(), func(c *bartender.Context) error {
			p := roles[int(role)%len(roles)].start(t, c)()
			require.NoError(t, p.SetDeadline(c.Now().Add(testTimeout)))
			for part := range slices.Chunk(wire, 1+int(writeSize)) {
				p.Write(part) // may fail after an invalid frame has closed the connection
				c.Yield()
			}
			p.CloseWrite()
			p.expectFrames(runReferenceModel(wire, p.isClient)...)
			p.expectEOF()
			return nil
		}))
	})
}

// shareListener sets sharedListener until f ends.
func shareListener(f *testing.F) {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(f, err)
	sharedListener = l
	f.Cleanup(func() {
		sharedListener = nil
		l.Close()
	})
}

// runReferenceModel returns the frames that an echoing endpoint sends for wire, according to
// RFC 6455. It is not optimized.
func runReferenceModel(wire []byte, masked bool) (replies frames) {
	r := bytes.NewReader(wire)
	var op ws.OpCode // the opcode of the incomplete message
	var message []byte
	for {
		hasCompleteHeader := r.Len() >= 2 && r.Len() >= referenceHeaderSize(wire[len(wire)-r.Len():])
		h, err := ws.ReadHeader(r)
		isControl := h.OpCode >= 8
		switch {
		case !hasCompleteHeader:
			return replies
		case err != nil, h.Rsv != 0, h.Masked != masked, h.OpCode&7 > 2,
			isControl && (!h.Fin || h.Length > 125), !isControl && (h.OpCode == 0) == (op == 0):
			return append(replies, closeFrame(1002, ""))
		case !isControl && h.Length > int64(16<<20-len(message)):
			return append(replies, closeFrame(1009, ""))
		case h.Length > int64(r.Len()):
			return replies
		}
		payload := make([]byte, h.Length)
		io.ReadFull(r, payload)
		for i := range payload {
			payload[i] ^= h.Mask[i%4]
		}
		switch {
		case h.OpCode == ws.OpClose:
			return append(replies, computeCloseReply(payload))
		case h.OpCode == ws.OpPing:
			replies = append(replies, pongFrame(string(payload)))
		case !isControl:
			op, message = max(op, h.OpCode), append(message, payload...)
			if op == ws.OpText && !utf8.Valid(message) && (h.Fin || !canBecomeValid(message)) {
				return append(replies, closeFrame(1007, ""))
			}
			if h.Fin {
				replies = append(replies, newFrame(op, true, string(message)))
				op, message = 0, nil
			}
		}
	}
}

func referenceHeaderSize(p []byte) int {
	return 2 + int(p[1]>>7)*4 + map[byte]int{126: 2, 127: 8}[p[1]&0x7f]
}

// canBecomeValid reports whether the lowest or highest continuation bytes complete p to valid
// UTF-8.
func canBecomeValid(p []byte) bool {
	return slices.ContainsFunc([]string{"\x80", "\x80\x80", "\x80\x80\x80", "\xbf\xbf", "\xbf\xbf\xbf"}, func(end string) bool {
		return utf8.ValidString(string(p) + end)
	})
}

func computeCloseReply(payload []byte) ws.Frame {
	if len(payload) == 0 {
		return newFrame(ws.OpClose, true, "")
	}
	if len(payload) == 1 {
		return closeFrame(1002, "")
	}
	code := int(payload[0])<<8 | int(payload[1])
	switch {
	case code < 1000, code > 1003 && code < 1007, code > 1014 && code < 3000, code > 4999:
		return closeFrame(1002, "")
	case !utf8.Valid(payload[2:]):
		return closeFrame(1007, "")
	}
	return closeFrame(code, string(payload[2:]))
}
