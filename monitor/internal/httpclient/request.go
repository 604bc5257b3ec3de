// Package httpclient sends the HTTP requests of probes and actions, each on a new connection. It
// keeps credentials out of errors and out of redirects to other servers.
package httpclient

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/bartender/bartender/monitor/internal/netconfig"
)

const (
	maxRedirects           = 10
	maxResponseHeaderBytes = 64 << 10
)

// Request is one HTTP exchange on a connection of its own.
type Request struct {
	Method, URL, Body string
	TLS               *tls.Config
	FollowRedirects   bool

	// A Host in Headers names the virtual host, which selects the certificate and the cookies. URL
	// then gives only the address to connect to.
	Headers map[string]string
}

// Do sends r, calls handleResponse, and closes the response body. It does not decompress the body.
// An error never quotes r.URL.
func (r Request) Do(ctx context.Context, handleResponse func(*http.Response) error) error {
	req, err := http.NewRequestWithContext(ctx, r.Method, encodeURL(r.URL), strings.NewReader(r.Body))
	if err != nil {
		return sanitizeError(err)
	}
	req.Header.Set("User-Agent", "barwatch")
	req.Header.Set("Accept", "*/*")
	for name, value := range r.Headers {
		req.Header.Set(name, value)
	}
	x := &exchange{Request: r, serverURL: *req.URL}
	defer x.closeConnections()
	if host := req.Header.Get("Host"); host != "" {
		req.Host, req.URL.Host = host, host
		req.Header.Del("Host")
	}
	x.virtualHostURL = *req.URL

	client := http.Client{Transport: x, CheckRedirect: x.checkRedirect}
	if r.FollowRedirects {
		client.Jar, _ = cookiejar.New(nil) // New never returns an error.
	}
	resp, err := client.Do(req)
	if err != nil {
		return sanitizeError(err)
	}
	defer resp.Body.Close()
	return handleResponse(resp)
}

// exchange is the http.RoundTripper for one Request and its redirects.
type exchange struct {
	Request
	serverURL      url.URL // the address that the first request connects to
	virtualHostURL url.URL // serverURL, with the value of the Host header as its host, if there is one
	transports     []*http.Transport
}

// closeConnections cancels pending dials and TLS handshakes, which an http.Transport would
// continue after their request has ended.
func (x *exchange) closeConnections() {
	for _, t := range x.transports {
		t.CloseIdleConnections()
	}
}

// RoundTrip sends one request of the exchange.
func (x *exchange) RoundTrip(req *http.Request) (*http.Response, error) {
	var resp *http.Response
	var err error
	if x.virtualHostURL.Host != x.serverURL.Host && isSameHost(req.URL, &x.virtualHostURL) {
		resp, err = x.sendToServer(req)
	} else {
		resp, err = x.sendOnNewConnection(req, "")
	}
	if err != nil {
		return nil, err
	}
	resp.Request = req
	if location := resp.Header.Get("Location"); location != "" && x.FollowRedirects && resp.StatusCode/100 == 3 {
		resp.Header.Set("Location", encodeURL(location))
	}
	return resp, nil
}

// sendToServer sends a request for the virtual host to x.serverURL.
func (x *exchange) sendToServer(req *http.Request) (*http.Response, error) {
	serverReq := req.Clone(req.Context())
	serverReq.Host, serverReq.URL.Host = req.URL.Host, x.serverURL.Host
	if !isSameOrigin(req.URL, &x.virtualHostURL) {
		serverReq.URL.Host = net.JoinHostPort(x.serverURL.Hostname(), effectivePort(req.URL))
	}
	resp, err := x.sendOnNewConnection(serverReq, netconfig.ToASCII(req.URL.Hostname()))
	// A gateway may have a certificate only for its own name, and route by Host: retry with that name.
	hostnameErr, ok := errors.AsType[x509.HostnameError](err)
	if !ok || hostnameErr.Certificate.VerifyHostname(x.serverURL.Hostname()) != nil {
		return resp, err
	}
	if req.ContentLength > 0 {
		serverReq.Body, _ = req.GetBody() // GetBody cannot fail for a strings.Reader.
	}
	return x.sendOnNewConnection(serverReq, "")
}

func (x *exchange) sendOnNewConnection(req *http.Request, serverName string) (*http.Response, error) {
	t := &http.Transport{Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true, DisableCompression: true,
		MaxResponseHeaderBytes: maxResponseHeaderBytes, ReadBufferSize: 1 << 10, WriteBufferSize: 1 << 10, TLSClientConfig: x.TLS}
	if req.URL.Scheme == "https" {
		t.TLSClientConfig = x.TLS.Clone()
		t.TLSClientConfig.ServerName = serverName
		t.TLSClientConfig.NextProtos = []string{"http/1.1"} // A server may multiplex protocols on one port by ALPN.
	}
	x.transports = append(x.transports, t)
	return t.RoundTrip(req)
}

// crossOriginHeaders are forwarded in a redirect to another server: they contain no credentials.
var crossOriginHeaders = []string{"Accept", "Accept-Encoding", "Accept-Language", "Cache-Control", "Range", "User-Agent"}

// checkRedirect is the client's CheckRedirect. The first request's URL, headers and body may
// contain credentials, so it forwards them only to the same server.
func (x *exchange) checkRedirect(next *http.Request, via []*http.Request) error {
	if !x.FollowRedirects {
		return http.ErrUseLastResponse
	}
	if len(via) > maxRedirects {
		return fmt.Errorf("more than %d redirects", maxRedirects)
	}
	first := via[0]
	next.Header.Del("Referer")
	if isSameOriginOrUpgrade(next.URL, &x.virtualHostURL) || isSameOriginOrUpgrade(next.URL, &x.serverURL) {
		next.URL.User = cmp.Or(next.URL.User, first.URL.User)
		for name := range x.Headers {
			name = http.CanonicalHeaderKey(name)
			if name == "Authorization" || name == "Referer" {
				next.Header[name] = first.Header[name]
			}
		}
		return nil
	}
	if next.ContentLength > 0 {
		return errors.New("redirected to another server, which must not receive the request body")
	}
	for name := range x.Headers {
		if !slices.Contains(crossOriginHeaders, http.CanonicalHeaderKey(name)) {
			next.Header.Del(name)
		}
	}
	return nil
}

func effectivePort(u *url.URL) string {
	if u.Scheme == "https" {
		return cmp.Or(u.Port(), "443")
	}
	return cmp.Or(u.Port(), "80")
}

func isSameHost(a, b *url.URL) bool {
	return netconfig.ToASCII(a.Hostname()) == netconfig.ToASCII(b.Hostname())
}

func isSameOrigin(a, b *url.URL) bool {
	return a.Scheme == b.Scheme && effectivePort(a) == effectivePort(b) && isSameHost(a, b)
}

// isSameOriginOrUpgrade is isSameOrigin, but also accepts an upgrade from HTTP to HTTPS on one host.
func isSameOriginOrUpgrade(next, first *url.URL) bool {
	upgrade := first.Scheme == "http" && next.Scheme == "https"
	return isSameOrigin(next, first) || upgrade && isSameHost(next, first)
}

// encodeURL percent-encodes the bytes after the host that are invalid in a request line, as a
// browser does. Existing escapes are unchanged.
func encodeURL(raw string) string {
	raw = strings.TrimSpace(raw)
	start := 0
	if i := strings.IndexAny(raw, "/?#"); i >= 0 && strings.HasPrefix(raw[i:], "//") {
		length := strings.IndexAny(raw[i+2:], "/?#")
		if length < 0 {
			return raw
		}
		start = i + 2 + length
	}
	encoded := []byte(raw[:start])
	for _, b := range []byte(raw[start:]) {
		if b > '~' || strings.IndexByte(" \"<>\\^`{|}", b) >= 0 {
			encoded = fmt.Appendf(encoded, "%%%02X", b)
		} else {
			encoded = append(encoded, b)
		}
	}
	return string(encoded)
}

// parseErrorPattern matches the net/http errors that quote the response.
var parseErrorPattern = regexp.MustCompile(`malformed (HTTP|MIME)|failed to parse Location`)

// sanitizeError removes the URL from err, and any text of the response, which may echo the request.
func sanitizeError(err error) error {
	if e, ok := errors.AsType[*url.Error](err); ok {
		err = e.Err
	}
	switch match := parseErrorPattern.FindString(err.Error()); {
	case match == "":
		return netconfig.DescribeEOF(err)
	case strings.HasSuffix(match, "Location"):
		return errors.New("redirected to a URL that is not valid")
	}
	return errors.New("the reply is not valid HTTP")
}
