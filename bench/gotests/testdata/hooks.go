// The overlay adds this file to package net/http, which cannot import fiberhttp.

package http

import (
	"context"
	"internal/synctest"
	"net"
)

// A HookedTransport replaces a Transport.
type HookedTransport interface {
	RoundTripper
	CloseIdleConnections()
}

var (
	// ServeHook, if not nil, serves l until it is closed.
	ServeHook func(s *Server, l net.Listener)
	// TransportHook, if not nil, returns the replacement for t.
	TransportHook func(t *Transport) HookedTransport
)

func (s *Server) serveWithHook(l net.Listener) (served bool) {
	if ServeHook == nil || synctest.IsInBubble() {
		return false
	}
	ServeHook(s, l)
	return true
}

func (t *Transport) findHook() HookedTransport {
	if TransportHook == nil || synctest.IsInBubble() || t.hasCustomTLSDialer() {
		return nil
	}
	return TransportHook(t)
}

// DialForHook connects with the dial function that the test has set.
func (t *Transport) DialForHook(ctx context.Context, address string) (net.Conn, error) {
	return t.dial(ctx, "tcp", address)
}
