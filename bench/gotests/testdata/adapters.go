// The overlay adds this file to the tests of net/http.

package http_test

import (
	"cmp"
	"context"
	"crypto/tls"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"os"
	"reflect"
	"strings"
	"sync"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
)

func init() {
	switch os.Getenv("FIBERHTTP_SIDE") {
	case "server", "server-loop":
		http.ServeHook = serveWithFiberhttp
	case "client":
		http.TransportHook = func(t *http.Transport) http.HookedTransport { return transportAdapter{t} }
		fiberhttp.DialHook = dialForFiberhttp
	}
}

var printUsedMarker = sync.OnceFunc(func() { println("overlay: using fiberhttp") })

func mustSucceed[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// convertServer returns the fiberhttp.Server that is closest to s.
func convertServer(s *http.Server) *fiberhttp.Server {
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if s.WriteTimeout > 0 {
			http.NewResponseController(w).SetWriteDeadline(time.Now().Add(s.WriteTimeout))
		}
		cmp.Or[http.Handler](s.Handler, http.DefaultServeMux).ServeHTTP(w, r)
	})
	if os.Getenv("FIBERHTTP_SIDE") == "server" {
		handler = fiberhttp.Blocking(handler).ServeHTTP
	}
	return &fiberhttp.Server{
		Handler:             handler,
		MaxHeaderBytes:      cmp.Or(s.MaxHeaderBytes, http.DefaultMaxHeaderBytes),
		MaxHeaderValueCount: s.MaxHeaderValueCount,
		HeaderTimeout:       max(cmp.Or(s.ReadHeaderTimeout, s.ReadTimeout), 0),
		IdleTimeout:         max(cmp.Or(s.IdleTimeout, s.ReadTimeout), 0),
	}
}

func serveWithFiberhttp(s *http.Server, l net.Listener) {
	printUsedMarker()
	var tlsConfig *tls.Config
	if v := reflect.ValueOf(l); v.Type().String() == "*tls.listener" {
		tlsConfig = (*tls.Config)(v.Elem().FieldByName("config").UnsafePointer())
		l = v.Elem().FieldByName("Listener").Interface().(net.Listener)
	}
	tcpListener, ok := l.(*net.TCPListener)
	if !ok {
		tcpListener = listenOnLoopback()
		go relayListener(l, tcpListener)
	}
	logger := slog.New(slog.NewTextHandler(cmp.Or(s.ErrorLog, log.Default()).Writer(), nil))
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		defer cancel()
		// The server has a duplicate of the descriptor, so poll for the closing of the original.
		raw, err := tcpListener.SyscallConn()
		for err == nil {
			time.Sleep(2 * time.Millisecond)
			err = raw.Control(func(uintptr) {})
		}
	}()
	bartender.Run(ctx, func(c *bartender.Context) error {
		adopted, err := fibernet.AdoptListener(c, tcpListener)
		if err == nil && tlsConfig != nil {
			err = adopted.UseTLS(tlsConfig)
		}
		if err != nil {
			return err
		}
		return convertServer(s).Serve(adopted)
	}, bartender.WithLogger(logger), bartender.WithGrace(time.Second))
}

func listenOnLoopback() *net.TCPListener {
	return mustSucceed(net.Listen("tcp", "127.0.0.1:0")).(*net.TCPListener)
}

// relayListener connects each connection of source, which has no descriptor, to target. It
// closes target after the last one has ended.
func relayListener(source net.Listener, target *net.TCPListener) {
	defer target.Close()
	var relays sync.WaitGroup
	defer relays.Wait()
	for {
		conn, err := source.Accept()
		if err != nil {
			return
		}
		relays.Go(func() { relayConn(conn, mustSucceed(net.Dial("tcp", target.Addr().String())).(*net.TCPConn)) })
	}
}

// relayConn copies in both directions until fiberhttp, the peer of socket, closes its side.
func relayConn(conn net.Conn, socket *net.TCPConn) {
	defer conn.Close()
	defer socket.Close()
	go func() {
		io.Copy(socket, conn)
		socket.CloseWrite()
	}()
	io.Copy(conn, socket)
}

// getClientLoop returns the loop of all Transports. It runs until the process exits.
var getClientLoop = sync.OnceValue(func() *bartender.Context {
	loops := make(chan *bartender.Context)
	go bartender.Run(context.Background(), func(c *bartender.Context) error {
		loops <- c
		return c.Sleep(time.Hour)
	})
	return <-loops
})

// These maps belong to the client loop.
var (
	fiberTransports    = map[*http.Transport]*fiberhttp.Transport{}
	standardTransports = map[*fiberhttp.Transport]*http.Transport{}
)

// A transportAdapter lets goroutines use the fiberhttp.Transport that is closest to standard.
type transportAdapter struct{ standard *http.Transport }

// convertTransport copies the settings each time, because tests change them between requests.
func (a transportAdapter) convertTransport() *fiberhttp.Transport {
	s := a.standard
	t := fiberTransports[s]
	if t == nil {
		t = fiberhttp.NewTransport(getClientLoop())
		fiberTransports[s], standardTransports[t] = t, s
	}
	t.TLSConfig = s.TLSClientConfig
	t.Proxy = s.Proxy
	t.ProxyConnectHeader = s.ProxyConnectHeader
	t.DisableCompression = s.DisableCompression
	t.ExpectContinueTimeout = cmp.Or(s.ExpectContinueTimeout, -1)
	t.DialTimeout = s.TLSHandshakeTimeout
	t.MaxHeaderBytes = cmp.Or(int(s.MaxResponseHeaderBytes), 10<<20)
	t.MaxIdlePerHost = cmp.Or(s.MaxIdleConnsPerHost, http.DefaultMaxIdleConnsPerHost)
	t.MaxIdle = s.MaxIdleConns
	t.IdleTimeout = s.IdleConnTimeout
	if s.DisableKeepAlives {
		t.MaxIdle = -1
	}
	return t
}

func (a transportAdapter) RoundTrip(req *http.Request) (resp *http.Response, err error) {
	printUsedMarker()
	adapted := *req
	if req.Body != nil && req.Body != http.NoBody {
		adapted.Body = blockingBody{ReadCloser: req.Body}
	}
	if req.GetBody != nil {
		adapted.GetBody = func() (io.ReadCloser, error) {
			body, err := req.GetBody()
			return blockingBody{ReadCloser: body}, err
		}
	}
	err = getClientLoop().Call(context.Background(), func() (err error) {
		resp, err = a.convertTransport().RoundTrip(&adapted)
		return err
	})
	if resp != nil {
		resp.Request = req
		if req.Cancel != nil && resp.StatusCode != http.StatusSwitchingProtocols {
			resp.Body = cancelableBody{resp.Body}
		}
	}
	return resp, convertCancelError(err)
}

// convertCancelError returns the unexported error that the tests expect from Request.Cancel.
func convertCancelError(err error) error {
	if err != nil && strings.Contains(err.Error(), "Request.Cancel") {
		return http.ExportErrRequestCanceled
	}
	return err
}

type cancelableBody struct{ io.ReadCloser }

func (b cancelableBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	return n, convertCancelError(err)
}

// A blockingBody appears to wrap a pipe, so fiberhttp reads it on a goroutine. The bodies in the
// tests of net/http block on channels.
type blockingBody struct {
	_ io.PipeReader
	io.ReadCloser
}

func (a transportAdapter) CloseIdleConnections() {
	getClientLoop().Do(func() error {
		a.convertTransport().CloseIdleConnections()
		return nil
	})
}

func dialForFiberhttp(t *fiberhttp.Transport, address string) (*fibernet.Conn, error) {
	loop, standard := getClientLoop(), standardTransports[t]
	ctx := loop.Ctx()
	// Unlike Offload, a Task lets the request fail while a dial function ignores ctx.
	conn, err := bartender.StartTask(loop, func(context.Context) (net.Conn, error) {
		return standard.DialForHook(ctx, address)
	}).Value()
	if err != nil {
		return nil, err
	}
	socket, ok := conn.(*net.TCPConn)
	if !ok {
		l := listenOnLoopback()
		defer l.Close()
		socket = mustSucceed(net.Dial("tcp", l.Addr().String())).(*net.TCPConn)
		go relayConn(conn, mustSucceed(l.AcceptTCP()))
	}
	defer socket.Close()
	return fibernet.Adopt(loop, socket)
}
