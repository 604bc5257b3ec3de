package fiberws

import (
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strings"
	"unique"

	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/upgrade"
)

// Accept upgrades a request that package fiberhttp is serving to a WebSocket, and returns
// after h.Open has returned. Headers that are set on w, such as cookies, are sent with the
// handshake. A Sec-WebSocket-Protocol among them selects the subprotocol, if the client offers
// it and none of h.Subprotocols. The HTTP handler should then return, because h.Message is
// called only after that.
//
// A middleware's wrapper of w needs an Unwrap or a Hijack method. If Hijack wraps the connection,
// frames bypass that wrapper, and only its Close method is called.
//
// If Accept rejects the request, it sends the HTTP status itself, calls no function of h, and
// returns the cause. Otherwise it returns Open's error, unless that only reports a normal
// close of the connection. Can wait.
func Accept(w http.ResponseWriter, r *http.Request, h Handler) error {
	if err := h.validate(); err != nil {
		return rejectHandshake(w, r, http.StatusInternalServerError, err)
	}
	status, err := h.checkRequest(w.Header(), r)
	if err != nil {
		return rejectHandshake(w, r, status, err)
	}
	c := &Conn{subprotocol: unique.Make(h.chooseSubprotocol(w.Header(), r)), onMessage: h.Message, onClose: h.Close}
	var extension string
	if h.Compression {
		c.windowBits, extension = acceptDeflateOffer(r.Header)
	}
	response := formatHandshakeResponse(w.Header(), r, c.Subprotocol(), extension)
	netConn, err := fiberhttp.Upgrade(upgrade.Writer{ResponseWriter: w, Request: r}, upgradeHandler)
	if err != nil {
		return rejectHandshake(w, r, http.StatusInternalServerError, err)
	}
	netConn.Value = c
	netConn.SetHighWater(math.MaxInt) // earlier responses may still be queued
	_ = netConn.TryQueue(response)    // the first read reports a failed connection
	c.start(netConn, h.limits())
	netConn.OnShutdown(c.handleShutdown)
	return c.callOpen(h.Open)
}

// upgradeHandler finds the Conn in fibernet.Conn.Value. Method values would cost two allocations
// for each connection.
var upgradeHandler = fibernet.Handler{
	Request: func(netConn *fibernet.Conn) error { return netConn.Value.(*Conn).serveFrame() },
	Close:   func(netConn *fibernet.Conn, err error) { netConn.Value.(*Conn).handleDisconnect(err) },
}

// rejectHandshake sends status without cause, which describes the server's configuration. It logs
// the cause of status 500, because handlers seldom check the result of Accept.
func rejectHandshake(w http.ResponseWriter, r *http.Request, status int, cause error) error {
	err := fmt.Errorf("fiberws: %w", cause)
	http.Error(w, http.StatusText(status), status)
	server, _ := r.Context().Value(http.ServerContextKey).(*http.Server)
	if status == http.StatusInternalServerError && server != nil && server.ErrorLog != nil {
		server.ErrorLog.Print(err)
	}
	return err
}

// checkRequest validates the handshake r. On failure it returns the HTTP status code, and sets
// the corresponding headers in responseHeader.
func (h *Handler) checkRequest(responseHeader http.Header, r *http.Request) (status int, err error) {
	key, keyErr := base64.StdEncoding.DecodeString(r.Header.Get(keyHeader))
	switch {
	case r.Method != http.MethodGet:
		responseHeader.Set("Allow", http.MethodGet)
		return http.StatusMethodNotAllowed, fmt.Errorf("the handshake's method is %s, not GET", r.Method)
	case !r.ProtoAtLeast(1, 1) || !hasUpgradeHeaders(r.Header) || r.Header.Get(versionHeader) != protocolVersion:
		setUpgradeHeaders(responseHeader)
		setExactHeader(responseHeader, rfcVersionHeader, protocolVersion)
		return http.StatusUpgradeRequired, errors.New("the request is not an HTTP/1.1 upgrade to version 13 of WebSocket")
	case keyErr != nil || len(key) != keySize || len(r.Header[keyHeader]) > 1:
		return http.StatusBadRequest, errors.New("the handshake needs one Sec-WebSocket-Key, of 16 bytes in base64")
	case r.ContentLength != 0:
		return http.StatusBadRequest, fmt.Errorf("the handshake has a body (ContentLength is %d)", r.ContentLength)
	}
	for _, origin := range r.Header["Origin"] {
		if !h.isOriginAllowed(strings.ToLower(origin), r) {
			return http.StatusForbidden, fmt.Errorf("the origin %q is neither the host %q nor in Handler.Origins", origin, r.Host)
		}
	}
	return 0, nil
}

// isOriginAllowed reports whether a page from origin may connect. An https origin with the
// same host is accepted even if r.TLS is nil, because a proxy may have terminated TLS. Clients
// other than browsers may send a ws or wss scheme, or a trailing slash.
func (h *Handler) isOriginAllowed(origin string, r *http.Request) bool {
	host := strings.ToLower(r.Host)
	scheme, authority, _ := strings.Cut(origin, "://")
	if isWebScheme(scheme) {
		origin = strings.TrimSuffix(origin, "/")
		if strings.TrimSuffix(authority, "/") == host && (scheme != "http" || r.TLS == nil) {
			return true
		}
	}
	return slices.ContainsFunc(h.Origins, func(pattern string) bool {
		prefix, suffix, hasWildcard := strings.Cut(strings.ToLower(pattern), "*")
		rest, ok := strings.CutPrefix(origin, prefix)
		if hasWildcard {
			return ok && strings.HasSuffix(rest, suffix)
		}
		return ok && rest == ""
	})
}

func isWebScheme(scheme string) bool {
	return scheme == "http" || scheme == "https" || scheme == "ws" || scheme == "wss"
}

// isValidOriginPattern accepts "*", "null", a web origin without a path, and any URL of another
// scheme, such as "file://" or "capacitor://localhost".
func isValidOriginPattern(pattern string) bool {
	scheme, authority, hasScheme := strings.Cut(strings.ToLower(pattern), "://")
	if isWebScheme(scheme) {
		return authority != "" && !strings.Contains(authority, "/")
	}
	return hasScheme && scheme != "" || pattern == "*" || pattern == "null"
}

// chooseSubprotocol returns the first of h.Subprotocols, and then of the subprotocols in
// responseHeader, that r offers.
func (h *Handler) chooseSubprotocol(responseHeader http.Header, r *http.Request) string {
	offers := splitHeaderList(r.Header[protocolHeader])
	slices.Sort(offers)
	for _, supported := range h.Subprotocols {
		if slices.Contains(offers, supported) {
			return supported
		}
	}
	// A handler may copy the client's whole list, so the search must not be quadratic.
	for _, selected := range splitHeaderList(slices.Concat(responseHeader[protocolHeader], getExactHeader(responseHeader, rfcProtocolHeader))) {
		if _, isOffered := slices.BinarySearch(offers, selected); isOffered {
			return selected
		}
	}
	return ""
}

// splitHeaderList returns the elements of comma-separated lines.
func splitHeaderList(lines []string) (elements []string) {
	for element := range strings.SplitSeq(strings.Join(lines, ","), ",") {
		if element = strings.TrimSpace(element); element != "" {
			elements = append(elements, element)
		}
	}
	return elements
}

// excludedHeaders are the application's response headers that would conflict with the
// handshake.
var excludedHeaders = map[string]bool{
	"Connection": true, "Upgrade": true, "Content-Length": true, "Transfer-Encoding": true,
	acceptHeader: true, protocolHeader: true, extensionsHeader: true,
	rfcAcceptHeader: true, rfcProtocolHeader: true, rfcExtensionsHeader: true,
}

func formatHandshakeResponse(extraHeader http.Header, r *http.Request, subprotocol, extension string) []byte {
	var b bytes.Buffer
	b.WriteString("HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n")
	b.WriteString(rfcAcceptHeader + ": " + computeAcceptKey(r.Header.Get(keyHeader)) + "\r\n")
	if subprotocol != "" {
		b.WriteString(rfcProtocolHeader + ": " + subprotocol + "\r\n")
	}
	if extension != "" {
		b.WriteString(rfcExtensionsHeader + ": " + extension + "\r\n")
	}
	_ = extraHeader.WriteSubset(&b, excludedHeaders) // writing to a bytes.Buffer cannot fail
	b.WriteString("\r\n")
	return b.Bytes()
}
