package fiberws_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/gobwas/ws"
	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberws"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The cases here follow the sections of the Autobahn test suite, whose numbers are
// in the comments. Its sections 12 and 13 are about compression, which deflate_test.go covers.

type frames = []ws.Frame

// A protocolCase is the frames sent to an echoing Conn, and all the frames expected in reply.
type protocolCase struct {
	name            string
	input, expected frames
}

// roles lists the three ways to receive messages. Each start returns a function that connects
// a rawPeer to an echoing Conn.
var roles = []struct {
	name  string
	start func(*testing.T, *bartender.Context) func() *rawPeer
}{
	{"Message", func(t *testing.T, c *bartender.Context) func() *rawPeer {
		return startServer(t, c, fiberws.Handler{Message: echoMessage}).connectRawPeer
	}},
	{"Open", func(t *testing.T, c *bartender.Context) func() *rawPeer {
		return startServer(t, c, fiberws.Handler{Open: runEchoLoop}).connectRawPeer
	}},
	{"Dial", func(t *testing.T, c *bartender.Context) func() *rawPeer {
		return func() *rawPeer {
			conn, p := dialRawPeer(t, c)
			c.Go(func() { runEchoLoop(conn) })
			return p
		}
	}},
}

// runProtocolCases runs each case in every role, once in a single write and once in up to 64
// small writes. A case that expects no close frame must leave the connection able to complete
// a closing handshake.
func runProtocolCases(t *testing.T, cases ...protocolCase) {
	for _, role := range roles {
		t.Run(role.name, func(t *testing.T) {
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
				connect := role.start(t, c)
				for _, x := range cases {
					x.run(t, connect(), false)
					x.run(t, connect(), true)
				}
			})
		})
	}
}

func (x protocolCase) run(t *testing.T, p *rawPeer, splitWrites bool) {
	defer func() {
		if t.Failed() {
			t.Logf("in the case %q, split writes: %v", x.name, splitWrites)
		}
	}()
	c := p.Context()
	require.NoError(t, p.SetDeadline(c.Now().Add(testTimeout)))
	if n := len(x.expected); n == 0 || x.expected[n-1].Header.OpCode != ws.OpClose {
		x.input = append(slices.Clip(x.input), closeFrame(1000, ""))
		x.expected = append(slices.Clip(x.expected), closeFrame(1000, ""))
	}
	wire := p.encodeFrames(x.input...)
	size := len(wire)
	if splitWrites {
		size = 1 + len(wire)/64
	}
	writer := c.Go(func() {
		for chunk := range slices.Chunk(wire, size) {
			p.Write(chunk) // fails after an invalid frame has closed the connection
			c.Yield()
		}
	})
	p.expectFrames(x.expected...)
	p.expectEOF()
	require.NoError(t, writer.Wait())
}

func newEchoCase(name string, f ...ws.Frame) protocolCase { return protocolCase{name, f, f} }

// newRejectionCase puts invalid frames between valid ones, of which only the first may be
// echoed.
func newRejectionCase(name string, code int, invalid ...ws.Frame) protocolCase {
	return protocolCase{
		name, slices.Concat(frames{textFrame("before")}, invalid, frames{pingFrame("after"), textFrame("after")}),
		frames{textFrame("before"), closeFrame(code, "")},
	}
}

// Section 1.
func TestMessagesOfEachLengthEncodingAreEchoed(t *testing.T) {
	var cases []protocolCase
	for _, n := range []int{0, 1, 125, 126, 127, 128, 65535, 65536} {
		cases = append(cases, newEchoCase(fmt.Sprint(n, " bytes"), textFrame(strings.Repeat("*", n)), binaryFrame(strings.Repeat("\xfe", n))))
	}
	runProtocolCases(t, cases...)
}

// Section 2.
func TestPingsGetPongsAndUnsolicitedPongsAreIgnored(t *testing.T) {
	longest := strings.Repeat("\xfe", 125)
	many := protocolCase{name: "ten pings"}
	for i := range 10 {
		many.input = append(many.input, pingFrame(fmt.Sprint(i)))
		many.expected = append(many.expected, pongFrame(fmt.Sprint(i)))
	}
	runProtocolCases(t, many,
		protocolCase{"payloads", frames{pingFrame(""), pingFrame("\x00\xff\xfe"), pingFrame(longest)}, frames{pongFrame(""), pongFrame("\x00\xff\xfe"), pongFrame(longest)}},
		protocolCase{"stray pongs", frames{pongFrame(""), pongFrame("stray"), pingFrame("p")}, frames{pongFrame("p")}},
		newRejectionCase("long ping", 1002, pingFrame(longest+"x")),
		newRejectionCase("long pong", 1002, pongFrame(longest+"x")))
}

// Sections 3 and 4, and the rules of RFC 6455, section 5.1.
func TestReservedBitsAndOpcodesAndWrongMaskingAreRejected(t *testing.T) {
	var cases []protocolCase
	for rsv := byte(1); rsv <= 7; rsv++ {
		f := frames{textFrame("x"), binaryFrame("x"), pingFrame("x"), closeFrame(1000, "")}[rsv%4]
		f.Header.Rsv = rsv
		cases = append(cases, newRejectionCase(fmt.Sprint("reserved bits ", rsv), 1002, f))
	}
	for _, op := range []ws.OpCode{3, 4, 5, 6, 7, 11, 12, 13, 14, 15} {
		cases = append(cases, newRejectionCase(fmt.Sprint("opcode ", op), 1002, newFrame(op, true, strings.Repeat("x", int(op%2)))))
	}
	for _, f := range (frames{textFrame("x"), pingFrame("")}) {
		f.Header.Masked = true
		cases = append(cases, newRejectionCase("wrong masking", 1002, f))
	}
	runProtocolCases(t, cases...)
}

// Section 5.
func TestFragmentsAreJoinedAroundControlFrames(t *testing.T) {
	runProtocolCases(t,
		protocolCase{"two", frames{firstFragment("a"), lastFragment("b")}, frames{textFrame("ab")}},
		protocolCase{"binary", frames{newFrame(ws.OpBinary, false, "\xff"), middleFragment("\xfe"), lastFragment("")}, frames{binaryFrame("\xff\xfe")}},
		protocolCase{"empty", frames{firstFragment(""), middleFragment(""), lastFragment(""), firstFragment(""), middleFragment("m"), lastFragment("")}, frames{textFrame(""), textFrame("m")}},
		protocolCase{
			"control frames between",
			frames{firstFragment("a"), pingFrame("1"), middleFragment("b"), pongFrame("x"), pingFrame("2"), lastFragment("c"), textFrame("d"), firstFragment("e"), lastFragment("f")},
			frames{pongFrame("1"), pongFrame("2"), textFrame("abc"), textFrame("d"), textFrame("ef")},
		},
		protocolCase{"close between", frames{firstFragment("a"), closeFrame(1000, ""), lastFragment("b")}, frames{closeFrame(1000, "")}},
		newRejectionCase("fragmented ping", 1002, newFrame(ws.OpPing, false, "a"), lastFragment("b")),
		newRejectionCase("fragmented pong", 1002, newFrame(ws.OpPong, false, "a"), lastFragment("b")),
		newRejectionCase("fragmented close", 1002, newFrame(ws.OpClose, false, "\x03\xe8")),
		newRejectionCase("last with no first", 1002, lastFragment("a")),
		newRejectionCase("middle with no first", 1002, middleFragment("a"), lastFragment("b")),
		newRejectionCase("text within text", 1002, firstFragment("a"), textFrame("b")),
		newRejectionCase("first within text", 1002, firstFragment("a"), firstFragment("b"), lastFragment("c")),
		protocolCase{"last after last", frames{firstFragment("a"), lastFragment("b"), lastFragment("c")}, frames{textFrame("ab"), closeFrame(1002, "")}})
}

// fragmentByByte returns s as a text message with one fragment for each byte.
func fragmentByByte(s string) frames {
	f := frames{firstFragment("")}
	for i := range len(s) {
		f = append(f, middleFragment(s[i:i+1]))
	}
	return append(f, lastFragment(""))
}

// Section 6.
func TestValidTextIsAcceptedInAnyFragmentation(t *testing.T) {
	boundaries := "\x00\x7f\u0080\u07ff\u0800\ud7ff\ue000\ufffd\ufffe\uffff\U00010000\U0001ffff\U0010ffff"
	var cases []protocolCase
	for _, s := range []string{"κόσμε", "grüß 世界 🙂", boundaries} {
		cases = append(cases, newEchoCase(s, textFrame(s)), protocolCase{s + " by bytes", fragmentByByte(s), frames{textFrame(s)}})
	}
	runProtocolCases(t, cases...)
}

// Section 6.
func TestInvalidTextIsRejected(t *testing.T) {
	var cases []protocolCase
	for _, s := range []string{
		"\x80", "a\xbf", "\xc2\x80\x80", // stray continuation bytes
		"\xc2", "\xe0\xa0", "\xf0\x90\x80", "\xc2 ", "\xe1\x80a", // truncated sequences
		"\xc0\xaf", "\xc1\xbf", "\xe0\x9f\xbf", "\xf0\x8f\xbf\xbf", "\xc0\x80", // overlong forms
		"\xed\xa0\x80", "\xed\xbf\xbf", "\xed\xa0\x80\xed\xb0\x80", // surrogates
		"\xf4\x90\x80\x80", "\xf8\x88\x80\x80\x80", "\xfc\x84\x80\x80\x80\x80", "\xfe", "\xff", // beyond Unicode
	} {
		name := fmt.Sprintf("%q", s)
		cases = append(cases, newRejectionCase(name, 1007, textFrame("κ"+s)), newRejectionCase(name+" by bytes", 1007, fragmentByByte(s)...))
	}
	runProtocolCases(t, append(cases,
		protocolCase{"before the last fragment", frames{firstFragment("κόσμε"), middleFragment("\xf4\x90\x80\x80")}, frames{closeFrame(1007, "")}},
		protocolCase{"before the last byte", frames{firstFragment("κόσμε\xf4"), middleFragment("\x90")}, frames{closeFrame(1007, "")}})...)
}

// Section 7.
func TestCloseFramesAreCheckedAndEchoed(t *testing.T) {
	longest := strings.Repeat("*", 123)
	cases := []protocolCase{
		{"nothing follows", frames{textFrame("a"), closeFrame(1000, ""), textFrame("b"), pingFrame("c"), closeFrame(1000, "")}, frames{textFrame("a"), closeFrame(1000, "")}},
		newEchoCase("no code", newFrame(ws.OpClose, true, "")),
		newEchoCase("the longest reason", closeFrame(1000, longest)),
		newEchoCase("after a large message", textFrame(strings.Repeat("*", 256<<10)), closeFrame(1000, "")),
		newRejectionCase("half a code", 1002, newFrame(ws.OpClose, true, "\x03")),
		newRejectionCase("too long a reason", 1002, closeFrame(1000, longest+"*")),
		newRejectionCase("an invalid reason", 1007, closeFrame(1000, "\xed\xa0\x80")),
	}
	for _, code := range []int{1000, 1001, 1002, 1003, 1007, 1008, 1009, 1010, 1011, 1012, 1013, 1014, 3000, 3999, 4000, 4999} {
		cases = append(cases, newEchoCase(fmt.Sprint("code ", code), closeFrame(code, "why")))
	}
	for _, code := range []int{0, 999, 1004, 1005, 1006, 1015, 1016, 1100, 2000, 2999, 5000, 65535} {
		cases = append(cases, newRejectionCase(fmt.Sprint("code ", code), 1002, closeFrame(code, "")))
	}
	runProtocolCases(t, cases...)
}

// Sections 9 and 10.
func TestLargeAndNumerousMessagesAreEchoed(t *testing.T) {
	large := strings.Repeat("0123456789abcdé", 16<<10)
	fragments := frames{firstFragment("")}
	for chunk := range slices.Chunk([]byte(large), 1300) {
		fragments = append(fragments, middleFragment(string(chunk)))
	}
	runProtocolCases(t,
		protocolCase{"256 KiB in fragments", append(fragments, lastFragment("")), frames{textFrame(large)}},
		newEchoCase("a thousand", slices.Repeat(frames{textFrame("small")}, 1000)...))
}

// Section 9.
func TestTheDefaultLimitIs16MiB(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		conn := startServer(t, c, fiberws.Handler{Message: echoMessage}).dial()
		large := make([]byte, 16<<20+1)
		require.NoError(t, conn.Send(fiberws.Binary, large[1:]))
		_, p, err := conn.Read()
		require.NoError(t, err)
		assert.Equal(t, 16<<20, len(p))

		conn.Send(fiberws.Binary, large) // the server may close before it has read the whole message
		_, _, err = conn.Read()
		assert.Equal(t, &fiberws.CloseError{Code: fiberws.CloseTooBig, Reason: "the limit is 16777216 bytes"}, err)
	})
}

func TestALengthWithItsTopBitSetIsRejected(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startServer(t, c, fiberws.Handler{Message: echoMessage})
		p := s.connectRawPeer()
		p.writeBytes([]byte("\x82\xff\x80\x00\x00\x00\x00\x00\x00\x01mask"))
		p.expectFrames(closeFrame(1002, ""))
		assert.ErrorIs(t, mustReceive(t, s.closeErrors), fiberws.ErrProtocol)
	})
}
