//go:build !bartender_portable

package coro

import (
	"iter"
	"testing"
	"time"

	"github.com/bartender/bartender/internal/goid"
	"github.com/stretchr/testify/assert"
)

func TestCheckRuntimeAcceptsThisToolchain(t *testing.T) { assert.NoError(t, CheckRuntime()) }

func TestCheckPullNamesThePortableTag(t *testing.T) {
	release := make(chan struct{})
	defer close(release)
	// wrapYield returns an iter.Pull that calls onForeignYield instead of a yield from another goroutine.
	wrapYield := func(onForeignYield func()) pullFunc {
		return func(seq iter.Seq[struct{}]) (func() (struct{}, bool), func()) {
			return iter.Pull(func(yield func(struct{}) bool) {
				iterator := goid.Current()
				seq(func(v struct{}) bool {
					if goid.Current() == iterator {
						return yield(v)
					}
					onForeignYield()
					return false
				})
			})
		}
	}
	assert.ErrorContains(t, checkPull(wrapYield(func() {}), time.Minute), "-tags bartender_portable")
	assert.ErrorContains(t, checkPull(wrapYield(func() { panic("foreign yield") }), time.Minute), "panic: foreign yield")
	assert.ErrorContains(t, checkPull(wrapYield(func() { <-release }), time.Millisecond), "deadlock")
}
