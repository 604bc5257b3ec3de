//go:build !bartender_portable

package coro

import (
	"fmt"
	"iter"
	"runtime"
	"sync"
	"time"
)

// CheckRuntime returns an error if iter.Pull does not behave as a slot requires.
// The check runs once.
var CheckRuntime = sync.OnceValue(func() error { return checkPull(iter.Pull, time.Minute) })

type pullFunc func(iter.Seq[struct{}]) (next func() (struct{}, bool), stop func())

func checkPull(pull pullFunc, timeout time.Duration) error {
	const expected = "a1 b1 main1 a2 b2 main2"
	result := make(chan string, 1)
	go func() { // the caller may be locked to a thread
		defer func() {
			if v := recover(); v != nil {
				result <- fmt.Sprint("panic: ", v)
			}
		}()
		result <- traceSwaps(pull)
	}()
	timer := time.NewTimer(timeout)
	defer timer.Stop()
	actual := "deadlock"
	select {
	case actual = <-result:
	case <-timer.C:
	}
	if actual == expected {
		return nil
	}
	return fmt.Errorf("iter.Pull in %s does not support the direct fiber switch (actual %q, expected %q): build with -tags bartender_portable",
		runtime.Version(), actual, expected)
}

// traceSwaps returns the order in which three goroutines run if each calls the
// yield of another, and each iterator exits with a third goroutine in its slot.
func traceSwaps(pull pullFunc) (order string) {
	var a, b slot
	a.next, _ = pull(func(yield func(struct{}) bool) {
		a.yield = yield
		order += "a1 "
		b.swap()
		order += "a2 "
	})
	b.next, _ = pull(func(yield func(struct{}) bool) {
		b.yield = yield
		order += "b1 "
		a.swap()
		order += "b2 "
	})
	a.swap()
	order += "main1 "
	b.swap()
	return order + "main2"
}
