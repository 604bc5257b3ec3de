// Package fakebsd emulates the kqueue and socket behaviour of macOS and the BSDs on Linux, so
// that the code for those systems can be tested there.
package fakebsd
