// The overlay adds this file to package fiberhttp.

package fiberhttp

import "github.com/bartender/bartender/fibernet"

// DialHook replaces Transport.dialTCP, because the tests of net/http set dial functions.
var DialHook func(t *Transport, address string) (*fibernet.Conn, error)
