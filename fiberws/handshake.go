package fiberws

import (
	"crypto/sha1"
	"encoding/base64"
	"net/http"

	"golang.org/x/net/http/httpguts"
)

// The handshake's header names, in the form of http.CanonicalHeaderKey.
const (
	keyHeader        = "Sec-Websocket-Key"
	acceptHeader     = "Sec-Websocket-Accept"
	versionHeader    = "Sec-Websocket-Version"
	protocolHeader   = "Sec-Websocket-Protocol"
	extensionsHeader = "Sec-Websocket-Extensions"
)

// The same names as RFC 6455 spells them, for output. Some peers compare them case-sensitively.
const (
	rfcKeyHeader        = "Sec-WebSocket-Key"
	rfcAcceptHeader     = "Sec-WebSocket-Accept"
	rfcVersionHeader    = "Sec-WebSocket-Version"
	rfcProtocolHeader   = "Sec-WebSocket-Protocol"
	rfcExtensionsHeader = "Sec-WebSocket-Extensions"
)

const (
	protocolVersion = "13"
	keySize         = 16
)

// computeAcceptKey returns the Sec-WebSocket-Accept value for key (RFC 6455, section 4.2.2).
func computeAcceptKey(key string) string {
	sum := sha1.Sum([]byte(key + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"))
	return base64.StdEncoding.EncodeToString(sum[:])
}

// setExactHeader is h.Set, except that it does not convert name to its canonical form.
func setExactHeader(h http.Header, name, value string) { h[name] = []string{value} }

// getExactHeader returns the values that are stored under name, which need not be canonical.
func getExactHeader(h http.Header, name string) []string { return h[name] }

func setUpgradeHeaders(h http.Header) {
	h.Set("Connection", "Upgrade")
	h.Set("Upgrade", "websocket")
}

func hasUpgradeHeaders(h http.Header) bool {
	return httpguts.HeaderValuesContainsToken(h["Connection"], "upgrade") &&
		httpguts.HeaderValuesContainsToken(h["Upgrade"], "websocket")
}
