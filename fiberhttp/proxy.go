package fiberhttp

import (
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"syscall"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"golang.org/x/net/proxy"
)

func isSOCKS(proxyURL *url.URL) bool { return strings.HasPrefix(proxyURL.Scheme, "socks5") }

// needsRelay reports whether r has TLS inside TLS. A fibernet.Conn has one TLS session, so the
// inner one runs on a socket pair.
func (r route) needsRelay() bool {
	return r.proxy != nil && r.proxy.Scheme == "https" && r.target.Scheme == "https"
}

// dialProxy connects to r.proxy and, unless r.isForwarded, through it to r.target.
func (t *Transport) dialProxy(r route) (*fibernet.Conn, error) {
	address, err := formatAddress(r.target)
	if err != nil {
		return nil, err
	}
	conn, err := t.dialURL(r.proxy)
	if err == nil && !r.isForwarded {
		err = t.openTunnel(conn, r.proxy, address)
	}
	if err == nil && r.needsRelay() {
		conn, err = startRelay(conn)
	}
	if err != nil {
		return nil, &net.OpError{Op: "proxyconnect", Net: "tcp", Err: err} // as in net/http
	}
	if r.target.Scheme == "https" {
		err = t.startTLS(conn, address)
	}
	return conn, err
}

// openTunnel asks the proxy at the other end of conn to connect to address, and closes conn if
// that fails.
func (t *Transport) openTunnel(conn *fibernet.Conn, proxyURL *url.URL, address string) (err error) {
	if isSOCKS(proxyURL) {
		err = requestSOCKSTunnel(conn, proxyURL, address)
	} else {
		err = t.requestHTTPTunnel(conn, proxyURL, address)
	}
	if err != nil {
		_ = conn.Abort()
	}
	return err
}

func (t *Transport) requestHTTPTunnel(conn *fibernet.Conn, proxyURL *url.URL, address string) error {
	if err := checkHeader(t.ProxyConnectHeader); err != nil {
		return fmt.Errorf("ProxyConnectHeader: %w", err)
	}
	req := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: address}, Host: address, Header: http.Header{}}
	maps.Copy(req.Header, t.ProxyConnectHeader)
	setProxyAuthorization(req.Header, proxyURL)
	if err := req.Write(conn); err != nil {
		return err
	}
	resp, p, err := t.readFinalHead(conn, req, nil)
	if err != nil {
		return err
	}
	p.returnToPool()
	if resp.StatusCode/100 != 2 {
		return fmt.Errorf("fiberhttp: the proxy answered CONNECT %s with status %q", address, resp.Status)
	}
	return nil
}

func setProxyAuthorization(h http.Header, proxyURL *url.URL) {
	if user := proxyURL.User; user != nil {
		password, _ := user.Password()
		h.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password)))
	}
}

// A connectedDialer is a proxy.Dialer that returns an existing connection.
type connectedDialer struct{ conn net.Conn }

func (d connectedDialer) Dial(_, _ string) (net.Conn, error) { return d.conn, nil }

// DialContext keeps package proxy from blocking the loop while it calls Dial on a goroutine.
func (d connectedDialer) DialContext(context.Context, string, string) (net.Conn, error) {
	return d.conn, nil
}

func requestSOCKSTunnel(conn *fibernet.Conn, proxyURL *url.URL, address string) error {
	dialer, err := proxy.FromURL(proxyURL, connectedDialer{conn})
	if err == nil {
		_, err = dialer.Dial("tcp", address)
	}
	return err
}

// startRelay returns a Conn without TLS, and copies between it and outer until it is closed. It
// takes ownership of outer.
func startRelay(outer *fibernet.Conn) (*fibernet.Conn, error) {
	loop := outer.Context()
	pair, err := newConnPair(loop)
	if err != nil {
		_ = outer.Abort()
		return nil, err
	}
	relayEnd := pair[1]
	loop.Go(func() {
		_, _ = io.Copy(relayEnd, outer) // the inner TLS session detects truncation
		_ = relayEnd.Close()
	})
	loop.Go(func() {
		_, _ = io.Copy(outer, relayEnd)
		_ = outer.Close()
	})
	return pair[0], nil
}

// newConnPair returns two connected Unix sockets.
func newConnPair(loop *bartender.Context) (pair [2]*fibernet.Conn, err error) {
	syscall.ForkLock.RLock() // macOS has no SOCK_CLOEXEC
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err == nil {
		syscall.CloseOnExec(fds[0])
		syscall.CloseOnExec(fds[1])
	}
	syscall.ForkLock.RUnlock()
	if err != nil {
		return pair, os.NewSyscallError("socketpair", err)
	}
	for i, fd := range fds {
		file := os.NewFile(uintptr(fd), "socketpair")
		if err == nil {
			pair[i], err = fibernet.Adopt(loop, file)
		}
		_ = file.Close() // Adopt has made a duplicate
	}
	if err != nil && pair[0] != nil {
		_ = pair[0].Close()
	}
	return pair, err
}
