package fiberhttp

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/bartender/bartender/fibernet"
	"golang.org/x/net/http/httpguts"
)

// A route is the way to a request's server.
type route struct {
	target *url.URL
	proxy  *url.URL // nil for a direct connection
	// isForwarded is true if proxy receives the request itself, and false if it makes a tunnel.
	isForwarded bool
}

var defaultPorts = map[string]string{"": "80", "http": "80", "https": "443", "socks5": "1080", "socks5h": "1080"}

func (t *Transport) findRoute(req *http.Request) (r route, err error) {
	r.target = req.URL
	if t.Proxy == nil {
		return r, nil
	}
	if r.proxy, err = t.Proxy(req); err != nil || r.proxy == nil {
		return r, err
	}
	if defaultPorts[r.proxy.Scheme] == "" || r.proxy.Hostname() == "" {
		return r, fmt.Errorf("fiberhttp: invalid proxy URL with scheme %q and host %q: expected http, https, socks5 or socks5h, and a host",
			r.proxy.Scheme, r.proxy.Host)
	}
	// RFC 6455, section 4.1, specifies a tunnel for WebSocket, even without TLS.
	r.isForwarded = r.target.Scheme == "http" && !isSOCKS(r.proxy) && !strings.EqualFold(req.Header.Get("Upgrade"), "websocket")
	return r, nil
}

// toOrigin returns the pool key of the connections that can serve r.
func (r route) toOrigin() origin {
	o := origin{isTLS: r.target.Scheme == "https"}
	if !r.isForwarded {
		o.host = r.target.Host
	}
	if r.proxy != nil {
		o.proxy = r.proxy.String()
	}
	return o
}

// formatAddress returns the host and port of u in ASCII.
func formatAddress(u *url.URL) (string, error) {
	address, err := httpguts.PunycodeHostPort(net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), defaultPorts[u.Scheme])))
	if err != nil {
		return "", fmt.Errorf("fiberhttp: host %q: %w", u.Hostname(), err)
	}
	return address, nil
}

func (t *Transport) dial(r route) (*clientConn, error) {
	var conn *fibernet.Conn
	err := t.loop.Timeout(cmp.Or(t.DialTimeout, 30*time.Second), func() (err error) {
		if r.proxy == nil {
			conn, err = t.dialURL(r.target)
		} else {
			conn, err = t.dialProxy(r)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return newClientConn(t, r, conn), nil
}

// dialURL connects to the host of u, with TLS if its scheme is https.
func (t *Transport) dialURL(u *url.URL) (*fibernet.Conn, error) {
	address, err := formatAddress(u)
	if err != nil {
		return nil, err
	}
	conn, err := t.dialTCP(address)
	if err == nil && u.Scheme == "https" {
		err = t.startTLS(conn, address)
	}
	return conn, err
}

func (t *Transport) dialTCP(address string) (*fibernet.Conn, error) {
	return t.Dialer.Dial(t.loop, "tcp", address)
}

// startTLS performs the handshake with the server at address, and closes conn if that fails.
func (t *Transport) startTLS(conn *fibernet.Conn, address string) error {
	cfg := cmp.Or(t.TLSConfig.Clone(), new(tls.Config))
	if cfg.ServerName == "" {
		cfg.ServerName, _, _ = net.SplitHostPort(address)
	}
	cfg.NextProtos = []string{"http/1.1"} // net/http adds h2 to a configuration that it shares
	err := conn.StartTLSClient(cfg)
	if err != nil {
		_ = conn.Close()
	}
	if recordErr, ok := errors.AsType[tls.RecordHeaderError](err); ok {
		return recordErr // http.Client converts it to ErrSchemeMismatch only if it is not wrapped
	}
	return err
}
