// Package wait has the predicate loops around a [bartender.Cond].
package wait

import (
	"time"

	"github.com/bartender/bartender"
)

// Until waits on cond until predicate returns true, or the fiber is cancelled. Can wait.
func Until(cond *bartender.Cond, predicate func() bool) error {
	for !predicate() {
		if err := cond.Wait(); err != nil {
			return err
		}
	}
	return nil
}

// UntilOrTimeout is like [Until], but also returns after timeout. Can wait.
func UntilOrTimeout(c *bartender.Context, cond *bartender.Cond, timeout time.Duration, predicate func() bool) {
	if !predicate() {
		c.Timeout(timeout, func() error { return Until(cond, predicate) })
	}
}
