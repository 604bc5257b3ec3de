// Package secretname recognizes the names under which credentials are usually stored or sent.
// barwatch applies it to environment variables, and monitor/notify to headers and parameters.
package secretname

import "regexp"

var namePattern = regexp.MustCompile(`(?i)pass|pw|secret|token|key|auth|(\b|_)pin(\b|_)`)

// Match reports whether name contains a word such as "password", "token" or "key", in any case.
func Match(name string) bool { return namePattern.MatchString(name) }
