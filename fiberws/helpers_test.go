package fiberws_test

import (
	"bufio"
	"bytes"
	"crypto/sha1"
	"encoding/base64"
	"io"
	"net"
	"net/http"
	"testing"
	"time"

	"github.com/gobwas/ws"
	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/fiberws"
	"github.com/stretchr/testify/require"
)

// testTimeout bounds waits, so that a test fails instead of hanging.
const testTimeout = time.Minute

func echoMessage(conn *fiberws.Conn, t fiberws.Type, p []byte) error { return conn.Send(t, p) }

func ignoreMessage(*fiberws.Conn, fiberws.Type, []byte) error { return nil }

func runEchoLoop(conn *fiberws.Conn) error {
	for {
		t, p, err := conn.Read()
		if err == nil {
			err = conn.Send(t, p)
		}
		if err != nil {
			return err
		}
	}
}

// sharedListener, if not nil, is adopted by listen. With a new port for each input, a fuzzer
// would soon have every port in TIME_WAIT.
var sharedListener *net.TCPListener

func listen(t *testing.T, c *bartender.Context) *fibernet.Listener {
	if sharedListener != nil {
		l, err := fibernet.AdoptListener(c, sharedListener)
		require.NoError(t, err)
		return l
	}
	l, err := fibernet.Listen(c, "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	return l
}

func mustReceive[T any](t *testing.T, ch *bartender.Chan[T]) T {
	t.Helper()
	v, err := ch.Recv()
	require.NoError(t, err)
	return v
}

// A testServer runs a Handler until its Context closes.
type testServer struct {
	*fibernet.Listener
	t             *testing.T
	url           string
	serveFiber    *bartender.Fiber
	openedConns   *bartender.Chan[*fiberws.Conn]
	acceptResults *bartender.Chan[error] // the results of Accept
	closeErrors   *bartender.Chan[error] // the errors passed to Handler.Close
}

func startServer(t *testing.T, c *bartender.Context, h fiberws.Handler) *testServer {
	const capacity = 1000
	s := &testServer{
		Listener: listen(t, c), t: t, openedConns: bartender.NewChan[*fiberws.Conn](c, capacity),
		acceptResults: bartender.NewChan[error](c, capacity), closeErrors: bartender.NewChan[error](c, capacity),
	}
	s.url = "ws://" + s.Addr().String()
	open := h.Open
	h.Open = func(conn *fiberws.Conn) error {
		s.openedConns.TrySend(conn)
		if open == nil {
			return nil
		}
		return open(conn)
	}
	h.Close = func(_ *fiberws.Conn, err error) { s.closeErrors.TrySend(err) }
	s.startServing(func(w http.ResponseWriter, r *http.Request) { s.acceptResults.TrySend(fiberws.Accept(w, r, h)) })
	return s
}

func startHTTPServer(t *testing.T, c *bartender.Context, handler http.HandlerFunc) *testServer {
	s := &testServer{Listener: listen(t, c), t: t}
	s.url = "ws://" + s.Addr().String()
	s.startServing(handler)
	return s
}

func (s *testServer) startServing(handler http.HandlerFunc) {
	s.serveFiber = s.Context().Go(func() { fiberhttp.Serve(s.Listener, handler) })
}

func (s *testServer) dial(opts ...fiberws.DialOption) *fiberws.Conn {
	conn, err := fiberws.Dial(s.Context(), s.url, opts...)
	require.NoError(s.t, err)
	return conn
}

// handshakePrefix is the example request of RFC 6455, section 1.3, without the final blank
// line.
const handshakePrefix = "GET /chat HTTP/1.1\r\nHost: server.example.com\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n" +
	"Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13\r\n"

// sendRequest sends request on a new connection, and reads the response head.
func (s *testServer) sendRequest(request string) (*rawPeer, *http.Response) {
	conn, err := fibernet.Dial(s.Context(), "tcp", s.Addr().String())
	require.NoError(s.t, err)
	p := &rawPeer{Conn: conn, t: s.t, isClient: true}
	p.writeBytes([]byte(request))
	response, err := http.ReadResponse(p.readHead(), nil)
	require.NoError(s.t, err)
	return p, response
}

func (s *testServer) connectRawPeer() *rawPeer {
	p, response := s.sendRequest(handshakePrefix + "\r\n")
	require.Equal(s.t, http.StatusSwitchingProtocols, response.StatusCode)
	return p
}

// dialWithResponse calls Dial against a rawPeer that sends the result of respond as its
// response.
func dialWithResponse(t *testing.T, c *bartender.Context, respond func(*http.Request) string, opts ...fiberws.DialOption) (*rawPeer, *fiberws.Conn, error) {
	l := listen(t, c)
	defer l.Close()
	p := &rawPeer{t: t}
	responder := c.Go(func() {
		var err error
		p.Conn, err = l.AcceptConn()
		require.NoError(t, err)
		request, err := http.ReadRequest(p.readHead())
		require.NoError(t, err)
		p.TryQueue([]byte(respond(request)))
	})
	conn, err := fiberws.Dial(c, "ws://"+l.Addr().String(), opts...)
	require.NoError(t, responder.Wait())
	return p, conn, err
}

// formatAcceptResponse returns the 101 response to r, without the final blank line.
func formatAcceptResponse(r *http.Request) string {
	sum := sha1.Sum([]byte(r.Header.Get("Sec-WebSocket-Key") + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"))
	return "HTTP/1.1 101 Switching Protocols\r\nUpgrade: WebSocket\r\nConnection: upgrade\r\n" +
		"Sec-WebSocket-Accept: " + base64.StdEncoding.EncodeToString(sum[:]) + "\r\n"
}

// dialRawPeer returns a client, and the rawPeer that acts as its server.
func dialRawPeer(t *testing.T, c *bartender.Context, opts ...fiberws.DialOption) (*fiberws.Conn, *rawPeer) {
	p, conn, err := dialWithResponse(t, c, func(r *http.Request) string { return formatAcceptResponse(r) + "\r\n" }, opts...)
	require.NoError(t, err)
	return conn, p
}

// A rawPeer is the remote endpoint. It sends and expects individual frames, valid or invalid.
type rawPeer struct {
	*fibernet.Conn
	t        *testing.T
	isClient bool
}

func (p *rawPeer) readHead() *bufio.Reader {
	head, err := p.ReadUntil([]byte("\r\n\r\n"))
	require.NoError(p.t, err)
	return bufio.NewReader(bytes.NewReader(bytes.Clone(head)))
}

func (p *rawPeer) writeBytes(wire []byte) {
	_, err := p.Write(wire)
	require.NoError(p.t, err)
}

// encodeFrames serializes frames, masked if p is a client. Header.Masked inverts that for a
// frame.
func (p *rawPeer) encodeFrames(frames ...ws.Frame) (wire []byte) {
	for _, f := range frames {
		invertMask := f.Header.Masked
		f.Header.Masked = false
		if p.isClient != invertMask {
			f = ws.MaskFrame(f)
		}
		wire = append(wire, ws.MustCompileFrame(f)...)
	}
	return wire
}

func (p *rawPeer) sendFrames(frames ...ws.Frame) { p.writeBytes(p.encodeFrames(frames...)) }

func (p *rawPeer) readFrame() ws.Frame {
	p.t.Helper()
	h, err := ws.ReadHeader(p)
	require.NoError(p.t, err)
	f := ws.Frame{Header: h, Payload: make([]byte, h.Length)}
	_, err = io.ReadFull(p, f.Payload)
	require.NoError(p.t, err)
	require.Equal(p.t, !p.isClient, f.Header.Masked, "whether the frame is masked")
	return ws.UnmaskFrameInPlace(f)
}

// expectFrames requires that frames arrive next. A close reason is compared only if the
// expected frame has one.
func (p *rawPeer) expectFrames(frames ...ws.Frame) {
	p.t.Helper()
	for _, expected := range frames {
		actual := p.readFrame()
		if expected.Header.OpCode == ws.OpClose && len(expected.Payload) == 2 && len(actual.Payload) > 2 {
			actual.Payload, actual.Header.Length = actual.Payload[:2], 2
		}
		require.Equal(p.t, expected.Header, actual.Header, "payload %.40q", actual.Payload)
		require.True(p.t, bytes.Equal(expected.Payload, actual.Payload), "expected %.40q, actual %.40q", expected.Payload, actual.Payload)
	}
}

// expectEOF requires EOF with no further input, and closes p. As a server, p half-closes
// first.
func (p *rawPeer) expectEOF() {
	p.t.Helper()
	if !p.isClient {
		p.CloseWrite()
	}
	rest, err := io.ReadAll(p)
	require.NoError(p.t, err)
	require.Empty(p.t, rest)
	p.Close()
}

func newFrame(op ws.OpCode, fin bool, payload string) ws.Frame {
	return ws.NewFrame(op, fin, []byte(payload))
}

func textFrame(payload string) ws.Frame      { return newFrame(ws.OpText, true, payload) }
func binaryFrame(payload string) ws.Frame    { return newFrame(ws.OpBinary, true, payload) }
func pingFrame(payload string) ws.Frame      { return newFrame(ws.OpPing, true, payload) }
func pongFrame(payload string) ws.Frame      { return newFrame(ws.OpPong, true, payload) }
func firstFragment(payload string) ws.Frame  { return newFrame(ws.OpText, false, payload) }
func middleFragment(payload string) ws.Frame { return newFrame(ws.OpContinuation, false, payload) }
func lastFragment(payload string) ws.Frame   { return newFrame(ws.OpContinuation, true, payload) }

func closeFrame(code int, reason string) ws.Frame {
	return newFrame(ws.OpClose, true, string([]byte{byte(code >> 8), byte(code)})+reason)
}

func requireMessage(t *testing.T, conn *fiberws.Conn, expected string) {
	t.Helper()
	_, p, err := conn.Read()
	require.NoError(t, err)
	require.Equal(t, expected, string(p))
}
