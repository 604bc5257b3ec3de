// Package cpu provides cache prefetch hints.
package cpu
