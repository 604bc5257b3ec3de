package main

import (
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
)

// hostFilter rejects requests whose Host header is not an allowed name. This prevents DNS
// rebinding, in which a web page resolves its own name to 127.0.0.1 to read the monitor's pages.
type hostFilter struct {
	next     http.Handler
	loopback bool                     // the listener is bound to a loopback address
	names    atomic.Pointer[[]string] // nil allows every name
}

// setAllowedHosts sets the allowed names from cfg. A listener that is not on loopback is reachable
// from the network anyway, so it is filtered only if cfg.Hosts is set.
func (f *hostFilter) setAllowedHosts(cfg config) {
	if !f.loopback && len(cfg.Hosts) == 0 {
		f.names.Store(nil)
		return
	}
	names := []string{"localhost", normalizeHost(cfg.Listen)}
	for _, host := range cfg.Hosts {
		names = append(names, normalizeHost(host))
	}
	f.names.Store(&names)
}

// normalizeHost returns host in lower case, without its port or a trailing dot.
func normalizeHost(host string) string {
	return strings.TrimSuffix(strings.ToLower((&url.URL{Host: host}).Hostname()), ".")
}

func (f *hostFilter) isAllowed(r *http.Request) bool {
	// Heartbeats are authenticated by token, and /healthz exposes no data.
	if r.URL.Path == "/healthz" || strings.HasPrefix(r.URL.Path, "/heartbeat/") {
		return true
	}
	names, name := f.names.Load(), normalizeHost(r.Host)
	_, parseErr := netip.ParseAddr(name)
	return names == nil || name == "" || parseErr == nil || slices.Contains(*names, name) || strings.HasSuffix(name, ".localhost")
}

func (f *hostFilter) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if f.isAllowed(r) {
		f.next.ServeHTTP(w, r)
		return
	}
	http.Error(w, fmt.Sprintf("barwatch does not allow the Host header %q. If your reverse proxy sends it, add it to hosts in the configuration file and reload.",
		normalizeHost(r.Host)), http.StatusForbidden)
}
