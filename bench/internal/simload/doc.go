// Package simload has the worlds that the suite "sim" times. They are tests, because
// package sim runs inside one.
package simload
