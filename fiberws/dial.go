package fiberws

import (
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"
	"unique"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"golang.org/x/net/http/httpguts"
)

const (
	dialTimeout = 30 * time.Second
	// maxResponseBytes limits the head of the handshake response, and the body of an error
	// response.
	maxResponseBytes = 64 << 10
	// errorBodyTimeout limits the time to read the body of an error response.
	errorBodyTimeout = time.Second
)

// A DialOption changes how Dial connects.
type DialOption func(*dialer)

type dialer struct {
	limits
	tcpDialer    fibernet.Dialer
	header       http.Header
	tlsConfig    *tls.Config
	proxy        func(*http.Request) (*url.URL, error)
	subprotocols []string
	compression  bool
}

// WithHeader adds a header to the handshake, such as Authorization, Cookie, Origin or Host.
func WithHeader(name, value string) DialOption {
	return func(d *dialer) { d.header.Add(name, value) }
}

// WithTLS sets the TLS configuration for a wss URL. Its NextProtos is ignored.
func WithTLS(cfg *tls.Config) DialOption { return func(d *dialer) { d.tlsConfig = cfg } }

// WithDialer sets how the TCP connection is made.
func WithDialer(settings fibernet.Dialer) DialOption {
	return func(d *dialer) { d.tcpDialer = settings }
}

// WithProxy sets the function that chooses a proxy, such as http.ProxyFromEnvironment. It gets
// the handshake request, with the scheme http or https. See fiberhttp.Transport.Proxy.
func WithProxy(proxy func(*http.Request) (*url.URL, error)) DialOption {
	return func(d *dialer) { d.proxy = proxy }
}

// WithSubprotocols offers subprotocols, in order of preference.
func WithSubprotocols(names ...string) DialOption {
	return func(d *dialer) { d.subprotocols = names }
}

// WithCompression offers permessage-deflate. It is Handler.Compression for a client.
func WithCompression() DialOption { return func(d *dialer) { d.compression = true } }

// WithMaxMessage is Handler.MaxMessage for a client.
func WithMaxMessage(n int) DialOption { return func(d *dialer) { d.maxMessageBytes = n } }

// WithHighWater is Handler.HighWater for a client.
func WithHighWater(n int) DialOption { return func(d *dialer) { d.highWater = n } }

// WithPingInterval is Handler.PingInterval for a client.
func WithPingInterval(interval time.Duration) DialOption {
	return func(d *dialer) { d.pingInterval = interval }
}

// Dial connects to a ws or wss URL; http and https are equivalent. A user and a password in
// url are sent as basic authentication. Dial follows no redirect. It times
// out after 30 s, or sooner inside a Context.Timeout. If the server rejects the handshake, the
// error is a *HandshakeError, which has the response.
//
// The Conn keeps the loop running until it is closed. Can wait.
func Dial(c *bartender.Context, url string, opts ...DialOption) (*Conn, error) {
	d := &dialer{header: http.Header{}}
	for _, opt := range opts {
		opt(d)
	}
	request, err := d.newRequest(url)
	if err != nil {
		return nil, fmt.Errorf("fiberws: dial: %w", err)
	}
	var conn *Conn
	err = c.Timeout(dialTimeout, func() (err error) {
		conn, err = d.dial(c, request)
		return err
	})
	if err != nil { // omit the user and the query, which may contain secrets
		return nil, fmt.Errorf("fiberws: dial %s%s: %w", request.URL.Host, request.URL.EscapedPath(), err)
	}
	return conn, nil
}

var httpSchemes = map[string]string{"ws": "http", "wss": "https", "http": "http", "https": "https"}

func (d *dialer) newRequest(address string) (*http.Request, error) {
	u, err := url.Parse(address)
	if err != nil {
		return nil, fmt.Errorf("invalid URL: %w", errors.Unwrap(err)) // omit the URL, which may contain secrets
	}
	u.Scheme = httpSchemes[u.Scheme]
	if u.Scheme == "" || u.Hostname() == "" {
		return nil, errors.New("the URL does not begin with ws:// or wss:// and a host")
	}
	if err := d.validateOptions(); err != nil {
		return nil, err
	}
	r := &http.Request{Method: http.MethodGet, URL: u, Header: d.header, Host: d.header.Get("Host")}
	if u.User != nil && r.Header.Get("Authorization") == "" {
		password, _ := u.User.Password()
		r.SetBasicAuth(u.User.Username(), password)
	}
	key := make([]byte, keySize)
	rand.Read(key)
	setUpgradeHeaders(r.Header)
	setExactHeader(r.Header, rfcVersionHeader, protocolVersion)
	setExactHeader(r.Header, rfcKeyHeader, base64.StdEncoding.EncodeToString(key))
	if len(d.subprotocols) > 0 {
		setExactHeader(r.Header, rfcProtocolHeader, strings.Join(d.subprotocols, ", "))
	}
	if d.compression {
		setExactHeader(r.Header, rfcExtensionsHeader, deflateOffer)
	}
	return r, nil
}

func (d *dialer) validateOptions() error {
	for name := range d.header {
		if name == "Connection" || name == "Upgrade" || strings.HasPrefix(name, "Sec-Websocket-") {
			return fmt.Errorf("WithHeader: header %q is reserved for the handshake", name)
		}
	}
	for _, name := range d.subprotocols {
		if !httpguts.ValidHeaderFieldName(name) { // a subprotocol name has the same token syntax
			return fmt.Errorf("WithSubprotocols: %q is not a valid subprotocol name", name)
		}
	}
	return d.limits.validate()
}

func (d *dialer) dial(c *bartender.Context, r *http.Request) (*Conn, error) {
	transport := fiberhttp.NewTransport(c)
	transport.Dialer, transport.TLSConfig = d.tcpDialer, d.tlsConfig
	transport.MaxHeaderBytes = maxResponseBytes
	transport.MaxIdle = -1
	transport.Proxy = d.proxy
	transport.DisableCompression = true
	response, err := transport.RoundTrip(r)
	if err != nil {
		return nil, err
	}
	// After status 101 the Body is the connection, with any early frames still buffered.
	netConn, switched := response.Body.(*fibernet.Conn)
	bits, extensionErr := checkExtensionResponse(response.Header, d.compression)
	if reason := d.describeHandshakeFailure(response, extensionErr); reason != "" {
		if switched {
			_ = netConn.Abort()
			response.Body = http.NoBody
		} else {
			bufferErrorBody(c, response)
		}
		return nil, &HandshakeError{Response: response, reason: reason}
	}
	conn := &Conn{isClient: true, windowBits: bits, subprotocol: unique.Make(response.Header.Get(protocolHeader))}
	conn.start(netConn, d.limits)
	return conn, nil
}

// bufferErrorBody closes response.Body, and replaces it with a copy of its first
// maxResponseBytes bytes.
func bufferErrorBody(c *bartender.Context, response *http.Response) {
	var body bytes.Buffer
	_ = c.Timeout(errorBodyTimeout, func() error { // on an error, keep the bytes read so far
		_, err := io.CopyN(&body, response.Body, maxResponseBytes)
		return err
	})
	_ = response.Body.Close()
	response.Body = io.NopCloser(&body)
}

// describeHandshakeFailure returns why response is not a valid handshake response, or "" if it
// is valid. extensionErr is the result of checkExtensionResponse.
func (d *dialer) describeHandshakeFailure(response *http.Response, extensionErr error) string {
	h := response.Header
	chosen := strings.Join(h[protocolHeader], ", ")
	switch {
	case response.StatusCode != http.StatusSwitchingProtocols:
		return fmt.Sprintf("the server responded with status %q, not 101", response.Status)
	case !hasUpgradeHeaders(h):
		return "the server switched to a protocol other than WebSocket"
	case h.Get(acceptHeader) != computeAcceptKey(getExactHeader(response.Request.Header, rfcKeyHeader)[0]):
		return "the server's Sec-WebSocket-Accept does not match the key"
	case extensionErr != nil:
		return extensionErr.Error()
	case chosen != "" && !slices.Contains(d.subprotocols, chosen):
		return fmt.Sprintf("the server chose the subprotocol %q, which was not offered", chosen)
	}
	return ""
}
