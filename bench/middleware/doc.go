// Package middleware tests fiberhttp's server under popular frameworks and middleware, with
// net/http as the reference.
package middleware
