package fiberhttp

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"golang.org/x/net/http/httpguts"
)

// A Transport is an http.RoundTripper for the fibers of one Context. It implements HTTP/1.1,
// with or without TLS, and pools connections for reuse.
//
// Set its fields before the first request. A limit of zero means its default.
type Transport struct {
	// TLSConfig configures https connections. Nil means the defaults of crypto/tls. Its
	// NextProtos is ignored.
	TLSConfig *tls.Config
	// Dialer makes the connections.
	Dialer fibernet.Dialer
	// Proxy returns the proxy for a request, or nil for none, as http.ProxyFromEnvironment
	// does. It is called on the loop. The URL's scheme is http, https, socks5 or socks5h, and its
	// user and password are sent to the proxy. If Proxy is nil, no proxy is used.
	Proxy func(*http.Request) (*url.URL, error)
	// ProxyConnectHeader is added to the CONNECT requests that are sent to a proxy.
	ProxyConnectHeader http.Header
	// DisableCompression stops the Transport from requesting gzip and decoding the response,
	// which it does for a request that has no Accept-Encoding or Range header and is not HEAD.
	DisableCompression bool
	// DialTimeout limits connecting, with any proxy tunnel and TLS handshake. The default is 30 s.
	DialTimeout time.Duration
	// ExpectContinueTimeout limits how long the body of a request with "Expect: 100-continue"
	// waits for status 100. The default is 1 s. If it is negative, the body is sent at once.
	ExpectContinueTimeout time.Duration
	// MaxHeaderBytes limits the header of a response, together with those of any
	// 1xx responses before it. The default is 1 MiB.
	MaxHeaderBytes int
	// MaxIdlePerHost limits the idle connections that are kept for one server. The default is
	// 256. If it is negative, none are kept.
	MaxIdlePerHost int
	// MaxIdle limits the idle connections to all servers together. At the limit, the oldest is
	// closed. The default is 1,024, or MaxIdlePerHost if that is more. If it is negative, none
	// are kept.
	MaxIdle int
	// IdleTimeout closes a connection that has been idle for this long. Until then, or until
	// CloseIdleConnections, the connection counts as pending work for Context.Run. The default
	// is 90 s.
	IdleTimeout time.Duration

	loop *bartender.Context
	pool connPool
}

// NewTransport returns a Transport for the fibers of c. Any goroutine.
func NewTransport(c *bartender.Context) *Transport { return &Transport{loop: c} }

var (
	errNoContext        = errors.New("fiberhttp: Transport was not created by NewTransport")
	errRoundTripOffLoop = fmt.Errorf("fiberhttp: RoundTrip was called off the Transport's loop; use http.Transport on other goroutines: %w",
		bartender.ErrWrongGoroutine)
)

// RoundTrip implements http.RoundTripper. It and reads of the response's Body fail when the
// request's context is done or the calling fiber is cancelled. If a request with an Upgrade
// header gets status 101, the response's Body is the connection, as an io.ReadWriteCloser.
//
// The request's Body is read on a goroutine if it is or wraps an *io.PipeReader, an *os.File, a
// connection of package net or a body that net/http is receiving, unless its wrapper has a
// *bartender.Context field. Any other Body is read in a fiber, and must not block the loop.
//
// If the server has closed a reused connection, RoundTrip retries where net/http would: if the
// request is idempotent, and has no Body or has a GetBody. Can wait.
func (t *Transport) RoundTrip(req *http.Request) (resp *http.Response, err error) {
	outgoing := outgoingRequest{req: req, body: req.Body}
	defer outgoing.closeUnsentBody()
	switch {
	case t.loop == nil:
		return nil, errNoContext
	case !t.loop.OnLoop():
		return nil, errRoundTripOffLoop
	}
	if err := checkRequest(req); err != nil {
		return nil, err
	}
	roundTrip := func() (err error) {
		resp, err = t.roundTrip(&outgoing)
		return err
	}
	outgoing.cancelWatch = newCancelWatch(t.loop, req)
	err = t.loop.Call(req.Context(), func() error {
		if outgoing.cancelWatch == nil {
			return roundTrip()
		}
		return outgoing.cancelWatch.runRoundTrip(roundTrip)
	})
	outgoing.cancelWatch.stop()
	if err != nil && resp != nil { // the request was cancelled as the response arrived
		_ = resp.Body.Close()
		resp = nil
	}
	return resp, addCancelCause(req.Context(), err)
}

func (t *Transport) roundTrip(outgoing *outgoingRequest) (*http.Response, error) {
	route, err := t.findRoute(outgoing.req)
	if err != nil {
		return nil, err
	}
	target := route.toOrigin()
	if t.pool.drainingCount > 0 && t.pool.byOrigin[target] == nil {
		// A closed body whose rest has arrived returns its connection in the next turn.
		if err := t.loop.Yield(); err != nil {
			return nil, err
		}
	}
	conn := t.takeIdle(target)
	if conn != nil {
		resp, err := conn.roundTrip(outgoing)
		if !errors.Is(err, errNoResponse) || !outgoing.isRetryable() {
			return resp, err
		}
		if err := outgoing.rewindBody(); err != nil {
			return nil, err
		}
	}
	conn, err = t.dial(route)
	if err != nil {
		return nil, err
	}
	return conn.roundTrip(outgoing)
}

// checkRequest rejects a request that Request.Write would send incorrectly or incompletely.
func checkRequest(req *http.Request) error {
	switch {
	case req.URL == nil:
		return errors.New("fiberhttp: the request has no URL")
	case req.URL.Scheme != "http" && req.URL.Scheme != "https":
		return fmt.Errorf("fiberhttp: unsupported protocol scheme %q", req.URL.Scheme)
	case req.URL.Hostname() == "":
		return errors.New("fiberhttp: the request's URL has no host")
	case req.Method != "" && !httpguts.ValidHeaderFieldName(req.Method):
		return fmt.Errorf("fiberhttp: invalid method %q", req.Method)
	}
	return cmp.Or(checkHeader(req.Header), checkHeader(req.Trailer))
}

func checkHeader(h http.Header) error {
	for name, values := range h {
		if !httpguts.ValidHeaderFieldName(name) {
			return fmt.Errorf("fiberhttp: invalid header name %q", name)
		}
		for _, value := range values {
			if !httpguts.ValidHeaderFieldValue(value) {
				return fmt.Errorf("fiberhttp: invalid value for header %q", name) // the value may be a secret
			}
		}
	}
	return nil
}
