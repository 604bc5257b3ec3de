package fiberws_test

import (
	"bytes"
	"compress/flate"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/gobwas/ws"
	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/fiberws"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const noContextTakeover = "permessage-deflate; server_no_context_takeover; client_no_context_takeover"

// deflateText compresses message with the standard library, as RFC 7692 describes.
func deflateText(message string) string {
	var b strings.Builder
	w, _ := flate.NewWriter(&b, flate.BestCompression)
	io.WriteString(w, message)
	w.Flush()
	return strings.TrimSuffix(b.String(), "\x00\x00\xff\xff")
}

// readInflated reads one message, and decompresses it with the standard library if RSV1 is set.
func (p *rawPeer) readInflated() (message string, wireSize int) {
	f := p.readFrame()
	require.True(p.t, f.Header.OpCode.IsData(), "opcode %v, payload %q", f.Header.OpCode, f.Payload)
	if f.Header.Rsv == 0 {
		return string(f.Payload), len(f.Payload)
	}
	inflated, err := io.ReadAll(flate.NewReader(strings.NewReader(string(f.Payload) + "\x00\x00\xff\xff\x01\x00\x00\xff\xff")))
	require.NoError(p.t, err)
	return string(inflated), len(f.Payload)
}

func withRSV(rsv byte, f ws.Frame) ws.Frame {
	f.Header.Rsv = rsv
	return f
}

func withRSV1(f ws.Frame) ws.Frame { return withRSV(4, f) }

func generateRandomText(size int) string {
	p := make([]byte, size)
	rand.NewChaCha8([32]byte{}).Read(p)
	return string(p)
}

func (s *testServer) connectWithOffer(offer string) (p *rawPeer, accepted string) {
	p, response := s.sendRequest(handshakePrefix + "Sec-WebSocket-Extensions: " + offer + "\r\n\r\n")
	require.Equal(s.t, http.StatusSwitchingProtocols, response.StatusCode)
	return p, response.Header.Get("Sec-WebSocket-Extensions")
}

func dialWithExtensions(t *testing.T, c *bartender.Context, accepted string, opts ...fiberws.DialOption) (*rawPeer, *fiberws.Conn, error) {
	return dialWithResponse(t, c, func(r *http.Request) string {
		assert.Equal(t, noContextTakeover+"; client_max_window_bits", r.Header.Get("Sec-WebSocket-Extensions"))
		return formatAcceptResponse(r) + "Sec-WebSocket-Extensions: " + accepted + "\r\n\r\n"
	}, append(opts, fiberws.WithCompression())...)
}

// forEachDeflateRole runs test in each of the three roles. connect returns a rawPeer whose
// echoing Conn has negotiated compression, with the given window for its own output.
func forEachDeflateRole(t *testing.T, maxMessage int, test func(t *testing.T, connect func(windowBits int) *rawPeer)) {
	for name, h := range echoHandlers {
		t.Run(name, func(t *testing.T) {
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
				h.Compression, h.MaxMessage = true, maxMessage
				s := startServer(t, c, h)
				test(t, func(windowBits int) *rawPeer {
					p, _ := s.connectWithOffer(fmt.Sprint("permessage-deflate; server_max_window_bits=", windowBits))
					return p
				})
			})
		})
	}
	t.Run("Dial", func(t *testing.T) {
		looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
			test(t, func(windowBits int) *rawPeer {
				accepted := fmt.Sprint(noContextTakeover, "; client_max_window_bits=", windowBits)
				p, conn, err := dialWithExtensions(t, c, accepted, fiberws.WithMaxMessage(maxMessage))
				require.NoError(t, err)
				c.Go(func() { runEchoLoop(conn) })
				return p
			})
		})
	})
}

func TestServerAcceptsFirstValidDeflateOffer(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startServer(t, c, fiberws.Handler{Message: echoMessage, Compression: true})
		for offer, expected := range map[string]string{
			"permessage-deflate":                             noContextTakeover,
			noContextTakeover:                                noContextTakeover,
			"permessage-deflate; client_max_window_bits":     noContextTakeover,
			"permessage-deflate;client_max_window_bits=8":    noContextTakeover,
			"permessage-deflate; server_max_window_bits=15":  noContextTakeover + "; server_max_window_bits=15",
			`permessage-deflate; server_max_window_bits="8"`: noContextTakeover + "; server_max_window_bits=8",
			"x-other; a=b, permessage-deflate; unknown, permessage-deflate; server_max_window_bits=10, permessage-deflate": noContextTakeover + "; server_max_window_bits=10",
			"x-other\r\nSec-WebSocket-Extensions: permessage-deflate":                                                      noContextTakeover,
		} {
			_, actual := s.connectWithOffer(offer)
			assert.Equal(t, expected, actual, offer)
		}
		for _, parameters := range []string{
			"unknown", "server_max_window_bits", "server_max_window_bits=7", "server_max_window_bits=16", "server_max_window_bits=010",
			"client_max_window_bits=1", "server_no_context_takeover=1", "client_no_context_takeover; client_no_context_takeover", `"`,
		} {
			p, actual := s.connectWithOffer("permessage-deflate; " + parameters)
			assert.Empty(t, actual, parameters)
			p.sendFrames(withRSV1(textFrame(deflateText("not negotiated"))))
			p.expectFrames(closeFrame(1002, ""))
		}
		_, actual := startServer(t, c, fiberws.Handler{Message: echoMessage}).connectWithOffer("permessage-deflate")
		assert.Empty(t, actual, "compression is off by default")
	})
}

func TestClientValidatesDeflateResponse(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		for accepted, expected := range map[string]string{
			"x-other": "only permessage-deflate was offered",
			noContextTakeover + ", " + noContextTakeover:       "only permessage-deflate was offered",
			"permessage-deflate":                               "without the requested server_no_context_takeover",
			noContextTakeover + "; client_max_window_bits":     "has no value",
			noContextTakeover + "; server_max_window_bits=16":  "server_max_window_bits",
			noContextTakeover + "; server_no_context_takeover": "duplicate",
		} {
			_, _, err := dialWithExtensions(t, c, accepted)
			assert.ErrorAs(t, err, new(*fiberws.HandshakeError))
			assert.ErrorContains(t, err, expected)
		}
		for _, accepted := range []string{"", "permessage-deflate; server_no_context_takeover; server_max_window_bits=9"} {
			p, conn, err := dialWithExtensions(t, c, accepted)
			require.NoError(t, err)
			require.NoError(t, conn.Send(fiberws.Text, bytes.Repeat([]byte("a"), 1000)))
			_, wireSize := p.readInflated()
			assert.Equal(t, accepted != "", wireSize < 1000)
		}
	})
}

// The payloads that inflate to "Hello" are the examples of RFC 7692, section 7.2.3.
func TestCompressedFramesAreInflatedOrRejected(t *testing.T) {
	const hello, finalHello = "\xf2\x48\xcd\xc9\xc9\x07\x00", "\xf3\x48\xcd\xc9\xc9\x07\x00"
	const maxMessage = 2000
	newCase := func(name, payload, expected string) protocolCase {
		return protocolCase{name, frames{withRSV1(textFrame(payload))}, frames{textFrame(expected)}}
	}
	incompressible := generateRandomText(maxMessage)
	deflatedIncompressible := deflateText(incompressible)
	require.Greater(t, len(deflatedIncompressible), maxMessage)
	cases := []protocolCase{
		newCase("one block", hello, "Hello"),
		newCase("stored block", "\x00\x05\x00\xfa\xffHello\x00", "Hello"),
		newCase("BFINAL", finalHello+"\x00", "Hello"),
		newCase("two blocks", "\xf2\x48\x05\x00\x00\x00\xff\xff\xca\xc9\xc9\x07\x00", "Hello"),
		newCase("a block after BFINAL refers to the window", finalHello+"\xf2\x00\x11\x00\x00", "HelloHello"),
		newCase("empty block", "\x00", ""),
		newCase("empty payload", "", ""),
		{
			"fragments, then an uncompressed message",
			frames{withRSV1(firstFragment(hello[:3])), pingFrame("p"), middleFragment(hello[3:]), lastFragment(""), firstFragment("a"), lastFragment("b")},
			frames{pongFrame("p"), textFrame("Hello"), textFrame("ab")},
		},
		{"MaxMessage bytes that expand", frames{withRSV1(binaryFrame(deflatedIncompressible))}, frames{binaryFrame(incompressible)}},
		newRejectionCase("inflates above MaxMessage", 1009, withRSV1(textFrame(deflateText(strings.Repeat("a", maxMessage+1))))),
		newRejectionCase("uncompressed above MaxMessage", 1009, binaryFrame(incompressible+"a")),
		newRejectionCase("endless empty blocks", 1009, slices.Concat(
			frames{withRSV1(firstFragment(""))}, slices.Repeat(frames{middleFragment(strings.Repeat("\x00\x00\x00\xff\xff", 100))}, 10))...),
		newRejectionCase("too many final blocks", 1007, withRSV1(textFrame(strings.Repeat("\x03\x00", 1025)))),
		newRejectionCase("invalid UTF-8", 1007, withRSV1(textFrame(deflateText("a\xff")))),
		newRejectionCase("truncated UTF-8", 1007, withRSV1(textFrame(deflateText("a\xce")))),
		newRejectionCase("reserved block type", 1007, withRSV1(binaryFrame("\x06"))),
		newRejectionCase("truncated stream", 1007, withRSV1(binaryFrame(deflatedIncompressible[:100]))),
		newRejectionCase("context takeover", 1007, withRSV1(binaryFrame("\xf2\x00\x11\x00\x00"))),
		newRejectionCase("RSV1 on a continuation", 1002, withRSV1(firstFragment(hello[:3])), withRSV1(lastFragment(hello[3:]))),
		newRejectionCase("RSV1 on a ping", 1002, withRSV1(pingFrame(""))),
		newRejectionCase("RSV1 and RSV2", 1002, withRSV(6, textFrame(hello))),
	}
	forEachDeflateRole(t, maxMessage, func(t *testing.T, connect func(int) *rawPeer) {
		for _, x := range cases {
			x.run(t, connect(15), false)
			x.run(t, connect(15), true)
		}
	})
}

// Random data with a period of 2^n bytes compresses only if a match may reach that far back.
func TestOutputIsCompressedWithinNegotiatedWindow(t *testing.T) {
	forEachDeflateRole(t, 0, func(t *testing.T, connect func(int) *rawPeer) {
		for windowBits := 8; windowBits <= 15; windowBits++ {
			p := connect(windowBits)
			for period, expectCompression := range map[int]bool{1 << (windowBits - 2): true, 1<<windowBits + 1: false} {
				expected := strings.Repeat(generateRandomText(period), 8)
				p.sendFrames(withRSV1(binaryFrame(deflateText(expected))))
				actual, wireSize := p.readInflated()
				require.True(t, expected == actual)
				assert.Equal(t, expectCompression, wireSize < len(expected)/2, "windowBits %d, period %d, wireSize %d", windowBits, period, wireSize)
				assert.LessOrEqual(t, wireSize, len(expected))
			}
		}
	})
}

func TestInflatedMessageCountsAgainstBufferLimit(t *testing.T) {
	_, logOption := looptest.NewLog()
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startServer(t, c, fiberws.Handler{Compression: true, Message: func(conn *fiberws.Conn, _ fiberws.Type, _ []byte) error {
			_, err := conn.Ping()
			return err
		}})
		s.SetBufferLimit(1 << 20)
		p, _ := s.connectWithOffer("permessage-deflate")
		p.sendFrames(withRSV1(binaryFrame(deflateText(strings.Repeat("a", 2<<20)))))
		assert.ErrorIs(t, mustReceive(t, s.closeErrors), fibernet.ErrBufferLimit)
	}, logOption)
}

// FuzzInflateMatchesStandardLibrary sends an arbitrary compressed payload in fragments. The
// result must be that of compress/flate, and the memory allocated must not depend on the
// inflated size.
func FuzzInflateMatchesStandardLibrary(f *testing.F) {
	const maxMessage, maxAllocatedBytes = 64 << 10, 4 << 20
	for _, message := range []string{"", "Hello", generateRandomText(300), strings.Repeat("ab", maxMessage/2), strings.Repeat("a", 16<<20)} {
		f.Add([]byte(deflateText(message)), uint16(len(message)/7))
	}
	f.Add([]byte("\xf3\x48\xcd\xc9\xc9\x07\x00\xf2\x00\x11\x00\x00"), uint16(3))
	shareListener(f)
	f.Fuzz(func(t *testing.T, payload []byte, fragmentSize uint16) {
		if len(payload) > maxMessage/2 {
			t.Skip("the limit on the compressed size is tested elsewhere")
		}
		expected, isValid := inflateWithReference(payload, maxMessage)
		require.NoError(t, bartender.Run(context.Background(), func(c *bartender.Context) error {
			var actual []byte
			isDelivered := false
			s := startServer(t, c, fiberws.Handler{Compression: true, MaxMessage: maxMessage, Message: func(_ *fiberws.Conn, _ fiberws.Type, p []byte) error {
				actual, isDelivered = bytes.Clone(p), true
				return nil
			}})
			p, _ := s.connectWithOffer("permessage-deflate")
			input := frames{withRSV1(newFrame(ws.OpBinary, false, ""))}
			for fragment := range slices.Chunk(payload, 1+int(fragmentSize)) {
				input = append(input, middleFragment(string(fragment)))
			}
			wire := p.encodeFrames(append(input, lastFragment(""), closeFrame(1000, ""))...)
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			p.writeBytes(wire)
			err := mustReceive(t, s.closeErrors)
			runtime.ReadMemStats(&after)
			require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(maxAllocatedBytes))
			require.Equal(t, isValid, isDelivered, "the connection ended with %v", err)
			require.Equal(t, isValid, err == nil, "the connection ended with %v", err)
			require.True(t, bytes.Equal(expected, actual))
			return p.Abort()
		}))
	})
}

// inflateWithReference decompresses payload with compress/flate, and continues after each final
// block.
func inflateWithReference(payload []byte, maxMessage int) (message []byte, isValid bool) {
	const suffix = "\x00\x00\xff\xff\x01\x00\x00\xff\xff"
	input := strings.NewReader(string(payload) + suffix)
	for range 1024 {
		if input.Len() == 0 || input.Len() == len(suffix) {
			return message, true
		}
		part, err := io.ReadAll(io.LimitReader(flate.NewReaderDict(input, message), int64(maxMessage)+1))
		if message = append(message, part...); err != nil || len(message) > maxMessage {
			break
		}
	}
	return nil, false
}

func TestHubCompressesForEachSubscribersWindow(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		var hub fiberws.Hub
		s := startServer(t, c, fiberws.Handler{Compression: true, Message: ignoreMessage})
		subscribePeer := func(offer string) *rawPeer {
			p, _ := s.connectWithOffer(offer)
			require.NoError(t, hub.Subscribe(mustReceive(t, s.openedConns), "topic"))
			return p
		}
		plain, full, limited := subscribePeer("x-other"), subscribePeer("permessage-deflate"), subscribePeer("permessage-deflate; server_max_window_bits=10")
		server, conn, err := dialWithExtensions(t, c, noContextTakeover)
		require.NoError(t, err)
		require.NoError(t, hub.Subscribe(conn, "topic"))
		for message, compressedFor := range map[string][]*rawPeer{
			"small": nil,
			strings.Repeat(generateRandomText(100), 40):    {full, limited, server},
			strings.Repeat(generateRandomText(1025), 2000): {full, server},
		} {
			require.NoError(t, hub.Publish("topic", fiberws.Binary, []byte(message)))
			for i, p := range []*rawPeer{plain, full, limited, server} {
				actual, wireSize := p.readInflated()
				require.True(t, message == actual)
				assert.Equal(t, slices.Contains(compressedFor, p), wireSize < len(message)/2, "subscriber %d, size %d", i, len(message))
			}
		}
	})
}
