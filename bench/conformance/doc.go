// Package conformance checks fibernet and fiberhttp against third-party suites, clients
// and servers: x/net/nettest, net/http, crypto/tls, curl and a WebSocket library. Its
// results depend on their versions, so it is outside the main module. It has only tests.
package conformance
