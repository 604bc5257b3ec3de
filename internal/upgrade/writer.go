// Package upgrade lets package fiberws pass a request to fiberhttp.Upgrade.
package upgrade

import "net/http"

// A Writer is a ResponseWriter with its request. The request's context identifies the connection
// if the Hijack method of a middleware returns a wrapper of it.
type Writer struct {
	http.ResponseWriter
	Request *http.Request
}
