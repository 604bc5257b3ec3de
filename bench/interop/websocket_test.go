package interop_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	coder "github.com/coder/websocket"
	gorilla "github.com/gorilla/websocket"
	"github.com/lxzan/gws"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/fiberws"
)

// webSocketMessages cover each payload length encoding. gorilla fragments the large ones inside a UTF-8 sequence.
var webSocketMessages = [][]byte{{}, []byte("grüß 🙂"), bytes.Repeat([]byte("é"), 63), bytes.Repeat([]byte("世界"), 200_000), generateJSON()}

// generateJSON returns about 300 KB, which is still fragmented after compression.
func generateJSON() (document []byte) {
	for i := range 10_000 {
		document = fmt.Appendf(document, `{"id":%d,"name":"é%x"},`, i, uint32(i)*2654435761)
	}
	return document
}

// startWebSocketEcho serves an empty page, and at /echo a WebSocket that accepts compression and echoes each message.
// The message "close" makes it close with 4001. It returns its address, and a channel with the Err of each Conn that has ended.
func startWebSocketEcho(t *testing.T) (addr string, closeErrors chan error) {
	listening, done, closeErrors := make(chan string), make(chan error), make(chan error, 10)
	h := fiberws.Handler{
		Subprotocols: []string{"echo"},
		Compression:  true,
		Message: func(conn *fiberws.Conn, kind fiberws.Type, p []byte) error {
			if string(p) == "close" {
				return conn.Close(4001, "as asked")
			}
			return conn.Send(kind, p)
		},
		Close: func(conn *fiberws.Conn, _ error) { closeErrors <- conn.Err() },
	}
	mux := http.NewServeMux()
	mux.HandleFunc("/{$}", func(w http.ResponseWriter, _ *http.Request) { w.Write([]byte("<!doctype html>")) })
	mux.HandleFunc("/echo", func(w http.ResponseWriter, r *http.Request) { fiberws.Accept(w, r, h) })
	go func() {
		done <- bartender.Run(t.Context(), func(c *bartender.Context) error {
			defer close(listening)
			l, err := fibernet.Listen(c, "tcp", "127.0.0.1:0")
			if err != nil {
				return err
			}
			listening <- l.Addr().String()
			return fiberhttp.Serve(l, mux)
		})
	}()
	t.Cleanup(func() { assert.ErrorIs(t, <-done, context.Canceled) })
	return <-listening, closeErrors
}

// forEachCompression runs test with a peer that has compression disabled, and one that has it enabled.
func forEachCompression(t *testing.T, test func(t *testing.T, compression bool)) {
	for _, compression := range []bool{false, true} {
		t.Run(fmt.Sprint("compression=", compression), func(t *testing.T) { test(t, compression) })
	}
}

func isDeflateAccepted(response *http.Response) bool {
	return strings.HasPrefix(response.Header.Get("Sec-WebSocket-Extensions"), "permessage-deflate")
}

func TestServerInteroperatesWithGorillaClient(t *testing.T) { forEachCompression(t, runGorillaClient) }

func runGorillaClient(t *testing.T, compression bool) {
	addr, closeErrors := startWebSocketEcho(t)
	dialer := gorilla.Dialer{Subprotocols: []string{"other", "echo"}, EnableCompression: compression}
	conn, response, err := dialer.Dial("ws://"+addr+"/echo", nil)
	require.NoError(t, err)
	defer conn.Close()
	assert.Equal(t, compression, isDeflateAccepted(response))
	assert.Equal(t, "echo", conn.Subprotocol())
	var pong string
	conn.SetPongHandler(func(payload string) error {
		pong = payload
		return nil
	})
	require.NoError(t, conn.WriteMessage(gorilla.PingMessage, []byte("ping")))
	for _, kind := range []int{gorilla.TextMessage, gorilla.BinaryMessage} {
		for _, message := range webSocketMessages {
			require.NoError(t, conn.WriteMessage(kind, message))
			actualKind, actual, err := conn.ReadMessage()
			require.NoError(t, err)
			require.True(t, kind == actualKind && bytes.Equal(message, actual))
		}
	}
	assert.Equal(t, "ping", pong)
	require.NoError(t, conn.WriteMessage(gorilla.CloseMessage, gorilla.FormatCloseMessage(4000, "done")))
	_, _, err = conn.ReadMessage()
	assert.True(t, gorilla.IsCloseError(err, 4000), err)
	assert.Equal(t, &fiberws.CloseError{Code: 4000, Reason: "done"}, <-closeErrors)
}

var coderModes = map[bool]coder.CompressionMode{false: coder.CompressionDisabled, true: coder.CompressionContextTakeover}

func TestServerInteroperatesWithCoderClient(t *testing.T) { forEachCompression(t, runCoderClient) }

func runCoderClient(t *testing.T, compression bool) {
	addr, closeErrors := startWebSocketEcho(t)
	ctx := t.Context()
	conn, response, err := coder.Dial(ctx, "ws://"+addr+"/echo", &coder.DialOptions{CompressionMode: coderModes[compression]})
	require.NoError(t, err)
	assert.Equal(t, compression, isDeflateAccepted(response))
	defer conn.CloseNow()
	conn.SetReadLimit(-1)
	for _, message := range webSocketMessages {
		require.NoError(t, conn.Write(ctx, coder.MessageText, message))
		kind, actual, err := conn.Read(ctx)
		require.NoError(t, err)
		require.True(t, kind == coder.MessageText && bytes.Equal(message, actual))
	}
	conn.CloseRead(ctx)
	require.NoError(t, conn.Ping(ctx))
	require.NoError(t, conn.Close(4000, "done"))
	assert.Equal(t, &fiberws.CloseError{Code: 4000, Reason: "done"}, <-closeErrors)
}

// newGWSDeflate asks for context takeover and for small windows.
func newGWSDeflate(enabled bool) gws.PermessageDeflate {
	return gws.PermessageDeflate{Enabled: enabled, ServerContextTakeover: true, ClientContextTakeover: true, ServerMaxWindowBits: 9, ClientMaxWindowBits: 10}
}

// A gwsHandler passes each message to onMessage, and stores the close code.
type gwsHandler struct {
	gws.BuiltinEventHandler
	onMessage func(*gws.Conn, *gws.Message)
	closeCode int
}

func (h *gwsHandler) OnMessage(conn *gws.Conn, message *gws.Message) { h.onMessage(conn, message) }

func (h *gwsHandler) OnPing(conn *gws.Conn, payload []byte) { conn.WritePong(payload) }

func (h *gwsHandler) OnClose(_ *gws.Conn, err error) {
	if closeErr, ok := errors.AsType[*gws.CloseError](err); ok {
		h.closeCode = int(closeErr.Code)
	}
}

func TestServerInteroperatesWithGWSClient(t *testing.T) {
	forEachCompression(t, func(t *testing.T, compression bool) {
		addr, closeErrors := startWebSocketEcho(t)
		received := make(chan string, 1)
		handler := &gwsHandler{onMessage: func(_ *gws.Conn, message *gws.Message) { received <- message.Data.String() }}
		conn, response, err := gws.NewClient(handler, &gws.ClientOption{Addr: "ws://" + addr + "/echo", PermessageDeflate: newGWSDeflate(compression)})
		require.NoError(t, err)
		assert.Equal(t, compression, isDeflateAccepted(response))
		go func() {
			conn.ReadLoop()
			close(received)
		}()
		for _, message := range webSocketMessages {
			require.NoError(t, conn.WriteMessage(gws.OpcodeText, message))
			require.True(t, string(message) == <-received)
		}
		require.NoError(t, conn.WriteClose(4000, []byte("done")))
		assert.Equal(t, &fiberws.CloseError{Code: 4000, Reason: "done"}, <-closeErrors)
	})
}

func TestServerInteroperatesWithChromium(t *testing.T) {
	b := startBrowser(t)
	addr, closeErrors := startWebSocketEcho(t)
	const echoScript = `(async () => {
		const socket = new WebSocket("ws://%s/echo", ["other", "echo"]);
		socket.binaryType = "arraybuffer";
		const next = event => new Promise(done => socket.addEventListener(event, done, {once: true}));
		const closed = next("close");
		let echoed = 0;
		if ((await Promise.race([next("open"), closed])).type === "open") {
			for (const text of ["", "grüß 🙂", "é".repeat(63), "世界".repeat(200000)]) {
				socket.send(text);
				echoed += (await next("message")).data === text;
				socket.send(new TextEncoder().encode(text));
				echoed += new TextDecoder().decode((await next("message")).data) === text;
			}
			%s;
		}
		const {code, reason, wasClean} = await closed;
		return [socket.protocol, socket.extensions.split(";")[0], echoed, code, reason, wasClean];
	})()`
	page := b.openWindow("http://" + addr)
	assert.JSONEq(t, `["echo", "permessage-deflate", 8, 4000, "done", true]`, page.evaluateScript(fmt.Sprintf(echoScript, addr, `socket.close(4000, "done")`)))
	assert.Equal(t, &fiberws.CloseError{Code: 4000, Reason: "done"}, <-closeErrors)
	assert.JSONEq(t, `["echo", "permessage-deflate", 8, 4001, "as asked", true]`, page.evaluateScript(fmt.Sprintf(echoScript, addr, `socket.send("close")`)))

	otherOrigin, _ := startWebSocketEcho(t)
	assert.JSONEq(t, `["", "", 0, 1006, "", false]`, page.evaluateScript(fmt.Sprintf(echoScript, otherOrigin, "socket.close()")))
}

// An echoServer echoes the messages of one WebSocket, and returns the close code that it received.
type echoServer func(w http.ResponseWriter, r *http.Request, compression bool) (closeCode int)

// runClientAgainst runs the fiberws client, which offers compression, against echo, with and without TLS.
func runClientAgainst(t *testing.T, echo echoServer) {
	forEachCompression(t, func(t *testing.T, compression bool) { runClient(t, echo, compression) })
}

func runClient(t *testing.T, echo echoServer, compression bool) {
	for _, startServer := range []func(http.Handler) *httptest.Server{httptest.NewServer, httptest.NewTLSServer} {
		code := make(chan int, 1)
		server := startServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { code <- echo(w, r, compression) }))
		defer server.Close()
		tlsConfig := server.Client().Transport.(*http.Transport).TLSClientConfig
		require.NoError(t, bartender.Run(t.Context(), func(c *bartender.Context) error {
			conn, err := fiberws.Dial(c, strings.Replace(server.URL, "http", "ws", 1), fiberws.WithTLS(tlsConfig), fiberws.WithSubprotocols("echo"), fiberws.WithCompression())
			require.NoError(t, err)
			assert.Equal(t, "echo", conn.Subprotocol())
			for _, message := range webSocketMessages {
				require.NoError(t, conn.Send(fiberws.Text, message))
				_, err := conn.Ping()
				require.NoError(t, err)
				kind, actual, err := conn.Read()
				require.NoError(t, err)
				require.True(t, kind == fiberws.Text && bytes.Equal(message, actual))
			}
			require.NoError(t, conn.Close(4000, "done"))
			_, _, err = conn.Read()
			assert.ErrorIs(t, err, bartender.ErrClosed)
			return nil
		}))
		assert.Equal(t, 4000, <-code)
	}
}

func TestClientInteroperatesWithGorillaServer(t *testing.T) {
	runClientAgainst(t, func(w http.ResponseWriter, r *http.Request, compression bool) int {
		conn, err := (&gorilla.Upgrader{Subprotocols: []string{"echo"}, EnableCompression: compression}).Upgrade(w, r, nil)
		if err != nil {
			return 0
		}
		defer conn.Close()
		for {
			kind, p, err := conn.ReadMessage()
			if closeErr, ok := err.(*gorilla.CloseError); ok {
				return closeErr.Code
			}
			if err != nil || conn.WriteMessage(kind, p) != nil {
				return 0
			}
		}
	})
}

func TestClientInteroperatesWithCoderServer(t *testing.T) {
	runClientAgainst(t, func(w http.ResponseWriter, r *http.Request, compression bool) int {
		conn, err := coder.Accept(w, r, &coder.AcceptOptions{Subprotocols: []string{"echo"}, CompressionMode: coderModes[compression]})
		if err != nil {
			return 0
		}
		defer conn.CloseNow()
		conn.SetReadLimit(-1)
		for ctx := r.Context(); ; {
			kind, p, err := conn.Read(ctx)
			if err != nil {
				return int(coder.CloseStatus(err))
			}
			if conn.Write(ctx, kind, p) != nil {
				return 0
			}
		}
	})
}

func TestClientInteroperatesWithGWSServer(t *testing.T) {
	runClientAgainst(t, func(w http.ResponseWriter, r *http.Request, compression bool) int {
		handler := &gwsHandler{onMessage: func(conn *gws.Conn, message *gws.Message) { conn.WriteMessage(message.Opcode, message.Bytes()) }}
		options := &gws.ServerOption{SubProtocols: []string{"echo"}, PermessageDeflate: newGWSDeflate(compression)}
		if conn, err := gws.NewUpgrader(handler, options).Upgrade(w, r); err == nil {
			conn.ReadLoop()
		}
		return handler.closeCode
	})
}
