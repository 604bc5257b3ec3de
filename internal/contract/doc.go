// Package contract is the black-box suite of package bartender. Its tests use
// only what is exported, run on every backend, and end with a check for leaks.
package contract
